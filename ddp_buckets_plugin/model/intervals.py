"""Sets of time, as sorted spans that do not overlap."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from ddp_buckets_plugin.model.trace import Times


class Intervals(Struct, frozen=True):
    start_us: Times
    end_us: Times

    @classmethod
    def union(cls, start_us: ArrayLike, end_us: ArrayLike, gap_us: float = 0.0) -> "Intervals":
        """Merge spans given in any order, also across gaps of up to ``gap_us``."""
        starts, ends = np.asarray(start_us, np.float64), np.asarray(end_us, np.float64)
        if not len(starts):
            return cls(starts, ends)
        if not (starts[1:] >= starts[:-1]).all():
            order = np.argsort(starts, kind="stable")
            starts, ends = starts[order], ends[order]
        reach = np.maximum.accumulate(ends)
        apart = starts[1:] > reach[:-1] + gap_us
        return cls(starts[np.concatenate(([True], apart))], reach[np.concatenate((apart, [True]))])

    @classmethod
    def of(cls, spans: Iterable[tuple[float, float]]) -> "Intervals":
        pairs = np.array(list(spans), np.float64).reshape(-1, 2)
        return cls.union(pairs[:, 0], pairs[:, 1])

    @property
    def length_us(self) -> float:
        return float((self.end_us - self.start_us).sum())

    def covered_us(self, start_us: ArrayLike, end_us: ArrayLike) -> Times:
        """Return how much of each given span lies in this set."""
        starts, ends = np.asarray(start_us, np.float64), np.asarray(end_us, np.float64)
        if not len(self.start_us):
            return np.zeros_like(starts)
        totals = np.concatenate(([0.0], (self.end_us - self.start_us).cumsum()))

        def covered_before(times: Times) -> Times:
            begun = self.start_us.searchsorted(times, "right")
            still_to_come = np.where(begun > 0, np.maximum(self.end_us[begun - 1] - times, 0.0), 0.0)
            return np.asarray(totals[begun] - still_to_come, np.float64)

        return covered_before(ends) - covered_before(starts)

    def uncovered_us(self, start_us: Times, end_us: Times) -> Times:
        """Return how much of each given span lies outside this set."""
        return np.maximum(end_us - start_us - self.covered_us(start_us, end_us), 0.0)

    def apart_from_us(self, other: "Intervals", start_us: Times, end_us: Times) -> Times:
        """Return how much of each given span lies in this set and not in the other."""
        either = Intervals.union(np.append(self.start_us, other.start_us), np.append(self.end_us, other.end_us))
        return either.covered_us(start_us, end_us) - other.covered_us(start_us, end_us)

    def without(self, other: "Intervals") -> "Intervals":
        if not len(self.start_us):
            return self
        span_us = float(self.start_us[0]), float(self.end_us[-1])
        outside = self.gaps(*span_us)
        either = Intervals.union(np.append(outside.start_us, other.start_us), np.append(outside.end_us, other.end_us))
        return either.gaps(*span_us)

    def touching(self, other: "Intervals") -> "Intervals":
        """Return the spans that share any time with the other set."""
        shared = other.end_us.searchsorted(self.start_us) < other.start_us.searchsorted(self.end_us, "right")
        return Intervals(self.start_us[shared], self.end_us[shared])

    def overlap_us(self, other: "Intervals") -> float:
        return float(self.covered_us(other.start_us, other.end_us).sum())

    def clipped(self, start_us: float, end_us: float) -> "Intervals":
        inside = slice(self.end_us.searchsorted(start_us, "right"), self.start_us.searchsorted(end_us))
        return Intervals(np.maximum(self.start_us[inside], start_us), np.minimum(self.end_us[inside], end_us))

    def gaps(self, start_us: float, end_us: float) -> "Intervals":
        """Return the parts of a span that lie outside this set."""
        inside = self.clipped(start_us, end_us)
        starts, ends = np.concatenate(([start_us], inside.end_us)), np.concatenate((inside.start_us, [end_us]))
        return Intervals(starts[ends > starts], ends[ends > starts])
