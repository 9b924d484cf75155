import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { Figure, Figures } from "../../components/Figures";
import { Absent, Notes, Sentence } from "../../components/Sentence";
import { Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import type { Answer } from "../../data/useAnswer";
import { formatBytes, formatCount, formatMs, signed } from "../../format";
import { numberOf } from "../../place";
import type { Bucket, Plan, RunReport } from "../../report";
import { Layouts } from "../buckets/layout";
import { StepStrip } from "../timeline/StepStrip";
import { usesDdp } from "../view";
import { Controls, Reset } from "./Controls";

interface Props {
  report: RunReport;
  /** The plan that changes nothing. */
  own: Plan;
  answer: Answer<Plan>;
}

export function WhatIfCard({ report, own, answer }: Props) {
  return (
    <Card title="What if" source="predicted" controls={<Reset group="buckets" />}>
      <Controls own={own} ownCap={own.current.bucket_cap_mb ?? (usesDdp(report) ? null : "default")} />
      <Awaited answer={answer}>
        {(plan) =>
          plan.buckets.length > 0 ? (
            <Outcome plan={plan} observed={report.buckets.observed} pending={answer.pending} />
          ) : (
            <Absent reason="The chosen strategy has no buckets, so these settings do not apply to it." />
          )
        }
      </Awaited>
    </Card>
  );
}

function Outcome({ plan, observed, pending }: { plan: Plan; observed: Bucket[]; pending: boolean }) {
  const cap = numberOf(usePage().place.cap);
  // The curve has the main figures for each stop of the slider, so they need not wait for the server.
  const ahead = plan.curve.find(({ bucket_cap_mb }) => pending && bucket_cap_mb === cap);
  const { step_change_ms, uncertainty_ms } = ahead ?? plan;
  const { step_ms, memory_change_bytes, current_timeline, timeline, unknown } = plan;
  const { max_batch_size: _shownWithTheBatch, ...reasons } = unknown;
  return (
    <>
      <Figures>
        <Figure name="All-reduces per step" remark={observed.length > 0 && `now ${formatCount(observed.length)}`}>
          {formatCount(ahead?.bucket_count ?? plan.buckets.length)}
        </Figure>
        <Figure name="Change in step time" remark={step_ms !== null && `now ${formatMs(step_ms)}`}>
          <Quantity
            value={step_change_ms}
            why={unknown.step_change_ms}
            format={(ms) => (ms ? signed(ms, formatMs) : "none")}
          />
          {Boolean(step_change_ms && uncertainty_ms) && <small> ± {formatMs(uncertainty_ms ?? 0)}</small>}
        </Figure>
        <Figure name="Change in memory" remark="on each rank">
          <Quantity
            value={memory_change_bytes}
            why={unknown.memory_change_bytes}
            format={(bytes) => (bytes ? signed(bytes, formatBytes) : "none")}
          />
        </Figure>
      </Figures>
      <p class="measure">
        <Sentence text={plan.summary} />
      </p>
      <h3>Layout</h3>
      <Layouts
        layouts={[
          ["Now", observed],
          ["What if", plan.buckets],
        ]}
      />
      {current_timeline && timeline && <h3>Backward pass, replayed</h3>}
      {current_timeline && timeline && (
        <StepStrip
          timelines={[
            ["Now", current_timeline],
            ["What if", timeline],
          ]}
          fromBackward
        />
      )}
      <CodeBlock code={plan.code} pending={pending} />
      <Notes notes={[...plan.notes, ...Object.values(reasons)]} />
    </>
  );
}
