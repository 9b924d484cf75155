import { numberOf, type Place, withoutEmpty } from "../place";
import type { RunListing, RunReport } from "../report";
import { type Answers, LeftOut, type Params, type Route, type Source } from "./source";

interface Embedded {
  initial: Place;
  responses: { route: Route; params: Params; body: unknown }[];
}

const LEFT_OUT = "This exported page leaves that out. Open the run in TensorBoard to see it.";

function keyOf(route: Route, params: Params): string {
  const entries = Object.entries(withoutEmpty(params))
    .filter(([name]) => !(route === "run" && name === "rank"))
    .map(([name, value]) => [name, name === "cap" ? (numberOf(value) ?? value) : value]);
  return JSON.stringify([route, entries.sort()]);
}

function listingOf(reports: RunReport[]): RunListing {
  const runs = reports.map(({ name, strategy, world_size, simulated, summary, rank_numbers }) => {
    const file_count = rank_numbers.length;
    return {
      name,
      strategy,
      world_size,
      simulated,
      summary,
      file_count,
      revision: "",
      state: "ready" as const,
      error: null,
    };
  });
  return { logdir: "", scanning: false, errors: [], runs };
}

export function embeddedSource({ initial, responses }: Embedded): Source {
  const bodies = new Map(responses.map(({ route, params, body }) => [keyOf(route, params), body]));
  const answersTo = (route: Route) => responses.filter((response) => response.route === route);
  const listing = listingOf(answersTo("run").map(({ body }) => body as RunReport));
  return {
    exported: { initial, requests: (route) => answersTo(route).map(({ params }) => params) },
    async get<R extends Route>(route: R, params: Params) {
      const body = route === "runs" ? listing : bodies.get(keyOf(route, params));
      if (body === undefined) throw new LeftOut(LEFT_OUT);
      return { value: body as Answers[R] };
    },
  };
}
