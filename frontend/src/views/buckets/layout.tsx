import { max, sum } from "d3-array";
import type { LegendItem } from "../../charts/Legend";
import { BarMarker, type Segment, StackedBar } from "../../charts/StackedBar";
import { groupSlivers } from "../../charts/slivers";
import { counted, formatBytes, formatShape, formatSize, lines } from "../../format";
import type { Tone } from "../../palette";
import type { Bucket, Parameter } from "../../report";

const NARROWEST_PARAMETER_PX = 7;
const NARROWEST_BUCKET_PX = 9;
/** Where most buckets are slivers, groups are made wide enough to carry their numbers. */
const NAMED_GROUP_PX = 56;

export const predictedLegend = (maker: string): LegendItem => ({
  label: "predicted",
  shape: "outline",
  tip: `What the rule of ${maker} gives for these parameters, in the order in which their gradients arrived.`,
});
export const LIMIT_LEGEND: LegendItem = {
  label: "limit",
  shape: "tick",
  tip: "A bucket closes with the parameter that takes it to its limit or past it. A parameter is never split.",
};

export const totalBytes = (sized: { bytes: number | null }[]): number => sum(sized, ({ bytes }) => bytes);

/** The size of the largest bucket, with room for a limit that lies a little beyond it. */
export function bucketScale(buckets: Bucket[]): number {
  const largest = max(buckets, ({ bytes }) => bytes) ?? 0;
  const nearLimits = buckets.map(({ limit_bytes }) => limit_bytes ?? 0).filter((limit) => limit <= 4 * largest);
  return Math.max(largest, max(nearLimits) ?? 0);
}

export const parameterCount = (bucket: Bucket): number => bucket.parameter_count ?? bucket.parameters.length;

/** Without the recorder a parameter has no name, and its shape has to do. */
export const parameterName = ({ name, module, shape }: Parameter): string =>
  name ?? (module ? `${module} [${formatShape(shape)}]` : `[${formatShape(shape)}]`);

export const parameterTip = (parameter: Parameter): string =>
  lines(
    parameterName(parameter),
    parameter.name && `Shape ${formatShape(parameter.shape)}`,
    formatSize(parameter.bytes),
  );

export function LimitMarker({ bucket: { limit_bytes }, scale }: { bucket: Bucket; scale: number }) {
  return <BarMarker shape="tick" at={limit_bytes} scale={scale} tip={`Limit: ${formatSize(limit_bytes)}`} />;
}

export function parameterSegments(
  { parameters, bytes }: Pick<Bucket, "parameters" | "bytes">,
  bytesPerPx: number,
  tone: Tone = "buckets",
): Segment[] {
  if (parameters.length === 0) return [{ size: bytes ?? 0, tone, tip: formatSize(bytes) }];
  const sizes = parameters.map((parameter) => parameter.bytes ?? 0);
  return groupSlivers(sizes, NARROWEST_PARAMETER_PX * bytesPerPx).map(({ first, last, size }) => {
    const only = first === last ? parameters[first] : undefined;
    const name = only ? parameterName(only) : counted(last - first + 1, "parameter");
    return {
      size,
      tone,
      labels: [`${name} · ${formatBytes(size)}`, name, formatBytes(size)],
      tip: only ? parameterTip(only) : lines(name, formatSize(size)),
    };
  });
}

function bucketGroups(buckets: Bucket[], bytesPerPx: number) {
  const sizes = buckets.map(({ bytes }) => bytes ?? 0);
  const isCrowded = sum(sizes) / bytesPerPx < sizes.length * NARROWEST_BUCKET_PX;
  return groupSlivers(sizes, (isCrowded ? NAMED_GROUP_PX : NARROWEST_BUCKET_PX) * bytesPerPx);
}

/** A whole layout on one bar, in launch order. */
export function LayoutBar({
  buckets,
  scale,
  noun = "bucket",
  onSelect,
}: {
  buckets: Bucket[];
  scale: number;
  /** What the job's strategy calls one. */
  noun?: string;
  onSelect?: (bucket: number) => void;
}) {
  const segments = (bytesPerPx: number) =>
    bucketGroups(buckets, bytesPerPx).map(({ first, last, size }): Segment => {
      const only = first === last ? buckets[first] : undefined;
      const name = only ? String(first) : `${first}–${last}`;
      const parameters = sum(buckets.slice(first, last + 1), parameterCount);
      return {
        size,
        tone: "buckets",
        labels: [`${noun}${only ? "" : "s"} ${name} · ${formatBytes(size)}`, `${name} · ${formatBytes(size)}`, name],
        onSelect: onSelect && (() => onSelect(first)),
        tip: lines(
          `${noun}${only ? "" : "s"} ${name}: ${formatSize(size)}`,
          parameters > 0 && counted(parameters, "parameter"),
          only?.reason,
        ),
      };
    });
  return <StackedBar scale={scale} segments={segments} label={`${counted(buckets.length, noun)} to scale`} />;
}

/** Layouts one above the other, on one scale. Empty ones are left out. */
export function Layouts({ layouts }: { layouts: [name: string, buckets: Bucket[], noun?: string][] }) {
  const scale = max(layouts, ([, buckets]) => totalBytes(buckets)) ?? 0;
  return (
    <table class="bars layouts">
      <tbody>
        {layouts
          .filter(([, buckets]) => buckets.length > 0)
          .map(([name, buckets, noun = "bucket"]) => (
            <tr key={name}>
              <th scope="row">{name}</th>
              <td class="number">{counted(buckets.length, noun)}</td>
              <td class="wide muted">
                {totalBytes(buckets) > 0 ? <LayoutBar {...{ buckets, scale, noun }} /> : "sizes unknown"}
              </td>
            </tr>
          ))}
      </tbody>
    </table>
  );
}
