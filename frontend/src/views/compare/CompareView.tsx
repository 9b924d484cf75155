import { useEffect } from "preact/hooks";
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
import { runOption, windowOption } from "../runs/runOption";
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

function BasePicker({ run, base, comparison }: { run: string; base?: string; comparison?: Comparison }) {
  const { listing, place, go, source } = usePage();
  const others = listing.runs.filter(({ name }) => name !== run).map(runOption);
  return (
    <div class="row inline-fields">
      <Select
        label="Base run"
        value={base}
        options={[["", "choose…"], ...others]}
        onChange={(name) => go({ base: name })}
      />
      {comparison && comparison.base_windows.length > 1 && (
        <Select
          label="The base's window"
          value={comparison.base_window?.name}
          options={comparison.base_windows.map(windowOption)}
          disabled={Boolean(source.exported)}
          onChange={(base_window) => go({ base_window })}
        />
      )}
      <span>
        → <strong>{run}</strong>
      </span>
      {base && !source.exported && (
        <button
          type="button"
          class="small"
          onClick={() => go({ run: base, window: place.base_window, base: run, base_window: place.window })}
        >
          Swap
        </button>
      )}
    </div>
  );
}

function Compared({ report, base }: { report: RunReport; base: string }) {
  const { place, pin, listing, source } = usePage();
  const asked = useAnswer("compare", { base, base_window: place.base_window });
  // The last comparison may be with another base, whose verdict must not stand beside this one's name.
  const answer = asked.pending && asked.value?.base !== base ? { ...asked, value: undefined } : asked;
  const baseWindow = answer.pending || source.exported ? undefined : answer.value?.base_window?.name;
  useEffect(() => {
    if (baseWindow && baseWindow !== place.base_window) pin({ base_window: baseWindow });
  }, [baseWindow, place.base_window, pin]);
  const baseSimulated = listing.runs.find(({ name }) => name === base)?.simulated;
  return (
    <>
      <Headline report={report} answer={answer.value?.verdict ?? `Comparing with ${base}`} />
      <Simulation what={baseSimulated && `The base run: ${baseSimulated}`} />
      <BasePicker run={report.name} base={base} comparison={answer.value} />
      <Awaited answer={answer}>
        {(comparison) => (
          <>
            <Notes notes={comparison.caveats} />
            <div class="columns">
              <SettingsCard {...comparison} />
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

function SettingsCard({ settings, context }: Comparison) {
  return (
    <Card title="Settings that changed">
      {settings.length === 0 ? (
        <Absent reason="None of the settings that both runs show." />
      ) : (
        <table class="ruled thirds">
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
      <table class="ruled thirds">
        <Headings columns={["Measured on", "Base", "This run"]} />
        <tbody>
          {context.map(({ name, base, run }) => (
            <tr key={name} class="muted">
              <th scope="row">{name}</th>
              <td class="prose">{base ?? "unknown"}</td>
              <td class="prose">{run ?? "unknown"}</td>
            </tr>
          ))}
        </tbody>
      </table>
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
