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
        order = starts.argsort(kind="stable")
        starts, reach, is_edge = starts[order], np.maximum.accumulate(ends[order]), np.empty(len(starts) + 1, np.bool_)
        is_edge[0] = is_edge[-1] = True
        is_edge[1:-1] = starts[1:] > (reach[:-1] + gap_us if gap_us else reach[:-1])
        return cls(starts[is_edge[:-1]], reach[is_edge[1:]])

    @classmethod
    def of(cls, spans: Iterable[tuple[float, float]]) -> "Intervals":
        pairs = np.array(list(spans), np.float64).reshape(-1, 2)
        return cls.union(pairs[:, 0], pairs[:, 1])

    @staticmethod
    def joined(*sets: "Intervals") -> "Intervals":
        starts, ends = [one.start_us for one in sets], [one.end_us for one in sets]
        return Intervals.union(np.concatenate(starts), np.concatenate(ends)) if sets else Intervals.of(())

    @property
    def length_us(self) -> float:
        return float((self.end_us - self.start_us).sum())

    def covered_us(self, start_us: ArrayLike, end_us: ArrayLike) -> Times:
        """Return how much of each given span lies in this set."""
        if not len(self.start_us):
            return np.zeros(np.shape(start_us))
        times = np.array((start_us, end_us), np.float64)
        totals, begun = np.zeros(len(self.start_us) + 1), self.start_us.searchsorted(times, "right")
        np.add.accumulate(self.end_us - self.start_us, out=totals[1:])
        still_to_come = np.maximum(self.end_us[begun - 1] - times, 0.0)
        still_to_come[begun == 0] = 0.0
        covered_before = totals[begun] - still_to_come
        return np.asarray(covered_before[1] - covered_before[0])

    def uncovered_us(self, start_us: Times, end_us: Times) -> Times:
        """Return how much of each given span lies outside this set."""
        return np.maximum(end_us - start_us - self.covered_us(start_us, end_us), 0.0)

    def apart_from_us(self, other: "Intervals", start_us: Times, end_us: Times) -> Times:
        """Return how much of each given span lies in this set and not in the other."""
        if not len(self.start_us):
            return np.zeros(len(start_us))
        return self.joined(self, other).covered_us(start_us, end_us) - other.covered_us(start_us, end_us)

    def without(self, other: "Intervals") -> "Intervals":
        if not len(self.start_us):
            return self
        span_us = float(self.start_us[0]), float(self.end_us[-1])
        return self.joined(self.gaps(*span_us), other).gaps(*span_us)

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
        kept = ends > starts
        return Intervals(starts[kept], ends[kept])
