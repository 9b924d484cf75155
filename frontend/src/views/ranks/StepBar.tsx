import { StackedBar } from "../../charts/StackedBar";
import { formatTime, joined, lines } from "../../format";
import { legendOf, TONES } from "../../palette";
import type { StepTimes } from "../../report";

const PARTS = ["compute", "overlapped", "exposed", "other"] as const;

export const STEP_LEGEND = legendOf(PARTS);

export function StepBar({ times, scale }: { times: StepTimes; scale: number }) {
  const segments = PARTS.map((tone) => {
    const size = times[`${tone}_us`];
    const [name, meaning] = TONES[tone];
    return { tone, size, labels: [formatTime(size)], tip: lines(`${name}: ${formatTime(size)}`, meaning) };
  });
  const label = joined(...segments.map(({ tone, size }) => `${tone} ${formatTime(size)}`));
  return <StackedBar scale={scale} segments={segments} label={label} />;
}
