import assert from "node:assert/strict";
import { test } from "node:test";
import type { Finding, RunReport } from "../src/report";
import { untitled } from "../src/views/overview/EndingCard";

test("only a job that has not ended is said to wait", () => {
  const findings = [{ view: "overview", title: "A title" }] as Finding[];
  const heading = (status: string) =>
    untitled({ verdict: "A title.", ending: { status } } as RunReport, findings)[0]?.title;
  assert.deepEqual(["finished", "hung", "running"].map(heading), ["What happened", "What happened", "Where it waits"]);
});
