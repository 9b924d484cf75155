import { ViewFindings } from "../Findings";
import { GapsCard } from "../GapsCard";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { AccountCard } from "./AccountCard";
import { AllocatorCard } from "./AllocatorCard";
import { FailureCard } from "./FailureCard";
import { GpuCard } from "./GpuCard";
import { PeakCard } from "./PeakCard";
import { RankMemoryCard } from "./RankMemoryCard";

const GPUS_IN_HALF_A_ROW = 3;

export function MemoryView(props: ViewProps) {
  const { report, rank } = props;
  const listed = report.gpus.filter(({ processes }) => processes !== null).length;
  const fitsBeside = listed > 0 && listed <= GPUS_IN_HALF_A_ROW;
  const answer = report.answers.find(({ question }) => question === "memory");
  // On the CPU nothing lies outside the peak, so the ranks' bars would be the peak's once more.
  const isAllPeak = !report.communication.on_gpu && listed === 0 && report.ranks.every(({ memory }) => memory.at_peak);
  const peak = <PeakCard {...props} />;
  return (
    <>
      <Headline report={report} answer={answer?.title ?? report.verdict} detail={report.memory.summary} />
      <ViewFindings report={report} view="memory" />
      <FailureCard report={report} />
      {!isAllPeak && <RankMemoryCard {...props} />}
      {listed === 0 && peak}
      <div class={fitsBeside ? "columns" : "stack"}>
        <GpuCard {...props} />
        <AccountCard {...props} />
      </div>
      {listed > 0 && peak}
      {/* Without a peak, the card on the peak has said how to record one. */}
      {rank.memory.peak_allocated_bytes !== null && <AllocatorCard {...props} />}
      <GapsCard gaps={report.record_gaps} />
    </>
  );
}
