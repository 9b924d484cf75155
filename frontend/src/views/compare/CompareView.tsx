import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Select } from "../../components/fields";
import { Headings } from "../../components/Headings";
import { Absent, Notes } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import type { Comparison, Finding, RunReport } from "../../report";
import { FindingList } from "../Findings";
import { Headline, Simulation } from "../Headline";
import { runOption } from "../runs/runOption";
import { LayoutsCard } from "./LayoutsCard";
import { MetricsCard } from "./MetricsCard";

export function CompareView({ report }: { report: RunReport }) {
  const { place, listing, source } = usePage();
  const base = place.base === report.name ? undefined : place.base;
  if (base) return <Compared report={report} base={base} />;
  const next = source.exported
    ? "This exported page holds one run. To pass on a comparison, export it from the Compare view in TensorBoard."
    : "The logdir has one run. Put a second run's folder beside it, or start TensorBoard on the folder above both.";
  return (
    <>
      <Headline report={report} answer="What changed, and is it better? Choose a run to compare with." />
      {listing.runs.length > 1 ? <BasePicker run={report.name} /> : <Absent reason={next} />}
    </>
  );
}

function BasePicker({ run, base }: { run: string; base?: string }) {
  const { listing, go, source } = usePage();
  const others = listing.runs.filter(({ name }) => name !== run).map(runOption);
  return (
    <div class="row inline-fields">
      <Select
        label="Base run"
        value={base}
        options={[["", "choose…"], ...others]}
        onChange={(name) => go({ base: name })}
      />
      <span>
        → <strong>{run}</strong>
      </span>
      {base && !source.exported && (
        <button type="button" class="small" onClick={() => go({ run: base, base: run })}>
          Swap
        </button>
      )}
    </div>
  );
}

function Compared({ report, base }: { report: RunReport; base: string }) {
  const answer = useAnswer("compare", { base });
  const baseSimulated = usePage().listing.runs.find(({ name }) => name === base)?.simulated;
  return (
    <>
      <Headline report={report} answer={answer.value?.verdict ?? `Comparing with ${base}`} />
      <Simulation what={baseSimulated && `The base run: ${baseSimulated}`} />
      <BasePicker run={report.name} base={base} />
      <Awaited answer={answer}>
        {(comparison) => (
          <>
            <Notes notes={comparison.caveats} />
            <div class="columns">
              <SettingsCard settings={comparison.settings} />
              <MetricsCard metrics={comparison.metrics} />
            </div>
            <LayoutsCard comparison={comparison} />
            <FindingsCard title="Findings that appeared" findings={comparison.new_findings} />
            <FindingsCard title="Findings that went away" findings={comparison.resolved_findings} />
          </>
        )}
      </Awaited>
    </>
  );
}

function SettingsCard({ settings }: { settings: Comparison["settings"] }) {
  return (
    <Card title="Settings that changed">
      {settings.length === 0 ? (
        <Absent reason="None of the settings that both runs show." />
      ) : (
        <table class="ruled">
          <Headings columns={["Setting", "Base", "This run"]} />
          <tbody>
            {settings.map(({ name, base, run }) => (
              <tr key={name}>
                <th scope="row">
                  <code>{name}</code>
                </th>
                <td class="prose">{base ?? "not set"}</td>
                <td class="prose strong">{run ?? "not set"}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </Card>
  );
}

function FindingsCard({ title, findings }: { title: string; findings: Finding[] }) {
  return (
    <Card title={title} scope={findings.length === 0 ? "none" : undefined}>
      <FindingList findings={findings} />
    </Card>
  );
}
