"""Spans of host time on threads, and which of them lies inside which."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.model.columns import NO_INDEX, Times

#: Positions in an array, as numpy gives them; ``NO_INDEX`` where there is none.
Rows = NDArray[np.intp]


def take(values: NDArray[Any], positions: NDArray[Any], missing: float) -> NDArray[Any]:
    """Return ``values[positions]``, with ``missing`` for ``NO_INDEX``."""
    return np.asarray(np.append(values, np.array([missing], values.dtype))[positions])


def latest(keys: NDArray[Any], times_us: Times, query_keys: NDArray[Any], query_us: Times) -> Rows:
    """For each query, find the last row with the same key that is not later. Rows are sorted by key, then time."""
    # numpy orders complex numbers by their real part first, which makes them two-column keys.
    found = np.searchsorted(keys + 1j * times_us, query_keys + 1j * query_us, side="right") - 1
    return np.where(take(keys, found, NO_INDEX) == query_keys, found, NO_INDEX)


class Spans:
    """Some rows of a table of host events, sorted by thread and start, an outer span before an inner one."""

    def __init__(self, rows: Rows, start_us: Times, end_us: Times, thread: NDArray[Any], name: NDArray[Any]) -> None:
        order = np.lexsort((-end_us, start_us, thread))
        self.rows = rows[order]
        self.start_us = start_us[order]
        self.end_us = end_us[order]
        self.thread = thread[order]
        self.name = name[order]

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: NDArray[Any]) -> "Spans":
        return Spans(*(column[chosen] for column in (self.rows, self.start_us, self.end_us, self.thread, self.name)))

    @property
    def middle_us(self) -> Times:
        """The time to ask about when nesting: rounding can push a span's ends outside its parent, but not this."""
        return (self.start_us + self.end_us) / 2

    @cached_property
    def parent(self) -> Rows:
        """The position of the innermost span around each one."""
        same_thread = np.diff(self.thread, prepend=NO_INDEX) == 0
        parent = np.where(same_thread, np.arange(len(self)) - 1, NO_INDEX)
        return self._climb(parent, parent, self.middle_us + 1e-4)

    def around(self, thread: NDArray[Any], time_us: Times) -> Rows:
        """Return the position of the innermost span around each moment."""
        return self._climb(latest(self.thread, self.start_us, thread, time_us), self.parent, time_us)

    def _climb(self, found: Rows, parent: Rows, time_us: Times) -> Rows:
        """Replace, in place, each span that is over by its time with its nearest ancestor that is not."""
        open_queries = np.flatnonzero(found >= 0)
        while len(open_queries := open_queries[self.end_us[found[open_queries]] < time_us[open_queries]]):
            found[open_queries] = parent[found[open_queries]]
            open_queries = open_queries[found[open_queries] >= 0]
        return found
