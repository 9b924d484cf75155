import type { ComponentChildren } from "preact";
import { type Axis, type Domain, type Scale, scaleOf } from "./axis";
import { TICK_SPACING_PX } from "./Ruler";
import { useWidth } from "./useWidth";

export const PLOT_MARGINS: Domain = [76, 32];
const TOP_PX = 24;
const BOTTOM_PX = 38;
const ROW_SPACING_PX = 45;
/** Room below the axis for a dot that lies on it. */
const DOT_PX = 6;

export interface Frame {
  x: Scale;
  y: Scale;
  width: number;
  height: number;
}

interface Props {
  x: Axis;
  y: Axis;
  xTitle: string;
  yTitle: string;
  height: number;
  children: (frame: Frame) => ComponentChildren;
}

/** Two axes and their grid. What the children draw is clipped to the frame. */
export function Plot({ x: xAxis, y: yAxis, xTitle, yTitle, height: outerHeight, children }: Props) {
  const [ref, outerWidth] = useWidth();
  const [left, right] = PLOT_MARGINS;
  const width = Math.max(outerWidth - left - right, 1);
  const height = outerHeight - TOP_PX - BOTTOM_PX;
  const [x, y] = [scaleOf(xAxis, [0, width]), scaleOf(yAxis, [height, 0])];
  return (
    <div ref={ref}>
      <svg class="plot" width="100%" height={outerHeight} role="img" aria-label={`${yTitle} by ${xTitle}`}>
        <text x={0} y={11}>
          {yTitle}
        </text>
        <g transform={`translate(${left} ${TOP_PX})`}>
          {yAxis.ticks(height / ROW_SPACING_PX).map(({ value, label }) => (
            <g key={value} transform={`translate(0 ${y(value)})`}>
              <line class={value === 0 ? "baseline" : "grid"} x2={width} />
              <text x={-8} dy="0.32em" text-anchor="end">
                {label}
              </text>
            </g>
          ))}
          {xAxis.ticks(width / TICK_SPACING_PX).map(({ value, label }) => (
            <g key={value} transform={`translate(${x(value)} ${height})`}>
              <line class="baseline" y2={4} />
              <text y={16} text-anchor="middle">
                {label}
              </text>
            </g>
          ))}
          <text x={width / 2} y={height + 33} text-anchor="middle">
            {xTitle}
          </text>
          {/* biome-ignore lint/a11y/noSvgWithoutTitle: it only clips, inside an image that has a label */}
          <svg width={width} height={height + DOT_PX}>
            {children({ x, y, width, height })}
          </svg>
        </g>
      </svg>
    </div>
  );
}
