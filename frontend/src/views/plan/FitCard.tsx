import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { Figure, Figures } from "../../components/Figures";
import { NumberField } from "../../components/fields";
import { Absent, Notes, Sentence } from "../../components/Sentence";
import { Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import type { Answer } from "../../data/useAnswer";
import { formatBytes, formatCount, formatMs, signed } from "../../format";
import type { Plan, WhatIf } from "../../report";
import { Reset, Switch } from "./Controls";
import { AS_RUN } from "./settings";

export const FIT_TITLE = "Another batch, length or precision";

/** `own` is the plan that changes nothing. */
export function FitCard({ own, answer }: { own: Plan; answer: Answer<Plan> }) {
  const { source } = usePage();
  if (own.current.batch_size === null) {
    return (
      <Card title={FIT_TITLE}>
        <Absent reason={own.unknown.max_batch_size ?? "Profile with `record_shapes=True` to see it."} />
      </Card>
    );
  }
  return (
    <Card title={FIT_TITLE} source="predicted" controls={!source.exported && <Reset group="job" />}>
      {!source.exported && <Fields own={own.current} hasPeak={own.fit !== null} />}
      <Awaited answer={answer}>{(plan) => <Outcome plan={plan} pending={answer.pending} />}</Awaited>
    </Card>
  );
}

function Fields({ own, hasPeak }: { own: WhatIf; hasPeak: boolean }) {
  const hasViews = usePage().place.views === "1" || own.bucket_views;
  return (
    <div class="form">
      <NumberField label="Batch size" unit="on each rank" parameter="batch" placeholder={String(own.batch_size)} />
      {own.accumulation !== null && (
        <NumberField label="Passes" unit="in each step" parameter="passes" placeholder={String(own.accumulation)} />
      )}
      {own.length !== null && (
        <NumberField label="Length" unit="of a sequence" parameter="length" placeholder={String(own.length)} />
      )}
      {hasPeak && <NumberField label="GPU memory" unit="GiB" parameter="memory" placeholder="as run" />}
      {hasPeak && (
        <div class="switches">
          {own.checkpointing !== null && <Switch label="Checkpointing" name="checkpointing" own={own.checkpointing} />}
          {own.autocast !== null && <Switch label="Autocast" name="autocast" own={own.autocast} />}
          <Switch label="Expandable segments" name="expandable" own={own.expandable_segments} />
          {hasViews && <Switch label="zero_grad keeps the gradients" name="keep" own={own.keep_gradients} />}
        </div>
      )}
    </div>
  );
}

function Outcome({ plan, pending }: { plan: Plan; pending: boolean }) {
  const { place } = usePage();
  const { fit, unknown, step_ms } = plan;
  const isChanged = Object.keys(AS_RUN.job).some((key) => key in place);
  const change = fit && fit.peak_bytes - fit.own_peak_bytes;
  const answer = [isChanged && plan.summary, fit?.summary];
  const reasons = [isChanged && unknown.step_change_ms, unknown.max_batch_size];
  const notes = [...reasons, ...(isChanged ? plan.notes : [])].filter((note) => note && !answer.includes(note));
  return (
    <>
      <Figures>
        <Figure name="Peak" remark={change ? signed(change, formatBytes) : fit !== null && `on rank ${fit.rank}`}>
          <Quantity
            value={fit?.peak_bytes ?? null}
            why={unknown.memory_change_bytes ?? unknown.max_batch_size}
            format={formatBytes}
          />
        </Figure>
        {fit?.room_bytes && (
          <Figure name="Reserved" remark={`of ${formatBytes(fit.room_bytes)}`}>
            {fit.reserved_bytes === null ? "does not fit" : formatBytes(fit.reserved_bytes)}
          </Figure>
        )}
        <Figure name="Largest batch" remark={`now ${formatCount(plan.current.batch_size ?? 0)}`}>
          <Quantity value={plan.max_batch_size} why={unknown.max_batch_size} format={formatCount} />
        </Figure>
        {fit?.bytes_per_sample ? <Figure name="One more sample">{formatBytes(fit.bytes_per_sample)}</Figure> : null}
        {isChanged && (
          <Figure name="Change in step time" remark={step_ms !== null && `now ${formatMs(step_ms)}`}>
            <Quantity
              value={plan.step_change_ms}
              why={unknown.step_change_ms}
              format={(ms) => (ms ? signed(ms, formatMs) : "none")}
            />
          </Figure>
        )}
      </Figures>
      <p class="measure">
        <Sentence text={answer.filter(Boolean).join(" ")} />
      </p>
      {isChanged && <CodeBlock code={plan.code} pending={pending} />}
      <Notes notes={notes.map(String)} />
    </>
  );
}
