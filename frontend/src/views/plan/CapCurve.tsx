import { extent, max } from "d3-array";
import { area, line } from "d3-shape";
import { linearAxis, logAxisAt, TIME_UNITS } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { type Frame, Plot } from "../../charts/Plot";
import { usePage } from "../../data/page";
import { counted, formatCount, formatMs, formatNumber, lines, signed } from "../../format";
import type { CapPoint, Plan } from "../../report";

const MARGIN_SHARE = 0.15;
const COUNT_LABEL_PX = 32;

const changeUs = (point: CapPoint, uncertainties = 0) =>
  1e3 * ((point.step_change_ms ?? 0) + uncertainties * (point.uncertainty_ms ?? 0));

function tipOf({ bucket_cap_mb, bucket_count, step_change_ms, uncertainty_ms }: CapPoint): string {
  return lines(
    `Cap ${formatNumber(bucket_cap_mb)} MiB: ${counted(bucket_count, "bucket")}`,
    step_change_ms !== null && `Step time ${signed(step_change_ms, formatMs)} ± ${formatMs(uncertainty_ms ?? 0)}`,
  );
}

/** The change in step time over caps. Where no time can be predicted, the number of buckets. */
export function CapCurve({ plan }: { plan: Plan }) {
  const { go } = usePage();
  const timed = plan.curve.filter(({ step_change_ms }) => step_change_ms !== null);
  const isTimed = timed.length > 0;
  const points = isTimed ? timed : plan.curve;

  const [low = 0, high = 0] = extent([0, ...timed.flatMap((point) => [changeUs(point, -1), changeUs(point, 1)])]);
  const margin = MARGIN_SHARE * (high - low || 1e3);
  const values = isTimed
    ? linearAxis([low - margin, high + margin], TIME_UNITS)
    : linearAxis(
        [0, (1 + MARGIN_SHARE) * Math.max(4, max(points, ({ bucket_count }) => bucket_count) ?? 0)],
        [[1, ""]],
      );
  const cap = plan.what_if.bucket_cap_mb ?? plan.current.bucket_cap_mb;
  const caps = logAxisAt(points.map(({ bucket_cap_mb }) => bucket_cap_mb));
  // Passing no cap is not on the curve: it closes the first bucket earlier than passing 25 does.
  const chosen = typeof cap === "number" && cap > caps.domain[0] && cap < caps.domain[1] ? cap : null;

  function draw({ x, y, height }: Frame) {
    const across = ({ bucket_cap_mb }: CapPoint) => x(bucket_cap_mb);
    const up = (point: CapPoint) => y(isTimed ? changeUs(point) : point.bucket_count);
    const band = area(
      across,
      (point) => y(changeUs(point, -1)),
      (point) => y(changeUs(point, 1)),
    );
    let labelsFreeFrom = 0;
    return (
      <>
        <path class="band" data-tone="transfer" d={band(timed) ?? ""} />
        <path class="stroke" data-tone="transfer" d={line(across, up)(points) ?? ""} />
        {chosen !== null && <line class="reference" transform={`translate(${x(chosen)} 0)`} y2={height} />}
        {points.map((point) => {
          const hasRoom = across(point) >= labelsFreeFrom;
          if (hasRoom) labelsFreeFrom = across(point) + COUNT_LABEL_PX;
          return (
            <g key={point.bucket_cap_mb} transform={`translate(${across(point)} ${up(point)})`}>
              {/* biome-ignore lint/a11y/noStaticElementInteractions: the slider does the same by keyboard */}
              <circle
                class="dot"
                r={4.5}
                data-tone="transfer"
                data-tip={tipOf(point)}
                data-selectable
                onClick={() => go({ cap: String(point.bucket_cap_mb) })}
              />
              {hasRoom && (
                <text y={-9} text-anchor="middle">
                  {formatCount(point.bucket_count)}
                </text>
              )}
            </g>
          );
        })}
      </>
    );
  }

  return (
    <>
      <Plot
        x={caps}
        y={values}
        xTitle="Bucket cap (MiB)"
        yTitle={isTimed ? "Change in step time (lower is faster)" : "Buckets"}
        height={240}
      >
        {draw}
      </Plot>
      <Legend
        items={[
          { label: "a cap, with its number of buckets", tone: "transfer", shape: "dot" },
          isTimed && { label: "uncertainty", tone: "transfer", shape: "band" },
          chosen !== null && { label: "the cap chosen above", shape: "dashes" },
        ]}
      />
    </>
  );
}
