import { max } from "d3-array";
import { useState } from "preact/hooks";
import { BYTE_UNITS, linearAxis } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { Ruler } from "../../charts/Ruler";
import { Card } from "../../components/Card";
import { Choice } from "../../components/fields";
import { Headings, numeric } from "../../components/Headings";
import { Absent, Notes } from "../../components/Sentence";
import { Bytes } from "../../components/values";
import { formatShare } from "../../format";
import type { RankMemory } from "../../report";
import { RankName } from "../ranks/RankName";
import { Spreads } from "../ranks/Spreads";
import { useRanks } from "../ranks/useRanks";
import type { ViewProps } from "../view";
import { largestTotal, MemoryBar, MemoryTotal, memoryLegend, totalName, whyNoMemory } from "./MemoryBar";

/** On the scale of a card that is emptier than this, the parts would be too thin to read. */
const READABLE_SHARE = 0.4;

const shareOfCapacity = ({ total_bytes, capacity_bytes }: RankMemory) =>
  total_bytes !== null && capacity_bytes ? `${formatShare((100 * total_bytes) / capacity_bytes)} of ` : null;

export function RankMemoryCard({ report, rank: chosen }: ViewProps) {
  const { ranks, isSample, remark } = useRanks({ report, rank: chosen });
  const [choice, setChoice] = useState<string | null>(null);
  const used = largestTotal(ranks);
  const capacity = max(ranks, ({ memory }) => memory.capacity_bytes) ?? 0;
  if (used === 0) {
    return (
      <Card title="Memory by rank">
        <Absent reason={whyNoMemory(chosen.memory)} />
        <Notes notes={report.memory.notes} />
      </Card>
    );
  }
  const fit = choice ?? (used > READABLE_SHARE * capacity ? "capacity" : "used");
  const scale = Math.max(used, fit === "capacity" ? capacity : 0);
  const showsCapacity = ranks.some(({ memory }) => memory.capacity_bytes && memory.capacity_bytes <= scale);
  const scaleChoice = capacity > 0 && (
    <Choice
      label="Scale"
      value={fit}
      options={[
        ["used", "Fit to use"],
        ["capacity", "Whole GPU"],
      ]}
      onChange={setChoice}
    />
  );
  return (
    <Card title="Memory by rank" scope="on one scale" controls={scaleChoice}>
      {isSample && <Spreads report={report} only={["memory_bytes"]} />}
      <table class="bars tall">
        <Headings columns={["Rank", "Parts (MiB)", numeric(totalName(report)), capacity > 0 && numeric("Capacity")]} />
        <tbody>
          {ranks.map((rank) => (
            <tr key={rank.rank}>
              <th scope="row">
                <RankName rank={rank} chosen={chosen} />
              </th>
              <td class="wide">
                <MemoryBar memory={rank.memory} scale={scale} withCapacity />
              </td>
              <td class="number strong">
                <MemoryTotal report={report} memory={rank.memory} />
              </td>
              {capacity > 0 && (
                <td class="number">
                  <span class="muted">{shareOfCapacity(rank.memory)}</span>
                  <Bytes value={rank.memory.capacity_bytes} />
                </td>
              )}
            </tr>
          ))}
        </tbody>
        <tfoot>
          <tr>
            <td />
            <td>
              <Ruler axis={linearAxis([0, scale], BYTE_UNITS)} />
            </td>
          </tr>
        </tfoot>
      </table>
      <Legend items={[...memoryLegend(ranks), showsCapacity && { label: "capacity", shape: "tick" }]} />
      {remark}
      <Notes notes={report.memory.notes} />
    </Card>
  );
}
