import { Card } from "../../components/Card";
import { counted, formatCount, joined } from "../../format";
import type { Ending, Finding, RankGroup, RunReport, ShownCall } from "../../report";
import { FindingList } from "../Findings";

const BEFORE = [-3, -2, -1];
const AFTER = [0, 1];
const ROLES = { at_fault: "at fault", waits: "waiting", silent: "nothing known", apart: "not waiting" };
const SOURCES: Partial<Record<string, string>> = { launcher: "the launcher", dumps: "torch's dumps", log: "the log" };

const hasFailed = ({ status }: Ending): boolean => status === "hung" || status === "crashed";
const hasEnded = (ending: Ending): boolean => hasFailed(ending) || ending.status === "finished";

/** What to say of the ending among a run's facts. A fault is told by the headline. */
export const endingFact = ({ status, step, cause }: Ending): string | false =>
  cause === null &&
  status !== "unknown" &&
  (status === "running" ? "still running" : `${status}${step === null ? "" : ` after ${counted(step, "step")}`}`);

/** The headline has just given the title of the finding on the ending. */
export const untitled = ({ verdict, ending }: RunReport, findings: Finding[]): Finding[] =>
  findings.map((finding) =>
    finding.view === "overview" && verdict.startsWith(finding.title)
      ? { ...finding, title: hasEnded(ending) ? "What happened" : "Where it waits" }
      : finding,
  );

/** The finding of a job that waits, hung or crashed, and the picture of its ranks. */
export function EndingSection({ report }: { report: RunReport }) {
  return (
    <>
      <FindingList
        findings={untitled(
          report,
          report.findings.filter(({ view }) => view === "overview"),
        )}
      />
      <WaitsCard ending={report.ending} />
    </>
  );
}

export function WaitsCard({ ending }: { ending: Ending }) {
  const { groups, ungrouped, evidence, call } = ending;
  if (groups.length === 0) return null;
  const before = BEFORE.filter((at) => groups.some((group) => group.before.at(at)));
  const after = AFTER.filter((at) => groups.some((group) => group.after[at]));
  const hasLines = groups.some(({ line }) => line !== null);
  const hasSteps = groups.some(({ step }) => step !== null);
  const parts = call !== null || groups.some((group) => group.call === null);
  return (
    <Card title="Who waits for whom" scope={`from ${evidence.map((name) => SOURCES[name]).join(" and ")}`}>
      <table class="waits">
        <thead>
          <tr>
            <th colSpan={2}>Ranks</th>
            {before.length > 0 && <th colSpan={before.length}>Last calls</th>}
            <th class="parting">{parts ? "First difference" : "Open call"}</th>
            {after.length > 0 && <th colSpan={after.length}>Queued behind it</th>}
            {hasSteps && <th class="number">Step</th>}
            {hasLines && <th>Line</th>}
          </tr>
        </thead>
        <tbody>
          {groups.map((group, row) => (
            <tr key={`${row} ${group.label}`} data-role={group.role}>
              <th scope="row">{group.label}</th>
              <td class="role">{group.role === "at_fault" && !hasFailed(ending) ? "awaited" : ROLES[group.role]}</td>
              {before.map((at) => (
                <CallCell key={at} call={group.before.at(at)} />
              ))}
              <PartingCell group={group} />
              {after.map((at) => (
                <CallCell key={at} call={group.after[at]} />
              ))}
              {hasSteps && <td class="number">{group.step === null ? "" : formatCount(group.step)}</td>}
              {hasLines && <td class="prose">{group.line && <code>{group.line}</code>}</td>}
            </tr>
          ))}
        </tbody>
      </table>
      {ungrouped > 0 && <p class="muted">Not shown: {counted(ungrouped, "more rank")} in other calls.</p>}
    </Card>
  );
}

function PartingCell({ group: { call, role } }: { group: RankGroup }) {
  return (
    <td class="parting">
      {call ? <CallChip call={call} /> : <span class="call absent">{role === "silent" ? "unknown" : "no call"}</span>}
    </td>
  );
}

function CallCell({ call }: { call?: ShownCall }) {
  return <td>{call && <CallChip call={call} />}</td>;
}

function CallChip({ call: { label, operation, number, group, elements, dtype, line, is_open } }: { call: ShownCall }) {
  const size = elements !== null && counted(elements, "element");
  const place = number !== null && `collective ${formatCount(number)}`;
  const tip = joined(operation, size, dtype, place, group && `group ${group}`, line, is_open && "never ended");
  return (
    <span class={is_open ? "call open" : "call"} data-tip={tip}>
      {label}
      <small>{size || "\u00a0"}</small>
    </span>
  );
}
