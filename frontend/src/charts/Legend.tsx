export interface LegendItem {
  label: string;
  tone?: string;
  shape?: "outline" | "tick" | "dot" | "ring" | "line" | "dashes" | "band";
  tip?: string;
}

export function Legend({ items }: { items: (LegendItem | false | null | undefined)[] }) {
  return (
    <span class="legend">
      {items.map(
        (item) =>
          item && (
            <span key={item.label} data-tip={item.tip}>
              <i class={`swatch ${item.shape ?? ""}`} data-tone={item.tone} />
              {item.label}
            </span>
          ),
      )}
    </span>
  );
}
