import { greatest, least } from "d3-array";
import type { RankReport, RunReport } from "../../report";

const RANKS_PER_FINDING = 2;

const MEASURES = [
  (rank: RankReport) => rank.memory.total_bytes,
  (rank: RankReport) => rank.typical_step?.wait_us,
  (rank: RankReport) => rank.typical_step?.compute_us,
];

/** The ranks to draw when not all fit: the chosen one, those that findings name, the extremes, then any. */
export function notableRanks({ ranks, findings }: RunReport, chosen: RankReport, count: number): RankReport[] {
  const named = findings.flatMap((finding) => finding.ranks.slice(0, RANKS_PER_FINDING));
  const extremes = MEASURES.flatMap((measure) => {
    const known = (rank: RankReport) => measure(rank) ?? undefined;
    return [greatest(ranks, known), least(ranks, known)];
  });
  const byInterest = [chosen, ...ranks.filter(({ rank }) => named.includes(rank)), ...extremes, ...ranks];
  const kept = new Set([...new Set(byInterest)].filter(Boolean).slice(0, count));
  return ranks.filter((rank) => kept.has(rank));
}
