"""The host's operators and labels, ready to be looked up by role."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.model.columns import NO_INDEX, Times
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.traces.collector import Collector
from ddp_buckets_plugin.traces.inputs import Inputs, parse_inputs
from ddp_buckets_plugin.traces.spans import Rows, Spans, take
from ddp_buckets_plugin.traces.tables import Numbering
from ddp_buckets_plugin.traces.vocabulary import EventKind

#: Stands for the role of an event without a usable time.
_UNUSABLE = 255


def look_up(keys: NDArray[Any], values: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """Return the value of each wanted key, or ``NO_INDEX``. ``keys`` is sorted."""
    found = np.searchsorted(keys, wanted, side="right") - 1
    return take(values, np.where(take(keys, found, NO_INDEX) == wanted, found, NO_INDEX), NO_INDEX)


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

    def spans(self, *roles: EventKind) -> Spans:
        chosen = np.zeros(len(self.role), bool)
        for role in filter(self.has, roles):
            chosen |= self.role == int(role)
        return self.spans_at(np.flatnonzero(chosen))

    def spans_at(self, rows: Rows) -> Spans:
        start_us = self.start_us[rows]
        return Spans(rows, start_us, start_us + self.duration_us[rows], self.thread[rows], self.name[rows])

    def inputs(self, rows: Rows) -> list[Inputs]:
        return [self._parsed(number) for number in self._input_numbers(rows).tolist()]

    def is_tracked(self, rows: Rows) -> NDArray[np.bool_]:
        """Say which operators ran with gradients enabled. Only those whose shapes are read can tell."""
        return np.asarray(look_up(self.collected.shapes["row"], self.collected.shapes["tracked"], rows) > 0)

    def first_tensors(self, rows: Rows) -> NDArray[np.int32]:
        """Return the number in ``tensors`` of each operator's first input."""
        numbers, firsts, positions = np.unique(self._input_numbers(rows), return_index=True, return_inverse=True)
        tensors = np.full(len(numbers), NO_INDEX, np.int32)
        # Numbered by first use, so that the result does not depend on the order of the file.
        for position in np.argsort(firsts).tolist():
            inputs = self._parsed(int(numbers[position]))
            if inputs and inputs[0]:
                tensors[position] = self.tensors[inputs[0][0]]
        return tensors[positions]

    def _input_numbers(self, rows: Rows) -> NDArray[Any]:
        return look_up(self.collected.shapes["row"], self.collected.shapes["inputs"], rows)

    def _parsed(self, number: int) -> Inputs:
        if number not in self._inputs:
            self._inputs[number] = parse_inputs(*self._input_texts[number])
        return self._inputs[number]
