import type { Domain } from "./axis";

interface Props {
  domain: Domain;
  /** Drawn as a line, a box and a tick. */
  line?: Domain;
  box?: Domain;
  tick: number;
  tone: string;
  label: string;
}

export function Whiskers({ domain: [low, high], line, box, tick, tone, label }: Props) {
  const percent = (size: number) => `${(100 * size) / (high - low || 1)}%`;
  const stretch = ([from, to]: Domain) => ({ left: percent(from - low), width: percent(to - from) });
  return (
    <div class="bar whiskers" role="img" aria-label={label} data-tip={label}>
      {line && <span class="whisker" style={stretch(line)} />}
      {box && <span class="block" data-tone={tone} style={stretch(box)} />}
      <span class="marker tick" style={{ left: percent(tick - low) }} />
    </div>
  );
}
