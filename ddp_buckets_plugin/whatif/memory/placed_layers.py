"""Where the layers that a record names lie among the calls of a forward pass.

Each gradient leads back to the call that used its parameter. The calls around those are told by their shapes.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from ddp_buckets_plugin.model.operators import Signature
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.whatif.memory.layers import FoundLayers, computing_calls
from ddp_buckets_plugin.whatif.memory.step import OptimizerStep, Pass
from ddp_buckets_plugin.whatif.named_layers import NamedLayers

#: In the DenseNets of torchvision and timm, a layer gets a list of tensors and concatenates them itself.
_CONCATENATING_LAYER = ".denselayer"


def place_layers(step: OptimizerStep, named: NamedLayers, slots: Sequence[Slot]) -> FoundLayers | None:
    """Return None if they cannot be placed, as when one runs twice in a pass."""
    if not named.kinds:
        return FoundLayers((), 0)
    gradients = defaultdict(list)
    for slot in slots:
        if slot.ready is not None and (layer := named.layer_of(slot.name)):
            gradients[layer].append(slot.ready)
    if not gradients:
        return None
    layers = []
    for one in step.passes:
        if (placed := _placed(step, one, gradients, named.kinds)) is None:
            return None
        layers += placed
    return FoundLayers(layers, len(gradients), named.pattern)


def _placed(
    step: OptimizerStep, one: Pass, gradients: Mapping[str, list[int]], pattern_of: Mapping[str, str]
) -> list[range] | None:
    """``gradients`` has each trained layer's places in the ready order."""
    operators, calls = step.operators, computing_calls(step, one)
    assert operators
    signatures = [operators.signatures[each] for each in operators.calls.signature[calls]]
    backward_us = operators.backward_start_us[calls]
    with_backward = np.argsort(backward_us)[: np.count_nonzero(~np.isnan(backward_us))]
    if not len(with_backward) or max(map(max, gradients.values())) >= len(one.hooks_us):
        return None
    # A gradient's hook runs right after the node that made it.
    users = with_backward[np.maximum(backward_us[with_backward].searchsorted(one.hooks_us) - 1, 0)]
    cores = {name: range(users[places].min(), users[places].max() + 1) for name, places in gradients.items()}
    cores = dict(sorted(cores.items(), key=lambda item: item[1].start))
    if any(core.stop > later.start for core, later in pairwise(cores.values())):
        return None
    uses = set(users.tolist())
    spans = _widened(cores, sorted(uses), signatures, pattern_of)
    products = {at for at in with_backward.tolist() if signatures[at].family == "product"}
    trained, others = {signatures[at] for at in products & uses}, products.difference(uses, *spans)
    # A weight's gradient leads only to its first use, and a frozen weight has none.
    runs_again = any(signatures[at] in trained for at in others)
    passes_frozen_layers = len(others) > len(pattern_of) - len(cores) > 0
    if runs_again or passes_frozen_layers:
        return None
    return [range(calls[span[0]], calls[span[-1]] + 1) for span in spans]


def _widened(
    cores: Mapping[str, range], uses: Sequence[int], calls: Sequence[Signature], pattern_of: Mapping[str, str]
) -> list[range]:
    """Add the calls that use no parameter to each core, which runs from a layer's first use of one to its last."""
    edges, gaps = [-1, *uses, len(calls)], defaultdict(list)
    for name, core in cores.items():
        gaps[pattern_of[name]].append(calls[edges[bisect_left(edges, core.start) - 1] + 1 : core.start])
    leads = {pattern: _shared_lead(own) for pattern, own in gaps.items()}
    starts = [_start(name, core, leads[pattern_of[name]], calls) for name, core in cores.items()]
    spans = []
    for core, start, next_start in zip(cores.values(), starts, [*starts[1:], len(calls)], strict=True):
        following = calls[core.stop : min(edges[bisect_left(edges, core.stop)], next_start) + 1]
        spans.append(range(start, core.stop + _trail(following)))
    return spans


def _start(name: str, core: range, lead: int, calls: Sequence[Signature]) -> int:
    """Return a layer's first call, which must take data of a shape that its core has too.

    Nothing shows whether a call that pools, upsamples or concatenates the data is the layer's or its caller's. Leaving
    it out gives the higher peak.
    """
    if _CONCATENATING_LAYER in name:
        return core.start - lead
    shapes = {tensor.shape for at in core for tensor in calls[at].inputs}
    return next((at for at in range(core.start - lead, core.start) if _data_shape(calls[at]) in shapes), core.start)


def _data_shape(call: Signature) -> tuple[int, ...] | None:
    return call.inputs[0].shape if call.inputs and call.name != "aten::cat" else None


def _joins(call: Signature) -> bool:
    """Whether it adds a branch to the residual stream."""
    shapes = [tensor.shape for tensor in call.inputs if tensor.shape]
    return call.family == "add" and len(shapes) == 2 and shapes[0] == shapes[1]


def _shared_lead(gaps: Sequence[Sequence[Signature]]) -> int:
    """Count the calls that all layers of a kind make before they use a parameter, such as those of an RMS norm."""
    for count, calls in enumerate(zip(*map(reversed, gaps), strict=False)):
        ends_layer_before = any(_joins(call) or call.name.endswith("_") for call in calls)
        if ends_layer_before or len({call.name for call in calls}) > 1:
            return count
    return min(map(len, gaps))


def _trail(following: Sequence[Signature]) -> int:
    """Count the calls that a layer makes after its last use of a parameter. The last of ``following`` is another's.

    It ends as its branch joins the residual stream, or else with the last call that keeps the shape of its data.
    """
    joined = max((count for count, call in enumerate(following[:-1], 1) if _joins(call)), default=0)
    for count, (call, after) in enumerate(pairwise(following[joined:]), joined):
        keeps_shape = _data_shape(call) == _data_shape(after) and "pool" not in call.name
        if not (call.name.endswith("_") or (keeps_shape and not joined)):
            return count
    return max(len(following) - 1, 0)
