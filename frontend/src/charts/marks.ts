import { least } from "d3-array";
import type { Domain, Scale } from "./axis";
import type { Segment } from "./StackedBar";

const SLIVER_PX = 5;
const VISIBLE_GAP_PX = 2;

export interface Mark extends Omit<Segment, "size"> {
  start: number;
  end: number;
  selected?: boolean;
  /** "thin" runs along the middle of the lane and "under" along its foot. */
  shape?: "thin" | "under";
}

export interface PlacedMark extends Mark {
  left: number;
  right: number;
  /** How many marks it stands for. */
  count: number;
}

/** Pixels for the marks in view. Slivers of one kind that touch become one, so the count is bounded by the width. */
export function placeMarks(marks: Mark[], x: Scale, width: number): PlacedMark[] {
  const placed: PlacedMark[] = [];
  const openSlivers = new Map<string, PlacedMark>();
  for (const mark of marks) {
    const [left, right] = [Math.max(0, x(mark.start)), Math.min(width, x(mark.end))];
    if (right <= left) continue;
    const kind = `${mark.tone} ${mark.shape}`;
    const isSliver = right - left < SLIVER_PX && !mark.selected;
    const open = isSliver ? openSlivers.get(kind) : undefined;
    if (open && left >= open.left && left - open.right < VISIBLE_GAP_PX) {
      Object.assign(open, { right: Math.max(open.right, right), count: open.count + 1, labels: undefined });
      continue;
    }
    const fresh = { ...mark, left, right, count: 1 };
    placed.push(fresh);
    if (isSliver) openSlivers.set(kind, fresh);
  }
  return placed;
}

/** Spreads items over as few rows as keep them apart, up to `mostRows`; beyond that they share the row that frees first. */
export function packRows<T>(items: T[], extentOf: (item: T) => Domain, mostRows: number): T[][] {
  const rows: { items: T[]; end: number }[] = [];
  for (const item of items.toSorted((a, b) => extentOf(a)[0] - extentOf(b)[0])) {
    const [start, end] = extentOf(item);
    const row =
      rows.find((each) => each.end <= start) ?? (rows.length < mostRows ? undefined : least(rows, (each) => each.end));
    if (row) {
      row.items.push(item);
      row.end = Math.max(row.end, end);
    } else {
      rows.push({ items: [item], end });
    }
  }
  return rows.map((row) => row.items);
}
