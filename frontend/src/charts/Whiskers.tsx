import type { Domain } from "./axis";

interface Props {
  /** Fills the width. */
  extent: Domain;
  box: Domain;
  tick: number;
  tone: string;
  label: string;
}

export function Whiskers({ extent: [low, high], box: [from, to], tick, tone, label }: Props) {
  const percent = (size: number) => `${(100 * size) / (high - low)}%`;
  return (
    <div class="bar whiskers" role="img" aria-label={label} data-tip={label}>
      <span class="block" data-tone={tone} style={{ left: percent(from - low), width: percent(to - from) }} />
      <span class="marker tick" style={{ left: percent(tick - low) }} />
    </div>
  );
}
