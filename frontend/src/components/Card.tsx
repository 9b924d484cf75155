import type { ComponentChildren } from "preact";
import { type Provenance, SourceTag } from "./values";

const ARROW_STEPS: Partial<Record<string, number>> = { ArrowRight: 1, ArrowLeft: -1 };

/** A card is one tab stop, and the arrow keys walk its values and marks. A stop for each would be hundreds. */
function walkTips(event: KeyboardEvent): void {
  const step = ARROW_STEPS[event.key];
  const focused = event.target as HTMLElement;
  if (!step || event.altKey || focused.matches("input, select")) return;
  const stops = [...(event.currentTarget as HTMLElement).querySelectorAll<HTMLElement>("[data-tip]")];
  const next = stops[stops.indexOf(focused) + step];
  if (!next) return;
  event.preventDefault();
  if (next.tabIndex < 0) next.tabIndex = -1;
  next.focus();
}

interface Props {
  title: string;
  /** What the card covers, such as the rank and the step. */
  scope?: string;
  source?: Provenance;
  controls?: ComponentChildren;
  /** Takes the larger share of a row of cards. */
  major?: boolean;
  children: ComponentChildren;
}

export function Card({ title, scope, source, controls, major, children }: Props) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: see walkTips
    <section class={major ? "card major" : "card"} aria-label={title} tabIndex={0} onKeyDown={walkTips}>
      <header>
        <h2>{title}</h2>
        {scope && <span class="muted">{scope}</span>}
        {source && <SourceTag source={source} />}
        <span class="key-hint">← → read each value</span>
        {controls && <span class="controls">{controls}</span>}
      </header>
      {children}
    </section>
  );
}
