import { sum } from "d3-array";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Link } from "../../components/Link";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { counted, formatBytes, formatCount, formatPace, formatTime, joined } from "../../format";
import type { RunReport } from "../../report";
import { STRATEGY_NAMES } from "../../report";
import { Answers, OtherFindings } from "../Answers";
import { UnitLayouts } from "../buckets/UnitLayouts";
import { StatsCard } from "../communication/StatsCard";
import { GapsCard } from "../GapsCard";
import { Headline } from "../Headline";
import { StepStrip } from "../timeline/StepStrip";
import { rankParam, sendsByHand, stepName, type ViewProps } from "../view";
import { BucketOverlay } from "./BucketOverlay";
import { EndingSection, endingFact } from "./EndingCard";
import { RanksCard } from "./RanksCard";
import { SettingsCard } from "./SettingsCard";
import { SplitCard } from "./SplitCard";

const IDLE_SHARE = 0.2;

function facts(report: RunReport): string {
  const { strategy, sharding, parallelism, rank_numbers, world_size, backend, summary, buckets } = report;
  return joined(
    strategy && strategy !== "ddp" && ((strategy !== "manual" && sharding?.name) || STRATEGY_NAMES[strategy]),
    world_size && world_size > rank_numbers.length
      ? `${formatCount(rank_numbers.length)} of ${counted(world_size, "rank")}`
      : counted(rank_numbers.length, "rank"),
    parallelism.summary?.toLowerCase(),
    backend?.replace(/^[nr]ccl$/, (name) => name.toUpperCase()),
    endingFact(report.ending),
    summary.step_words,
    summary.samples_per_s !== null && `${formatPace(summary.samples_per_s)} samples/s`,
    summary.elements_per_s !== null && `${formatPace(summary.elements_per_s)} input elements/s`,
    summary.unprofiled_step_us !== null && `${formatTime(summary.unprofiled_step_us)} without the profiler`,
    gradientsOf(buckets),
    buckets.cap.description,
  );
}

function gradientsOf({ total_bytes, outside_bytes }: RunReport["buckets"]): string | null {
  if (!total_bytes) return null;
  if (!outside_bytes) return `${formatBytes(total_bytes)} of gradients`;
  return `${formatBytes(total_bytes)} of gradients in buckets, and ${formatBytes(outside_bytes)} outside them`;
}

export function Overview(props: ViewProps) {
  const { report } = props;
  // Under a failure, a word on the buckets would read as an all-clear.
  const detail = report.ending.cause === null && report.buckets.summary;
  const overlay = sendsByHand(report) ? (
    <UnitLayouts report={report} />
  ) : (
    report.buckets.observed.length > 0 && <BucketOverlay {...props} />
  );
  return (
    <>
      <Headline report={report} answer={report.verdict} detail={detail} facts={facts(report)} />
      <EndingSection report={report} />
      <Answers answers={report.answers} />
      <OtherFindings report={report} />
      <SplitCard split={report.parallelism} />
      <StatsCard {...props} overlay={overlay} />
      <RanksCard {...props} />
      <BackwardCard {...props} />
      <SettingsCard settings={report.settings} />
      <GapsCard gaps={report.record_gaps} />
    </>
  );
}

function BackwardCard({ report, rank }: ViewProps) {
  const { place } = usePage();
  const timeline = useAnswer("timeline", { rank: rankParam(place, rank), step: place.step });
  // Where the device idles, the whole step matters more than the backward pass.
  const idleUs = sum(timeline.value?.holdups ?? [], ({ us }) => us);
  const hasBuckets =
    report.buckets.rank !== null &&
    !sendsByHand(report) &&
    idleUs < IDLE_SHARE * (timeline.value?.duration_us ?? Infinity);
  return (
    <Card
      title={hasBuckets ? "Backward pass" : "One step"}
      scope={joined(`rank ${rank.rank}`, stepName(timeline.value?.step))}
      source="measured"
      controls={hasBuckets && <Link to={{ view: "buckets" }}>Bucket by bucket ›</Link>}
    >
      <Awaited answer={timeline}>
        {(value) => <StepStrip timelines={[["", value]]} fromBackward={hasBuckets} />}
      </Awaited>
    </Card>
  );
}
