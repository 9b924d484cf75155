"""The batch that each forward pass was given, from the shapes of its first operators."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import PassInput, Phase, Step
from ddp_buckets_plugin.readers.traces.host import HostEvents, Spans
from ddp_buckets_plugin.readers.traces.inputs import Inputs
from ddp_buckets_plugin.readers.traces.phases import count_within
from ddp_buckets_plugin.readers.traces.vocabulary import LAYER_DATA, RECURRENT_LAYERS, EventKind


def read_batches(
    host: HostEvents, steps: tuple[Step, ...], phases: tuple[Phase, ...]
) -> tuple[Tensor | None, tuple[PassInput, ...], tuple[int, ...]]:
    """Return ``Trace.first_input``, ``batches`` and ``layer_counts``."""
    layers = host.spans(EventKind.LAYER)
    layers = layers.where(host.nodes.around(layers.thread, layers.middle_us) < 0)
    forwards = [phase for phase in phases if phase.kind in ("ddp_forward", "data_parallel_forward")]
    forward_starts = np.array([phase.start_us for phase in forwards])
    firsts = []
    for step in steps:
        # A second model of the same step may be fed something else, so only the first counts.
        position = int(forward_starts.searchsorted(step.start_us))
        if not forwards or (position < len(forwards) and forwards[position].start_us <= step.end_us):
            stretch = forwards[position] if forwards else step
            firsts.append((stretch.start_us, stretch.end_us))
    passes = _forward_stretches(phases)
    found = _first_data(host, layers, [*firsts, *passes.values()])
    in_steps = [found[at].tensor for at in range(len(firsts)) if at in found]
    sizes = Counter(data.shape[0] for data in in_steps if data)
    first_input = next((data for data in in_steps if data and 2 * sizes[data.shape[0]] > len(in_steps)), None)
    batches = (PassInput(us, *found.get(len(firsts) + at, _Data())) for at, us in enumerate(passes))
    return first_input, tuple(batches), count_within(steps, layers.start_us)


def _forward_stretches(phases: tuple[Phase, ...]) -> dict[float, tuple[float, float]]:
    """Return, by the start of each backward pass, the stretch in which its forward pass began."""
    stretches: dict[float, tuple[float, float]] = {}
    since_us, forward, backward_end_us = -np.inf, None, -np.inf
    for phase in phases:
        if phase.start_us < backward_end_us:
            continue
        if phase.kind == "backward":
            stretches[phase.start_us] = (forward.start_us, forward.end_us) if forward else (since_us, phase.start_us)
            since_us, forward, backward_end_us = phase.end_us, None, phase.end_us
        elif phase.kind in ("input", "optimizer"):
            since_us, forward = phase.end_us, None
        elif phase.kind != "zero_grad" and forward is None and not phase.without_gradients:
            forward = phase
    return stretches


class _Data(NamedTuple):
    #: With the batch as its first dimension.
    tensor: Tensor | None = None
    is_sequence_first: bool = False


class _Operators:
    """Some operators in the order of their start."""

    def __init__(self, host: HostEvents, spans: Spans) -> None:
        order = spans.start_us.argsort(kind="stable")
        self._host, self._start_us, self._names = host, spans.start_us[order], spans.name[order]
        self._inputs = host.input_numbers(spans.rows[order])

    def between(self, from_us: float, to_us: float) -> Iterator[tuple[float, str, Inputs]]:
        for at in range(bisect_left(self._start_us, from_us), bisect_left(self._start_us, to_us)):
            yield self._start_us.item(at), self._host.names[self._names[at]], self._host.parsed(self._inputs.item(at))


def _first_data(host: HostEvents, layers: Spans, stretches: list[tuple[float, float]]) -> dict[int, _Data]:
    """Return the data by the position of each stretch that has a layer."""
    if not host.has_shapes:
        return {}
    recurrent = [host.collected.names[name] for name in RECURRENT_LAYERS if name in host.collected.names]
    sequences = np.concatenate((host.spans(EventKind.ATTENTION).rows, layers.rows[among(layers.name, recurrent)]))
    first_layers, sequence_layers = _Operators(host, layers), _Operators(host, host.spans_at(sequences))
    graphs, turns = (_Operators(host, host.spans(kind)) for kind in (EventKind.COMPILED, EventKind.TRANSPOSE))
    gradients = host.inputs(host.spans(EventKind.ACCUMULATE).rows) if host.has(EventKind.COMPILED) else ()
    parameter_shapes = {tensor.shape for inputs in gradients if inputs for tensor in inputs[0]}
    found = {}
    for from_us, to_us in set(stretches):
        layer_us, layer, inputs = next(first_layers.between(from_us, to_us), (to_us, None, ()))
        given = [given for _, _, given in graphs.between(from_us, layer_us)]
        data = _graph_data(next(filter(any, given), ()), parameter_shapes)
        if not (given or layer):
            continue
        # The layers inside a compiled graph see the batch flattened. A graph never calls `aten::linear`.
        if layer and not data and (not given or layer == "aten::linear"):
            data = _layer_data(layer, inputs)
            # Attention moves the batch out of the first place before its first layer sees it.
            turned = (each[0][0] for _, _, each in turns.between(from_us, layer_us) if each and each[0])
            data = data and next(
                (one for one in turned if len(one.shape) > 2 and sorted(one.shape) == sorted(data.shape)), data
            )
        _, layer, inputs = next(sequence_layers.between(from_us, to_us), (to_us, None, ()))
        batch_first = _batch_first(data, layer, inputs) if data and layer else data
        found[from_us, to_us] = _Data(batch_first, is_sequence_first=batch_first != data)
    return {position: found[stretch] for position, stretch in enumerate(stretches) if stretch in found}


def _graph_data(inputs: Inputs, parameter_shapes: set[tuple[int, ...]]) -> Tensor | None:
    """A compiled graph is given its data among its parameters and buffers. Token ids are the surest sign."""
    given = [one for tensors in inputs for one in tensors]
    others = [one for one in given if len(one.shape) > 1 and one.shape not in parameter_shapes]
    if ids := [one for one in others if one.is_index]:
        return max(ids, key=lambda one: one.elements)
    # A vector of integers is either labels, which agree with the batch, or packed tokens, which have none.
    sizes = {one.shape[0] for one in (*others, *(one for one in given if one.is_index and one.shape))}
    return max(others, key=lambda one: one.elements) if others and len(sizes) == 1 else None


def _batch_first(data: Tensor, layer: str, inputs: Inputs) -> Tensor:
    """Swap the first two dimensions if attention or a recurrent layer takes them for the length and the batch."""
    shapes = [tensors[0].shape for tensors in inputs[:2] if tensors]
    if len(shapes) < 2 or min(map(len, shapes)) < 3:
        return data
    # A recurrent state is (layers, batch, width), and a query is (batch, heads, length, width).
    length, batch = (shapes[0][0], shapes[1][1]) if layer in RECURRENT_LAYERS else (shapes[0][-2], shapes[0][0])
    return Tensor((batch, length, *data.shape[2:]), data.dtype) if data.shape[:2] == (length, batch) else data


def _layer_data(layer: str, inputs: Inputs) -> Tensor | None:
    position = LAYER_DATA[layer]
    if layer == "Scatter":
        inputs = tuple(tensors for tensors in inputs if tensors)
    if position is None or position >= len(inputs) or not inputs[position]:
        return None
    data = inputs[position][0]
    # A vector into a layer is one sample without a batch dimension, or a list of positions.
    return data if len(data.shape) > (layer != "Scatter") and data.shape[0] else None
