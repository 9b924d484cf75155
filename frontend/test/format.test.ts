import assert from "node:assert/strict";
import { test } from "node:test";
import { formatBytes, formatBytesAligned, formatRate, formatSize, formatTime, MIB, signed } from "../src/format";

test("sizes count in powers of two and give the exact bytes", () => {
  assert.equal(formatSize(92_243_995), "88 MiB (92,243,995 bytes)");
  assert.deepEqual([1023, 1536, 575 * MIB, 4189 * MIB].map(formatBytes), [
    "1,023 B",
    "1.5 KiB",
    "575 MiB",
    "4,189 MiB",
  ]);
  assert.equal(formatBytesAligned(64 * MIB), "64.0 MiB");
});

test("times keep about three digits", () => {
  assert.deepEqual([0, 999, 1234, 168_400, 1_920_000].map(formatTime), [
    "0 µs",
    "999 µs",
    "1.2 ms",
    "168 ms",
    "1.92 s",
  ]);
});

test("rates count in powers of ten", () => {
  assert.deepEqual([500, 62.5e6, 5e9].map(formatRate), ["0.5 kB/s", "62.5 MB/s", "5.0 GB/s"]);
});

test("a change has a sign unless it rounds to nothing", () => {
  assert.deepEqual(
    [-1500, 1500, -0.2].map((us) => signed(us, formatTime)),
    ["−1.5 ms", "+1.5 ms", "0 µs"],
  );
});
