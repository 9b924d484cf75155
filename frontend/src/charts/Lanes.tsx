import type { ComponentChildren } from "preact";
import { counted, lines } from "../format";
import { type Domain, linearAxis, scaleOf, TIME_UNITS } from "./axis";
import { type Mark, placeMarks } from "./marks";
import { Ruler, TICK_SPACING_PX } from "./Ruler";
import { Block } from "./StackedBar";
import { fittingLabel, useWidth } from "./useWidth";
import { useZoom } from "./useZoom";
import { ZoomButtons, ZoomSurface } from "./ZoomControls";

export interface Lane {
  name: string;
  /** Shown in place of the name. */
  heading?: ComponentChildren;
  marks: Mark[];
  selected?: boolean;
  /** Leaves a gap above it. */
  startsGroup?: boolean;
}

/** Lanes on one zoomable axis of microseconds. */
export function Lanes({ lanes, domain, legend }: { lanes: Lane[]; domain: Domain; legend: ComponentChildren }) {
  const [ref, width] = useWidth();
  const zoom = useZoom(domain);
  const axis = linearAxis(zoom.domain, TIME_UNITS);
  const x = scaleOf(axis, [0, width]);
  const rowState = (lane: Lane) => ({ "data-selected": lane.selected || undefined, "data-gap": lane.startsGroup });
  return (
    <>
      <div class="lanes">
        <div>
          {lanes.map((lane) => (
            <div key={lane.name} class="lane-name" {...rowState(lane)}>
              {lane.heading ?? lane.name}
            </div>
          ))}
        </div>
        <ZoomSurface zoom={zoom}>
          <div class="tracks" ref={ref}>
            {axis.ticks(width / TICK_SPACING_PX).map(({ value }) => (
              <span key={value} class="gridline" style={{ left: `${x(value)}px` }} />
            ))}
            {lanes.map((lane) => (
              <div key={lane.name} class="lane" role="img" aria-label={`Timeline: ${lane.name}`} {...rowState(lane)}>
                {placeMarks(lane.marks, x, width).map(({ left, right, count, labels, tip, start, end, ...mark }) => (
                  <Block
                    key={`${mark.tone} ${start} ${end}`}
                    {...mark}
                    left={`${left}px`}
                    width={`${right - left}px`}
                    tip={tip && lines(tip, count > 1 && `Drawn with ${counted(count - 1, "other")}: zoom in.`)}
                  >
                    {fittingLabel(labels, right - left)}
                  </Block>
                ))}
              </div>
            ))}
          </div>
          <Ruler axis={axis} />
        </ZoomSurface>
      </div>
      <div class="chart-foot">
        {legend}
        <ZoomButtons zoom={zoom} />
      </div>
    </>
  );
}
