import { greatest, range, sum } from "d3-array";
import { HeatMap } from "../../charts/HeatMap";
import { Legend } from "../../charts/Legend";
import { Awaited } from "../../components/Awaited";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Absent } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Time } from "../../components/values";
import { usePage } from "../../data/page";
import { useAnswer } from "../../data/useAnswer";
import { counted, formatCount, formatTime, joined, lines } from "../../format";
import type { Place } from "../../place";
import type { Arrivals, RunReport } from "../../report";
import type { ViewProps } from "../view";
import { ALARMING_SHARE } from "./OverlapCard";

const RANKS_PER_PAGE = 8;
const LISTED_ARRIVERS = 5;

interface Props {
  report: RunReport;
  arrivals: Arrivals;
}

/** A rank's timeline in a step, at the collective where it kept the others waiting. */
function placeOfCell({ ranks, steps, latest_call }: Arrivals, rank: number, column: number): Place {
  const call = latest_call[ranks.indexOf(rank)]?.[column];
  return { view: "buckets", rank: String(rank), step: String(steps[column] ?? ""), call: String(call ?? "") };
}

/** Leads to the step in which the rank is latest. Warm-up is late for reasons of its own, so it comes second. */
function ArriverLink({ report, arrivals, rank }: Props & { rank: number }) {
  const row = arrivals.ranks.indexOf(rank);
  const columns = range(arrivals.steps.length).filter((column) =>
    Number.isInteger(arrivals.latest_call[row]?.[column]),
  );
  const steady = new Set(report.steps.filter((step) => step.steady).map(({ number }) => number));
  const typical = columns.filter((column) => steady.has(arrivals.steps[column] ?? -1));
  const latest = greatest(typical.length > 0 ? typical : columns, (column) => arrivals.late_us[row]?.[column] ?? 0);
  return <Link to={placeOfCell(arrivals, rank, latest ?? -1)}>rank {rank}</Link>;
}

export function ArrivalsCard({ report }: ViewProps) {
  const arrivals = useAnswer("arrivals");
  const { matched, unmatched } = report.communication;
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
              <ArrivalMap report={report} arrivals={value} />
              <LastArrivers report={report} arrivals={value} />
            </div>
          ) : (
            <Absent reason={value.unknown ?? "No collective could be matched across ranks."} />
          )
        }
      </Awaited>
    </Card>
  );
}

function ArrivalMap({ report, arrivals }: Props) {
  const { go } = usePage();
  const { ranks, steps, late_us, last_rank, rank_count } = arrivals;
  const fullAt = ALARMING_SHARE * (report.summary.step_us ?? 0);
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
    heading: <ArriverLink report={report} arrivals={arrivals} rank={rank} />,
    cells: steps.map((step, column) => {
      const value = late[column] ?? null;
      const text = value === null ? "unknown" : formatTime(value);
      const marked = last_rank[column] === rank;
      const tip = lines(`Rank ${rank}, step ${step}`, `Its own work took this much longer than its peers': ${text}`);
      return {
        value,
        text,
        marked,
        tip,
        onSelect: value === null ? undefined : () => go(placeOfCell(arrivals, rank, column)),
      };
    }),
  }));
  return (
    <div class="major">
      <HeatMap corner="Step" columns={steps.map(String)} rows={rows} tone="wait" fullAt={fullAt} />
      <Legend
        items={[
          { label: "by how much the rank is late", tone: "wait", shape: "band" },
          { label: "the step's latest rank", tone: "wait", shape: "ring" },
        ]}
      />
      {pager}
    </div>
  );
}

function LastArrivers({ report, arrivals }: Props) {
  const { last_arrivers, matched } = report.communication;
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
              <th scope="row">
                <ArriverLink report={report} arrivals={arrivals} rank={rank} />
              </th>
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
      <p class="muted">
        Some rank is always last. It matters when it is the same one and the others wait long. A rank or a cell opens
        its timeline at the collective where they waited.
      </p>
    </div>
  );
}
