"""The host's operators and labels: looked up by kind, and which of them lies inside which."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import ior
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Times
from ddp_buckets_plugin.readers.traces.collector import Collector, Numbering
from ddp_buckets_plugin.readers.traces.inputs import Inputs, parse_inputs
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind

#: Positions in an array, as numpy gives them; ``NO_INDEX`` where there is none.
Rows = NDArray[np.intp]
#: Stands for the role of an event without a usable time.
_UNUSABLE = 255
#: ``HostEvents.spans`` remembers results of up to this many spans. More would add to a large trace's peak memory.
_MOST_KEPT_SPANS = 4096


@dataclass(eq=False)
class Spans:
    """Some rows of a table of host events, sorted by thread and start, an outer span before an inner one."""

    rows: Rows
    start_us: Times
    end_us: Times
    thread: NDArray[Any]
    name: NDArray[Any]

    @classmethod
    def of(cls, rows: Rows, start_us: Times, end_us: Times, thread: NDArray[Any], name: NDArray[Any]) -> "Spans":
        """Take columns in any order."""
        order = np.lexsort((-end_us, start_us, thread))
        return cls(rows[order], start_us[order], end_us[order], thread[order], name[order])

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: NDArray[Any]) -> "Spans":
        """``chosen`` is a mask, or positions that leave the spans sorted."""
        return Spans(
            self.rows[chosen], self.start_us[chosen], self.end_us[chosen], self.thread[chosen], self.name[chosen]
        )

    @property
    def middle_us(self) -> Times:
        """The time to ask about when nesting: rounding can push a span's ends outside its parent, but not this."""
        return (self.start_us + self.end_us) / 2

    @cached_property
    def parent(self) -> Rows:
        """The position of the innermost span around each one."""
        time_us, parent = self.middle_us + 1e-4, np.arange(-1, len(self) - 1)
        # Most spans lie inside none, and would otherwise climb past all earlier ones of their thread.
        ends, middles = _comparable(self.thread, self.end_us, self.thread, time_us)
        parent[1:][np.maximum.accumulate(ends)[:-1] < middles[1:]] = NO_INDEX
        return self._climb(parent, time_us, parent)

    @property
    def is_innermost(self) -> NDArray[np.bool_]:
        return np.asarray(np.bincount(self.parent + 1, minlength=len(self) + 1)[1:] == 0)

    def around(self, thread: NDArray[Any], time_us: Times) -> Rows:
        """Return the position of the innermost span around each moment."""
        if not (len(self.rows) and len(time_us)):
            return np.full(len(time_us), NO_INDEX)
        found = latest(self.thread, self.start_us, thread, time_us)
        # Spans seldom nest, so this settles most questions before any parent is worked out.
        found[np.maximum.accumulate(self.end_us)[found] < time_us] = NO_INDEX
        return self._climb(found, time_us)

    def _climb(self, found: Rows, time_us: Times, parent: Rows | None = None) -> Rows:
        """Replace, in place, each span that is over by its time with its nearest ancestor that is not."""
        open_queries = (found >= 0).nonzero()[0]
        while len(open_queries) and len(over := open_queries[self.end_us[found[open_queries]] < time_us[open_queries]]):
            found[over] = above = (self.parent if parent is None else parent)[found[over]]
            open_queries = over[above >= 0]
        return found


class HostEvents:
    def __init__(self, collected: Collector) -> None:
        self.collected = collected
        self.names = collected.names.texts
        self.start_us: Times = collected.operators["start"]
        self.duration_us: Times = collected.operators["duration"]
        self.thread = collected.operators["thread"]
        self.name = collected.operators["name"]
        self.role = np.frombuffer(bytes(collected.names.roles), np.uint8)[self.name]
        self.usable = np.isfinite(self.start_us) & (self.duration_us >= 0)
        self.role[~self.usable] = _UNUSABLE
        #: The tensors that ``first_tensors`` has met, with their numbers.
        self.tensors: Numbering[Tensor] = Numbering()
        self._input_texts = list(collected.inputs)
        # By row, and last for ``NO_INDEX``.
        self._input_numbers = np.full(len(self.name) + 1, NO_INDEX, np.min_scalar_type(-1 - len(collected.inputs)))
        self._input_numbers[collected.shapes["row"]] = collected.shapes["inputs"]
        self._inputs: dict[int, Inputs] = {NO_INDEX: ()}
        self._spans: dict[frozenset[EventKind], Spans] = {}
        self._roles = frozenset(collected.names.roles)
        #: Whether autograd nodes include their hooks.
        self.has_node_spans = self.has(EventKind.NODE) or self.has(EventKind.GRADIENT_NODE)
        self.node_roles = (
            (EventKind.NODE, EventKind.GRADIENT_NODE)
            if self.has_node_spans
            else (EventKind.NODE_BODY, EventKind.ACCUMULATE)
        )
        self.nodes = self.spans(*self.node_roles)

    @cached_property
    def has_shapes(self) -> bool:
        dimensions = (text.partition(b"\0")[0] for text in self._input_texts)
        return any(dims.strip(b"[] ,\t\r\n") not in (b"", b"null") for dims in dimensions)

    def has(self, role: EventKind) -> bool:
        return role in self._roles

    def on_threads(self, threads: NDArray[Any]) -> NDArray[np.bool_]:
        return _any_of(self.thread, set(threads.tolist()))

    def rows(self, *roles: EventKind) -> Rows:
        """Where neither order nor nesting matters, these cost less than spans do."""
        return _any_of(self.role, self._roles.intersection(roles)).nonzero()[0]

    def by_name(self, test: Callable[[str], object]) -> NDArray[np.bool_]:
        """Say for each of ``names`` whether it passes a test."""
        return np.array([bool(test(name)) for name in self.names], np.bool_)

    def rows_of_names(self, chosen: NDArray[np.bool_]) -> Rows:
        """``chosen`` has an entry for each of ``names``."""
        return (chosen[self.name] & self.usable).nonzero()[0] if np.count_nonzero(chosen) else np.empty(0, np.intp)

    def middles(self, rows: Rows) -> tuple[NDArray[Any], Times]:
        """Return the threads and times by which to ask what is around these rows."""
        start_us = self.start_us[rows]
        return self.thread[rows], (start_us + (start_us + self.duration_us[rows])) / 2

    def spans(self, *roles: EventKind) -> Spans:
        present = self._roles.intersection(roles)
        if present in self._spans:
            return self._spans[present]
        spans = self.spans_at(self.rows(*present))
        if len(spans) <= _MOST_KEPT_SPANS:
            self._spans[present] = spans
        return spans

    def named(self, *names: str) -> Spans:
        numbers = [self.collected.names[name] for name in names if name in self.collected.names]
        return self.spans_at((_any_of(self.name, numbers) & self.usable).nonzero()[0]) if numbers else self.spans()

    def spans_at(self, rows: Rows) -> Spans:
        start_us = self.start_us[rows]
        return Spans.of(rows, start_us, start_us + self.duration_us[rows], self.thread[rows], self.name[rows])

    def inputs(self, rows: Rows) -> list[Inputs]:
        return [self.parsed(number) for number in self.input_numbers(rows).tolist()]

    def is_tracked(self, rows: Rows) -> NDArray[np.bool_]:
        """Say which operators ran with gradients enabled. Only those whose shapes are read can tell."""
        return np.asarray(look_up(self.collected.shapes["row"], self.collected.shapes["tracked"], rows) > 0)

    def first_tensors(self, rows: Rows) -> NDArray[np.int32]:
        """Return the number in ``tensors`` of each operator's first input."""
        numbers, tensors = self.input_numbers(rows), np.full(len(self._input_texts) + 1, NO_INDEX, np.int32)
        # Numbered by first use, so that the result does not depend on the order of the file.
        for number in dict.fromkeys(numbers.tolist()):
            if (inputs := self.parsed(number)) and inputs[0]:
                tensors[number] = self.tensors[inputs[0][0]]
        return tensors.take(numbers)

    def input_numbers(self, rows: Rows) -> NDArray[Any]:
        return self._input_numbers[rows].astype(np.intp)

    def parsed(self, number: int) -> Inputs:
        if number not in self._inputs:
            self._inputs[number] = parse_inputs(self._input_texts[number])
        return self._inputs[number]


def _any_of(column: NDArray[Any], few: Collection[int]) -> NDArray[np.bool_]:
    """`np.isin` would take eight bytes for each row."""
    return reduce(ior, (column == int(number) for number in few)) if few else np.zeros(len(column), bool)


def latest(keys: NDArray[Any], times_us: Times, query_keys: NDArray[Any], query_us: Times) -> Rows:
    """For each query, find the last row with the same key that is not later. Rows are sorted by key, then time."""
    rows, queries = _comparable(keys, times_us, query_keys, query_us)
    found = rows.searchsorted(queries, "right") - 1
    if len(keys):
        found[keys[found] != query_keys] = NO_INDEX
    return found


def look_up(keys: NDArray[Any], values: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """Return the value of each wanted key, or ``NO_INDEX``. ``keys`` is sorted."""
    if not (len(keys) and len(wanted)):
        return np.full(len(wanted), NO_INDEX, values.dtype)
    # A key below all others finds the last, which is not equal to it.
    at = keys.searchsorted(wanted, "right") - 1
    found = values[at]
    found[keys[at] != wanted] = NO_INDEX
    return found


def joined(keys: NDArray[Any], values: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """As ``look_up``, for keys in any order."""
    order = keys.argsort(kind="stable")
    return look_up(keys[order], values[order], wanted)


def _comparable(keys: NDArray[Any], times_us: Times, other_keys: NDArray[Any], other_us: Times) -> list[NDArray[Any]]:
    """Return each pair of columns as one: numpy orders complex numbers by their real part first.

    ``keys`` is sorted. If all are equal, the times are enough.
    """
    if not len(keys) or keys[0] == keys[-1]:
        return [times_us, other_us]
    return [keys + 1j * times_us, other_keys + 1j * other_us]
