import { CopyButton } from "../components/Copy";
import { type Option, Select } from "../components/fields";
import { Link } from "../components/Link";
import { usePage } from "../data/page";
import { addressOfPlace } from "../data/usePlace";
import { formatTime, joined } from "../format";
import type { RankReport, RunReport } from "../report";
import { runOption, windowOption } from "../views/runs/runOption";
import { type RunView, timesAt, VIEW_NAMES, type ViewProps } from "../views/view";
import { ExportMenu } from "./ExportMenu";

const VIEWS_BY_STEP: RunView[] = ["overview", "buckets", "time", "communication"];
const VIEWS_BY_RANK: RunView[] = [...VIEWS_BY_STEP, "memory"];

interface Props {
  report?: RunReport;
  rank?: RankReport;
  view: RunView | "runs";
}

export function Sidebar({ report, rank, view }: Props) {
  const { place, go, listing, source } = usePage();
  // The listing may not know yet what reading the open run has shown.
  const runs = listing.runs.map((entry) => runOption(entry.name === report?.name ? report : entry));
  const openRun = (run: string) => go({ run, view: view === "runs" ? "overview" : place.view });
  return (
    <aside class="sidebar" aria-label="Run and view">
      <Select label="Run" value={place.run} options={runs} onChange={openRun} />
      <nav aria-label="Views">
        {Object.entries(VIEW_NAMES).map(([id, name]) => (
          <Link key={id} to={{ view: id }} current={id === view}>
            {name}
          </Link>
        ))}
        <Link to={{ view: "runs" }} current={view === "runs"} class="apart">
          All runs <span class="muted">{listing.runs.length}</span>
        </Link>
      </nav>
      {report && rank && view !== "runs" && <Pickers report={report} rank={rank} view={view} />}
      <div class="actions">
        <CopyButton label="Copy link" text={() => addressOfPlace(place)} />
        {report && view !== "runs" && !source.exported && <ExportMenu />}
      </div>
      {source.exported && (
        <p class="muted">
          Exported from DDP Buckets. What needs the traces is worked out ahead, or marked as left out.
        </p>
      )}
    </aside>
  );
}

function Pickers({ report, rank, view }: ViewProps & { view: RunView }) {
  const { place, go, source } = usePage();
  const rankNumbers = source.exported ? report.ranks.map((each) => each.rank) : report.rank_numbers;
  const steps = report.steps.map(({ number, steady }): Option => {
    const times = timesAt(rank, String(number));
    const duration = times && `${formatTime(times.duration_us)} on rank ${rank.rank}`;
    return [String(number), joined(`step ${number}`, steady ? duration : "warm-up")];
  });
  return (
    <>
      {report.windows.length > 1 && (
        <Select
          label="Profiling window"
          value={report.window?.name}
          options={report.windows.map(windowOption)}
          disabled={Boolean(source.exported)}
          onChange={(window) => go({ window })}
        />
      )}
      {VIEWS_BY_RANK.includes(view) && rankNumbers.length > 1 && (
        <Select
          label="Rank"
          value={String(rank.rank)}
          options={rankNumbers.map((number) => [String(number), `rank ${number}`])}
          onChange={(chosen) => go({ rank: chosen })}
        />
      )}
      {VIEWS_BY_STEP.includes(view) && steps.length > 0 && (
        <Select
          label="Step"
          value={place.step}
          options={[["", "mean step"], ...steps]}
          onChange={(step) => go({ step })}
        />
      )}
    </>
  );
}
