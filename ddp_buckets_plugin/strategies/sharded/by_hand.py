"""A script that reduce-scatters its gradients, updates its own part of each, and gathers the weights again."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from ddp_buckets_plugin.model.collective import group_size
from ddp_buckets_plugin.model.reduction import Reduction, Shards
from ddp_buckets_plugin.model.tensor import total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.strategies.carrying import follow_gradients
from ddp_buckets_plugin.strategies.filling import Sending, numbered
from ddp_buckets_plugin.strategies.manual import MANUAL, passes_to_follow
from ddp_buckets_plugin.strategies.sharded.units import gathered_elements, sharded_strategy, with_units


def _recognises(trace: Trace) -> bool:
    return any(call.operation == "reduce_scatter" for call in trace.collectives) and MANUAL.recognises(trace)


def _recover(trace: Trace) -> Reduction:
    base, calls = passes_to_follow(trace), trace.collectives
    sent = []
    for carried in follow_gradients(trace, base):
        sendings = (
            Sending(key=None, calls=(call,), elements=calls[call].elements, members=members if trace.has_shapes else ())
            for call, members in carried.by_hand.items()
        )
        sent.append(numbered(sendings, Counter()))
    # Each all-gather brings back the earliest unit of its size that was scattered and is not yet whole again.
    scattered = {one.calls[0]: one for own in sent for one in own if calls[one.calls[0]].operation == "reduce_scatter"}
    apart: dict[int | None, list[Hashable]] = defaultdict(list)
    gathers: dict[int, Hashable] = {}
    ranks = next((group_size(calls[call]) for call in scattered), None) or trace.header.world_size
    for index, call in enumerate(calls):
        if index in scattered:
            apart[call.elements].append(scattered[index].key)
        elif call.operation == "all_gather" and (waiting := apart[gathered_elements(call, ranks)]):
            gathers[index] = waiting.pop(0)
    trained_bytes = total_if_known(slot.tensor.size_bytes for slot in base.parameters) or None
    units = {one.key: calls[call] for call, one in scattered.items()}
    shards = Shards(
        name="The script",
        noun="unit",
        ranks=ranks,
        splits=("optimizer state",),
        rule="A unit is what one of the script's calls sends: the gradients that add up to it, and any padding.",
        parameter_bytes=trained_bytes,
        gradient_bytes=trained_bytes,
        updated_bytes=sum(call.size_bytes or 0 for call in units.values()) // ranks if ranks else None,
        by_hand=True,
    )
    return with_units(trace, base, sent, gathers, {}, shards)


SHARDED_BY_HAND = sharded_strategy(name="sharded_by_hand", id="manual", recognises=_recognises, recover=_recover)
