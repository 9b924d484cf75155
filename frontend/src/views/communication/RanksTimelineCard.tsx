import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Notes } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { formatCount, joined } from "../../format";
import { StepStrip } from "../timeline/StepStrip";
import { stepName } from "../view";

export function RanksTimelineCard() {
  const answer = useAnswer("ranks_timeline", { step: usePage().place.step });
  const { step, lanes = [], rank_count = 0 } = answer.value ?? {};
  const scope = joined(
    stepName(step),
    lanes.length < rank_count && `${lanes.length} of ${formatCount(rank_count)} ranks`,
  );
  return (
    <Card title="All ranks of a step" scope={scope} source="measured">
      <Awaited answer={answer}>
        {({ notes }) => (
          <>
            <StepStrip timelines={lanes.map((lane) => [`rank ${lane.rank}`, lane])} />
            <Notes notes={notes} />
          </>
        )}
      </Awaited>
    </Card>
  );
}
