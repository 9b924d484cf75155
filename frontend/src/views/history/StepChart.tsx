import { range } from "d3-array";
import type { ComponentChildren } from "preact";
import { type Axis, type Domain, linearAxis } from "../../charts/axis";
import { type Frame, Plot } from "../../charts/Plot";
import { formatSteps, lines } from "../../format";
import type { History, HistoryMark, HistoryPoint, RunReport } from "../../report";

const HEADROOM = 1.18;
const LABEL_ROW_PX = 13;
const LEAST_WINDOW_PX = 2;

export interface HistoryProps {
  report: RunReport;
  history: History;
}

interface Props extends HistoryProps {
  chart: HistoryMark["chart"];
  title: string;
  highest: number;
  axisOver: (domain: Domain) => Axis;
  height: number;
  describe: (point: HistoryPoint) => string | false | null;
  children: (frame: Frame) => ComponentChildren;
}

/** A figure over the job's steps, with the profiled windows, the findings and the ending marked. */
export function StepChart({ report, history, chart, title, highest, axisOver, height, describe, children }: Props) {
  const { first_step, last_step, stretch_steps, points } = history;
  const steps = linearAxis([first_step, last_step + 1], [[1, ""]]);
  const marks = history.marks
    .filter((mark) => mark.chart === chart)
    .map(({ step, finding }) => ({ step, label: finding }));
  const { status, step: endedAt } = report.ending;
  if (chart === "time" && status !== "unknown") marks.push({ step: endedAt ?? last_step + 1, label: status });

  function draw(frame: Frame) {
    const { x, width } = frame;
    return (
      <>
        {report.windows.map(({ index, first_step: first, last_step: last }) =>
          first === null || last === null ? null : (
            <rect
              key={index}
              class="window"
              x={x(first)}
              width={Math.max(x(last + 1) - x(first), LEAST_WINDOW_PX)}
              height={frame.height}
            />
          ),
        )}
        {children(frame)}
        {marks.map(({ step, label }, row) => {
          const side = x(step) > 0.7 * width ? -1 : 1;
          return (
            <g key={label} class="mark" transform={`translate(${Math.min(x(step), width - 1)} 0)`}>
              <line y2={frame.height} />
              <text x={4 * side} y={(row + 1) * LABEL_ROW_PX - 3} text-anchor={side < 0 ? "end" : "start"}>
                {label}
              </text>
            </g>
          );
        })}
        {points.map((point) => (
          <rect
            key={point.step}
            class="readout"
            x={x(point.step)}
            width={x(stretch_steps) - x(0)}
            height={frame.height}
            data-tip={lines(
              formatSteps(point.step, Math.min(point.step + stretch_steps - 1, last_step)),
              describe(point) || "Not measured",
            )}
          />
        ))}
      </>
    );
  }

  return (
    <Plot x={steps} y={axisOver([0, HEADROOM * highest])} xTitle="Step" yTitle={title} height={height}>
      {draw}
    </Plot>
  );
}

/** Both ends of each stretch, so that a value holds across it. */
export const edgesOf = ({ points, stretch_steps }: History): [number, HistoryPoint][] =>
  points.flatMap((point) => range(2).map((end): [number, HistoryPoint] => [point.step + end * stretch_steps, point]));
