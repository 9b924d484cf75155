import { sum } from "d3-array";
import { area, curveStepAfter } from "d3-shape";
import { BYTE_UNITS, linearAxis, TIME_UNITS } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { type Frame, PLOT_MARGINS, Plot } from "../../charts/Plot";
import { labelWidth } from "../../charts/useWidth";
import { useZoom } from "../../charts/useZoom";
import { ZoomButtons, ZoomSurface } from "../../charts/ZoomControls";
import { Awaited } from "../../components/Awaited";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { formatBytes, formatTime, lines } from "../../format";
import { toneLabel } from "../../palette";
import type { PeakStep, RankReport } from "../../report";
import { rankParam } from "../view";
import { sentWords } from "./phaseNames";
import { Readouts } from "./Readouts";

/** Room above the peak for its label, the phases and the buckets. */
const HEADROOM = 1.4;
const PHASE_PX = 14;
const BUCKET_PX = [19, 29] as const;

export function PeakStepChart({ rank }: { rank: RankReport }) {
  const curve = useAnswer("memory_curve", { rank: rankParam(usePage().place, rank) });
  return (
    <>
      <h3 class="section">The step with the peak, on rank {rank.rank}</h3>
      <Awaited answer={curve}>
        {({ peak_step, sent_noun }) => peak_step && <Stacked step={peak_step} noun={sent_noun} />}
      </Awaited>
    </>
  );
}

function Stacked({ step, noun }: { step: PeakStep; noun: string }) {
  const { time_us, layers, marks } = step;
  const zoom = useZoom([0, time_us.at(-1) || 1]);
  const below = (layer: number, point: number) => sum(layers.slice(0, layer), ({ bytes }) => bytes[point]);
  const totals = time_us.map((_, point) => below(layers.length, point));
  const shape = (layer: number, { x, y }: Frame) =>
    area<number>(
      (time) => x(time),
      (_, point) => y(below(layer, point)),
      (_, point) => y(below(layer + 1, point)),
    ).curve(curveStepAfter)(time_us) ?? "";
  const describe = (point: number) =>
    lines(
      `In all: ${formatBytes(totals[point] ?? 0)}`,
      ...layers
        .toReversed()
        .map(({ category, bytes }) => (bytes[point] ? `${toneLabel(category)}: ${formatBytes(bytes[point])}` : null)),
    );
  return (
    <>
      <ZoomSurface zoom={zoom} margins={PLOT_MARGINS}>
        <Plot
          x={linearAxis(zoom.domain, TIME_UNITS)}
          y={linearAxis([0, step.peak_bytes * HEADROOM], BYTE_UNITS)}
          xTitle="Host time in the step"
          yTitle="Memory"
          height={300}
        >
          {(frame) => (
            <>
              {layers.map(({ category }, layer) => (
                <path key={category} class="area" data-tone={category} d={shape(layer, frame)} />
              ))}
              <Readouts times={time_us} levels={totals} frame={frame} domain={zoom.domain} describe={describe} />
              <Overlay noun={noun} step={step} frame={frame} />
            </>
          )}
        </Plot>
      </ZoomSurface>
      <div class="chart-foot">
        <Legend
          items={[
            { label: "peak", tone: "rebuild", shape: "dot" },
            marks.some(({ kind }) => kind === "bucket") && { label: sentWords(noun), tone: "buckets", shape: "tick" },
          ]}
        />
        <ZoomButtons zoom={zoom} />
      </div>
    </>
  );
}

function Overlay({ step, noun, frame: { x, y, width } }: { step: PeakStep; noun: string; frame: Frame }) {
  const label = `peak ${formatBytes(step.peak_bytes)}`;
  const [peakX, peakY] = [x(step.peak_time_us), y(step.peak_bytes)];
  const half = labelWidth(label) / 2;
  return (
    <g>
      {step.phases.map(({ kind, start_us, end_us }) => {
        const [from, to] = [Math.max(x(start_us), 0), Math.min(x(end_us), width)];
        return (
          from < to && (
            <g key={start_us} data-tip={`${kind}: ${formatTime(end_us - start_us)}`}>
              <path class="reference solid" d={`M${from + 1} ${PHASE_PX + 3}v-3H${to - 1}v3`} />
              {labelWidth(kind) < to - from && (
                <text x={(from + to) / 2} y={10} text-anchor="middle">
                  {kind}
                </text>
              )}
            </g>
          )
        );
      })}
      {step.marks.map(({ kind, time_us, number }) => (
        <path
          key={`${kind} ${time_us}`}
          class="stroke"
          data-tone={kind === "bucket" ? "buckets" : kind}
          data-tip={`${kind === "bucket" ? sentWords(noun, number) : kind} at ${formatTime(time_us)}`}
          d={`M${x(time_us)} ${BUCKET_PX[0]}V${BUCKET_PX[1]}`}
        />
      ))}
      {peakX >= 0 && peakX <= width && (
        <>
          <circle class="dot" data-tone="rebuild" cx={peakX} cy={peakY} r={4.5} />
          <text x={Math.min(Math.max(peakX, half), width - half)} y={peakY - 9} text-anchor="middle">
            {label}
          </text>
        </>
      )}
    </g>
  );
}
