import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { Figure, Figures } from "../../components/Figures";
import { Notes, Sentence } from "../../components/Sentence";
import { Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import type { Answer } from "../../data/useAnswer";
import { formatBytes, formatCount, formatMs, signed } from "../../format";
import type { Bucket, Plan, RunReport } from "../../report";
import { Layouts } from "../buckets/layout";
import { StepStrip } from "../timeline/StepStrip";
import { Controls, NO_CHANGES } from "./Controls";

interface Props {
  report: RunReport;
  /** The plan that changes nothing. */
  own: Plan;
  answer: Answer<Plan>;
}

export function WhatIfCard({ report, own, answer }: Props) {
  const { place, go } = usePage();
  const isChanged = Object.keys(NO_CHANGES).some((key) => key in place);
  const reset = (
    <button type="button" class="small" aria-disabled={!isChanged} onClick={() => go(NO_CHANGES)}>
      Back to the run's settings
    </button>
  );
  return (
    <Card title="What if" source="predicted" controls={reset}>
      <Controls own={own} />
      <Awaited answer={answer}>{(plan) => <Outcome plan={plan} observed={report.buckets.observed} />}</Awaited>
    </Card>
  );
}

function Outcome({ plan, observed }: { plan: Plan; observed: Bucket[] }) {
  const { step_change_ms, uncertainty_ms, step_ms, memory_change_bytes, current_timeline, timeline, unknown } = plan;
  return (
    <>
      <Figures>
        <Figure name="All-reduces per step" remark={observed.length > 0 && `now ${formatCount(observed.length)}`}>
          {formatCount(plan.buckets.length)}
        </Figure>
        <Figure name="Change in step time" remark={step_ms !== null && `now ${formatMs(step_ms)}`}>
          <Quantity value={step_change_ms} why={unknown.step_change_ms} format={(ms) => signed(ms, formatMs)} />
          {Boolean(step_change_ms && uncertainty_ms) && <small> ± {formatMs(uncertainty_ms ?? 0)}</small>}
        </Figure>
        <Figure name="Change in memory" remark="on each rank">
          <Quantity
            value={memory_change_bytes}
            why={unknown.memory_change_bytes}
            format={(bytes) => signed(bytes, formatBytes)}
          />
        </Figure>
      </Figures>
      <Layouts
        layouts={[
          ["Now", observed],
          ["What if", plan.buckets],
        ]}
      />
      {current_timeline && timeline && (
        <StepStrip
          timelines={[
            ["Now", current_timeline],
            ["What if", timeline],
          ]}
          fromBackward
        />
      )}
      <p class="measure">
        <Sentence text={plan.summary} />
      </p>
      <CodeBlock code={plan.code} />
      <Notes notes={[...plan.notes, ...Object.values(unknown)]} />
    </>
  );
}
