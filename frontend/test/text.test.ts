import assert from "node:assert/strict";
import { test } from "node:test";
import { rewordFlags, splitCode, splitQuantities } from "../src/text";
import { sentWords } from "../src/views/memory/phaseNames";

test("code stands between pairs of backticks", () => {
  assert.deepEqual(splitCode("Pass `a=<b>` once ` only"), ["Pass ", "a=<b>", " once ` only"]);
});

test("a number stays with its unit, but not with a word that starts like one", () => {
  assert.deepEqual(splitQuantities("4,189 MiB in 3 steps at 1.2 GB/s."), [
    "",
    "4,189 MiB",
    " in 3 steps at ",
    "1.2 GB/s",
    ".",
  ]);
});

test("our flags become the tab's fields or TensorBoard's flags, and those of other programs stay", () => {
  assert.equal(rewordFlags("Give it (`--link-gbit`)."), "Give it (the field for the link's speed).");
  assert.equal(rewordFlags("Raise `--max-trace-gib`."), "Raise TensorBoard's `--ddp_buckets_max_trace_gib`.");
  assert.equal(rewordFlags("Start it with `--pid=host`."), "Start it with `--pid=host`.");
});

test("DDP sends a bucket, and FSDP reduces a unit", () => {
  assert.deepEqual([sentWords("bucket", 0), sentWords("unit")], ["bucket 0 sent", "unit reduced"]);
});
