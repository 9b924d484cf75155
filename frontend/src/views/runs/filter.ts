import { joined } from "../../format";
import { type RunEntry, STRATEGY_NAMES } from "../../report";

export const SYNC_WORDS = { synced: "in sync", diverging: "diverging", unknown: "not known" };
const STATES = [...Object.values(SYNC_WORDS), "critical", "warning", "info", "running", "finished"];
/** A state may be two words, and any other word stands alone. */
const TERM = new RegExp(`(?:${STATES.join("|")})(?!\\S)|\\S+`, "g");

export const isUnreadable = ({ state, summary }: RunEntry): boolean =>
  state === "failed" || (summary !== null && summary.rank_count === 0 && !summary.untraced);

/** Each term must be in the run's name or say something true of it. A state is not looked for in a finding's title. */
export function matches(run: RunEntry, filter: string): boolean {
  const { name, strategy, simulated, summary } = run;
  const states = [
    summary?.sync && SYNC_WORDS[summary.sync],
    summary?.ending !== "unknown" && summary?.ending,
    isUnreadable(run) ? "critical" : summary?.worst_severity,
  ];
  const text = joined(
    ...states,
    strategy && STRATEGY_NAMES[strategy],
    simulated && "simulated",
    summary?.worst_finding,
    ...(summary?.finding_ids ?? []),
  ).toLowerCase();
  const terms = filter.toLowerCase().replace(/\s+/g, " ").match(TERM) ?? [];
  return terms.every(
    (term) =>
      name.toLowerCase().includes(term) || (STATES.includes(term) ? states.includes(term) : text.includes(term)),
  );
}
