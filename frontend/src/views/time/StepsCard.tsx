import { max } from "d3-array";
import { HeatMap } from "../../charts/HeatMap";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { usePages } from "../../components/usePages";
import { usePage } from "../../data/page";
import { formatTime } from "../../format";
import { CAUSE_NAMES } from "../../report";
import { causeLegend } from "../ranks/CauseBar";
import { RankName } from "../ranks/RankName";
import { useRanks } from "../ranks/useRanks";
import { timeOf, timesAt, type ViewProps } from "../view";
import { StepCells } from "./StepCells";

const STEPS_PER_PAGE = 12;
const SLOW = "It stalls, or takes half as long again as the median step. The mean step includes it.";
const WARM_UP = "One of DDP's first iterations, or the rebuild. The mean step leaves it out.";

/** Each step of the chosen rank by cause, opening at the chosen step or at the first slow one. */
export function StepsCard(props: ViewProps) {
  const { report, rank } = props;
  const { place } = usePage();
  const slow = new Set(report.slow_steps);
  const focus = report.steps.findIndex(({ number }) => (place.step ? String(number) === place.step : slow.has(number)));
  const { shown, pager } = usePages(report.steps, STEPS_PER_PAGE, "steps", focus < 0 ? null : focus);
  const rows = shown.map(([step]) => ({ ...step, times: timesAt(rank, String(step.number)) }));
  const scale = max(rank.steps, ({ duration_us }) => duration_us) ?? 0;
  return (
    <Card
      title="Step by step"
      scope={`rank ${rank.rank}`}
      source="measured"
      controls={place.step && <Link to={{ step: "" }}>Back to the mean step ›</Link>}
    >
      <table class="bars">
        <Headings columns={["Step", "By cause", numeric("Time")]} />
        <tbody>
          {rows.map(({ number, steady, times }) => (
            <tr key={number} data-chosen={String(number) === place.step || undefined}>
              <th scope="row">
                <Link to={{ step: String(number) }} class="quiet" current={String(number) === place.step}>
                  step {number}
                </Link>{" "}
                {(slow.has(number) || !steady) && (
                  <span class={steady ? "tag slow" : "tag"} data-tip={steady ? SLOW : WARM_UP}>
                    {steady ? "slow" : "warm-up"}
                  </span>
                )}
              </th>
              <StepCells rank={rank} times={times} scale={scale} />
            </tr>
          ))}
        </tbody>
      </table>
      <Legend items={causeLegend(rows.map(({ times }) => times))} />
      {pager}
      {place.cause && report.rank_numbers.length > 1 && <CauseMap {...props} cause={place.cause} />}
    </Card>
  );
}

/** Which rank has the chosen cause, and in which step. */
function CauseMap({ report, rank: chosen, cause }: ViewProps & { cause: string }) {
  const { place, go } = usePage();
  const { ranks, remark } = useRanks({ report, rank: chosen });
  const name = CAUSE_NAMES[cause];
  if (!name) return null;
  const rows = ranks.map((rank) => ({
    name: String(rank.rank),
    heading: <RankName rank={rank} chosen={chosen} />,
    cells: report.steps.map(({ number }) => {
      const step = String(number);
      const times = timesAt(rank, step);
      const value = times && timeOf(times, cause);
      const text = value === null ? "unknown" : formatTime(value);
      return {
        value,
        text,
        tip: `Rank ${rank.rank}, step ${step}: ${text}`,
        marked: rank === chosen && step === place.step,
        onSelect: value ? () => go({ rank: String(rank.rank), step }) : undefined,
      };
    }),
  }));
  return (
    <>
      <h3>On each rank: {name}</h3>
      <HeatMap
        corner="Step"
        columns={report.steps.map(({ number }) => String(number))}
        rows={rows}
        tone="other"
        fullAt={0}
      />
      {remark}
    </>
  );
}
