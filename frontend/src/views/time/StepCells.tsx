import { Time } from "../../components/values";
import type { RankReport, StepTimes } from "../../report";
import { CauseBar } from "../ranks/CauseBar";
import { whyUnknown } from "../view";

/** The two cells of a row that show one rank's step: its causes and its length. */
export function StepCells({ rank, times, scale }: { rank: RankReport; times: StepTimes | null; scale: number }) {
  return (
    <>
      <td class="wide">{times && <CauseBar rank={rank.rank} times={times} scale={scale} />}</td>
      <td class="number">
        <Time value={times?.duration_us} why={whyUnknown(rank, "typical_step")} />
      </td>
    </>
  );
}
