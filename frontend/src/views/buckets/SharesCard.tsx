import { max, range } from "d3-array";
import { Legend } from "../../charts/Legend";
import { BarMarker, StackedBar } from "../../charts/StackedBar";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Sentence } from "../../components/Sentence";
import { usePages } from "../../components/usePages";
import { Bytes } from "../../components/values";
import { formatSize, lines } from "../../format";
import type { Sharding } from "../../report";
import { predictedLegend } from "./layout";

const RANKS_PER_PAGE = 8;

/** The parameters that each rank updates under ZeroRedundancyOptimizer, with the prediction drawn over them. */
export function SharesCard({ sharding }: { sharding: Sharding }) {
  const { owned_bytes: owned, predicted_owned_bytes: predicted, summary, rule, shares, name } = sharding;
  const { shown, pager } = usePages(range(owned.length), RANKS_PER_PAGE, "ranks");
  const scale = max([...owned, ...predicted]) ?? 0;
  return (
    <Card title="Shares of the optimizer" source={owned.length > 0 ? "measured" : undefined}>
      <p>
        <Sentence text={[summary, rule, shares].filter(Boolean).join(" ")} />
      </p>
      {owned.length > 0 && (
        <>
          <table class="bars ruled">
            <Headings columns={["Rank", numeric("Parameters"), "To scale"]} />
            <tbody>
              {shown.map(([rank]) => {
                const tip = lines(
                  `Observed: ${formatSize(owned[rank] ?? null)}`,
                  `Predicted: ${formatSize(predicted[rank] ?? null)}`,
                );
                return (
                  <tr key={rank}>
                    <th scope="row">rank {rank}</th>
                    <td class="number">
                      <Bytes value={owned[rank]} />
                    </td>
                    <td class="wide">
                      <StackedBar
                        scale={scale}
                        segments={[{ size: owned[rank] ?? 0, tone: "parameters", tip }]}
                        label={tip}
                      >
                        <BarMarker shape="outline" at={predicted[rank]} scale={scale} />
                      </StackedBar>
                    </td>
                  </tr>
                );
              })}
            </tbody>
          </table>
          <div class="chart-foot">
            <Legend items={[{ label: "observed", tone: "parameters" }, predictedLegend(name)]} />
            {pager}
          </div>
        </>
      )}
    </Card>
  );
}
