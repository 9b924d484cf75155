import { formatBytesAligned, formatExactBytes, formatPercent, formatRate, formatTime, lines } from "../format";
import type { Setting } from "../report";
import { Sentence } from "./Sentence";

export type Provenance = Setting["source"];

export const SOURCE_MEANINGS: Record<Provenance, string> = {
  measured: "Measured: read from the trace or from a saved `nvidia-smi` output.",
  recorded: "Recorded: written into the trace by the recorder, from the running job.",
  derived: "Derived: worked out from what was measured or recorded.",
  predicted: "Predicted: from DDP's rule, or from a replay of the measured step.",
};

export function SourceTag({ source }: { source: Provenance }) {
  return (
    <span class="tag" data-tip={SOURCE_MEANINGS[source]}>
      {source}
    </span>
  );
}

export function SimulatedTag({ what }: { what: string | null }) {
  return what ? (
    <span class="tag simulated" data-tip={what}>
      simulated
    </span>
  ) : null;
}

/** Stands under a figure, and says whose it is or what it covers. */
export function Qualifier({ text }: { text: string | false | null }) {
  return text ? (
    <div class="qualifier">
      <Sentence text={text} />
    </div>
  ) : null;
}

function Unknown({ why }: { why?: string | null }) {
  return (
    <span class="unknown" data-tip={why ?? "The run's files do not show this."}>
      unknown
    </span>
  );
}

interface Props {
  value: number | null | undefined;
  /** Why the value is unknown, if it is. */
  why?: string | null;
}

export function Bytes({ value, why, source }: Props & { source?: Provenance }) {
  if (value === null || value === undefined) return <Unknown why={why} />;
  const tip = lines(formatExactBytes(value), source && SOURCE_MEANINGS[source]);
  return <span data-tip={tip}>{formatBytesAligned(value)}</span>;
}

export function Quantity({ value, why, format }: Props & { format: (value: number) => string }) {
  return value === null || value === undefined ? <Unknown why={why} /> : format(value);
}

export const Time = (props: Props) => <Quantity {...props} format={formatTime} />;

export const Percent = (props: Props) => <Quantity {...props} format={formatPercent} />;

export function Rate({ value, why, lowerBound }: Props & { lowerBound?: boolean }) {
  if (!lowerBound || !value) return <Quantity value={value} why={why} format={formatRate} />;
  return <span data-tip="A lower bound: ranks are missing, so the time may hold waiting.">≥ {formatRate(value)}</span>;
}
