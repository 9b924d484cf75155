import { max, range } from "d3-array";
import type { ComponentChildren } from "preact";
import { useWidth } from "./useWidth";

/** Beyond this many columns the cells are too narrow for text. */
const LABELLED_COLUMNS = 14;
const HEADING_PX = 116;
const NARROWEST_LABELLED_PX = 58;
const NARROWEST_COLUMN_PX = 8;
const WIDEST_COLUMN_PX = 130;
/** Tints stop here so that text on them stays readable. */
const STRONGEST_TINT_PERCENT = 48;

export interface HeatCell {
  value: number | null;
  text: string;
  tip: string;
  marked?: boolean;
  onSelect?: () => void;
}

interface Props {
  corner: string;
  columns: string[];
  rows: { name: string; heading: ComponentChildren; cells: HeatCell[] }[];
  tone: string;
  /** The value with the strongest tint, unless a cell is larger. */
  fullAt: number;
}

/** Columns that do not fit go on in another table below. */
export function HeatMap({ corner, columns, rows, tone, fullAt }: Props) {
  const [ref, width] = useWidth();
  const top = Math.max(fullAt, max(rows, ({ cells }) => max(cells, ({ value }) => value)) ?? 0) || 1;
  const hasText = columns.length <= LABELLED_COLUMNS;
  const columnPx = hasText ? NARROWEST_LABELLED_PX : NARROWEST_COLUMN_PX;
  const room = (width || Number.MAX_SAFE_INTEGER) - HEADING_PX;
  const perTable = Math.ceil(columns.length / Math.ceil(columns.length / Math.max(1, Math.floor(room / columnPx))));
  const labelEvery = Math.ceil((perTable * NARROWEST_LABELLED_PX) / Math.max(room, NARROWEST_LABELLED_PX));
  const table = (first: number) => {
    const shown = columns.slice(first, first + perTable);
    const tablePx = HEADING_PX + shown.length * Math.min(WIDEST_COLUMN_PX, room / perTable);
    return (
      <table key={first} class="heat" data-tone={tone} style={{ width: `${tablePx}px` }}>
        <thead>
          <tr>
            <th>{corner}</th>
            {shown.map((column, index) => (
              <th key={column}>
                <span class={index % labelEvery ? "unseen" : ""}>{column}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map(({ name, heading, cells }) => (
            <tr key={name}>
              <th scope="row">{heading}</th>
              {cells.slice(first, first + perTable).map(({ value, text, tip, marked, onSelect }, index) => (
                <td
                  key={shown[index]}
                  style={{ "--tint": `${(STRONGEST_TINT_PERCENT * (value ?? 0)) / top}%` }}
                  data-marked={marked || undefined}
                  data-tip={tip}
                  data-selectable={onSelect && true}
                  onClick={onSelect}
                  onKeyDown={(event) => event.key === "Enter" && onSelect?.()}
                >
                  <span class={hasText ? "" : "unseen"}>{text}</span>
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    );
  };
  return (
    <div class="heat-map" ref={ref} style={{ width: `${HEADING_PX + columnPx * columns.length}px` }}>
      {range(0, columns.length, perTable).map(table)}
    </div>
  );
}
