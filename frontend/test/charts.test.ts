import assert from "node:assert/strict";
import { test } from "node:test";
import { BYTE_UNITS, type Domain, linearAxis, log2Axis, TIME_UNITS } from "../src/charts/axis";
import { packRows, placeMarks } from "../src/charts/marks";
import { groupSlivers } from "../src/charts/slivers";
import { clampDomain } from "../src/charts/useZoom";
import { MIB } from "../src/format";

const labelsOf = (ticks: { label: string }[]) => ticks.map(({ label }) => label);

test("slivers join their small neighbours and never a large one", () => {
  const groups = groupSlivers([1, 1, 50, 4, 4, 4, 1], 10).map(({ first, last, size }) => [first, last, size]);
  assert.deepEqual(groups, [
    [0, 1, 2],
    [2, 2, 50],
    [3, 5, 12],
    [6, 6, 1],
  ]);
});

test("marks are cut to the view, and those outside it are dropped", () => {
  const marks = [
    [-50, -10],
    [-10, 30],
    [90, 500],
  ].map(([start, end]) => ({ start, end, tone: "a" }));
  const placed = placeMarks(marks, (value) => value, 100).map(({ left, right }) => [left, right]);
  assert.deepEqual(placed, [
    [0, 30],
    [90, 100],
  ]);
});

test("a hundred thousand marks become no more than the pixels can show", () => {
  const marks = Array.from({ length: 100_000 }, (_, index) => ({
    start: index,
    end: index + 0.5,
    tone: index % 2 ? "a" : "b",
  }));
  const placed = placeMarks(marks, (value) => value / 100, 1000);
  assert.deepEqual(
    placed.map(({ tone, count }) => [tone, count]),
    [
      ["b", 50_000],
      ["a", 50_000],
    ],
  );
});

test("items that overlap get rows of their own, up to the limit", () => {
  const items: Domain[] = [
    [0, 10],
    [2, 4],
    [3, 5],
    [10, 12],
  ];
  assert.deepEqual(
    packRows(items, (item) => item, 2),
    [
      [
        [0, 10],
        [10, 12],
      ],
      [
        [2, 4],
        [3, 5],
      ],
    ],
  );
});

test("ticks are round in their own unit, and stay apart when zoomed in", () => {
  assert.deepEqual(labelsOf(linearAxis([0, 2100 * MIB], BYTE_UNITS).ticks(2)), ["0", "1,000 MiB", "2,000 MiB"]);
  assert.deepEqual(labelsOf(linearAxis([0, 12_548 * MIB], BYTE_UNITS).ticks(2)), ["0", "5 GiB", "10 GiB"]);
  assert.deepEqual(labelsOf(linearAxis([250_000, 250_020], TIME_UNITS).ticks(2)), [
    "250,000 µs",
    "250,010 µs",
    "250,020 µs",
  ]);
});

test("a single size gets an axis with room on both sides", () => {
  assert.deepEqual(labelsOf(log2Axis([MIB, MIB], BYTE_UNITS).ticks(5)), ["512 KiB", "1 MiB", "2 MiB"]);
});

test("moving past the end keeps the span", () => {
  assert.deepEqual(clampDomain([90, 120], [0, 100]), [70, 100]);
});
