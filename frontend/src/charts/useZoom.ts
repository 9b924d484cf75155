import { useState } from "preact/hooks";
import type { Domain } from "./axis";

const DEEPEST_ZOOM = 1e4;

export interface Zoom {
  domain: Domain;
  zoomed: boolean;
  show(domain: Domain): void;
  /** Multiplies the visible span, holding still the point at `anchor` (0 to 1) of the width. */
  scaleBy(factor: number, anchor?: number): void;
  /** Moves by a share of the visible span. */
  panBy(share: number): void;
  reset(): void;
}

export function clampDomain([low, high]: Domain, [fullLow, fullHigh]: Domain): Domain {
  const fullSpan = fullHigh - fullLow;
  const span = Math.min(fullSpan, Math.max(high - low, fullSpan / DEEPEST_ZOOM));
  const start = Math.max(fullLow, Math.min(low, fullHigh - span));
  return [start, start + span];
}

export function useZoom(full: Domain): Zoom {
  const [chosen, setChosen] = useState<Domain | null>(null);
  const domain = chosen ? clampDomain(chosen, full) : full;
  const [low, high] = domain;
  const span = high - low;
  const show = (next: Domain) => setChosen(next[1] - next[0] < full[1] - full[0] ? next : null);
  return {
    domain,
    zoomed: chosen !== null,
    show,
    scaleBy(factor, anchor = 0.5) {
      const start = low + anchor * span * (1 - factor);
      show([start, start + span * factor]);
    },
    panBy: (share) => show([low + share * span, high + share * span]),
    reset: () => setChosen(null),
  };
}
