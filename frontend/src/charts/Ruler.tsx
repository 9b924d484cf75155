import { type Axis, scaleOf } from "./axis";
import { labelWidth, useWidth } from "./useWidth";

export const TICK_SPACING_PX = 110;

/** Tick labels under bars or lanes of the same width. */
export function Ruler({ axis }: { axis: Axis }) {
  const [ref, width] = useWidth();
  const x = scaleOf(axis, [0, width]);
  return (
    <div class="ruler" ref={ref} aria-hidden="true">
      {axis.ticks(width / TICK_SPACING_PX).map(({ value, label }) => (
        <span key={value} style={{ left: `${x(value)}px` }}>
          {x(value) + labelWidth(label) <= width && label}
        </span>
      ))}
    </div>
  );
}
