import assert from "node:assert/strict";
import { test } from "node:test";
import { embeddedSource } from "../src/data/embedded";
import { fileNameIn } from "../src/data/server";
import { LeftOut } from "../src/data/source";

const report = { name: "a", rank_numbers: [0, 1], simulated: "All of it." };
const source = embeddedSource({
  initial: { run: "a" },
  responses: [
    { route: "run", params: { run: "a" }, body: report },
    { route: "plan", params: { run: "a", cap: "25.0" }, body: "plan at 25" },
  ],
});

test("an exported page answers whatever the order and spelling of the parameters", async () => {
  assert.deepEqual(await source.get("plan", { cap: "25", views: "", run: "a" }), { value: "plan at 25" });
  assert.deepEqual(await source.get("run", { run: "a", rank: "1" }), { value: report });
});

test("it never passes off another answer for one that it lacks", async () => {
  await assert.rejects(source.get("plan", { run: "a", cap: "25", views: "1" }), LeftOut);
});

test("its list of runs comes from its reports", async () => {
  const { runs } = (await source.get("runs", {})).value;
  assert.deepEqual(
    runs.map(({ name, simulated }) => [name, simulated]),
    [["a", "All of it."]],
  );
});

test("a download takes the full name where the server gives one", () => {
  assert.equal(fileNameIn(`attachment; filename="r_.csv"; filename*=UTF-8''r%C3%A9.csv`), "ré.csv");
  assert.equal(fileNameIn('attachment; filename="run.csv"'), "run.csv");
});
