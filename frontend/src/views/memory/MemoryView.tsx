import { ViewFindings } from "../Findings";
import { GapsCard } from "../GapsCard";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { AccountCard } from "./AccountCard";
import { AllocatorCard } from "./AllocatorCard";
import { FailureCard } from "./FailureCard";
import { GpuCard } from "./GpuCard";
import { whyNoMemory } from "./MemoryBar";
import { PeakCard } from "./PeakCard";
import { RankMemoryCard } from "./RankMemoryCard";

const GPUS_IN_HALF_A_ROW = 3;

export function MemoryView(props: ViewProps) {
  const { report, rank } = props;
  const listed = report.gpus.filter(({ processes }) => processes !== null).length;
  const fitsBeside = listed > 0 && listed <= GPUS_IN_HALF_A_ROW;
  const { summary, peak_summary } = report.memory;
  // On the CPU the totals cover only the known tensors, and the peak says more.
  const peakLeads = listed === 0 && report.ranks.every(({ memory }) => memory.scope === "tensors" && memory.at_peak);
  const answer = (peakLeads && peak_summary) || summary || whyNoMemory(rank.memory);
  const peak = <PeakCard {...props} said={answer} />;
  return (
    <>
      <Headline report={report} answer={answer} />
      <ViewFindings report={report} view="memory" />
      <FailureCard report={report} />
      {peakLeads && peak}
      <RankMemoryCard {...props} summary={answer === summary ? undefined : summary} />
      {listed === 0 && !peakLeads && peak}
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
