export interface Column {
  name: string;
  /** How its numbers are found. */
  tip?: string;
  numeric?: boolean;
}

export function HeadingCell({ name, tip, numeric }: Column) {
  return (
    <th scope="col" class={numeric ? "number" : ""}>
      <span class={tip ? "explained" : ""} data-tip={tip}>
        {name}
      </span>
    </th>
  );
}

export function Headings({ columns }: { columns: (Column | string | false)[] }) {
  const shown = columns.flatMap((column) => (typeof column === "string" ? { name: column } : column || []));
  return (
    <thead>
      <tr>
        {shown.map((column) => (
          <HeadingCell key={column.name} {...column} />
        ))}
      </tr>
    </thead>
  );
}

export const numeric = (name: string, tip?: string): Column => ({ name, tip, numeric: true });
