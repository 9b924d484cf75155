import { max } from "d3-array";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Headings, numeric } from "../../components/Headings";
import { Link } from "../../components/Link";
import { Absent } from "../../components/Sentence";
import { Time } from "../../components/values";
import { usePage } from "../../data/page";
import { largestTotal, MemoryBar, MemoryTotal, memoryLegend, totalName, whyNoMemory } from "../memory/MemoryBar";
import { CauseBar, causeLegend } from "../ranks/CauseBar";
import { RankName } from "../ranks/RankName";
import { Spreads } from "../ranks/Spreads";
import { useRanks } from "../ranks/useRanks";
import { stepName, timesAt, type ViewProps, whyUnknown } from "../view";

const SPREADS = ["step_us", "exposed_us", "wait_us", "memory_bytes"] as const;

/** Each rank's step time beside its memory. */
export function RanksCard({ report, rank: chosen }: ViewProps) {
  const { step } = usePage().place;
  const { ranks, isSample, remark } = useRanks({ report, rank: chosen });
  const timeScale = max(ranks, (rank) => timesAt(rank, step)?.duration_us) ?? 0;
  const memoryScale = largestTotal(ranks);
  return (
    <Card
      title="Ranks"
      scope={stepName(step)}
      controls={
        <>
          <Link to={{ view: "time" }}>Time in full ›</Link> <Link to={{ view: "memory" }}>Memory in full ›</Link>
        </>
      }
    >
      {isSample && <Spreads report={report} only={SPREADS} />}
      <table class="bars">
        <Headings
          columns={[
            "Rank",
            { name: "Step time", tip: "Measured. The mean step leaves out the first iterations and the rebuild." },
            numeric("Step"),
            memoryScale > 0 && {
              name: "Memory (MiB)",
              tip: "Point at a part to see what it is.",
            },
            memoryScale > 0 && numeric(totalName(report)),
          ]}
        />
        <tbody>
          {ranks.map((rank) => {
            const times = timesAt(rank, step);
            return (
              <tr key={rank.rank}>
                <th scope="row">
                  <RankName rank={rank} chosen={chosen} />
                </th>
                <td class={memoryScale > 0 ? "half" : "wide"}>
                  {times && <CauseBar rank={rank.rank} times={times} scale={timeScale} />}
                </td>
                <td class="number">
                  <Time value={times?.duration_us} why={whyUnknown(rank, "typical_step")} />
                </td>
                {memoryScale > 0 && (
                  <>
                    <td class="third">
                      <MemoryBar memory={rank.memory} scale={memoryScale} />
                    </td>
                    <td class="number">
                      <MemoryTotal report={report} memory={rank.memory} />
                    </td>
                  </>
                )}
              </tr>
            );
          })}
        </tbody>
        <tfoot>
          <tr>
            <td />
            <td colSpan={2}>
              <Legend items={causeLegend(ranks.map((rank) => timesAt(rank, step)))} />
            </td>
            {memoryScale > 0 && (
              <td colSpan={2}>
                <Legend items={memoryLegend(ranks)} />
              </td>
            )}
          </tr>
        </tfoot>
      </table>
      {remark}
      {memoryScale === 0 && <Absent reason={`Memory is unknown. ${whyNoMemory(chosen.memory)}`} />}
    </Card>
  );
}
