import { max } from "d3-array";
import type { LegendItem } from "../../charts/Legend";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { Bytes, Qualifier, SOURCE_MEANINGS } from "../../components/values";
import { formatBytes, formatCount, formatSize, joined, LEAST_IN_GIB, lines, MIB } from "../../format";
import { legendOf, TONES, toneLabel } from "../../palette";
import type { MemoryPart, RankMemory, RankReport, RunReport } from "../../report";

export const SCOPE_NAMES = { gpu: "In use on the GPU", allocator: "Held by PyTorch", tensors: "Known tensors" };

/** As when a capture covers one host of several. */
export const hasMixedScopes = ({ ranks }: RunReport): boolean =>
  new Set(ranks.flatMap(({ memory }) => memory.scope ?? [])).size > 1;

/** The heading of a column of `MemoryTotal`s. */
export function totalName(report: RunReport): string {
  const scope = report.ranks.find(({ memory }) => memory.scope)?.memory.scope;
  return scope && !hasMixedScopes(report) ? SCOPE_NAMES[scope] : "Total";
}

export function MemoryTotal({ report, memory }: { report: RunReport; memory: RankMemory }) {
  return (
    <>
      <Bytes value={memory.total_bytes} why={whyNoMemory(memory)} />
      <Qualifier text={hasMixedScopes(report) && memory.scope && SCOPE_NAMES[memory.scope]} />
    </>
  );
}

export const largestTotal = (ranks: RankReport[]): number => max(ranks, ({ memory }) => memory.total_bytes) ?? 0;

export const memoryLegend = (ranks: RankReport[]): LegendItem[] =>
  legendOf(
    ranks.flatMap(({ memory }) => memory.parts.filter(({ bytes }) => bytes > 0).map(({ category }) => category)),
  );

export const whyNoMemory = ({ unknown }: RankMemory): string =>
  unknown.parameter_bytes ?? "Profile with `record_shapes=True, profile_memory=True` to see memory.";

function labelsOf({ bytes, rank }: MemoryPart): string[] {
  const whole = formatCount(bytes / MIB);
  const sizes = bytes >= 10 * MIB && bytes < LEAST_IN_GIB ? [`${whole} MiB`, whole] : [formatBytes(bytes)];
  return rank === null ? sizes : [...sizes.map((size) => `rank ${rank}: ${size}`), ...sizes];
}

export function MemoryBar({
  memory,
  scale,
  withCapacity,
}: {
  memory: RankMemory;
  scale: number;
  withCapacity?: boolean;
}) {
  const segments = memory.parts.map((part) => ({
    size: part.bytes,
    tone: part.category,
    labels: labelsOf(part),
    tip: lines(
      `${toneLabel(part.category)}: ${formatSize(part.bytes)}`,
      part.note ?? TONES[part.category][1],
      SOURCE_MEANINGS[part.source],
    ),
  }));
  const label = joined(...memory.parts.map(({ category, bytes }) => `${toneLabel(category)} ${formatBytes(bytes)}`));
  return (
    <StackedBar scale={scale} segments={segments} label={label}>
      {withCapacity && (
        <BarMarker
          shape="tick"
          at={memory.capacity_bytes}
          scale={scale}
          tip={`Capacity: ${formatSize(memory.capacity_bytes)}`}
        />
      )}
    </StackedBar>
  );
}
