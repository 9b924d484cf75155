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
  return (
    <>
      <Headline report={report} answer={report.memory.summary || whyNoMemory(rank.memory)} />
      <ViewFindings report={report} view="memory" />
      <FailureCard report={report} />
      <RankMemoryCard {...props} />
      {listed === 0 && <PeakCard {...props} />}
      <div class={fitsBeside ? "columns" : "stack"}>
        <GpuCard {...props} />
        <AccountCard {...props} />
      </div>
      {listed > 0 && <PeakCard {...props} />}
      <AllocatorCard {...props} />
      <GapsCard gaps={report.record_gaps} />
    </>
  );
}
