import { max } from "d3-array";
import type { ComponentChildren } from "preact";

/** Beyond this many columns the cells are too narrow for text. */
const LABELLED_COLUMNS = 14;
const HEADING_PX = 116;
const NARROWEST_LABELLED_PX = 58;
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

export function HeatMap({ corner, columns, rows, tone, fullAt }: Props) {
  const top = Math.max(fullAt, max(rows, ({ cells }) => max(cells, ({ value }) => value)) ?? 0) || 1;
  const labelEvery = Math.ceil(columns.length / LABELLED_COLUMNS);
  const widthAt = (columnPx: number) => `${HEADING_PX + columnPx * columns.length}px`;
  const style = { minWidth: widthAt(labelEvery > 1 ? 0 : NARROWEST_LABELLED_PX), maxWidth: widthAt(WIDEST_COLUMN_PX) };
  return (
    <table class="heat" data-tone={tone} style={style}>
      <thead>
        <tr>
          <th>{corner}</th>
          {columns.map((column, index) => (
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
            {cells.map(({ value, text, tip, marked, onSelect }, index) => (
              <td
                key={columns[index]}
                style={{ "--tint": `${(STRONGEST_TINT_PERCENT * (value ?? 0)) / top}%` }}
                data-marked={marked || undefined}
                data-tip={tip}
                data-selectable={onSelect && true}
                onClick={onSelect}
                onKeyDown={(event) => event.key === "Enter" && onSelect?.()}
              >
                <span class={labelEvery > 1 ? "unseen" : ""}>{text}</span>
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
