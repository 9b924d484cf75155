import { Card } from "../../components/Card";
import { Choice, type Option } from "../../components/fields";
import { Absent } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { counted, formatTime, joined } from "../../format";
import type { Buckets, RunReport } from "../../report";
import { Layouts } from "./layout";

const LINKED_STEPS = 3;
const NOT_SEEN =
  "This window shows no rebuild: to see one, profile from the job's first step. DDP starts with a provisional layout " +
  "and regroups it once, in the order in which gradients arrive. It then logs “Reducer buckets have been rebuilt in " +
  "this iteration”, which is normal once per wrapper, on one GPU too.";

export const showsRebuild = ({ rebuilds, first_iteration }: Buckets): boolean =>
  rebuilds.count > 0 || first_iteration.length > 0;

export function RebuildCard({ buckets }: { buckets: Buckets }) {
  const { count, wrappers_built, lost_us_per_step } = buckets.rebuilds;
  const scope = joined(
    count > 0 && counted(count, "rebuild"),
    wrappers_built > 0 && `${counted(wrappers_built, "wrapper")} built`,
    lost_us_per_step !== null && `${formatTime(lost_us_per_step)} lost per step`,
  );
  const hasFirstIteration = buckets.first_iteration.length > 0;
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
      {!showsRebuild(buckets) && <Absent reason={NOT_SEEN} />}
    </Card>
  );
}

/** The mean step never shows the first iteration or the rebuild, so these lead to the steps that do. */
export function WarmUpSteps({ report: { buckets, steps } }: { report: RunReport }) {
  const {
    place: { step },
    go,
  } = usePage();
  const rebuiltIn = buckets.rebuilds.steps;
  const warmUp = steps.filter(({ steady, number }) => !steady || rebuiltIn.includes(number)).slice(0, LINKED_STEPS);
  if (warmUp.length === 0) return null;
  const options = warmUp.map(
    ({ number }): Option => [String(number), `step ${number} (${rebuiltIn.includes(number) ? "rebuild" : "warm-up"})`],
  );
  return (
    <Choice
      label="Steps before the steady state"
      value={step ?? ""}
      options={[...options, ["", "mean step"]]}
      onChange={(chosen) => go({ step: chosen })}
    />
  );
}
