import { max } from "d3-array";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { usePage } from "../../data/page";
import { causeLegend } from "../ranks/CauseBar";
import { RankName } from "../ranks/RankName";
import { Spreads } from "../ranks/Spreads";
import { useRanks } from "../ranks/useRanks";
import { stepName, timesAt, type ViewProps } from "../view";
import { StepCells } from "./StepCells";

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
                <StepCells rank={rank} times={times} scale={scale} />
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
