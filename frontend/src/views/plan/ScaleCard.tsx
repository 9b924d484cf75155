import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { CodeBlock } from "../../components/Copy";
import { NumberField, Select } from "../../components/fields";
import { Headings, numeric } from "../../components/Headings";
import { Notes, Sentence } from "../../components/Sentence";
import { Qualifier, Quantity } from "../../components/values";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { counted, formatBytesAligned, formatCount, formatMs, formatPace, joined } from "../../format";
import type { Plan, RunReport, Scale } from "../../report";
import { Reset } from "./Controls";
import { rangeOf, ScaleCharts } from "./ScaleCharts";
import { AS_RUN, settingsIn } from "./settings";

export const SCALE_TITLE = "More ranks, or another strategy";

export function ScaleCard({ report }: { report: RunReport }) {
  const { source, place } = usePage();
  // An exported page holds this card for the what-if that it was exported with.
  const settings = settingsIn(source.exported?.initial ?? place);
  const own = String(report.world_size ?? 1);
  const answer = useAnswer("plan", { ranks: own, ...settings });
  const hasOthers = Object.keys(settings).some((key) => !(key in AS_RUN.scale));
  const scope = joined("a model, not a measurement", hasOthers && "with the settings above");
  return (
    <Card title={SCALE_TITLE} scope={scope} source="predicted" controls={!source.exported && <Reset group="scale" />}>
      {!source.exported && <Fields scale={answer.value?.scale} own={own} />}
      <Awaited answer={answer}>
        {(plan) => plan.scale && <Outcome plan={plan} scale={plan.scale} pending={answer.pending} />}
      </Awaited>
    </Card>
  );
}

function Fields({ scale, own }: { scale: Scale | null | undefined; own: string }) {
  const { place, go } = usePage();
  const hint = (value: number | null | undefined) => (value ? String(Number(value.toPrecision(3))) : "");
  return (
    <div class="form">
      <NumberField label="Ranks" unit="" parameter="ranks" placeholder={own} />
      {scale && (scale.curves.length > 1 || place.strategy) && (
        <Select
          label="Strategy"
          value={place.strategy ?? scale.strategy}
          options={scale.curves.map(({ strategy, label }) => [strategy, label])}
          onChange={(strategy) => go({ strategy })}
        />
      )}
      <NumberField label="Ranks per host" unit="" parameter="host_ranks" placeholder={hint(scale?.ranks_per_host)} />
      <NumberField
        label="Within a host"
        unit="Gbit/s"
        parameter="host_link"
        placeholder={hint(scale?.host_link_gbit)}
      />
      <NumberField label="Between hosts" unit="Gbit/s" parameter="network" placeholder={hint(scale?.network_gbit)} />
    </div>
  );
}

function Outcome({ plan, scale, pending }: { plan: Plan; scale: Scale; pending: boolean }) {
  const { step_change_ms: whyNoTime, memory_change_bytes: whyNoMemory } = plan.unknown;
  const answer = [plan.summary, scale.hiding_summary, scale.budget_bytes !== null && scale.fit_summary];
  const notes = [whyNoTime, whyNoMemory, scale.fit_summary, ...plan.notes];
  return (
    <>
      <p class="measure">
        <Sentence text={answer.filter(Boolean).join(" ")} />
      </p>
      <ScaleCharts scale={scale} />
      {scale.curves.length > 1 && <Strategies plan={plan} scale={scale} />}
      <CodeBlock code={plan.code} pending={pending} />
      <Notes notes={notes.filter((note) => !answer.includes(note ?? ""))} />
    </>
  );
}

function Strategies({ plan: { unknown }, scale }: { plan: Plan; scale: Scale }) {
  const hasBudget = scale.budget_bytes !== null;
  const columns = [
    `On ${counted(scale.ranks, "rank")}`,
    numeric("Step", "With its likely range below."),
    numeric("Exposed", "Communication that no compute hides."),
    numeric("Samples/s"),
    numeric("Peak", "On the fullest rank."),
    numeric("State", "Parameters, gradients, buckets and the optimizer's state on the fullest rank."),
    hasBudget && numeric("Fits", "The largest batch that fits."),
  ];
  const rows = scale.curves.flatMap(({ label, points }) =>
    points.filter(({ ranks }) => ranks === scale.ranks).map((point) => ({ label, ...point })),
  );
  const cell = (value: number | null, format: (value: number) => string, why?: string) => (
    <td class="number">
      <Quantity value={value} format={format} why={why} />
    </td>
  );
  return (
    <table>
      <Headings columns={columns} />
      <tbody>
        {rows.map((row) => (
          <tr key={row.label}>
            <th scope="row">{row.label}</th>
            <td class="number">
              <Quantity value={row.step_ms} format={formatMs} why={unknown.step_change_ms} />
              <Qualifier text={rangeOf(row.step_range_ms, formatMs)} />
            </td>
            {cell(row.exposed_ms, formatMs, unknown.step_change_ms)}
            {cell(row.samples_per_s, formatPace, unknown.step_change_ms)}
            {cell(row.peak_bytes, formatBytesAligned, unknown.memory_change_bytes ?? unknown.max_batch_size)}
            {cell(row.state_bytes, formatBytesAligned, unknown.memory_change_bytes)}
            {hasBudget && cell(row.max_batch_size, formatCount, unknown.max_batch_size)}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
