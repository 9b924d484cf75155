import { BYTE_UNITS, exponentAxis, linearAxis, TIME_UNITS } from "../../charts/axis";
import { CodeBlock } from "../../components/Copy";
import { formatBytes, formatTime } from "../../format";
import type { RunReport } from "../../report";
import { FindingList } from "../Findings";
import { Headline } from "../Headline";
import { LAUNCH } from "../view";
import { type Curve, RangeCard } from "./RangeCard";
import { StepTimeCard } from "./StepTimeCard";

const NO_HISTORY = "This run has no history, so only its profiled steps are known.";
const HOW_TO_GET_ONE = "Under the launcher, each rank notes its time, its memory and fingerprints over the whole job.";

const OWN_WORK: Curve = {
  chart: "ranks",
  title: "Spread over ranks",
  scope: "a usual step without waiting and transfer",
  axis: "Own work",
  axisOver: (domain) => linearAxis(domain, TIME_UNITS),
  tone: "compute",
  rangeOf: ({ own_us }) => own_us,
  format: formatTime,
  remark: ({ slowest_rank }) => `Longest on rank ${slowest_rank}`,
};
const CURVES: Curve[] = [
  {
    chart: "memory",
    title: "GPU memory",
    scope: "allocated as a step ends",
    axis: "Allocated",
    axisOver: (domain) => linearAxis(domain, BYTE_UNITS),
    tone: "tensors",
    rangeOf: ({ allocated_bytes }) => allocated_bytes,
    format: formatBytes,
    ceiling: ["the peak so far", ({ peak_bytes }) => peak_bytes],
  },
  {
    chart: "host",
    title: "Host memory",
    scope: "of each rank's process",
    axis: "Resident",
    axisOver: (domain) => linearAxis(domain, BYTE_UNITS),
    tone: "host",
    rangeOf: ({ host_bytes }) => host_bytes,
    format: formatBytes,
  },
  {
    chart: "rates",
    title: "Learning rate",
    scope: "of the first group of parameters",
    axis: "Rate",
    axisOver: exponentAxis,
    tone: "optimizer",
    rangeOf: ({ learning_rate }) => learning_rate,
    format: (rate) => rate.toExponential(2),
  },
];

export function HistoryView({ report }: { report: RunReport }) {
  const { history, findings, sync } = report;
  if (!history) {
    return (
      <>
        <Headline report={report} answer={NO_HISTORY} detail={HOW_TO_GET_ONE} />
        <CodeBlock code={LAUNCH} />
      </>
    );
  }
  const isMarked = (id: string) => history.marks.some(({ finding }) => finding === id);
  const checked = sync.status !== "diverging" && sync.checked_step !== null && sync.summary;
  return (
    <>
      <Headline report={report} answer={history.summary} detail={[history.detail, checked].filter(Boolean).join(" ")} />
      <FindingList findings={findings.filter(({ id, view }) => view === "history" || isMarked(id))} />
      <StepTimeCard report={report} history={history} />
      <div class="history-curves">
        {(history.rank_count > 1 ? [OWN_WORK, ...CURVES] : CURVES).map((curve) => (
          <RangeCard key={curve.chart} report={report} history={history} curve={curve} />
        ))}
      </div>
    </>
  );
}
