import { Whiskers } from "../../charts/Whiskers";
import { Qualifier } from "../../components/values";
import { formatBytes, formatCount, formatTime, lines } from "../../format";
import type { RunReport } from "../../report";
import { hasMixedScopes, totalName } from "../memory/MemoryBar";

const MEASURES = {
  step_us: { name: "Step", tone: "other", format: formatTime },
  compute_us: { name: "Compute", tone: "compute", format: formatTime },
  exposed_us: { name: "Exposed", tone: "exposed", format: formatTime },
  wait_us: { name: "Waiting", tone: "wait", format: formatTime },
  memory_bytes: { name: "Memory", tone: "other", format: formatBytes },
};

/** How each measure is spread over all ranks, including those that have no row. */
export function Spreads({ report, only }: { report: RunReport; only: readonly (keyof typeof MEASURES)[] }) {
  return (
    <div class="spreads">
      {only.map((key) => {
        const { tone, format } = MEASURES[key];
        const name = key === "memory_bytes" && !hasMixedScopes(report) ? totalName(report) : MEASURES[key].name;
        const spread = report.spread[key];
        if (!spread) return null;
        const { minimum, lower_quartile, median, upper_quartile, maximum, count } = spread;
        if (format(minimum) === format(maximum)) {
          return (
            <div key={key}>
              <div>
                {name}: <strong class="unbroken">{format(median)}</strong>
              </div>
              <span class="muted">on all {formatCount(count)} ranks</span>
            </div>
          );
        }
        const label = lines(
          `${name}, over ${formatCount(count)} ranks`,
          `From ${format(minimum)} to ${format(maximum)}.`,
          `Half of the ranks lie between ${format(lower_quartile)} and ${format(upper_quartile)}.`,
        );
        return (
          <div key={key}>
            <div>
              {name}: <strong class="unbroken">{format(median)}</strong> <span class="muted">median</span>
            </div>
            <Whiskers
              extent={[minimum, maximum]}
              box={[lower_quartile, upper_quartile]}
              tick={median}
              {...{ tone, label }}
            />
            <div class="ends muted">
              <span>{format(minimum)}</span>
              <span>{format(maximum)}</span>
            </div>
            <Qualifier
              text={key === "memory_bytes" && hasMixedScopes(report) && "The totals cover different things."}
            />
          </div>
        );
      })}
    </div>
  );
}
