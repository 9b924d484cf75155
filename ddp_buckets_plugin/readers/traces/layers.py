"""What the calls of a model's layers show of it. This needs no memory events."""

from collections import Counter, defaultdict

import numpy as np

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import LayerCalls, Phase, Step
from ddp_buckets_plugin.readers.traces.host import HostEvents, Spans
from ddp_buckets_plugin.readers.traces.phases import count_within
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind

_MODULE_PRODUCTS = dict.fromkeys(("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d"), 1)
#: By operator, which argument is its weight. Autocast narrows only those of the products.
_PRODUCTS = {**_MODULE_PRODUCTS, "aten::convolution": 1, "aten::addmm": 2}
_WEIGHTED = {**_PRODUCTS, "aten::embedding": 0}
#: Modules call these, and neither a derivative nor a compiled graph does.
_ONLY_FORWARD = (*_MODULE_PRODUCTS, "aten::layer_norm", "aten::batch_norm")


def read_layer_calls(host: HostEvents, steps: tuple[Step, ...], phases: tuple[Phase, ...]) -> LayerCalls:
    layers, modules = host.named(*_WEIGHTED), host.named(*_ONLY_FORWARD)
    is_forward = host.nodes.around(layers.thread, layers.middle_us) < 0
    outermost = layers.where(is_forward & (layers.parent < 0))
    innermost = layers.where(is_forward & layers.is_innermost)
    passes_us = [phase.start_us for phase in phases if phase.kind == "backward"]
    repeats = host.has(EventKind.CHECKPOINT) or bool((host.nodes.around(modules.thread, modules.middle_us) >= 0).any())
    is_eager = not host.has(EventKind.COMPILED)
    return LayerCalls(
        weights=_weights_in_a_pass(host, outermost, steps, passes_us) if is_eager else (),
        stored_dtype=_main_dtype(host, outermost) if is_eager else None,
        computed_dtype=_main_dtype(host, innermost),
        recomputed=repeats if repeats or (is_eager and passes_us and len(modules)) else None,
    )


def _weights(host: HostEvents, calls: Spans, positions: dict[str, int]) -> dict[Tensor, int]:
    numbers = host.input_numbers(calls.rows).tolist()
    found: dict[Tensor, int] = defaultdict(int)
    for (number, name), count in sorted(Counter(zip(numbers, calls.name.tolist(), strict=True)).items()):
        inputs = host.parsed(number)
        position = positions.get(host.names[name], len(inputs))
        if position < len(inputs) and inputs[position]:
            found[inputs[position][0]] += count
    return found


def _main_dtype(host: HostEvents, calls: Spans) -> str | None:
    elements: dict[str | None, int] = defaultdict(int)
    for weight, count in _weights(host, calls, _PRODUCTS).items():
        elements[weight.dtype] += weight.elements * count
    return max(elements, key=elements.__getitem__, default=None)


def _weights_in_a_pass(
    host: HostEvents, calls: Spans, steps: tuple[Step, ...], passes_us: list[float]
) -> tuple[tuple[tuple[int, ...], float], ...]:
    """Count in the training step with the median number of calls, since others may evaluate or be cut."""
    counts = zip(steps, count_within(steps, calls.start_us), count_within(steps, np.array(passes_us)), strict=True)
    training = sorted((one for one in counts if one[1] > 0 < one[2]), key=lambda one: one[1] / one[2])
    if not training:
        return ()
    usual, _, passes = training[(len(training) - 1) // 2]
    own = calls.where((calls.start_us >= usual.start_us) & (calls.start_us < usual.end_us))
    shapes: dict[tuple[int, ...], int] = defaultdict(int)
    for weight, count in _weights(host, own, _WEIGHTED).items():
        shapes[weight.shape] += count
    return tuple((shape, count / passes) for shape, count in sorted(shapes.items()))
