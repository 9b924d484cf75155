import { max, sum } from "d3-array";
import { area } from "d3-shape";
import { linearAxis, TIME_UNITS } from "../../charts/axis";
import { Legend } from "../../charts/Legend";
import { Card } from "../../components/Card";
import { Notes } from "../../components/Sentence";
import { formatTime, lines } from "../../format";
import { HISTORY_PARTS, type HistoryPoint } from "../../report";
import { edgesOf, type HistoryProps, StepChart } from "./StepChart";

const TONES: Partial<Record<string, string>> = {
  input: "loader",
  transfer: "exposed",
  waiting: "wait",
};
const PARTS = Object.entries(HISTORY_PARTS).map(([id, label = id], at) => ({ at, label, tone: TONES[id] ?? id }));

const describe = ({ parts_us }: HistoryPoint) =>
  parts_us.length > 0 &&
  lines(
    `Mean step: ${formatTime(sum(parts_us))}`,
    ...PARTS.map(({ at, label }) => (parts_us[at] ?? 0) >= 1 && `${label}: ${formatTime(parts_us[at] ?? 0)}`),
  );

export function StepTimeCard({ report, history }: HistoryProps) {
  const highest = max(history.points, ({ parts_us }) => sum(parts_us));
  if (!highest) return null;
  const edges = edgesOf(history);
  const drawn = PARTS.filter(({ at }) => history.points.some(({ parts_us }) => parts_us[at]));
  const hasGaps = history.points.some(({ parts_us }) => parts_us.length === 0);
  return (
    <Card title="Step time" scope={history.on_gpu ? "mean rank, by the GPU's clock" : "mean rank"} source="recorded">
      <StepChart
        {...{ report, history, highest, describe }}
        chart="time"
        title="Time"
        axisOver={(domain) => linearAxis(domain, TIME_UNITS)}
        height={240}
      >
        {({ x, y }) =>
          drawn.map(({ at, tone }) => {
            const layer = area<[number, HistoryPoint]>(
              ([step]) => x(step),
              ([, { parts_us }]) => y(sum(parts_us.slice(0, at))),
              ([, { parts_us }]) => y(sum(parts_us.slice(0, at + 1))),
            ).defined(([, { parts_us }]) => parts_us.length > 0);
            return <path key={tone} class="area" data-tone={tone} d={layer(edges) ?? ""} />;
          })
        }
      </StepChart>
      <Legend
        items={[...drawn, report.windows.length > 0 && { label: "profiled window", tone: "window", shape: "band" }]}
      />
      <Notes notes={[hasGaps && "The job's first ten steps and those in or beside a window are not timed."]} />
    </Card>
  );
}
