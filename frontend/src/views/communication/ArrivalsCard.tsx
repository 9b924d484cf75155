import { sum } from "d3-array";
import { HeatMap } from "../../charts/HeatMap";
import { Legend } from "../../charts/Legend";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Absent } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Time } from "../../components/values";
import { useAnswer } from "../../data/useAnswer";
import { counted, formatCount, formatTime, joined, lines } from "../../format";
import type { Arrivals, Communication } from "../../report";
import type { ViewProps } from "../view";
import { ALARMING_SHARE } from "./OverlapCard";

const RANKS_PER_PAGE = 8;
const LISTED_ARRIVERS = 5;

export function ArrivalsCard({ report: { communication, summary } }: ViewProps) {
  const arrivals = useAnswer("arrivals");
  const { matched, unmatched } = communication;
  const scope = joined(
    `${counted(matched, "collective")} matched across ranks`,
    unmatched > 0 && `${formatCount(unmatched)} not`,
  );
  return (
    <Card title="Who arrives last" scope={scope} source="derived">
      <Awaited answer={arrivals}>
        {(value) =>
          value.ranks.length > 0 && value.steps.length > 0 ? (
            <div class="columns">
              <ArrivalMap arrivals={value} fullAt={ALARMING_SHARE * (summary.step_us ?? 0)} />
              <LastArrivers communication={communication} />
            </div>
          ) : (
            <Absent reason={value.unknown ?? "No collective could be matched across ranks."} />
          )
        }
      </Awaited>
    </Card>
  );
}

function ArrivalMap({
  arrivals: { ranks, steps, late_us, last_rank, rank_count },
  fullAt,
}: {
  arrivals: Arrivals;
  fullAt: number;
}) {
  const byRank = ranks.map((rank, row) => ({ rank, late: late_us[row] ?? [] }));
  const isPaged = ranks.length > RANKS_PER_PAGE;
  if (isPaged) byRank.sort((a, b) => sum(b.late) - sum(a.late));
  const { shown, pager } = usePages(
    byRank,
    RANKS_PER_PAGE,
    ranks.length < rank_count ? `of ${formatCount(rank_count)} ranks, the latest first` : "ranks, the latest first",
  );
  const rows = shown.map(([{ rank, late }]) => ({
    name: String(rank),
    heading: `rank ${rank}`,
    cells: steps.map((step, column) => {
      const value = late[column] ?? null;
      const text = value === null ? "unknown" : formatTime(value);
      const marked = last_rank[column] === rank;
      return { value, text, marked, tip: lines(`Rank ${rank}, step ${step}`, `The others waited for it: ${text}`) };
    }),
  }));
  return (
    <div class="major">
      <HeatMap corner="Step" columns={steps.map(String)} rows={rows} tone="wait" fullAt={fullAt} />
      <Legend
        items={[
          { label: "how long the others waited for the rank", tone: "wait", shape: "band" },
          { label: "the step's last rank", tone: "wait", shape: "ring" },
        ]}
      />
      {pager}
    </div>
  );
}

function LastArrivers({ communication: { last_arrivers, matched } }: { communication: Communication }) {
  if (last_arrivers.length === 0) return null;
  const shown = last_arrivers.filter(({ last_count }) => last_count > 0).slice(0, LISTED_ARRIVERS);
  const hasPhases = shown.some(({ phase }) => phase);
  return (
    <div>
      <table class="ruled">
        <Headings
          columns={["Most often last", numeric("Collectives"), numeric("Late per step"), hasPhases && "Loses time in"]}
        />
        <tbody>
          {shown.map(({ rank, last_count, late_us_per_step, phase }) => (
            <tr key={rank}>
              <th scope="row">rank {rank}</th>
              <td class="number">
                {formatCount(last_count)} of {formatCount(matched)}
              </td>
              <td class="number">
                <Time value={late_us_per_step} />
              </td>
              {hasPhases && <td>{phase ?? "–"}</td>}
            </tr>
          ))}
        </tbody>
      </table>
      <p class="muted">Some rank is always last. It matters when it is the same one and the others wait long.</p>
    </div>
  );
}
