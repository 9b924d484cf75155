import { max, min } from "d3-array";
import { area, line } from "d3-shape";
import {
  type Axis,
  BYTE_UNITS,
  decadeAxis,
  linearAxis,
  log2Axis,
  logAxisAt,
  TIME_UNITS,
  type Units,
} from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { type Frame, Plot } from "../../charts/Plot";
import { usePage } from "../../data/page";
import { counted, formatBytes, formatMs, formatPace, lines } from "../../format";
import type { Scale, ScaleCurve, ScalePoint } from "../../report";

const HEADROOM = 1.08;
/** Beyond this ratio the highest curve would flatten the others. */
const LINEAR_RATIO = 12;
const COUNT_UNITS: Units = [[1, ""]];

interface Measure {
  title: string;
  value: (point: ScalePoint) => number | null;
  range?: (point: ScalePoint) => number[] | null;
  units: Units;
  /** Drawn as a level line. */
  limit?: number | null;
}

export const rangeOf = (ends: number[] | null, format: (value: number) => string): string =>
  ends && ends[0] !== ends[1] ? ends.map(format).join(" to ") : "";

function tipOf({ label }: ScaleCurve, point: ScalePoint): string {
  const range = rangeOf(point.step_range_ms, formatMs);
  return lines(
    `${label} on ${counted(point.ranks, "rank")}`,
    point.step_ms !== null && `Step ${formatMs(point.step_ms)}${range && ` (${range})`}`,
    point.exposed_ms !== null && `Exposed communication ${formatMs(point.exposed_ms)}`,
    point.samples_per_s !== null && `${formatPace(point.samples_per_s)} samples a second`,
    point.peak_bytes !== null && `Peak ${formatBytes(point.peak_bytes)}`,
  );
}

/** Step time, samples a second and memory by rank count. The chosen strategy has its range drawn around it. */
export function ScaleCharts({ scale }: { scale: Scale }) {
  const points = scale.curves.flatMap((curve) => curve.points);
  const hasPeak = points.some(({ peak_bytes }) => peak_bytes !== null);
  const measures: Measure[] = [
    {
      title: "Step time",
      value: ({ step_ms }) => step_ms && 1e3 * step_ms,
      range: ({ step_range_ms }) => step_range_ms?.map((ms) => 1e3 * ms) ?? null,
      units: TIME_UNITS,
    },
    {
      title: "Samples a second",
      value: ({ samples_per_s }) => samples_per_s,
      range: ({ samples_range_per_s }) => samples_range_per_s,
      units: COUNT_UNITS,
    },
    hasPeak
      ? { title: "Peak memory", value: ({ peak_bytes }) => peak_bytes, units: BYTE_UNITS, limit: scale.budget_bytes }
      : { title: "Model state, without activations", value: ({ state_bytes }) => state_bytes, units: BYTE_UNITS },
  ];
  const drawn = measures.filter(({ value }) => scale.curves.some((curve) => curve.points.filter(value).length > 1));
  if (drawn.length === 0) return null;
  const isTimed = drawn[0] === measures[0];
  const exposes = scale.curves.some(({ exposed_from_ranks }) => exposed_from_ranks !== null);
  return (
    <>
      <div class="columns small-charts">
        {drawn.map((measure) => (
          <Chart key={measure.title} scale={scale} measure={measure} />
        ))}
      </div>
      <Legend
        items={[
          ...scale.curves.map(({ label }, at) => ({ label, tone: `strategy-${at}`, shape: "line" as const })),
          isTimed && { label: "likely range", tone: toneOf(scale, scale.strategy), shape: "band" },
          isTimed && exposes && { label: "communication stops hiding", tone: "queued", shape: "ring" },
          { label: hasPeak && scale.budget_bytes ? "chosen ranks; room on the GPU" : "chosen ranks", shape: "dashes" },
        ]}
      />
    </>
  );
}

const toneOf = ({ curves }: Scale, name: string) => `strategy-${curves.findIndex(({ strategy }) => strategy === name)}`;

function valueAxis(values: number[], units: Units): Axis {
  const [low, high] = [min(values) ?? 1, max(values) ?? 1];
  if (high <= LINEAR_RATIO * low) return linearAxis([0, HEADROOM * high], units);
  return units === BYTE_UNITS ? log2Axis([low, high], units) : decadeAxis([low, high], units);
}

function Chart({ scale, measure: { title, value, range, units, limit } }: { scale: Scale; measure: Measure }) {
  const { go, source } = usePage();
  const curves = scale.curves.map((curve) => ({ ...curve, points: curve.points.filter(value) }));
  const banded = curves.find(({ strategy }) => strategy === scale.strategy)?.points.filter((point) => range?.(point));
  const values = curves.flatMap(({ points }) => points.map((point) => value(point) ?? 0));
  const ranks = scale.curves[0]?.points.map((point) => point.ranks) ?? [];
  const extremes = [...values, ...(banded ?? []).flatMap((point) => range?.(point) ?? []), ...(limit ? [limit] : [])];

  function draw({ x, y, width, height }: Frame) {
    const across = (point: ScalePoint) => x(point.ranks);
    const up = (point: ScalePoint) => y(value(point) ?? 0);
    const edge = (end: number) => (point: ScalePoint) => y(range?.(point)?.[end] ?? 0);
    return (
      <>
        <path
          class="band"
          data-tone={toneOf(scale, scale.strategy)}
          d={area(across, edge(0), edge(1))(banded ?? []) ?? ""}
        />
        <line class="reference" transform={`translate(${x(scale.ranks)} 0)`} y2={height} />
        {limit ? <line class="reference" transform={`translate(0 ${y(limit)})`} x2={width} /> : null}
        {curves.map((curve) => (
          <g key={curve.strategy} data-tone={toneOf(scale, curve.strategy)}>
            <path class="stroke" d={line(across, up)(curve.points) ?? ""} />
            {curve.points.map((point) => {
              const isMarked = Boolean(range) && point.ranks === curve.exposed_from_ranks;
              return (
                // biome-ignore lint/a11y/noStaticElementInteractions: the fields do the same by keyboard
                <circle
                  key={point.ranks}
                  class={isMarked ? "ring" : "dot"}
                  cx={across(point)}
                  cy={up(point)}
                  r={isMarked ? 5 : 3.5}
                  data-tip={tipOf(curve, point)}
                  data-selectable={!source.exported || undefined}
                  onClick={() =>
                    source.exported ||
                    go({ ranks: String(point.ranks), strategy: curves.length > 1 ? curve.strategy : "" })
                  }
                />
              );
            })}
          </g>
        ))}
      </>
    );
  }

  return (
    <Plot
      x={logAxisAt(ranks.filter((count, at) => Number.isInteger(Math.log2(count) / 2) || at === ranks.length - 1))}
      y={valueAxis(extremes, units)}
      xTitle="Ranks"
      yTitle={title}
      height={240}
    >
      {draw}
    </Plot>
  );
}
