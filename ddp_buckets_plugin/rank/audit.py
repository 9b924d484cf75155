"""Follow every gradient that an optimizer step uses to a collective that ran after its last accumulation.

A trace does not name parameters, so those of one shape are counted rather than told apart. Where the counts leave
open which of them the optimizer holds, the status is unknown.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import ReducerAction, Trace, Update
from ddp_buckets_plugin.rank.memory.blocks import allocator_blocks
from ddp_buckets_plugin.rank.memory.usage import allocator_device
from ddp_buckets_plugin.rank.results import is_freed_unread, is_never_widened, is_unawaited
from ddp_buckets_plugin.rank.tally import Rounds, count_unsynced
from ddp_buckets_plugin.schema.sync import SyncCause, SyncStatus, UnknownSync
from ddp_buckets_plugin.strategies.carrying import Carried, follow_gradients, gradient_tensors, reduces
from ddp_buckets_plugin.strategies.passes import METRIC_ELEMENTS, calls_between, hook_starts_us
from ddp_buckets_plugin.strategies.sharded.zero import weight_broadcasts


class Audit(Struct, frozen=True, kw_only=True):
    """One rank."""

    status: SyncStatus
    reason: UnknownSync | None = None
    cause: SyncCause | None = None
    #: The most of each kind in any one step. The tensor is None without shapes.
    unsynced: tuple[tuple[Tensor | None, int], ...] = ()
    steps: int = 0
    #: Whether each update ends by broadcasting its weights to all ranks, which keeps them equal whatever is unsynced.
    shares_weights: bool = False
    #: Whether the script's own calls carry some gradients. Set only if no gradient is left without a call.
    by_hand: bool = False


def audit_rank(trace: Trace, reduction: Reduction) -> Audit:
    audit, shards = _follow(trace, reduction), reduction.shards
    reason = audit.reason
    if shards is None or reduction.has_reducer:
        reason = _why_not_shared(trace, reduction) if audit.status == "synced" else None
        return Audit(status="unknown", reason=reason, steps=audit.steps) if reason else audit
    if reason == "hidden":
        reason = "unmatched" if trace.has_shapes else "no_shapes"
    elif audit.status == "diverging" and not shards.by_hand:
        # Only FSDP leaves the optimizer to the script, which can give it parameters that are in no unit.
        is_open = "parameters" in shards.splits and not shards.master_bytes
        reason = "deferred" if audit.cause != "outside_units" else None if is_open else "unused"
    elif audit.status == "synced":
        covered = shards.ranks and shards.replicas and shards.ranks * shards.replicas
        if covered and covered < (trace.header.world_size or 0) and not reduction.axes.is_split:
            reason = "subgroup"
        elif shards.by_hand and not {"all_gather", "broadcast"} & {call.operation for call in trace.collectives}:
            reason = "ungathered"
    return Audit(status="unknown", reason=reason, steps=audit.steps) if reason else audit


def _why_not_shared(trace: Trace, reduction: Reduction) -> UnknownSync | None:
    """Whole gradients that reach a collective may still not reach all ranks."""
    with_roles = zip(trace.collectives, reduction.roles, strict=True)
    calls = [call for call, role in with_roles if role != "metric" and call.operation != "barrier"]
    if not calls or reduction.axes.is_split:
        return None
    # Gloo does not give a call's group.
    is_partial = all(call.group_size and call.group_size < (trace.header.world_size or 0) for call in calls)
    if is_partial and len({call.group for call in calls}) == 1:
        return "subgroup"
    return "ungathered" if all(call.operation == "reduce" for call in calls) else None


def _follow(trace: Trace, reduction: Reduction) -> Audit:
    if not trace.complete:
        return Audit(status="unknown", reason="damaged")
    rounds = _rounds(trace, reduction)
    if not rounds and _assigns_gradients(trace):
        return _without_accumulation(trace)
    if not rounds:
        return Audit(status="unknown", reason="no_operators" if trace.is_gpu_only else "no_step")
    last_hooks_us = [trace.gradients.end_us[reduction.passes[own[-1]].end_gradient - 1] for own, _ in rounds]
    if any(updates[0].end_us <= hook_us for (_, updates), hook_us in zip(rounds, last_hooks_us, strict=True)):
        return Audit(status="unknown", reason="in_backward")
    followed = follow_gradients(trace, reduction)
    if any(followed[number].in_buckets is None for own, _ in rounds for number in own):
        return Audit(status="unknown", reason="hidden")
    unsynced, may_be_more = count_unsynced(trace, reduction, followed, rounds)
    if not unsynced and not may_be_more:
        by_hand = any(one.by_hand for one in followed)
        reason = _why_results_are_lost(trace, reduction, followed, rounds)
        return Audit(status="unknown" if reason else "synced", reason=reason, steps=len(rounds), by_hand=by_hand)
    if reason := _why_unknown(trace, reduction, followed, rounds) or (None if unsynced else "unused"):
        return Audit(status="unknown", reason=reason, steps=len(rounds))
    cause = _cause(trace, reduction, followed)
    return Audit(
        status="diverging",
        cause=cause,
        unsynced=tuple(unsynced.items()),
        steps=len(rounds),
        shares_weights=_shares_weights(trace),
    )


def _assigns_gradients(trace: Trace) -> bool:
    """Whether updates follow passes that accumulate no gradient, as those of ``torch.autograd.grad`` do not."""
    first_us = next((phase.start_us for phase in trace.phases if phase.kind == "backward"), math.inf)
    return not len(trace.gradients.start_us) and any(update.start_us > first_us for update in trace.updates)


def _without_accumulation(trace: Trace) -> Audit:
    """Such gradients cannot be followed, but without any call that could hold them they surely stay on their rank."""
    could_hold = (call.elements is None or call.elements > METRIC_ELEMENTS for call in trace.collectives)
    is_wrapped = any(phase.kind == "ddp_forward" for phase in trace.phases)
    count = max(update.count or 0 for update in trace.updates)
    if any(could_hold) or trace.stray_kernels or not (is_wrapped and count):
        return Audit(status="unknown", reason="assigned", steps=len(trace.updates))
    return Audit(status="diverging", cause="assigned", unsynced=((None, count),), steps=len(trace.updates))


def _why_results_are_lost(
    trace: Trace, reduction: Reduction, followed: Sequence[Carried], rounds: Rounds
) -> UnknownSync | None:
    steps = [(passes[-1], sent, updates) for passes, updates in rounds if (sent := followed[passes[-1]].by_hand)]
    # One step proves nothing: gloo wakes whoever waits on a future before it notes the end of the call.
    if steps and all(is_unawaited(trace, [trace.collectives[i] for i in sent], own[-1]) for _, sent, own in steps):
        return "unawaited"
    blocks = allocator_blocks(trace, allocator_device(trace)) if steps and trace.operators else None
    for number, sent, updates in steps:
        tensors = gradient_tensors(trace, reduction.passes[number])
        if is_never_widened(trace, trace.collectives[max(sent)], list(filter(None, tensors)), updates[0]):
            return "discarded"
        for index, members in sent.items():
            own = [tensor for ready in members if (tensor := tensors[ready])]
            if blocks and is_freed_unread(trace, blocks, trace.collectives[index], own, updates[0]):
                return "discarded"
    return None


def _shares_weights(trace: Trace) -> bool:
    sent, world_size = weight_broadcasts(trace), trace.header.world_size
    # Gloo does not name a call's group.
    unnamed = world_size if len(trace.header.groups) <= 1 else None
    sizes = {trace.collectives[index].group_size or unnamed for index in chain(*sent.values())}
    return sizes == {world_size} and all(sent.get(update.start_us) for update in trace.updates)


def _whole_updates(trace: Trace) -> Iterator[Update]:
    """Under ZeRO a rank's operators show only its own parameters, but the broadcasts show them all."""
    sent = weight_broadcasts(trace)
    for update in trace.updates:
        shapes = Counter(trace.collectives[index].shape for index in sent.get(update.start_us, ()))
        whole = None if None in shapes else tuple(shapes.items())
        yield replace(update, shapes=whole, count=None) if shapes else update


def _rounds(trace: Trace, reduction: Reduction) -> Rounds:
    """Return the backward passes before each optimizer step. Optimizers that follow each other make one step."""
    starts_us = [trace.gradients.start_us[one.first_gradient] for one in reduction.passes]
    grouped = groupby(_whole_updates(trace), key=lambda update: bisect_left(starts_us, update.start_us))
    after = {passes: list(updates) for passes, updates in grouped if passes}
    return [(range(first, end), after[end]) for first, end in pairwise([0, *after])]


def _why_unknown(trace: Trace, reduction: Reduction, followed: Sequence[Carried], rounds: Rounds) -> UnknownSync | None:
    # Only shapes tell a stage's input from a parameter.
    if reduction.axes.exchanges or (reduction.axes.has_model_axis and not trace.has_shapes):
        return "split_model"
    if any(one.has_unexplained_call for one in followed):
        return "unexplained"
    penalties = Intervals.of((phase.start_us, phase.end_us) for phase in trace.phases if phase.may_be_penalty)
    # A pass that is left before one that is sent does no harm, so only the last of each step counts.
    rows = [reduction.passes[passes[-1]].first_gradient for passes, _ in rounds if followed[passes[-1]].left]
    # A loss that is computed in chunks leaves the gradient of its input, from which the last pass goes on.
    if not rows and reduction.shards and not reduction.has_reducer:
        return "unused"
    in_penalty = penalties.covered_us(trace.gradients.start_us[rows], trace.gradients.end_us[rows]) > 0
    if rows and in_penalty.all() and _cause(trace, reduction, followed) == "last_pass":
        return "penalty"
    # Calls that fit the gradients fit the weights too, and those are what a script sends in only some of its steps.
    sends: dict[tuple[Tensor | None, ...], set[bool]] = defaultdict(set)
    for passes, _ in rounds:
        last = reduction.passes[passes[-1]]
        # Under a wrapper they pass for buckets, but not one is made from a gradient's hook.
        first_us = min((trace.collectives[call].launch_us for call in chain(*last.sent_by)), default=-math.inf)
        is_late = bool(first_us > trace.gradients.end_us[last.end_gradient - 1])
        sends[tuple(gradient_tensors(trace, last))].add(is_late or any(followed[number].by_hand for number in passes))
    if {True, False} in sends.values():
        return "averaged"
    explained = {call for one in followed for call in one.by_hand}.union(*weight_broadcasts(trace).values())
    starts_us = [update.start_us for update in trace.updates]
    largest = max((tensor.elements for tensor in trace.tensors), default=METRIC_ELEMENTS)
    matrices = {tensor.shape for tensor in trace.tensors if len(tensor.shape) > 1}
    for index, (call, role) in enumerate(zip(trace.collectives, reduction.roles, strict=True)):
        latest = bisect_right(starts_us, call.launch_us) - 1
        # Before the first update, a broadcast may only set the job up.
        if role != "other" or index in explained or call.operation == "barrier" or (latest < 0 and not reduces(call)):
            continue
        in_update = latest >= 0 and call.launch_us <= trace.updates[latest].end_us
        # Weights go one by one, perhaps a few in a step, or flattened. Anything else is a metric.
        if in_update or call.shape in matrices or call.elements is None or call.elements >= largest:
            return "averaged"
    return "unexplained" if any(_gathers_compressed(trace, reduction, *one) for one in rounds) else None


def _gathers_compressed(trace: Trace, reduction: Reduction, passes: range, updates: Sequence[Update]) -> bool:
    """Top-k and sign compression cannot be summed, so they are gathered flat, in sizes that fit no gradient."""
    between = calls_between(trace, hook_starts_us(trace, reduction.passes[passes[-1]])[0], updates[0].start_us)
    calls = (trace.collectives[index] for index in between if reduction.roles[index] == "other")
    lengths = (call.shape[0] for call in calls if call.operation == "all_gather" and call.shape and not call.shape[1:])
    return any(length > METRIC_ELEMENTS and length != trace.batch_size for length in lengths)


def _repeats_a_sent_pass(trace: Trace, reduction: Reduction, followed: Sequence[Carried]) -> bool:
    """Whether a pass leaves gradients that another sends whole, rather than those of a model with a pass of its own."""
    tensors = (tuple(gradient_tensors(trace, backward)) for backward in reduction.passes)
    passes = list(zip(tensors, followed, strict=True))
    whole = {own for own, one in passes if (one.in_buckets or one.by_hand) and not one.left}
    unsent = {own for own, one in passes if one.left and not (one.in_buckets or one.by_hand)}
    return any(not Counter(own) - Counter(other) for own in unsent for other in whole)


def _cause(trace: Trace, reduction: Reduction, followed: Sequence[Carried]) -> SyncCause:
    sent = [one for one in followed if one.in_buckets or one.by_hand]
    if _repeats_a_sent_pass(trace, reduction, followed):
        return "last_pass"
    if sent and reduction.shards and not reduction.has_reducer:
        return "outside_units"
    if sent:
        return "outside_wrapper" if reduction.has_reducer else "missed_by_hand"
    if not any(phase.kind == "ddp_forward" for phase in trace.phases):
        return "bypass"
    fills_buckets = among(trace.reducer.action, (ReducerAction.COPY_IN, ReducerAction.COPY_BACK)).any()
    return "silent_hook" if fills_buckets else "hooks_lost"
