import assert from "node:assert/strict";
import { test } from "node:test";
import { hashOfPlace, move, placeFromHash } from "../src/place";

test("any run name survives the address", () => {
  const place = { run: "a/b c+d&e=f#é%20", view: "plan", rank: "0", cap: "0.25" };
  assert.deepEqual(placeFromHash(hashOfPlace(place, "")), place);
});

test("other plugins' tokens are kept and our old ones are not", () => {
  const hash = hashOfPlace({ run: "new" }, "#ddp_buckets&runFilter=x&p.ddp_buckets.rank=3");
  assert.equal(hash, "#ddp_buckets&runFilter=x&p.ddp_buckets.run=new");
});

test("a broken escape in the address does not stop the page", () => {
  assert.deepEqual(placeFromHash("#ddp_buckets&p.ddp_buckets.run=100%"), { run: "100%" });
});

test("another run keeps the view and the base, and drops choices within the old run", () => {
  const from = { run: "a", view: "compare", base: "c", rank: "7", bucket_cap_mb: "5" };
  assert.deepEqual(move(from, { run: "b" }), { run: "b", view: "compare", base: "c" });
});

test("another window drops the step, and an empty value drops its key", () => {
  assert.deepEqual(move({ run: "a", step: "4", rank: "1" }, { window: "0", rank: "" }), { run: "a", window: "0" });
});

test("every released link parameter is still read", () => {
  const names = "run base view window rank step bucket bucket_cap_mb link_gbit cap torch link views compress".split(
    " ",
  );
  const hash = `#ddp_buckets${names.map((name) => `&p.ddp_buckets.${name}=1`).join("")}`;
  assert.deepEqual(Object.keys(placeFromHash(hash)).sort(), names.sort());
});
