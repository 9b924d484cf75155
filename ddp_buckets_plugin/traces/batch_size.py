"""The batch size, from the data that the first layer of each forward pass was given."""

from collections import Counter

import numpy as np

from ddp_buckets_plugin.model.trace import Phase, Step
from ddp_buckets_plugin.traces.host import HostEvents
from ddp_buckets_plugin.traces.inputs import Inputs
from ddp_buckets_plugin.traces.vocabulary import LAYER_DATA, EventKind


def read_batch_size(host: HostEvents, steps: tuple[Step, ...], phases: tuple[Phase, ...]) -> int | None:
    """Return the size that most steps agree on."""
    if not host.has_shapes:
        return None
    layers = host.spans(EventKind.LAYER)
    layers = layers.where(host.nodes.around(layers.thread, layers.middle_us) < 0)
    order = np.argsort(layers.start_us, kind="stable")
    forwards = [phase for phase in phases if phase.kind in ("ddp_forward", "data_parallel_forward")]
    forward_starts = np.array([phase.start_us for phase in forwards])
    firsts = []
    for step in steps:
        # A second model of the same step may be fed something else, so only the first speaks.
        position = int(forward_starts.searchsorted(step.start_us))
        if forwards and (position == len(forwards) or forwards[position].start_us > step.end_us):
            continue
        stretch = forwards[position] if forwards else step
        firsts.append((stretch.start_us, stretch.end_us))
    bounds = layers.start_us[order].searchsorted(np.array(firsts).reshape(-1, 2))
    chosen = order[bounds[bounds[:, 0] < bounds[:, 1], 0]]
    sizes = Counter(
        _leading_size(host.names[name], inputs)
        for name, inputs in zip(layers.name[chosen].tolist(), host.inputs(layers.rows[chosen]), strict=True)
    )
    return next((size for size, count in sizes.items() if 2 * count > len(chosen)), None)


def _leading_size(layer: str, inputs: Inputs) -> int | None:
    position = LAYER_DATA[layer]
    if layer == "Scatter":
        inputs = tuple(tensors for tensors in inputs if tensors)
    if position is None or position >= len(inputs) or not inputs[position]:
        return None
    shape = inputs[position][0].shape
    # A vector into a layer is one sample without a batch dimension, or a list of positions.
    return shape[0] or None if len(shape) > 1 or (shape and layer == "Scatter") else None
