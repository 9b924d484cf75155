import type { ComponentChildren } from "preact";
import { fittingLabel, useWidth } from "./useWidth";

export interface Segment {
  size: number;
  tone: string;
  /** Longest first; the first that fits is shown. */
  labels?: string[];
  tip?: string;
  onSelect?: () => void;
}

interface Props {
  /** The size that fills the whole width. */
  scale: number;
  /** A function is told what size one pixel stands for, so that it can join slivers. */
  segments: Segment[] | ((sizePerPx: number) => Segment[]);
  label: string;
  /** Overlays, such as a `BarMarker`. */
  children?: ComponentChildren;
}

const share = (size: number, scale: number): string => `${scale > 0 ? (100 * size) / scale : 0}%`;

export function StackedBar({ scale, segments, label, children }: Props) {
  const [ref, width] = useWidth();
  const sizePerPx = scale / Math.max(width, 1);
  const drawn = typeof segments === "function" ? segments(sizePerPx) : segments;
  let offset = 0;
  return (
    <div class="bar" ref={ref} role="img" aria-label={label}>
      {drawn
        .filter(({ size }) => size > 0)
        .map(({ size, tone, labels, tip, onSelect }) => {
          const left = share(offset, scale);
          const caption = fittingLabel(labels, size / sizePerPx);
          offset += size;
          return (
            <Block key={left} {...{ tone, tip, onSelect }} left={left} width={share(size, scale)}>
              {caption && <span class="caption">{caption}</span>}
            </Block>
          );
        })}
      {children}
    </div>
  );
}

interface BlockProps extends Pick<Segment, "tone" | "tip" | "onSelect"> {
  selected?: boolean;
  left: string;
  width: string;
  shape?: string;
  children?: ComponentChildren;
}

/** One coloured stretch of a bar or lane. The keyboard reaches it through its card. */
export function Block({ tone, tip, selected, onSelect, left, width, shape, children }: BlockProps) {
  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: see above
    <span
      class={`block ${shape ?? ""}`}
      style={{ left, width }}
      data-tone={tone}
      data-tip={tip}
      data-selected={selected || undefined}
      data-selectable={onSelect && true}
      onClick={onSelect}
      onKeyDown={(event) => event.key === "Enter" && onSelect?.()}
    >
      {children}
    </span>
  );
}

interface MarkerProps {
  at: number | null | undefined;
  scale: number;
  /** A tick stands at the value; an outline runs from zero to it. */
  shape: "tick" | "outline";
  tip?: string;
}

export function BarMarker({ at, scale, shape, tip }: MarkerProps) {
  if (at === null || at === undefined || at > scale) return null;
  const style = shape === "tick" ? { left: share(at, scale) } : { width: share(at, scale) };
  return <span class={`marker ${shape}`} style={style} data-tip={tip} />;
}
