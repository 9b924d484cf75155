import type { Place } from "../place";
import type * as report from "../report";

export interface Answers {
  runs: report.RunListing;
  run: report.RunReport;
  timeline: report.Timeline;
  ranks_timeline: report.RanksTimeline;
  arrivals: report.Arrivals;
  memory_curve: report.MemoryCurve;
  balance: report.Balance;
  plan: report.Plan;
  compare: report.Comparison;
  peer: report.TbProfilerTable;
}

export type Route = keyof Answers;
export type Params = Record<string, string>;

/** The answer, or how far the server has got in reading the run. */
export type Reply<R extends Route> = { value: Answers[R] } | { progress: report.Progress };

/** Where answers come from: the server, or the data inside an exported page. */
export interface Source {
  get<R extends Route>(route: R, params: Params): Promise<Reply<R>>;
  /** Only in an exported page: where it opens, and the requests to a route that it can answer. */
  exported?: { initial: Place; requests(route: Route): Params[] };
}

/** The exported page does not hold this answer. That is no failure, so it is shown as a note. */
export class LeftOut extends Error {}

/** The value of one parameter will not do. Without it the page can be shown. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly parameter: keyof Place,
    readonly value: string,
  ) {
    super(message);
  }
}
