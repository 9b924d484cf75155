import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import type { ViewProps } from "../view";
import { AccountCard } from "./AccountCard";
import { AllocatorCard } from "./AllocatorCard";
import { GpuCard } from "./GpuCard";
import { whyNoMemory } from "./MemoryBar";
import { RankMemoryCard } from "./RankMemoryCard";

export function MemoryView(props: ViewProps) {
  const { report, rank } = props;
  return (
    <>
      <Headline report={report} answer={report.memory.summary || whyNoMemory(rank.memory)} />
      <ViewFindings report={report} view="memory" />
      <RankMemoryCard {...props} />
      <div class="columns">
        <GpuCard {...props} />
        <AccountCard {...props} />
      </div>
      <AllocatorCard {...props} />
    </>
  );
}
