import { max } from "d3-array";
import { area, line } from "d3-shape";
import type { Axis, Domain } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import type { Frame } from "../../charts/Plot";
import { Card } from "../../components/Card";
import { lines } from "../../format";
import type { HistoryMark, HistoryPoint, Range } from "../../report";
import { type HistoryProps, StepChart } from "./StepChart";

export interface Curve {
  chart: HistoryMark["chart"];
  title: string;
  scope: string;
  axis: string;
  axisOver: (domain: Domain) => Axis;
  tone: string;
  rangeOf: (point: HistoryPoint) => Range | null;
  format: (value: number) => string;
  /** One more line of the tooltip. */
  remark?: (point: HistoryPoint) => string | false;
  /** A dashed line above the range, with its name. */
  ceiling?: [string, (point: HistoryPoint) => number | null];
}

/** A figure that each rank has, from the least to the greatest. */
export function RangeCard({ report, history, curve }: HistoryProps & { curve: Curve }) {
  const { chart, title, scope, axis, axisOver, tone, rangeOf, format, remark, ceiling } = curve;
  const known = history.points.filter(rangeOf);
  const highest = max(known, (point) => ceiling?.[1](point) ?? rangeOf(point)?.high);
  if (!highest) return null;

  function describe(point: HistoryPoint) {
    const range = rangeOf(point);
    const top = ceiling?.[1](point);
    const span = range && [...new Set([range.low, range.high].map(format))].join(" to ");
    return span && lines(span, remark?.(point), Boolean(top) && `${ceiling?.[0]}: ${format(top ?? 0)}`);
  }

  function draw({ x, y }: Frame) {
    const across = ({ step }: HistoryPoint) => x(step + history.stretch_steps / 2);
    const low = (point: HistoryPoint) => y(rangeOf(point)?.low ?? 0);
    const high = (point: HistoryPoint) => y(rangeOf(point)?.high ?? 0);
    return (
      <>
        <path class="band" data-tone={tone} d={area(across, low, high)(known) ?? ""} />
        <path class="stroke faint" data-tone={tone} d={line(across, low)(known) ?? ""} />
        <path class="stroke" data-tone={tone} d={line(across, high)(known) ?? ""} />
        {ceiling && <path class="reference" d={line(across, (point) => y(ceiling[1](point) ?? 0))(known) ?? ""} />}
      </>
    );
  }

  return (
    <Card title={title} scope={scope} source="recorded">
      <StepChart {...{ report, history, chart, highest, axisOver, describe }} title={axis} height={180}>
        {draw}
      </StepChart>
      <Legend
        items={[
          history.rank_count > 1 && { label: "from the least to the greatest of the ranks", tone, shape: "band" },
          ceiling && { label: ceiling[0], shape: "dashes" },
        ]}
      />
    </Card>
  );
}
