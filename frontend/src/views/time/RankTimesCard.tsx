import { max } from "d3-array";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Time } from "../../components/values";
import { usePage } from "../../data/page";
import { CauseBar, causeLegend } from "../ranks/CauseBar";
import { RankName } from "../ranks/RankName";
import { Spreads } from "../ranks/Spreads";
import { useRanks } from "../ranks/useRanks";
import { stepName, timesAt, type ViewProps, whyUnknown } from "../view";

/** The chosen step of each rank, by cause. */
export function RankTimesCard(props: ViewProps) {
  const { step } = usePage().place;
  const { ranks, isSample, remark } = useRanks(props);
  const scale = max(ranks, (rank) => timesAt(rank, step)?.duration_us) ?? 0;
  return (
    <Card title="Rank by rank" scope={stepName(step)} source="measured">
      {isSample && <Spreads report={props.report} only={["step_us", "compute_us", "exposed_us", "wait_us"]} />}
      <table class="bars">
        <Headings columns={["Rank", "By cause", numeric("Time")]} />
        <tbody>
          {ranks.map((rank) => {
            const times = timesAt(rank, step);
            return (
              <tr key={rank.rank}>
                <th scope="row">
                  <RankName rank={rank} chosen={props.rank} />
                </th>
                <td class="wide">{times && <CauseBar rank={rank.rank} times={times} scale={scale} />}</td>
                <td class="number">
                  <Time value={times?.duration_us} why={whyUnknown(rank, "typical_step")} />
                </td>
              </tr>
            );
          })}
        </tbody>
      </table>
      <Legend items={causeLegend(ranks.map((rank) => timesAt(rank, step)))} />
      {remark}
    </Card>
  );
}
