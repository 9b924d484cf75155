import { bisectRight, maxIndex, range } from "d3-array";
import type { Domain } from "../../charts/axis";
import type { Frame } from "../../charts/Plot";
import { formatTime, lines } from "../../format";

const READOUT_PX = 12;

interface Props {
  times: number[];
  levels: number[];
  frame: Frame;
  domain: Domain;
  describe: (point: number) => string;
}

/** Unseen columns, each with a tooltip for the highest point in it. */
export function Readouts({ times, levels, frame, domain: [from, to], describe }: Props) {
  const count = Math.ceil(frame.width / READOUT_PX);
  const timeAt = (column: number) => from + ((to - from) * column) / count;
  return (
    <g>
      {range(count).map((column) => {
        const first = Math.max(0, bisectRight(times, timeAt(column)) - 1);
        const highest = maxIndex(levels.slice(first, bisectRight(times, timeAt(column + 1))));
        return (
          <rect
            key={column}
            class="readout"
            x={frame.x(timeAt(column))}
            width={frame.width / count}
            height={frame.height}
            data-tip={lines(`Around ${formatTime(timeAt(column))}`, highest >= 0 && describe(first + highest))}
          />
        );
      })}
    </g>
  );
}
