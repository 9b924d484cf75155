import { range, ticks } from "d3-array";
import { scaleLinear, scaleLog } from "d3-scale";
import { formatNumber, GIB, KIB, LEAST_IN_GIB, MIB } from "../format";

export type Domain = [number, number];
export type Scale = (value: number) => number;

export interface Axis {
  domain: Domain;
  log?: boolean;
  ticks(count: number): { value: number; label: string }[];
}

/** Rising multiples of the base unit, with their names. A third number is the least value that is given in it. */
export type Units = readonly (readonly [size: number, name: string, least?: number])[];

export const TIME_UNITS: Units = [
  [1, "µs"],
  [1e3, "ms"],
  [1e6, "s"],
];
export const BYTE_UNITS: Units = [
  [1, "B"],
  [KIB, "KiB"],
  [MIB, "MiB"],
  [GIB, "GiB", LEAST_IN_GIB],
];
export const RATE_UNITS: Units = [
  [1e3, "kB/s"],
  [1e6, "MB/s"],
  [1e9, "GB/s"],
];

const LOG_MARGIN = 1.3;
/** The room that a tick without a unit needs, as a share of the usual spacing. */
const BARE_NUMBER_SHARE = 0.33;

const unitFor = (value: number, units: Units, top = value) =>
  units.findLast(([size, , least = 0]) => size <= value && least <= top) ?? units[0] ?? [1, ""];

/** Ticks are round in the unit that suits the visible span, so that zooming in keeps them apart. */
export function linearAxis([low, high]: Domain, units: Units): Axis {
  const domain: Domain = [low, high > low ? high : low + 1];
  const [size, name] = unitFor(Math.max((domain[1] - low) / 2, low / 1e3), units, high);
  return {
    domain,
    ticks: (count) =>
      ticks(low / size, domain[1] / size, count).map((tick) => ({
        value: tick * size,
        label: tick === 0 ? "0" : `${formatNumber(tick)} ${name}`,
      })),
  };
}

/** For small numbers without a unit, such as learning rates. */
export const exponentAxis = (domain: Domain): Axis => ({
  domain,
  ticks: (count) => ticks(...domain, count).map((value) => ({ value, label: value ? value.toExponential() : "0" })),
});

/** Ticks at powers of two, over a domain widened to the next ones. */
export function log2Axis([low, high]: Domain, units: Units): Axis {
  const [first, last] = [Math.ceil(Math.log2(low) - 1.1), Math.floor(Math.log2(high) + 1.1)];
  return {
    domain: [2 ** first, 2 ** last],
    log: true,
    ticks: (count) =>
      range(first, last + 1, Math.ceil((last - first) / Math.max(count, 1))).map((power) => {
        const [size, name] = unitFor(2 ** power, units);
        return { value: 2 ** power, label: `${formatNumber(2 ** power / size)} ${name}` };
      }),
  };
}

/** Ticks at powers of ten. The values should span more than one. */
export function decadeAxis([low, high]: Domain, units: Units): Axis {
  const [first, last] = [Math.ceil(Math.log10(low / LOG_MARGIN)), Math.floor(Math.log10(high * LOG_MARGIN))];
  return {
    domain: [low / LOG_MARGIN, high * LOG_MARGIN],
    log: true,
    ticks: (count) =>
      range(first, last + 1, Math.ceil((last - first) / Math.max(count, 1)) || 1).map((power) => {
        const [size, name] = unitFor(10 ** power, units);
        return { value: 10 ** power, label: `${formatNumber(10 ** power / size)} ${name}` };
      }),
  };
}

/** A tick at each of the rising values, but for those that would crowd the one before. */
export function logAxisAt(values: number[]): Axis {
  const domain: Domain = [(values[0] ?? 1) / LOG_MARGIN, (values.at(-1) ?? 1) * LOG_MARGIN];
  function roomyTicks(count: number) {
    const closest = (domain[1] / domain[0]) ** (BARE_NUMBER_SHARE / count);
    const kept: number[] = [];
    for (const value of values) if (value >= (kept.at(-1) ?? 0) * closest) kept.push(value);
    return kept.map((value) => ({ value, label: formatNumber(value) }));
  }
  return { domain, log: true, ticks: roomyTicks };
}

export const scaleOf = (axis: Axis, pixels: Domain): Scale => (axis.log ? scaleLog : scaleLinear)(axis.domain, pixels);
