import { max, sum } from "d3-array";
import { Legend } from "../../charts/Legend";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Bytes } from "../../components/values";
import { formatBytes, formatSize, joined, lines } from "../../format";
import { legendOf, type Tone, toneLabel } from "../../palette";
import type { OutOfMemory, RunReport } from "../../report";
import { gpuName } from "../ranks/RankName";

/** A larger request is cut off, or it would leave no room to see the card. */
const LONGEST_REQUEST_SHARE = 0.5;

function segmentsOf({ parts, requested_bytes }: OutOfMemory) {
  const segment = (tone: Tone, bytes: number, note?: string | null) => ({
    size: bytes,
    tone,
    labels: [`${toneLabel(tone)} ${formatBytes(bytes)}`, formatBytes(bytes)],
    tip: lines(`${toneLabel(tone)}: ${formatSize(bytes)}`, note),
  });
  const held = parts.map((part) => segment(part.category, part.bytes, part.note));
  if (!requested_bytes) return held;
  const size = Math.min(requested_bytes, LONGEST_REQUEST_SHARE * sum(parts, ({ bytes }) => bytes));
  return [...held, { ...segment("requested", requested_bytes), size }];
}

export function FailureCard({ report }: { report: RunReport }) {
  const failures = report.memory.out_of_memory.filter(({ parts }) => parts.length > 0);
  if (failures.length === 0) return null;
  const rows = failures.map((failure) => ({ failure, segments: segmentsOf(failure) }));
  const lengths = rows.flatMap(({ failure, segments }) => [
    failure.capacity_bytes ?? 0,
    sum(segments, ({ size }) => size),
  ]);
  const scale = max(lengths) ?? 0;
  const tones = rows.flatMap(({ segments }) => segments.map(({ tone }) => tone));
  const hasCapacity = failures.some(({ capacity_bytes }) => capacity_bytes);
  return (
    <Card title="The card as the allocation failed" source="measured">
      <table class="bars tall">
        <Headings columns={["Where", "Held by", numeric("Requested"), numeric("Free"), numeric("Capacity")]} />
        <tbody>
          {rows.map(({ failure: { rank, host, gpu, file, requested_bytes, free_bytes, capacity_bytes }, segments }) => (
            <tr key={`${rank} ${host} ${gpu}`}>
              <th scope="row">
                <span data-tip={lines(host, file)}>
                  {joined(rank !== null && `rank ${rank}`, gpuName(gpu)) || file}
                </span>
              </th>
              <td class="wide">
                <StackedBar
                  scale={scale}
                  segments={segments}
                  label={joined(...segments.map(({ labels }) => labels[0]))}
                >
                  <BarMarker
                    shape="tick"
                    at={capacity_bytes}
                    scale={scale}
                    tip={`Capacity: ${formatSize(capacity_bytes)}`}
                  />
                </StackedBar>
              </td>
              {Object.entries({ requested_bytes, free_bytes, capacity_bytes }).map(([name, bytes]) => (
                <td key={name} class="number">
                  <Bytes value={bytes} why={`${file} does not give it.`} />
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      <Legend items={[...legendOf(tones), hasCapacity && { label: "capacity", shape: "tick" }]} />
    </Card>
  );
}
