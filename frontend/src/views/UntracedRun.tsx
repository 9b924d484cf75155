import { Card } from "../components/Card";
import { CodeBlock } from "../components/Copy";
import { Link } from "../components/Link";
import { Notes, Sentence } from "../components/Sentence";
import { counted, joined } from "../format";
import type { RankReport, RunReport } from "../report";
import { Answers } from "./Answers";
import { FindingList, ViewFindings } from "./Findings";
import { Headline } from "./Headline";
import { FailureCard } from "./memory/FailureCard";
import { GpuCard } from "./memory/GpuCard";
import { PeakCard } from "./memory/PeakCard";
import { endingFact, untitled, WaitsCard } from "./overview/EndingCard";
import { CrashPlan } from "./plan/CrashPlan";
import { LAUNCH } from "./view";

const ANSWERS = {
  buckets: "This run has no trace, so its buckets are not known.",
  time: "This run has no trace, so its steps are not known by cause.",
  communication: "This run has no trace, so its communication was not timed.",
};
const NO_MEMORY = "This run has no trace, snapshot or capture, so its memory is not known.";
const TRACE_SHOWS =
  "The trace shows the buckets and the communication, what makes up the peak, and the largest batch that fits.";

interface Props {
  report: RunReport;
  /** Only a snapshot gives one. */
  rank?: RankReport;
  view: "overview" | "memory" | "plan" | keyof typeof ANSWERS;
}

const facts = ({ world_size, logs, ending }: RunReport) =>
  joined(
    "no trace",
    world_size !== null && counted(world_size, "rank"),
    endingFact(ending),
    logs.transports.join(", "),
  );

/** A run that has only a log, dumps, an allocator snapshot or a capture of the GPUs. */
export function UntracedRun({ report, rank, view }: Props) {
  if (view !== "overview" && view !== "memory") {
    return (
      <>
        {view === "plan" ? (
          <CrashPlan report={report} facts={facts(report)} />
        ) : (
          <Headline report={report} answer={ANSWERS[view]} facts={facts(report)} />
        )}
        <ViewFindings report={report} view={view} />
        <TraceCard report={report} />
        <p>
          {report.ending.cause && report.ending.cause !== "out_of_memory" ? (
            <Link to={{ view: "overview" }}>See how the job ended ›</Link>
          ) : (
            <Link to={{ view: "memory" }}>See what is known of its memory ›</Link>
          )}
        </p>
      </>
    );
  }
  const findings = report.findings.filter((finding) => view === "overview" || finding.view === view);
  const listsProcesses = report.gpus.some(({ processes }) => processes !== null);
  const knowsMemory = report.gpus.length + report.ranks.length + report.memory.out_of_memory.length > 0;
  const leads = findings[0]?.view === "overview";
  const answer = view === "overview" || knowsMemory ? report.verdict : NO_MEMORY;
  return (
    <>
      <Headline report={report} answer={answer} facts={facts(report)} />
      {view === "overview" && (knowsMemory || report.history) && !leads && <Answers answers={report.answers} />}
      <FindingList findings={untitled(report, findings)} />
      {view === "overview" && <WaitsCard ending={report.ending} />}
      <FailureCard report={report} />
      {rank && <PeakCard report={report} rank={rank} said={report.verdict} />}
      {listsProcesses && <GpuCard report={report} rank={rank} />}
      <Notes notes={[...report.memory.notes, ...(rank?.memory.notes ?? [])]} />
      {(view === "overview" || !knowsMemory) && <TraceCard report={report} />}
    </>
  );
}

function TraceCard({ report }: { report: RunReport }) {
  const settings = report.memory.out_of_memory.length > 0 ? " with settings that fit" : "";
  return (
    <Card title="What a trace would add">
      <p class="measure">
        <Sentence text={`Profile a few steps${settings}. ${TRACE_SHOWS}`} />
      </p>
      <CodeBlock code={LAUNCH} />
    </Card>
  );
}
