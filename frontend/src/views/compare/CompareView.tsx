import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { type Option, Select } from "../../components/fields";
import { Headings } from "../../components/Headings";
import { Absent, Notes } from "../../components/Sentence";
import { baseParams, hasBase, usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { counted } from "../../format";
import { swapped } from "../../place";
import type { Comparison, Finding, RunReport, SettingChange } from "../../report";
import { FindingList } from "../Findings";
import { Headline, Simulation } from "../Headline";
import { runOption, windowOption } from "../runs/runOption";
import { LayoutsCard } from "./LayoutsCard";
import { MetricsCard } from "./MetricsCard";

export function CompareView({ report }: { report: RunReport }) {
  const { place, listing, source } = usePage();
  if (place.base && hasBase(place)) return <Compared report={report} base={place.base} />;
  const next = source.exported
    ? "This exported page holds one run. To pass on a comparison, export it from the Compare view in TensorBoard."
    : "The logdir has one run. Put a second run's folder beside it, or start TensorBoard on the folder above both.";
  const hasChoice = listing.runs.length > 1 || (report.windows.length > 1 && !source.exported);
  return (
    <>
      <Headline report={report} answer="What changed, and is it better? Choose a run to compare with." />
      {hasChoice ? <BasePicker report={report} /> : <Absent reason={next} />}
    </>
  );
}

/** The nearest earlier window of the run, or else the next. */
function otherWindow({ windows, window }: RunReport): string | undefined {
  const index = window?.index ?? 0;
  return (windows.findLast((one) => one.index < index) ?? windows.find((one) => one.index > index))?.name;
}

function BasePicker({ report, base, comparison }: { report: RunReport; base?: string; comparison?: Comparison }) {
  const { listing, place, go, pin, source } = usePage();
  const ownWindow = source.exported ? undefined : otherWindow(report);
  const itself: Option[] = ownWindow ? [[report.name, "this run, in another window"]] : [];
  const others = listing.runs.filter(({ name }) => name !== report.name).map(runOption);
  const lacksWindow = place.base === report.name && !place.base_window;
  useEffect(() => {
    if (lacksWindow && ownWindow) pin({ base_window: ownWindow });
  }, [lacksWindow, ownWindow, pin]);
  return (
    <div class="row inline-fields">
      <Select
        label="Base run"
        value={base}
        options={[["", "choose…"], ...itself, ...others]}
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
        → <strong>{report.name}</strong>
        {report.window && report.windows.length > 1 && `, window ${report.window.index}`}
      </span>
      {base && !source.exported && (
        <button type="button" class="small" onClick={() => go(swapped(place))}>
          Swap
        </button>
      )}
    </div>
  );
}

function Compared({ report, base }: { report: RunReport; base: string }) {
  const { place, pin, listing, source } = usePage();
  const asked = useAnswer("compare", baseParams(place));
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
      <BasePicker report={report} base={base} comparison={answer.value} />
      <Awaited answer={answer}>{(comparison) => <Changes comparison={comparison} />}</Awaited>
    </>
  );
}

/** What moved, and then, folded, all the rest. */
function Changes({ comparison }: { comparison: Comparison }) {
  const { same_model, metrics, settings, context, new_findings, resolved_findings } = comparison;
  const rest = metrics.filter(({ notable }) => !notable);
  const isAlarm = ({ severity }: Finding) => severity === "critical" || (same_model && severity !== "info");
  const findings = (shown: (finding: Finding) => boolean) => (
    <>
      <FindingsCard title="Findings that appeared" findings={new_findings.filter(shown)} />
      <FindingsCard title="Findings that went away" findings={resolved_findings.filter(shown)} />
    </>
  );
  const noteCount = [...new_findings, ...resolved_findings].filter((finding) => !isAlarm(finding)).length;
  return (
    <>
      <Card
        title="Settings that changed"
        scope={settings.length === 0 ? "none of those that both runs show" : undefined}
      >
        {settings.length > 0 && <Sides heading="Setting" rows={settings} missing="not set" isCode />}
      </Card>
      <MetricsCard title="What moved" metrics={metrics.filter(({ notable }) => notable)} />
      <Notes notes={comparison.caveats} />
      {findings(isAlarm)}
      <Fold title={counted(rest.length, "other figure")}>
        <MetricsCard title="The other figures" metrics={rest} />
      </Fold>
      {noteCount > 0 && (
        <Fold title={`${counted(noteCount, "other finding")} came or went`}>{findings((one) => !isAlarm(one))}</Fold>
      )}
      <Fold title="Bucket layouts">
        <LayoutsCard comparison={comparison} />
      </Fold>
      <Fold title="How they were measured">
        <Card title="How they were measured">
          <Sides heading="Measured on" rows={context} missing="unknown" />
        </Card>
      </Fold>
    </>
  );
}

function Fold({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <details class="fold">
      <summary>{title}</summary>
      <div class="awaited">{children}</div>
    </details>
  );
}

interface SidesProps {
  heading: string;
  rows: SettingChange[];
  missing: string;
  isCode?: boolean;
}

function Sides({ heading, rows, missing, isCode }: SidesProps) {
  return (
    <table class="ruled thirds narrow">
      <Headings columns={[heading, "Base", "This run"]} />
      <tbody>
        {rows.map(({ name, base, run }) => (
          <tr key={name}>
            <th scope="row">{isCode ? <code>{name}</code> : name}</th>
            <td class="prose">{base ?? missing}</td>
            <td class={base === run ? "prose" : "prose strong"}>{run ?? missing}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

function FindingsCard({ title, findings }: { title: string; findings: Finding[] }) {
  if (findings.length === 0) return null;
  return (
    <Card title={title}>
      <FindingList findings={findings} />
    </Card>
  );
}
