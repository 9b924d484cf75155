import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Figure, Figures } from "../../components/Figures";
import { NumberField } from "../../components/fields";
import { Absent, Notes, Sentence } from "../../components/Sentence";
import { Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { formatBytes, formatCount, signed } from "../../format";
import type { BatchFit, BatchRoom, Plan } from "../../report";

export const BATCH_TITLE = "What would fit";

/** `own` is the plan that changes nothing. */
export function BatchCard({ own, room }: { own: Plan; room: BatchRoom | null }) {
  const { place, source } = usePage();
  const answer = useAnswer("plan", source.exported ? {} : { batch: place.batch, views: place.views });
  if (!own.fit) {
    return (
      <Card title={BATCH_TITLE}>
        <Absent reason={own.unknown.max_batch_size ?? "Profile with `profile_memory=True` to see it."} />
      </Card>
    );
  }
  return (
    <Card title={BATCH_TITLE} scope={place.views === "1" ? "with bucket views" : undefined} source="predicted">
      {!source.exported && (
        <div class="form">
          <NumberField
            label="Batch size"
            unit="on each rank"
            parameter="batch"
            placeholder={String(own.fit.own_batch_size)}
          />
        </div>
      )}
      <Awaited answer={answer}>{(plan) => plan.fit && <Outcome plan={plan} fit={plan.fit} room={room} />}</Awaited>
    </Card>
  );
}

function Outcome({ plan, fit, room }: { plan: Plan; fit: BatchFit; room: BatchRoom | null }) {
  const change = fit.peak_bytes - fit.own_peak_bytes;
  const gains = [
    ["With bucket views", room?.samples_from_views],
    ["Without the extra contexts", room?.samples_from_contexts],
  ] as const;
  return (
    <>
      <Figures>
        <Figure name="Peak" remark={change ? signed(change, formatBytes) : `on rank ${fit.rank}`}>
          {formatBytes(fit.peak_bytes)}
        </Figure>
        <Figure name="Largest batch" remark={`now ${formatCount(fit.own_batch_size)}`}>
          <Quantity value={plan.max_batch_size} why={plan.unknown.max_batch_size} format={formatCount} />
        </Figure>
        {room && <Figure name="One more sample">{formatBytes(room.bytes_per_sample)}</Figure>}
        {gains.map(
          ([name, samples]) =>
            typeof samples === "number" &&
            (samples > 0 || plan.max_batch_size !== null) && (
              <Figure key={name} name={name} remark="more samples fit">
                {formatCount(samples)}
              </Figure>
            ),
        )}
      </Figures>
      <p class="measure">
        <Sentence text={fit.summary} />
      </p>
      <Notes notes={[plan.unknown.max_batch_size, ...(fit.batch_size === fit.own_batch_size ? [] : plan.notes)]} />
    </>
  );
}
