"""The host's operators and labels: looked up by kind, and which of them lies inside which."""

from functools import cached_property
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


class HostEvents:
    def __init__(self, collected: Collector) -> None:
        self.collected = collected
        self.names = collected.names.texts
        self.start_us: Times = collected.operators["start"]
        self.duration_us: Times = collected.operators["duration"]
        self.thread = collected.operators["thread"]
        self.name = collected.operators["name"]
        self.role = np.array(collected.names.roles, np.uint8)[self.name]
        self.usable = np.isfinite(self.start_us) & (self.duration_us >= 0)
        self.role[~self.usable] = _UNUSABLE
        #: The tensors that ``first_tensors`` has met, with their numbers.
        self.tensors: Numbering[Tensor] = Numbering()
        self._input_texts = [text.partition(b"\0")[::2] for text in collected.inputs]
        self._inputs: dict[int, Inputs] = {NO_INDEX: ()}
        #: Whether autograd nodes include their hooks.
        self.has_node_spans = self.has(EventKind.NODE) or self.has(EventKind.GRADIENT_NODE)
        self.node_roles = (
            (EventKind.NODE, EventKind.GRADIENT_NODE)
            if self.has_node_spans
            else (EventKind.NODE_BODY, EventKind.ACCUMULATE)
        )
        self.nodes = self.spans(*self.node_roles)

    @property
    def has_shapes(self) -> bool:
        return any(dims.strip(b"[] ,\t\r\n") not in (b"", b"null") for dims, _ in self._input_texts)

    def has(self, role: EventKind) -> bool:
        return role in self.collected.names.roles

    def on_threads(self, threads: NDArray[Any]) -> NDArray[np.bool_]:
        """Say which operators ran on these few threads. `np.isin` would take eight bytes for each."""
        chosen = np.zeros(len(self.thread), bool)
        for thread in set(threads.tolist()):
            chosen |= self.thread == thread
        return chosen

    def spans(self, *roles: EventKind) -> Spans:
        chosen = np.zeros(len(self.role), bool)
        for role in filter(self.has, roles):
            chosen |= self.role == int(role)
        return self.spans_at(np.flatnonzero(chosen))

    def named(self, *names: str) -> Spans:
        chosen = np.zeros(len(self.name), bool)
        for name in filter(self.collected.names.__contains__, names):
            chosen |= self.name == self.collected.names[name]
        return self.spans_at(np.flatnonzero(chosen & self.usable))

    def spans_at(self, rows: Rows) -> Spans:
        start_us = self.start_us[rows]
        return Spans(rows, start_us, start_us + self.duration_us[rows], self.thread[rows], self.name[rows])

    def inputs(self, rows: Rows) -> list[Inputs]:
        return [self._parsed(number) for number in self.input_numbers(rows).tolist()]

    def is_tracked(self, rows: Rows) -> NDArray[np.bool_]:
        """Say which operators ran with gradients enabled. Only those whose shapes are read can tell."""
        return np.asarray(look_up(self.collected.shapes["row"], self.collected.shapes["tracked"], rows) > 0)

    def first_tensors(self, rows: Rows) -> NDArray[np.int32]:
        """Return the number in ``tensors`` of each operator's first input."""
        numbers, firsts, positions = np.unique(self.input_numbers(rows), return_index=True, return_inverse=True)
        tensors = np.full(len(numbers), NO_INDEX, np.int32)
        # Numbered by first use, so that the result does not depend on the order of the file.
        for position in np.argsort(firsts).tolist():
            inputs = self._parsed(int(numbers[position]))
            if inputs and inputs[0]:
                tensors[position] = self.tensors[inputs[0][0]]
        return tensors[positions]

    def input_numbers(self, rows: Rows) -> NDArray[Any]:
        return look_up(self.collected.shapes["row"], self.collected.shapes["inputs"], rows)

    def _parsed(self, number: int) -> Inputs:
        if number not in self._inputs:
            self._inputs[number] = parse_inputs(*self._input_texts[number])
        return self._inputs[number]


def take(values: NDArray[Any], positions: NDArray[Any], missing: float) -> NDArray[Any]:
    """Return ``values[positions]``, with ``missing`` for ``NO_INDEX``."""
    if len(positions) > len(values) // 8 or not len(values):
        return np.asarray(np.append(values, np.array([missing], values.dtype))[positions])
    # Copying a whole column for each step's few rows would take quadratic time.
    found = values.take(positions, mode="clip")
    found[positions == NO_INDEX] = missing
    return found


def latest(keys: NDArray[Any], times_us: Times, query_keys: NDArray[Any], query_us: Times) -> Rows:
    """For each query, find the last row with the same key that is not later. Rows are sorted by key, then time."""
    # numpy orders complex numbers by their real part first, which makes them two-column keys.
    found = np.searchsorted(keys + 1j * times_us, query_keys + 1j * query_us, side="right") - 1
    return np.where(take(keys, found, NO_INDEX) == query_keys, found, NO_INDEX)


def look_up(keys: NDArray[Any], values: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """Return the value of each wanted key, or ``NO_INDEX``. ``keys`` is sorted."""
    found = np.searchsorted(keys, wanted, side="right") - 1
    return take(values, np.where(take(keys, found, NO_INDEX) == wanted, found, NO_INDEX), NO_INDEX)
