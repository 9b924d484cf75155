import { useState } from "preact/hooks";
import { formatCount } from "../../format";
import type { ViewProps } from "../view";

const ALL_UP_TO = 16;
const NOTABLE_COUNT = 6;

/** The ranks to give a row each. With many, the notable ones, a line that says so and a way to see more. */
export function useRanks({ report, rank }: ViewProps) {
  const [expanded, setExpanded] = useState(false);
  const total = report.rank_numbers.length;
  if (total <= ALL_UP_TO) return { ranks: report.ranks, isSample: false, remark: null };
  const byInterest = new Set([rank.rank, ...report.notable_ranks, ...report.ranks.map((each) => each.rank)]);
  const notable = [...byInterest].slice(0, NOTABLE_COUNT);
  const ranks = report.ranks.filter((each) => expanded || notable.includes(each.rank));
  const remark = (
    <p class="pager">
      <button type="button" class="small" aria-expanded={expanded} onClick={() => setExpanded(!expanded)}>
        {expanded ? "Show fewer" : `Show ${report.ranks.length}`}
      </button>
      <span class="muted">
        {ranks.length} of {formatCount(total)} ranks, with the outliers. The Rank menu has them all.
      </span>
    </p>
  );
  return { ranks, isSample: true, remark };
}
