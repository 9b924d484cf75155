import { extent, max } from "d3-array";
import { line } from "d3-shape";
import { useState } from "preact/hooks";
import { BYTE_UNITS, linearAxis, log2Axis, RATE_UNITS } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { type Frame, Plot } from "../../charts/Plot";
import { Card } from "../../components/Card";
import { Figure, Figures } from "../../components/Figures";
import { Choice, NumberField, type Option, Select } from "../../components/fields";
import { Absent, Sentence } from "../../components/Sentence";
import { Rate, Time } from "../../components/values";
import { usePage } from "../../data/page";
import { counted, formatPercent, formatRate, formatSize, formatTime, joined, lines } from "../../format";
import type { Bandwidth, Communication, SizePoint } from "../../report";

const HEADROOM = 1.12;
const MEASURES = { busbw_bytes_per_s: "Bus bandwidth", algbw_bytes_per_s: "Algorithm bandwidth" };
type Measure = keyof typeof MEASURES;

const nameOf = ({ name, group_size, within_host }: Bandwidth) =>
  joined(name, group_size !== null && counted(group_size, "rank"), within_host && "within a host");

export function BandwidthCard({ communication }: { communication: Communication }) {
  const { source } = usePage();
  const [position, setPosition] = useState("0");
  const [measure, setMeasure] = useState<Measure>("busbw_bytes_per_s");
  const all = communication.bandwidth;
  const shown = all[Number(position)] ?? all[0];
  if (!shown) {
    return (
      <Card title="Bandwidth by message size">
        <Absent
          reason={
            communication.unknown.bandwidth ?? "No call has both a size and a time. Profile with `record_shapes=True`."
          }
        />
      </Card>
    );
  }
  const operations = all.map((each, index): Option => [String(index), nameOf(each)]);
  const controls = (
    <>
      {all.length > 1 && <Select label="Operation" value={position} options={operations} onChange={setPosition} />}
      <Choice
        label="Measure"
        value={measure}
        options={Object.entries(MEASURES)}
        onChange={(key) => setMeasure(key as Measure)}
      />
    </>
  );
  const { fit, lower_bound, yardstick_pct } = shown;
  return (
    <Card
      title="Bandwidth by message size"
      scope={all.length === 1 ? nameOf(shown) : undefined}
      source="measured"
      controls={controls}
    >
      {shown !== all[0] && (
        <p>
          <Sentence text={[shown.summary, ...shown.notes].join(" ")} />
        </p>
      )}
      <div class="with-side">
        <BandwidthChart bandwidth={shown} measure={measure} />
        <div class="side">
          {fit && (
            <Figures>
              <Figure name="Fitted rate" remark={MEASURES[measure].toLowerCase()}>
                <Rate value={fit[measure]} lowerBound={lower_bound} />
              </Figure>
              <Figure name="Fitted latency" remark="per call">
                <Time value={fit.latency_us} why="The message sizes are too alike to tell latency from rate." />
              </Figure>
              {yardstick_pct !== null && (
                <Figure name="Share of the link's speed" remark="each call against its own size">
                  {lower_bound && "≥ "}
                  {formatPercent(yardstick_pct)}
                </Figure>
              )}
            </Figures>
          )}
          {!source.exported && <NumberField label="The link's nominal speed" unit="Gbit/s" parameter="link_gbit" />}
        </div>
      </div>
    </Card>
  );
}

function pointTip(point: SizePoint): string {
  return lines(
    formatSize(point.size_bytes),
    `${counted(point.calls, point.warmup ? "warm-up call" : "call")}, median ${formatTime(point.time_us)}`,
    `Bus ${formatRate(point.busbw_bytes_per_s)}, algorithm ${formatRate(point.algbw_bytes_per_s)}`,
    point.expected_busbw_bytes_per_s !== null &&
      `The yardstick at this size: ${formatRate(point.expected_busbw_bytes_per_s)}`,
  );
}

function BandwidthChart({
  bandwidth: { points, fit, yardstick },
  measure,
}: {
  bandwidth: Bandwidth;
  measure: Measure;
}) {
  const sized = points.filter(({ size_bytes }) => size_bytes > 0);
  const [smallest = 1, largest = 1] = extent(sized, ({ size_bytes }) => size_bytes);
  const sizes = log2Axis([smallest, largest], BYTE_UNITS);
  const reference = yardstick?.points.filter(({ size_bytes }) => size_bytes > 0) ?? [];
  const nearby = reference.filter(({ size_bytes }) => size_bytes <= 2 * sizes.domain[1]);
  const top = max([...sized, ...nearby], (point) => point[measure]) ?? 1;
  const path = (through: SizePoint[], { x, y }: Frame) =>
    line<SizePoint>(
      ({ size_bytes }) => x(size_bytes),
      (point) => y(point[measure]),
    )(through) ?? "";
  return (
    <div>
      <Plot
        x={sizes}
        y={linearAxis([0, top * HEADROOM], RATE_UNITS)}
        xTitle="Message size"
        yTitle={MEASURES[measure]}
        height={250}
      >
        {(frame) => (
          <>
            <path class="reference" d={path(reference, frame)} />
            <path class="stroke faint" data-tone="transfer" d={path(fit?.curve ?? [], frame)} />
            {sized.map((point) => (
              <circle
                key={`${point.size_bytes} ${point.warmup}`}
                class={point.warmup ? "ring" : "dot"}
                data-tone="transfer"
                data-tip={pointTip(point)}
                cx={frame.x(point.size_bytes)}
                cy={frame.y(point[measure])}
                r={4.5}
              />
            ))}
          </>
        )}
      </Plot>
      <Legend
        items={[
          {
            label: "median of the calls of one size",
            tone: "transfer",
            shape: "dot",
            tip: "Transfer only: waiting for other ranks is left out.",
          },
          sized.some(({ warmup }) => warmup) && {
            label: "warm-up",
            tone: "transfer",
            shape: "ring",
            tip: "First calls, which also set up connections. The fit leaves them out.",
          },
          fit && fit.curve.length > 1
            ? { label: "fit", tone: "transfer", shape: "line", tip: "time = latency + size / rate" }
            : null,
          yardstick && { label: yardstick.label, shape: "dashes" },
        ]}
      />
    </div>
  );
}
