import { greatest } from "d3-array";
import { useEffect } from "preact/hooks";
import { usePage } from "../../data/page";
import { counted, formatTime, joined } from "../../format";
import { ViewFindings } from "../Findings";
import { Headline } from "../Headline";
import { timeOf, timesAt, type ViewProps } from "../view";
import { CausesCard } from "./CausesCard";
import { PlaceCard } from "./PlaceCard";
import { RankTimesCard } from "./RankTimesCard";
import { StepsCard } from "./StepsCard";

export function TimeView({ report, rank }: ViewProps) {
  const { place, pin } = usePage();
  const { summary, slow_steps } = report;
  // A link that names a cause and no rank leads to the rank that has the most of it.
  const { cause = "" } = place;
  const most = greatest(report.ranks, (each) => timeOf(timesAt(each, place.step), cause));
  const lacksRank = Boolean(cause && !place.rank);
  useEffect(() => {
    if (lacksRank && most) pin({ rank: String(most.rank) });
  }, [lacksRank, most, pin]);
  const props = { report, rank: (lacksRank && most) || rank };
  const answer = report.answers.find(({ question }) => question === "time");
  const isKnown = answer && answer.mark !== "unknown";
  const facts = joined(
    summary.step_words,
    summary.unprofiled_step_us !== null && `${formatTime(summary.unprofiled_step_us)} without the profiler`,
    slow_steps.length > 0 && counted(slow_steps.length, "slow step"),
  );
  return (
    <>
      <Headline
        report={report}
        answer={isKnown ? `Of the step, ${answer.title}.` : "Where the time goes is not known."}
        detail={answer?.detail}
        facts={facts}
      />
      <ViewFindings report={report} view="time" />
      <CausesCard {...props} />
      <PlaceCard {...props} />
      {report.rank_numbers.length > 1 && <RankTimesCard {...props} />}
      {report.steps.length > 1 && <StepsCard {...props} />}
    </>
  );
}
