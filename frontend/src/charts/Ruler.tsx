import { type Axis, scaleOf } from "./axis";
import { labelWidth, useWidth } from "./useWidth";

export const TICK_SPACING_PX = 110;

/** Tick labels under bars or lanes of the same width. */
export function Ruler({ axis }: { axis: Axis }) {
  const [ref, width] = useWidth();
  const x = scaleOf(axis, [0, width]);
  const ticks = axis.ticks(width / TICK_SPACING_PX).filter(({ value, label }) => x(value) + labelWidth(label) <= width);
  return (
    <div class="ruler" ref={ref} aria-hidden="true">
      {ticks.map(({ value, label }) => (
        <span key={value} style={{ left: `${x(value)}px` }}>
          {label}
        </span>
      ))}
    </div>
  );
}
