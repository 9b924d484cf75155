"""A script that averages its gradients itself. Each of its calls stands for a bucket."""

from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Slot
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.tensor import Tensor, total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.strategies.carrying import (
    follow_gradients,
    gradient_tensors,
    reduces,
)
from ddp_buckets_plugin.strategies.ddp.prediction import rebucket
from ddp_buckets_plugin.strategies.ddp.rule import limits_for
from ddp_buckets_plugin.strategies.groups import with_axes
from ddp_buckets_plugin.strategies.strategy import (
    Strategy,
    TensorMemory,
    describe_bucket,
    recover_passes,
    whole_model,
    why_no_sizes,
)


def _recognises(trace: Trace) -> bool:
    if not (len(trace.gradients.start_us) and any(map(reduces, trace.collectives))):
        return False
    base = passes_to_follow(trace)
    followed = follow_gradients(trace, base)
    return not base.axes.exchanges and any(sum(map(len, one.by_hand.values())) > len(one.left) for one in followed)


def passes_to_follow(trace: Trace) -> Reduction:
    """Return the passes, with the calls of tensor parallelism marked so that none is taken for a gradient's.

    They stay unmarked if their group also carries every gradient, as when replicas gather their outputs for the loss.
    """
    plain = recover_passes(trace)
    split = with_axes(trace, plain)
    if "tensor_parallel" not in split.roles:
        return split
    layers = {
        call.group for call, role in zip(trace.collectives, split.roles, strict=True) if role == "tensor_parallel"
    }
    followed = follow_gradients(trace, plain)
    groups = {trace.collectives[call].group for one in followed if not one.left for call in one.by_hand}
    return plain if trace.has_shapes and groups - {None} and groups <= layers else split


def _recover(trace: Trace) -> Reduction:
    reduction = passes_to_follow(trace)
    roles, passes = list(reduction.roles), []
    for backward, carried in zip(reduction.passes, follow_gradients(trace, reduction), strict=True):
        tensors = gradient_tensors(trace, backward)
        units = tuple(_unit(trace.collectives[call], members, tensors) for call, members in carried.by_hand.items())
        passes.append(replace(backward, buckets=units, sent_by=tuple((call,) for call in carried.by_hand)))
        for call in carried.by_hand:
            roles[call] = "gradient_outside_buckets"
    fullest = max(
        (one.buckets for one in reversed(passes)), key=lambda units: sum(u.parameter_count or 0 for u in units)
    )
    whole = tuple(range(len(fullest)))
    steady = (replace(one, steady=True, positions=whole) if one.buckets == fullest else one for one in passes)
    return replace(reduction, passes=tuple(steady), buckets=fullest, roles=tuple(roles))


def _unit(call: Collective, members: Sequence[int], tensors: Sequence[Tensor | None]) -> BucketContents:
    slots = tuple(Slot(tensor=tensor, ready=ready) for ready in members if (tensor := tensors[ready]))
    return BucketContents(
        wrapper=0,
        size_bytes=total_if_known(slot.tensor.size_bytes for slot in slots) if slots else call.size_bytes,
        wire_bytes=call.size_bytes,
        dtype=slots[0].tensor.dtype if slots else call.dtype,
        slots=slots,
        parameter_count=len(members),
    )


def _holdings(trace: Trace, reduction: Reduction) -> TensorMemory:
    """Calls that fit the gradients show those to be whole, even where the optimizer's state is sharded."""
    return whole_model(trace, reduction, may_be_sharded=False)


def _layout(trace: Trace, reduction: Reduction, assumptions: Assumptions) -> Buckets:
    """DDP's layout stands as the prediction, since that is what the job would get."""
    planned = rebucket(reduction, limits_for(assumptions.bucket_cap_mb)) or []
    return Buckets(
        noun="call",
        # Calls without a size make no layout.
        observed=tuple(map(describe_bucket, reduction.buckets))
        if any(one.size_bytes for one in reduction.buckets)
        else (),
        predicted=tuple(each.bucket for each in planned),
        total_bytes=total_if_known(call.size_bytes for call in reduction.buckets),
        sources={"observed": "measured", "predicted": "predicted"} if planned else {"observed": "measured"},
        unknown={} if planned else {"predicted": why_no_sizes(trace)},
    )


MANUAL = Strategy(
    name="manual",
    id="manual",
    recognises=_recognises,
    recover=_recover,
    holdings=_holdings,
    layout=_layout,
    replayable=True,
)
