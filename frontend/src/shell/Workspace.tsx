import type { FunctionComponent } from "preact";
import { useEffect, useErrorBoundary } from "preact/hooks";
import { Failure, Loading } from "../components/Awaited";
import { Link } from "../components/Link";
import { usePage } from "../data/page";
import { type Answer, useAnswer } from "../data/useAnswer";
import { numberOf } from "../place";
import type { RankReport, RunReport } from "../report";
import { BucketsView } from "../views/buckets/BucketsView";
import { CommunicationView } from "../views/communication/CommunicationView";
import { CompareView } from "../views/compare/CompareView";
import { Headline } from "../views/Headline";
import { HistoryView } from "../views/history/HistoryView";
import { MemoryView } from "../views/memory/MemoryView";
import { Overview } from "../views/overview/Overview";
import { PlanView } from "../views/plan/PlanView";
import { RunsView } from "../views/runs/RunsView";
import { TimeView } from "../views/time/TimeView";
import { UntracedRun } from "../views/UntracedRun";
import type { RunView, ViewProps } from "../views/view";
import { Sidebar } from "./Sidebar";

const VIEWS: Record<RunView, FunctionComponent<ViewProps>> = {
  overview: Overview,
  buckets: BucketsView,
  memory: MemoryView,
  time: TimeView,
  communication: CommunicationView,
  history: HistoryView,
  plan: PlanView,
  compare: CompareView,
};

const NO_CHOICES = { rank: "", step: "", window: "", bucket: "", bucket_cap_mb: "", link_gbit: "" };
const NOTHING_READ = "No trace of this run could be read. Replace the files named below, or choose another run.";

function chosenRank({ ranks, buckets }: RunReport, asked: number | null): RankReport | undefined {
  return ranks.find(({ rank }) => rank === asked) ?? ranks.find(({ rank }) => rank === buckets.rank) ?? ranks[0];
}

export function Workspace({ listingError }: { listingError?: Error }) {
  const { place, pin, listing, refusal, source } = usePage();
  const answer = useAnswer("run", { rank: place.rank });
  const report = answer.value?.name === place.run ? answer.value : undefined;
  const rank = report && chosenRank(report, numberOf(place.rank));
  const view =
    place.view === "runs" || Object.hasOwn(VIEWS, place.view ?? "") ? (place.view as RunView | "runs") : "overview";
  // The lasting names of what is shown go into the address, so that a link, and the page itself, keep their figures.
  const shown = answer.pending || source.exported ? undefined : answer.value;
  useEffect(() => {
    if (shown && (shown.name !== place.run || shown.window?.name !== place.window)) {
      pin({ run: shown.name, window: shown.window?.name });
    }
  }, [shown, place.run, place.window, pin]);
  const errors = [...listing.errors.map((message) => new Error(message)), ...(listingError ? [listingError] : [])];
  return (
    <div class="workspace">
      <Sidebar report={report} rank={rank} view={view} />
      <main aria-busy={view !== "runs" && answer.pending}>
        {errors.map((error) => (
          <Failure key={error.message} error={error} />
        ))}
        {refusal && (
          <div class="link-refusal">
            <Failure error={new Error(`Not applied: ${refusal.message}`)} />
          </div>
        )}
        {view === "runs" ? (
          <RunsView />
        ) : (
          <OpenRun key={`${place.run} ${view}`} answer={{ ...answer, value: report }} rank={rank} view={view} />
        )}
      </main>
    </div>
  );
}

function OpenRun({ answer, rank, view }: { answer: Answer<RunReport>; rank?: RankReport; view: RunView }) {
  const [drawingError] = useErrorBoundary(console.error);
  const { value: report, progress } = answer;
  const error = drawingError ? new Error(`This view could not be drawn: ${drawingError}`) : answer.error;
  if (error) return <RunFailure error={error} />;
  if (!report) return <Loading progress={progress} />;
  if (report.summary.untraced) {
    if (view === "history") return <HistoryView report={report} />;
    return view === "compare" ? <CompareView report={report} /> : <UntracedRun {...{ report, rank, view }} />;
  }
  if (!rank) return <Headline report={report} answer={NOTHING_READ} />;
  const View = VIEWS[view];
  return (
    <>
      {progress && <Loading progress={progress} />}
      {!answer.pending && <Departures report={report} rank={rank} />}
      <View report={report} rank={rank} />
    </>
  );
}

/** Says where the page is not what the reader may take it for. */
function Departures({ report: { window, windows, rank_numbers }, rank }: ViewProps) {
  const { place, source } = usePage();
  const later = windows.findLast(({ index, complete }) => complete && window && index > window.index);
  const lacksRank = place.rank && !rank_numbers.includes(Number(place.rank));
  if (!lacksRank && (!later || source.exported)) return null;
  return (
    <p class="muted" role="status">
      {lacksRank && `This run has no trace of rank ${place.rank}, so rank ${rank.rank} is shown. `}
      {later && !source.exported && (
        <>
          This is window {window?.index}.{" "}
          <Link to={{ window: later.name }}>Show the latest, window {later.index} ›</Link>
        </>
      )}
    </p>
  );
}

function RunFailure({ error }: { error: Error }) {
  const { place, reload } = usePage();
  const hasChoices = Object.keys(NO_CHOICES).some((key) => key in place);
  return (
    <>
      <header class="headline">
        <h1>This run cannot be shown</h1>
      </header>
      <Failure error={error} />
      <p class="row">
        <button type="button" onClick={reload}>
          Try again
        </button>
        {hasChoices && <Link to={NO_CHOICES}>Open it without the link's rank, step and window</Link>}
        <Link to={{ view: "runs" }}>See all runs</Link>
      </p>
    </>
  );
}
