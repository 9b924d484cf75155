"""Which collective carried each gradient of a backward pass: a bucket, a call that the script makes, or none."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.collective import Collective, group_size
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.tensor import Tensor, total_if_known
from ddp_buckets_plugin.model.trace import NO_INDEX, ReducerAction, Trace
from ddp_buckets_plugin.strategies.filling import Padding, neighbours, padded_rows, parameter_gradients
from ddp_buckets_plugin.strategies.passes import (
    METRIC_ELEMENTS,
    backward_start_us,
    calls_between,
    hook_starts_us,
    is_batch,
    pass_starts_us,
)

_REDUCTIONS = ("all_reduce", "sparse_all_reduce", "reduce_scatter", "reduce")
#: The roles of calls that no strategy has claimed, and that may therefore be the script's own.
OPEN_ROLES = ("gradient_outside_buckets", "metric", "other")


class Carried(Struct, frozen=True, kw_only=True):
    """One pass. A gradient is named by its place in the ready order."""

    #: None when buckets were sent but the trace does not show what they held.
    in_buckets: frozenset[int] | None
    #: The script's own calls, as positions in ``Trace.collectives``, each with the gradients that it held.
    by_hand: dict[int, tuple[int, ...]] = {}
    #: The gradients that nothing carried.
    left: tuple[int, ...] = ()
    #: Whether a call is large enough to hold some of ``left``, but fits no choice of them.
    has_unexplained_call: bool = False


def follow_gradients(trace: Trace, reduction: Reduction) -> list[Carried]:
    """Return one entry for each of ``Reduction.passes``."""
    starts_us = [*pass_starts_us(trace, reduction.passes), math.inf]
    update_starts_us = [update.start_us for update in trace.updates]
    followed = []
    for backward, (start_us, next_us) in zip(reduction.passes, pairwise(starts_us), strict=True):
        # A call counts until the optimizers that follow the pass have finished.
        updates = trace.updates[bisect_left(update_starts_us, start_us) : bisect_left(update_starts_us, next_us)]
        calls = calls_between(trace, start_us, updates[-1].end_us if updates else next_us)
        if reduction.shards and not reduction.has_reducer and not reduction.shards.by_hand:
            in_buckets = _in_units(backward)
        else:
            sent = [trace.collectives[i] for i in calls if reduction.roles[i] == "bucket"]
            in_buckets = _in_buckets(trace, backward, sent)
        if in_buckets is None or len(in_buckets) == backward.end_gradient - backward.first_gradient:
            followed.append(Carried(in_buckets=in_buckets))
            continue
        roles = (*OPEN_ROLES, "unit_reduce") if reduction.shards and reduction.shards.by_hand else OPEN_ROLES
        # A compiled backward pass may reduce each gradient itself, before autograd stores it.
        began_us = backward_start_us(trace, backward)
        early = [i for i in calls_between(trace, began_us, start_us) if _is_compiled(trace.collectives[i])]
        own = [call for call in (*early, *calls) if reduction.roles[call] in roles and reduces(trace.collectives[call])]
        followed.append(_match(trace, backward, in_buckets, own))
    return followed


def reduces(call: Collective) -> bool:
    return call.operation in _REDUCTIONS and call.group_size != 1


def _is_compiled(call: Collective) -> bool:
    return call.caller == "CompiledFunctionBackward"


def gradient_tensors(trace: Trace, backward: BackwardPass) -> list[Tensor | None]:
    numbers = trace.gradients.tensor[backward.first_gradient : backward.end_gradient].tolist()
    return [None if number == NO_INDEX else trace.tensors[number] for number in numbers]


def _in_units(backward: BackwardPass) -> frozenset[int] | None:
    if backward.sends_all:
        return frozenset(range(backward.end_gradient - backward.first_gradient))
    if not all(unit.slots for unit in backward.buckets):
        return None
    return frozenset(slot.ready for unit in backward.buckets for slot in unit.slots if slot.ready is not None)


def _in_buckets(trace: Trace, backward: BackwardPass, sent: Sequence[Collective]) -> frozenset[int] | None:
    """Return the gradients that went into DDP's buckets, or None if the trace does not show which did."""
    if not sent:
        return frozenset()
    if trace.has_shapes and backward.buckets and all(bucket.slots for bucket in backward.buckets):
        return frozenset(slot.ready for bucket in backward.buckets for slot in bucket.slots if slot.ready is not None)
    # Otherwise the reducer's copy in a gradient's hook shows that it went into a bucket.
    rows, events = slice(backward.first_gradient, backward.end_gradient), trace.reducer
    start_us, end_us = trace.gradients.start_us[rows], trace.gradients.end_us[rows]
    near = slice(*events.start_us.searchsorted((start_us[0], end_us[-1] + 1)))
    copies_us = events.start_us[near][events.are(ReducerAction.COPY_IN, near)]
    copied = copies_us.searchsorted(start_us) < copies_us.searchsorted(end_us, "right")
    # A gradient that is a view of its bucket needs no copy, which takes a `.grad` that autograd added to. The reducer
    # still divides it in place, and that counts as a copy here. But a comm hook divides the whole bucket instead, so
    # the gradient leaves no mark, and only the total that was sent can show that it was in a bucket.
    added = trace.gradients.added[rows]
    may_hide = not copied.any() or ((added & ~copied).any() and np.count_nonzero(added & copied) <= len(sent))
    if may_hide and not events.are(ReducerAction.COPY_BACK).any():
        elements = np.array([tensor.elements if tensor else 0 for tensor in gradient_tensors(trace, backward)])
        sent_elements = total_if_known(call.elements for call in sent)
        if sent_elements == elements.sum() - sum(tensor.elements for tensor in trace.activation_leaves):
            return frozenset(range(len(copied)))
        if sent_elements != elements[copied].sum():
            return None
    return frozenset(np.flatnonzero(copied).tolist()) or None


def _match(trace: Trace, backward: BackwardPass, in_buckets: frozenset[int], calls: Sequence[int]) -> Carried:
    """Pair the script's calls with the gradients outside buckets: first with single ones, then with joined ones."""
    hooks_us = hook_starts_us(trace, backward)
    left: dict[int, Tensor | None] = {ready: None for ready in range(len(hooks_us)) if ready not in in_buckets}
    if trace.has_shapes:
        left = dict(parameter_gradients(trace, backward, apart_from=in_buckets))
    by_size: dict[int | None, deque[int]] = defaultdict(deque)
    for ready, tensor in left.items():
        by_size[tensor.elements if tensor else None].append(ready)
    by_hand: dict[int, tuple[int, ...]] = {}
    # A call on a scalar averages a loss, and must not pass for a bias of shape (1,). It counts for a scalar gradient,
    # such as a learned temperature's, only in a script that is seen to send other gradients too.
    larger = [i for i in calls if (trace.collectives[i].shape, trace.collectives[i].elements) != ((), 1)]
    has_scalar = not all(tensor and tensor.shape for tensor in left.values())
    sends_gradients = not trace.has_shapes or any(tensor and tensor.shape for tensor in left.values())
    fitting = calls if has_scalar and sends_gradients else larger
    for index in fitting:
        call = trace.collectives[index]
        # Without shapes, calls can be paired with gradients only by their order, so there must be one for each.
        countable = trace.has_shapes or len(calls) == len(hooks_us) - len(in_buckets)
        queue = by_size[call.elements if trace.has_shapes else None]
        if countable and queue and (hooks_us[queue[0]] <= call.launch_us or _is_compiled(call)):
            by_hand[index] = (queue.popleft(),)
            del left[by_hand[index][0]]
    for index in (index for index in fitting if index not in by_hand and left and trace.has_shapes):
        call = trace.collectives[index]
        waiting = {ready: tensor for ready, tensor in left.items() if tensor and hooks_us[ready] <= call.launch_us}
        batch = next((ready for ready in reversed(waiting) if is_batch(trace, waiting[ready])), None)
        choices = (waiting, {ready: tensor for ready, tensor in waiting.items() if ready != batch})
        if members := next(filter(None, (_joined(own, call, trace.header.world_size) for own in choices)), ()):
            by_hand[index] = members
            left = {ready: tensor for ready, tensor in left.items() if ready not in members}
    spare = [trace.collectives[index].elements or math.inf for index in calls if index not in by_hand]
    sizes = [tensor.elements if tensor else METRIC_ELEMENTS + 1 for tensor in left.values()]
    # A few numbers are metrics, unless they could be all that is left.
    are_metrics = sum(spare) <= METRIC_ELEMENTS and sum(spare) < sum(sizes)
    return Carried(
        in_buckets=in_buckets,
        by_hand=dict(sorted(by_hand.items())),
        left=tuple(left),
        has_unexplained_call=bool(left and not are_metrics and max(spare, default=-1) >= min(sizes)),
    )


def _joined(waiting: dict[int, Tensor], call: Collective, world_size: int | None) -> tuple[int, ...]:
    """Find neighbours that add up to a call: among all that wait, or among those of one type or one shape."""
    # Only a reduce-scatter has to be padded, so that every rank gets an equal part.
    ranks = (group_size(call) or world_size or 1) if call.operation == "reduce_scatter" else 1
    groups: dict[object, list[int]] = defaultdict(list)
    for ready, tensor in waiting.items():
        for key in ("all", ("dtype", tensor.dtype), tensor.shape):
            groups[key].append(ready)
    count, *rest = call.shape or (0,)
    # `torch.stack` adds a first dimension. A call on a list shows only its first tensor's shape, so check the count.
    is_stack = bool(rest) and count * math.prod(rest) == call.elements
    if is_stack and count - ranks < len(stacked := groups.get(tuple(rest), [])[:count]) and stacked:
        return tuple(stacked)
    paddings = (Padding(), Padding(multiple=ranks), padded_rows(ranks)) if ranks > 1 else (Padding(),)
    found = (
        neighbours({ready: waiting[ready] for ready in members}, call.elements or 0, padding)
        for padding in paddings
        for members in groups.values()
    )
    return next(filter(None, found), ())
