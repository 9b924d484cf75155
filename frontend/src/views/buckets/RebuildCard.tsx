import { Card } from "../../components/Card";
import { Link } from "../../components/Link";
import { Sentence } from "../../components/Sentence";
import { counted, formatTime, joined } from "../../format";
import type { RunReport } from "../../report";
import { Layouts } from "./layout";

const LINKED_STEPS = 6;
const EXPLANATION =
  "DDP starts with a provisional layout, notes the order in which gradients arrive, and rebuilds its buckets to " +
  "follow it. That is the log line `Reducer buckets have been rebuilt in this iteration`. Once per wrapper is " +
  "normal, on one GPU too.";
const NOT_SEEN = "This window shows no rebuild. To see one, profile from the job's first step.";

export function RebuildCard({ report: { buckets, steps } }: { report: RunReport }) {
  const { count, wrappers_built, lost_us_per_step, steps: rebuildSteps } = buckets.rebuilds;
  const scope = joined(
    count > 0 && counted(count, "rebuild"),
    wrappers_built > 0 && `${counted(wrappers_built, "wrapper")} built`,
    lost_us_per_step !== null && `${formatTime(lost_us_per_step)} lost per step`,
  );
  const hasFirstIteration = buckets.first_iteration.length > 0;
  const warmUp = steps.filter(({ steady, number }) => !steady || rebuildSteps.includes(number)).slice(0, LINKED_STEPS);
  return (
    <Card title="First iteration and rebuild" scope={scope}>
      {hasFirstIteration && (
        <Layouts
          layouts={[
            ["First iteration", buckets.first_iteration],
            ["Rebuilt", buckets.observed],
          ]}
        />
      )}
      <p class="measure">
        <Sentence text={count > 0 || hasFirstIteration ? EXPLANATION : `${NOT_SEEN} ${EXPLANATION}`} />
      </p>
      {warmUp.length > 0 && (
        <p class="row">
          <span class="muted">Show on the timeline:</span>
          {warmUp.map(({ number }) => (
            <Link key={number} to={{ step: String(number) }}>
              step {number} {rebuildSteps.includes(number) && "(rebuild)"}
            </Link>
          ))}
        </p>
      )}
    </Card>
  );
}
