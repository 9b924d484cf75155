import { groups, sum } from "d3-array";
import { StackedBar } from "../../charts/StackedBar";
import { usePage } from "../../data/page";
import { formatTime, joined, lines } from "../../format";
import { legendOf, TONES, toneOfCause } from "../../palette";
import { CAUSE_NAMES, type CauseTime, type StepTimes } from "../../report";

const LISTED_PLACES = 4;
/** A cause under this share of the step is too thin to see, and is left out of the legend. */
const VISIBLE_SHARE = 0.01;

const describe = ({ us, phase, where }: CauseTime): string => joined(formatTime(us), phase, where);
const byCause = (times: StepTimes) => groups(times.causes, ({ cause }) => cause);
const totalUs = (parts: CauseTime[]): number => sum(parts, ({ us }) => us);

export function causeLegend(steps: (StepTimes | null)[]) {
  const visible = steps.flatMap((times) =>
    times ? byCause(times).filter(([, parts]) => totalUs(parts) >= VISIBLE_SHARE * times.duration_us) : [],
  );
  return legendOf(visible.map(([cause]) => toneOfCause(cause)));
}

/** A step by cause. Each leads to its place in the Time view. */
export function CauseBar({ rank, times, scale }: { rank: number; times: StepTimes; scale: number }) {
  const { go } = usePage();
  const segments = byCause(times).map(([cause, parts]) => {
    const size = totalUs(parts);
    const [name, time, tone] = [CAUSE_NAMES[cause], formatTime(size), toneOfCause(cause)];
    return {
      size,
      tone,
      labels: [`${name} ${time}`, time],
      tip: lines(`${name}: ${time}`, TONES[tone][1], ...parts.slice(0, LISTED_PLACES).map(describe)),
      onSelect: () => go({ view: "time", rank: String(rank), step: String(times.step ?? ""), cause }),
    };
  });
  return <StackedBar scale={scale} segments={segments} label={joined(...segments.map(({ labels }) => labels[0]))} />;
}
