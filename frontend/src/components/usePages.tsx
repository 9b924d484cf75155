import { useEffect, useState } from "preact/hooks";
import { formatCount } from "../format";

const SPARE_ITEMS = 2;

// A second page for one or two items is more trouble than a longer first one.
const sizeFor = (count: number, usualSize: number) =>
  count <= usualSize + SPARE_ITEMS ? usualSize + SPARE_ITEMS : usualSize;

/** Shows a long list a page at a time, turning to the page of `focus` when that changes, and to the first when `order` does. */
export function usePages<T>(items: T[], usualSize: number, noun: string, focus: number | null = null, order = "") {
  const size = sizeFor(items.length, usualSize);
  const [wanted, setWanted] = useState(Math.floor((focus ?? 0) / size));
  useEffect(() => {
    if (focus !== null) setWanted(Math.floor(focus / size));
  }, [focus, size]);
  useEffect(() => {
    if (order) setWanted(0);
  }, [order]);
  return pageOf(items, usualSize, noun, wanted, setWanted);
}

/** One page, counted from 0, and the buttons that turn it. */
export function pageOf<T>(
  items: T[],
  usualSize: number,
  noun: string,
  wanted: number,
  setWanted: (page: number) => void,
) {
  const size = sizeFor(items.length, usualSize);
  const lastPage = Math.max(0, Math.ceil(items.length / size) - 1);
  const page = Math.max(0, Math.min(wanted, lastPage));
  const shown = items.slice(page * size, (page + 1) * size).map((item, index) => [item, page * size + index] as const);
  const turn = (label: string, text: string, to: number) => (
    <button
      type="button"
      class="small"
      aria-label={`${label} ${noun}`}
      aria-disabled={to < 0 || to > lastPage || to === page}
      onClick={() => setWanted(to)}
    >
      {text}
    </button>
  );
  const pager = lastPage > 0 && (
    <div class="pager">
      {turn("First", "«", 0)}
      {turn("Previous", "‹", page - 1)}
      {turn("Next", "›", page + 1)}
      {turn("Last", "»", lastPage)}
      <span class="muted">
        page {page + 1} of {lastPage + 1} · {formatCount(items.length)} {noun}
      </span>
    </div>
  );
  return { shown, pager };
}
