import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { formatBytes, formatBytesAligned, formatRate, formatSize, formatTime, MIB, signed } from "../src/format";

test("sizes count in powers of two and give the exact bytes", () => {
  assert.equal(formatSize(92_243_995), "88 MiB (92,243,995 bytes)");
  assert.equal(formatBytesAligned(64 * MIB), "64.0 MiB");
});

test("sizes, times and rates read as they do in the backend's sentences", () => {
  const examples = JSON.parse(readFileSync("../tests/fixtures/number_formats.json", "utf8"));
  for (const [kind, format] of Object.entries({ bytes: formatBytes, time: formatTime, rate: formatRate }))
    for (const [value, text] of examples[kind]) assert.equal(format(value), text);
});

test("a change has a sign unless it rounds to nothing", () => {
  assert.deepEqual(
    [-1500, 1500, -0.2].map((us) => signed(us, formatTime)),
    ["−1.5 ms", "+1.5 ms", "0 µs"],
  );
});
