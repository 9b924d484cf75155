import { max } from "d3-array";
import { area, curveStepAfter } from "d3-shape";
import { BYTE_UNITS, linearAxis, TIME_UNITS } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { type Frame, PLOT_MARGINS, Plot } from "../../charts/Plot";
import { labelWidth } from "../../charts/useWidth";
import { useZoom } from "../../charts/useZoom";
import { ZoomButtons, ZoomSurface } from "../../charts/ZoomControls";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Absent, Notes } from "../../components/Sentence";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { formatBytes, formatSize, formatTime, joined, lines } from "../../format";
import type { MemoryCurve, MemoryMark } from "../../report";
import { rankParam, type ViewProps } from "../view";
import { sentWords } from "./phaseNames";
import { Readouts } from "./Readouts";

const HEADROOM = 1.15;
const BUCKET_TICK_PX = 12;
const HOST_TIME =
  "The allocator runs on the host, which queues work ahead of the GPU. Steps and buckets are marked when the host " +
  "reaches them, so their times differ from those in the other views.";

export function AllocatorCard({ report, rank }: ViewProps) {
  const curve = useAnswer("memory_curve", { rank: rankParam(usePage().place, rank) });
  const peak = rank.memory.peak_allocated_bytes;
  return (
    <Card
      title="Allocator over time"
      scope={joined(`rank ${rank.rank}`, peak !== null && `peak ${formatBytes(peak)}`)}
      source={curve.value?.time_us.length ? "measured" : undefined}
    >
      <Awaited answer={curve}>
        {(value) =>
          value.time_us.length > 0 ? (
            <Curve curve={value} onGpu={report.communication.on_gpu} />
          ) : (
            <Absent reason={value.unknown ?? "Profile with `profile_memory=True` to see it."} />
          )
        }
      </Awaited>
    </Card>
  );
}

function Curve({ curve, onGpu }: { curve: MemoryCurve; onGpu: boolean }) {
  const { time_us, allocated_bytes, reserved_bytes, marks } = curve;
  const zoom = useZoom([0, time_us.at(-1) ?? 1]);
  const top = max([...allocated_bytes, ...(reserved_bytes ?? [])]) ?? 0;
  const has = (kind: MemoryMark["kind"]) => marks.some((mark) => mark.kind === kind);
  const shape = (bytes: number[], { x, y }: Frame) =>
    area<number>((_, index) => x(time_us[index] ?? 0), y(0), y).curve(curveStepAfter)(bytes) ?? "";
  const describe = (point: number) =>
    lines(
      `Allocated: ${formatSize(allocated_bytes[point] ?? null)}`,
      reserved_bytes && `Reserved: ${formatSize(reserved_bytes[point] ?? null)}`,
    );
  return (
    <>
      <ZoomSurface zoom={zoom} margins={PLOT_MARGINS}>
        <Plot
          x={linearAxis(zoom.domain, TIME_UNITS)}
          y={linearAxis([0, top * HEADROOM], BYTE_UNITS)}
          xTitle="Host time in the window"
          yTitle="Memory"
          height={260}
        >
          {(frame) => (
            <>
              {reserved_bytes && <path class="area" data-tone="cache" d={shape(reserved_bytes, frame)} />}
              <path class="area outlined" data-tone="other" d={shape(allocated_bytes, frame)} />
              <Readouts
                times={time_us}
                levels={allocated_bytes}
                frame={frame}
                domain={zoom.domain}
                describe={describe}
              />
              <Marks marks={marks} frame={frame} />
            </>
          )}
        </Plot>
      </ZoomSurface>
      <div class="chart-foot">
        <Legend
          items={[
            { label: "allocated", tone: "other" },
            reserved_bytes && { label: "cache", tone: "cache" },
            has("step") && { label: "step begins", shape: "tick" },
            has("bucket") && { label: sentWords(curve.sent_noun), tone: "buckets", shape: "tick" },
            has("rebuild") && { label: "rebuild", tone: "rebuild", shape: "tick" },
          ]}
        />
        <ZoomButtons zoom={zoom} />
      </div>
      <Notes notes={[onGpu && HOST_TIME, ...curve.notes]} />
    </>
  );
}

function Marks({ marks, frame: { x, width, height } }: { marks: MemoryMark[]; frame: Frame }) {
  const freeFrom = { step: -Infinity, bucket: -Infinity, rebuild: -Infinity };
  return (
    <g>
      {marks.map(({ kind, time_us, number }) => {
        const at = x(time_us);
        if (at < 0 || at > width || at < freeFrom[kind]) return null;
        const name = kind === "rebuild" ? kind : `${kind} ${number ?? ""}`;
        freeFrom[kind] = at + (kind === "bucket" ? 3 : labelWidth(name));
        return (
          <g key={`${kind} ${time_us}`} transform={`translate(${at} 0)`} data-tip={`${name} at ${formatTime(time_us)}`}>
            {kind === "step" ? (
              <line class="baseline" y2={height} />
            ) : (
              <line
                class="stroke"
                data-tone={kind === "bucket" ? "buckets" : kind}
                y1={kind === "bucket" ? height - BUCKET_TICK_PX : 14}
                y2={height}
              />
            )}
            {kind !== "bucket" && at + labelWidth(name) <= width && (
              <text x={4} y={kind === "step" ? 10 : 24}>
                {name}
              </text>
            )}
          </g>
        );
      })}
    </g>
  );
}
