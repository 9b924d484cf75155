import { groups } from "d3-array";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Absent, Notes } from "../../components/Sentence";
import { Bytes, Quantity } from "../../components/values";
import { FORMAT_BY_UNIT, formatExactBytes, formatPercent, signed } from "../../format";
import type { MetricChange } from "../../report";

const VERDICTS: Record<MetricChange["verdict"], [text: string, style: string]> = {
  better: ["better", "good"],
  worse: ["worse", "bad"],
  changed: ["changed", ""],
  same: ["same", "muted"],
  within_noise: ["within noise", "muted"],
  unknown: ["unknown", "muted"],
};
/** A part that grew from next to nothing has no telling percentage. */
const MOST_PERCENT = 1000;
const COLUMNS = [
  "Measure",
  numeric("Base"),
  numeric("This run"),
  numeric("Change"),
  numeric("Noise", "The change that step-to-step variation alone could explain."),
  "Verdict",
];

/** Each note once, after the measures that it is about. */
function notesOf(metrics: MetricChange[]): string[] {
  const noted = metrics.filter(({ note, verdict }) => note && verdict !== "unknown");
  return groups(noted, ({ note }) => note).map(([note, own]) => `${own.map(({ label }) => label).join("; ")}: ${note}`);
}

export function MetricsCard({ title, metrics }: { title: string; metrics: MetricChange[] }) {
  if (metrics.length === 0) {
    return (
      <Card title={title}>
        <Absent reason="No figure moved by enough to matter." />
      </Card>
    );
  }
  return (
    <Card title={title}>
      <table class="ruled">
        <Headings columns={COLUMNS} />
        <tbody>
          {metrics.map((metric) => (
            <MetricRow key={metric.id} metric={metric} />
          ))}
        </tbody>
      </table>
      <Notes notes={notesOf(metrics)} />
    </Card>
  );
}

function MetricRow({
  metric: { label, unit, base, run, change, change_pct, noise, verdict, note },
}: {
  metric: MetricChange;
}) {
  const format = FORMAT_BY_UNIT[unit];
  const formatChange = unit === "pct" ? (points: number) => format(points).replace("%", " points") : format;
  const [text, style] = VERDICTS[verdict];
  return (
    <tr>
      <th scope="row">{label}</th>
      {Object.entries({ base, run }).map(([side, value]) => (
        <td key={side} class="number">
          {unit === "bytes" ? (
            <Bytes value={value} why={note} />
          ) : (
            <Quantity value={value} why={note} format={format} />
          )}
        </td>
      ))}
      <td class="number" data-tip={change && unit === "bytes" ? signed(change, formatExactBytes) : undefined}>
        {change ? signed(change, formatChange) : "–"}
        {Boolean(change_pct) && Math.abs(change_pct ?? 0) < MOST_PERCENT && (
          <span class="muted"> ({signed(change_pct ?? 0, formatPercent)})</span>
        )}
      </td>
      <td class="number muted">{noise ? `± ${formatChange(noise)}` : "–"}</td>
      <td class={style} data-tip={note}>
        {text}
      </td>
    </tr>
  );
}
