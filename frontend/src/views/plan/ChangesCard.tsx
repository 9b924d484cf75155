import { StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { CopyButton } from "../../components/Copy";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Sentence } from "../../components/Sentence";
import { formatTime, lines } from "../../format";
import type { Change, RunReport } from "../../report";
import { gainOf } from "../Findings";
import { VIEW_NAMES } from "../view";

const HOW_SURE = {
  likely: "The step was replayed on all ranks without this cost.",
  at_most: "This takes for granted that the whole cost goes away, which the trace cannot show.",
};

export function ChangesCard({ report: { changes, summary } }: { report: RunReport }) {
  if (changes.length === 0) return null;
  const step = summary.mean_step_us ?? 0;
  // A change that the history found has a step of its own.
  const left = ({ step_us, gain_us }: Change) => Math.max((step_us ?? step) - gain_us, 0);
  const ofStep = changes.some(({ step_us }) => step_us) ? "Of its step" : `Of the mean step, ${formatTime(step)}`;
  return (
    <Card title="What to change first" scope="each gain by itself, so they need not add up" source="predicted">
      <table class="bars ruled">
        <Headings columns={["Change", numeric("Gain per step"), ofStep, "Apply"]} />
        <tbody>
          {changes.map((change, place) => (
            <tr key={change.id}>
              <th scope="row" class="prose third">
                {place + 1}. <Sentence text={change.action} />
              </th>
              <td class="number">
                <span data-tip={HOW_SURE[change.certainty]}>{gainOf(change)}</span>
                {change.uncertainty_us !== null && change.certainty === "likely" && (
                  <span class="muted"> ± {formatTime(change.uncertainty_us)}</span>
                )}
              </td>
              <td class="half">
                <StackedBar
                  scale={change.step_us ?? step}
                  segments={[
                    {
                      size: left(change),
                      tone: "other",
                      labels: [`${formatTime(left(change))} left`],
                    },
                    {
                      size: (change.step_us ?? step) - left(change),
                      tone: "gain",
                      tip: lines(gainOf(change), HOW_SURE[change.certainty]),
                    },
                  ]}
                  label={`Gains ${gainOf(change)}`}
                />
              </td>
              <td>
                {change.code && (
                  <span data-tip={change.code}>
                    <CopyButton label="Copy code" text={() => change.code ?? ""} small />{" "}
                  </span>
                )}
                {change.view !== "plan" && <Link to={{ view: change.view }}>{VIEW_NAMES[change.view]} ›</Link>}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </Card>
  );
}
