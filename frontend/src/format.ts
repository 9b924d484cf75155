// Numbers as text. Sizes, times and rates are written as in the backend's sentences (model/units.py).
// tests/fixtures/number_formats.json holds both to the same examples.

export const KIB = 1024;
export const MIB = 1024 * KIB;
export const GIB = 1024 * MIB;
/** Smaller sizes stay in MiB, which `bucket_cap_mb` and `nvidia-smi` count in. */
export const LEAST_IN_GIB = 10 * GIB;

// Making a number format costs far more than using one.
const FIXED = [0, 1, 2].map(
  (digits) =>
    new Intl.NumberFormat("en-US", {
      minimumFractionDigits: digits,
      maximumFractionDigits: digits,
      roundingMode: "halfEven",
    }),
);
const SHORT = new Intl.NumberFormat("en-US", { maximumFractionDigits: 4 });

const fixed = (value: number, digits: 0 | 1 | 2): string => (FIXED[digits] as Intl.NumberFormat).format(value);

export const formatCount = (count: number): string => fixed(count, 0);

/** With no more digits than it has, for settings and axis ticks. */
export const formatNumber = (value: number): string => SHORT.format(value).replace("-", "−");

/** Keeps a trailing zero below 1,000 MiB, so that a column lines up. */
export function formatBytesAligned(bytes: number): string {
  const size = Math.abs(bytes);
  if (size < KIB) return `${fixed(bytes, 0)} B`;
  if (size < MIB) return `${fixed(bytes / KIB, 1)} KiB`;
  if (size >= LEAST_IN_GIB) return `${fixed(bytes / GIB, 1)} GiB`;
  const mib = fixed(bytes / MIB, 1);
  return `${size < 1000 * MIB ? mib : mib.replace(".0", "")} MiB`;
}

export const formatBytes = (bytes: number): string => formatBytesAligned(bytes).replace(".0 ", " ");

export const formatExactBytes = (bytes: number): string => counted(bytes, "byte");

export const formatSize = (bytes: number | null): string =>
  bytes === null ? "size unknown" : `${formatBytes(bytes)} (${formatExactBytes(bytes)})`;

/** Powers of ten, which is how people read the byte counts of torch-tb-profiler. */
export const formatMegabytes = (bytes: number): string => `${fixed(bytes / 1e6, 1)} MB`;

export function formatTime(us: number): string {
  const size = Math.abs(us);
  if (size >= 1e6) return `${fixed(us / 1e6, 2)} s`;
  if (size >= 1e3) return `${fixed(us / 1e3, size >= 1e5 ? 0 : 1)} ms`;
  return `${fixed(us, 0)} µs`;
}

export const formatMs = (ms: number): string => formatTime(ms * 1e3);

export function formatRate(bytesPerS: number): string {
  if (bytesPerS >= 1e9) return `${fixed(bytesPerS / 1e9, 1)} GB/s`;
  if (bytesPerS >= 1e6) return `${fixed(bytesPerS / 1e6, 1)} MB/s`;
  return `${fixed(bytesPerS / 1e3, 1)} kB/s`;
}

export const formatPercent = (percent: number): string => `${fixed(percent, 1)}%`;

/** A share that is too small to show is still not none. */
export const formatShare = (percent: number): string =>
  percent > 0 && percent < 0.05 ? "< 0.1%" : formatPercent(percent);

export const formatSteps = (first: number, last: number): string =>
  first === last ? `step ${formatCount(first)}` : `steps ${formatCount(first)}–${formatCount(last)}`;

export const formatShape = (shape: number[]): string => (shape.length ? shape.join(" × ") : "scalar");

export function signed(value: number, format: (value: number) => string): string {
  const size = format(Math.abs(value));
  return size === format(0) ? size : `${value > 0 ? "+" : "−"}${size}`;
}

export const counted = (count: number, noun: string): string =>
  `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Samples or elements a second. */
export const formatPace = (value: number): string =>
  Math.abs(value) >= 100 ? formatCount(Math.round(value)) : String(Number(value.toPrecision(3)));

export const FORMAT_BY_UNIT = {
  us: formatTime,
  bytes: formatBytesAligned,
  pct: formatPercent,
  count: formatCount,
  per_s: formatPace,
};

type Optional = string | false | null | undefined;

/** The parts that exist, on one line. */
export const joined = (...parts: Optional[]): string => parts.filter(Boolean).join(" · ");

/** The parts that exist, one on each line. */
export const lines = (...parts: Optional[]): string => parts.filter(Boolean).join("\n");
