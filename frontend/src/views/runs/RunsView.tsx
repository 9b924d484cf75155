import { ascending, descending } from "d3-array";
import { Card } from "../../components/Card";
import { Link } from "../../components/Link";
import { Absent, Sentence } from "../../components/Sentence";
import { pageOf } from "../../components/usePages";
import { Bytes, Quantity, SimulatedTag, Time } from "../../components/values";
import { usePage } from "../../data/page";
import { counted, formatCount, formatPace, joined } from "../../format";
import { numberOf } from "../../place";
import type { RunEntry, RunSummary } from "../../report";
import { STRATEGY_NAMES } from "../../report";
import { SeverityMark } from "../Findings";
import { SyncMark } from "../SyncMark";
import { isUnreadable, matches } from "./filter";

const RUNS_PER_PAGE = 50;
/** The run, its ranks, its memory and its worst finding. */
const COLUMNS_WITHOUT_TRACE = 4;
const SEVERITY_ORDER = { info: 1, warning: 2, critical: 3 };
const SYNC_ORDER = { synced: 1, unknown: 2, diverging: 3 };
const WHY_UNKNOWN = "The run's files do not show this. Open the run to see what would.";
const ONLY_TENSORS = "Only the tensors that the traces show are counted. The run's Memory view says which.";

const hasFailed = ({ ending }: RunSummary): boolean => ending === "hung" || ending === "crashed";

/** By severity, and within one by cost. Failed jobs are the worst, then drifting replicas.
    An unreadable run follows the critical ones. */
function trouble(run: RunEntry): number | undefined {
  const { summary } = run;
  if (isUnreadable(run)) return SEVERITY_ORDER.critical - 0.001;
  if (!summary) return undefined;
  if (hasFailed(summary)) return SEVERITY_ORDER.critical + 1;
  const cost = summary.sync === "diverging" ? 0.99 : Math.min(summary.worst_cost_pct ?? 0, 100) / 200;
  return summary.worst_severity ? SEVERITY_ORDER[summary.worst_severity] + cost : 0;
}

const SORT_KEYS = {
  // Padding the numbers puts exp_2 before exp_10.
  Run: (run: RunEntry) => run.name.toLowerCase().replace(/\d+/g, (digits) => digits.padStart(24, "0")),
  Ranks: (run: RunEntry) => run.world_size ?? run.summary?.rank_count,
  Replicas: ({ summary }: RunEntry) => summary?.sync && SYNC_ORDER[summary.sync],
  Buckets: (run: RunEntry) => run.summary?.bucket_count,
  "Step time": (run: RunEntry) => run.summary?.mean_step_us,
  "Samples/s": (run: RunEntry) => run.summary?.samples_per_s,
  "Exposed communication": (run: RunEntry) => run.summary?.exposed_us,
  Memory: (run: RunEntry) => run.summary?.peak_memory_bytes,
  "Worst finding": trouble,
};
type ColumnName = keyof typeof SORT_KEYS;

const COLUMN_TIPS: Partial<Record<ColumnName, string>> = {
  Replicas: "Whether every gradient reaches a collective, so that all ranks train one model.",
  "Samples/s": "Over all ranks and accumulation passes, from the mean step.",
  "Step time": "The mean of the steady steps, over all ranks.",
  "Exposed communication": "Communication in the mean step that no compute hides, as a mean over the ranks.",
  Memory:
    "The fullest rank, as far as the run's files show it: the whole GPU, PyTorch's allocator, or only the known tensors.",
};

/** Runs without a value come last in either direction. */
function sorted(runs: RunEntry[], column: ColumnName, rising: boolean): RunEntry[] {
  const key = (run: RunEntry) => SORT_KEYS[column](run) ?? undefined;
  const order = rising ? ascending : descending;
  const known = runs.filter((run) => key(run) !== undefined).sort((a, b) => order(key(a), key(b)));
  return [...known, ...runs.filter((run) => key(run) === undefined)];
}

export function RunsView() {
  const { listing, place, go } = usePage();
  const { filter = "", sort = "-Worst finding" } = place;
  const rising = !sort.startsWith("-");
  const asked = sort.replace(/^-/, "");
  const column = (Object.hasOwn(SORT_KEYS, asked) ? asked : "Run") as ColumnName;
  const runs = sorted(
    listing.runs.filter((run) => matches(run, filter)),
    column,
    rising,
  );
  const turn = (page: number) => go({ page: page > 0 ? String(page + 1) : "" });
  const { shown, pager } = pageOf(runs, RUNS_PER_PAGE, "runs", Math.floor(numberOf(place.page) ?? 1) - 1, turn);
  const unread = listing.runs.filter(({ state }) => state === "unread" || state === "loading").length;
  const search = (
    <input
      type="search"
      aria-label="Filter runs"
      placeholder="Name, finding or state"
      value={filter}
      onInput={(event) => go({ filter: event.currentTarget.value })}
    />
  );
  return (
    <>
      <header class="headline">
        <h1>{counted(listing.runs.length, "run")}</h1>
        <p class="muted">{joined(listing.logdir, unread > 0 && `${unread} still to be read`)}</p>
      </header>
      <Card title="Runs" scope="figures of the mean step" controls={search}>
        <table class="runs">
          <thead>
            <tr>
              {(Object.keys(SORT_KEYS) as ColumnName[]).map((name) => (
                <th
                  key={name}
                  class={["Run", "Replicas", "Worst finding"].includes(name) ? "" : "number"}
                  aria-sort={name === column ? (rising ? "ascending" : "descending") : undefined}
                >
                  <button
                    type="button"
                    class="plain"
                    data-tip={COLUMN_TIPS[name]}
                    onClick={() => go({ sort: (name === column ? !rising : name === "Run") ? name : `-${name}` })}
                  >
                    {name}
                  </button>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {shown.map(([run]) => (
              <RunRow key={run.name} run={run} />
            ))}
          </tbody>
        </table>
        {runs.length === 0 && <Absent reason="No run matches the filter." />}
        {pager}
      </Card>
    </>
  );
}

function RunRow({ run }: { run: RunEntry }) {
  // An exported page holds one window of each run, and has no name for it.
  const window = (!usePage().source.exported && run.summary?.window) || "";
  const waiting = `${counted(run.file_count, "file")}, ${run.state === "loading" ? "being read…" : "not read yet"}`;
  return (
    <tr>
      <th scope="row" class="prose">
        <Link to={{ run: run.name, view: "overview", window }}>{run.name}</Link> <SimulatedTag what={run.simulated} />{" "}
        {run.summary && !["finished", "unknown"].includes(run.summary.ending) && (
          <span class={hasFailed(run.summary) ? "tag failed" : "tag"}>{run.summary.ending}</span>
        )}
      </th>
      {run.summary && !isUnreadable(run) ? (
        <SummaryCells run={run} summary={run.summary} />
      ) : (
        <td colSpan={8} class="muted prose">
          {isUnreadable(run) && <SeverityMark severity="critical" />}
          <Sentence text={run.error ?? (run.summary ? "No trace of it could be read." : waiting)} />
        </td>
      )}
    </tr>
  );
}

function SummaryCells({ run: { strategy, world_size }, summary }: { run: RunEntry; summary: RunSummary }) {
  const ranksMissing = world_size !== null && summary.rank_count < world_size;
  if (summary.untraced) {
    return (
      <>
        <td class="number">
          <Quantity value={world_size ?? (summary.rank_count || null)} why={WHY_UNKNOWN} format={formatCount} />
        </td>
        <td colSpan={Object.keys(SORT_KEYS).length - COLUMNS_WITHOUT_TRACE} class="number muted">
          <span data-tip="The run has only a log, dumps, an allocator snapshot or a capture of the GPUs.">
            no trace
          </span>
        </td>
        <MemoryAndFinding summary={summary} />
      </>
    );
  }
  return (
    <>
      <td class="number">
        {formatCount(summary.rank_count)}
        {ranksMissing && ` of ${formatCount(world_size)}`}
      </td>
      <td>{summary.sync ? <SyncMark status={summary.sync} /> : <span class="muted">–</span>}</td>
      <td class="number">
        {strategy !== "ddp" ? (
          <span class="muted">{STRATEGY_NAMES[strategy ?? "none"]}</span>
        ) : (
          <Quantity value={summary.bucket_count} why={WHY_UNKNOWN} format={formatCount} />
        )}
      </td>
      <td class="number">
        <Time value={summary.mean_step_us} why={WHY_UNKNOWN} />
      </td>
      <td class="number">
        <Quantity value={summary.samples_per_s} why={WHY_UNKNOWN} format={formatPace} />
      </td>
      <td class="number">
        {strategy === "none" && !summary.sync ? (
          <span class="muted">–</span>
        ) : (
          <Time value={summary.exposed_us} why={WHY_UNKNOWN} />
        )}
      </td>
      <MemoryAndFinding summary={summary} />
    </>
  );
}

function MemoryAndFinding({ summary }: { summary: RunSummary }) {
  return (
    <>
      <td class="number">
        {summary.memory_is_partial && <span data-tip={ONLY_TENSORS}>≥ </span>}
        <Bytes value={summary.peak_memory_bytes} why={WHY_UNKNOWN} />
      </td>
      <td class="prose">
        {summary.worst_severity && <SeverityMark severity={summary.worst_severity} />}
        {summary.worst_finding ? <Sentence text={summary.worst_finding} /> : <span class="muted">none</span>}{" "}
        {summary.problem_count > 0 && <span class="tag">{counted(summary.problem_count, "file problem")}</span>}
      </td>
    </>
  );
}
