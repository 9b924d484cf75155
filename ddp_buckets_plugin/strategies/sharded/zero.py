"""``ZeroRedundancyOptimizer``: DDP's buckets as ever, but each rank updates its own parameters and broadcasts them."""

import heapq
from collections.abc import Iterable
from itertools import chain

from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import Reduction, Shards
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import Phase, Trace
from ddp_buckets_plugin.strategies.ddp.strategy import DDP
from ddp_buckets_plugin.strategies.passes import calls_between

_RULE = "Within each group of parameters, the largest goes first, and always to the rank that has the fewest elements."


def _steps(trace: Trace) -> list[Phase]:
    return [one for one in trace.phases if one.kind == "optimizer" and "ZeroRedundancy" in (one.label or "")]


def weight_broadcasts(trace: Trace) -> dict[float, list[int]]:
    """Return the broadcasts of each optimizer step, as positions in ``Trace.collectives``, by the step's start."""
    sent = {}
    for step in _steps(trace):
        inside = calls_between(trace, step.start_us, step.end_us)
        sent[step.start_us] = [index for index in inside if trace.collectives[index].operation == "broadcast"]
    return sent


def partition(tensors: Iterable[Tensor], ranks: int) -> list[list[Tensor]]:
    """Return the parameters that each rank updates, if all are in one group.

    Each goes whole to the lightest rank, largest first. Ranks that get none are left out.
    """
    ordered = sorted(tensors, key=lambda tensor: -tensor.elements)
    loads = [(0, rank) for rank in range(min(ranks, len(ordered)))]
    owned: list[list[Tensor]] = [[] for _ in loads]
    for tensor in ordered:
        elements, rank = loads[0]
        heapq.heapreplace(loads, (elements + tensor.elements, rank))
        owned[rank].append(tensor)
    return owned


def _recover(trace: Trace) -> Reduction:
    reduction = DDP.recover(trace)
    roles, sent = list(reduction.roles), weight_broadcasts(trace).values()
    for index in chain(*sent):
        roles[index] = "parameter_broadcast"
    calls = [trace.collectives[index] for index in max(sent, key=len)]
    ranks = next((call.group_size for call in calls if call.group_size), trace.header.world_size)
    owned = [0] * ranks if ranks and calls else []
    for call in calls:
        if call.root is None or call.root >= len(owned) or call.size_bytes is None:
            owned = []
            break
        owned[call.root] += call.size_bytes
    trained = [slot.tensor for slot in reduction.parameters]
    predicted: tuple[int, ...] = ()
    if ranks and trained:
        sizes = [sum(tensor.size_bytes or 0 for tensor in own) for own in partition(trained, ranks)]
        predicted = (*sizes, *[0] * (ranks - len(sizes)))
    # Frozen parameters that the optimizer was given are broadcast too, but get no state.
    shares, rank = owned if sum(owned) <= sum(predicted) else [], trace.header.rank
    shards = Shards(
        name="ZeroRedundancyOptimizer",
        noun="bucket",
        ranks=ranks,
        splits=("optimizer state",),
        rule=_RULE,
        owned_bytes=tuple(owned),
        predicted_owned_bytes=predicted,
        updated_bytes=shares[rank] if shares and rank is not None and ranks == trace.header.world_size else None,
    )
    return replace(reduction, roles=tuple(roles), shards=shards)


ZERO_REDUNDANCY = replace(
    DDP,
    name="zero_redundancy",
    id="zero_redundancy",
    recognises=lambda trace: bool(_steps(trace)) and DDP.recognises(trace),
    recover=_recover,
)
