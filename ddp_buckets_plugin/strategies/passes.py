"""Each backward pass of a trace, reduced to what happened in which order.

Times are left out, so that the passes of a steady job are equal and are worked out only once.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.reduction import BackwardPass, BucketContents, Role, Slot
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import Indices, ReducerAction, Times, Trace

#: The most values that an all-reduce of losses or counters is taken to hold.
METRIC_ELEMENTS = 64
_ALL_REDUCES = ("all_reduce", "sparse_all_reduce")


class AllReduce(Struct, frozen=True, gc=False, kw_only=True):
    """An all-reduce that the reducer may have made."""

    elements: int | None
    dtype: str | None
    sparse: bool
    #: How many gradients of the pass were ready by then.
    after: int
    in_hook: bool
    #: How many tensors its hook had copied or scaled before it.
    prepared: int


class Pattern(Struct, frozen=True, kw_only=True):
    """A backward pass as the reducer saw it."""

    #: These three have one entry for each gradient, in ready order. ``copies`` counts the reducer's copies of it into
    #: a bucket, one for each wrapper that it goes through.
    tensors: tuple[Tensor | None, ...]
    modules: tuple[str | None, ...]
    copies: tuple[int, ...]
    #: Parameters that were put into a bucket without a gradient of their own.
    unused: tuple[Tensor, ...]
    #: The copies from the buckets back into the gradients, in their order.
    copied_back: tuple[Tensor | None, ...]
    calls: tuple[AllReduce, ...]
    searched_unused: bool
    #: How many of DDP's forward passes led to it. That bounds the number of wrappers, as one can be called twice.
    forwards: int


class PassEvents(Struct, frozen=True, kw_only=True):
    pattern: Pattern
    start_us: float
    end_us: float
    first_gradient: int
    #: The position in ``Trace.collectives`` of each of the pattern's calls.
    collectives: tuple[int, ...]


def find_passes(trace: Trace) -> list[PassEvents]:
    """Return the whole backward passes that produced gradients."""
    if not trace.steps or trace.thinned:
        return []
    forwards = [phase.start_us for phase in trace.phases if phase.kind == "ddp_forward" and not phase.without_gradients]
    phase_starts = [phase.start_us for phase in trace.phases]
    searches = trace.reducer.start_us[trace.reducer.are(ReducerAction.SEARCH_UNUSED)].tolist()
    optimizers = [-np.inf, *(phase.start_us for phase in trace.phases if phase.kind == "optimizer")]
    passes: list[PassEvents] = []
    for phase in trace.phases:
        if phase.kind != "backward":
            continue
        first = int(trace.gradients.start_us.searchsorted(phase.start_us))
        end = int(trace.gradients.start_us.searchsorted(phase.end_us, "right"))
        if first == end:
            continue
        # The reducer finishes after the last autograd node, so the pass lasts until something else begins.
        following = bisect_right(phase_starts, phase.end_us)
        end_us = phase_starts[following] if following < len(phase_starts) else np.inf
        previous_us = passes[-1].start_us if passes else -np.inf
        since_us = previous_us
        if not _count(forwards, previous_us, phase.start_us):  # Several passes can follow one forward.
            since_us = optimizers[bisect_left(optimizers, phase.start_us) - 1]
        collectives = tuple(
            index
            for index in calls_between(trace, phase.start_us, end_us)
            if _may_be_the_reducers(trace, index, first, end)
        )
        pattern = _pattern(
            trace,
            slice(first, end),
            slice(*trace.reducer.start_us.searchsorted((phase.start_us, end_us)).tolist()),
            collectives,
            searched_unused=_count(searches, since_us, phase.start_us) > 0,
            forwards=max(1, _count(forwards, since_us, phase.start_us)),
        )
        passes.append(
            PassEvents(
                pattern=pattern,
                start_us=phase.start_us,
                end_us=phase.end_us,
                first_gradient=first,
                collectives=collectives,
            )
        )
    # Kernels follow the host's events in a file. So a truncated file without any may lack the end of its last pass.
    return passes if trace.complete or trace.has_kernels else passes[:-1]


def _count(times: Sequence[float], start_us: float, end_us: float) -> int:
    return bisect_left(times, end_us) - bisect_left(times, start_us)


def _may_be_the_reducers(trace: Trace, index: int, first: int, end: int) -> bool:
    """The reducer calls after `AccumulateGrad` has returned: later in that gradient's hook, or outside any node."""
    call = trace.collectives[index]
    if call.operation not in _ALL_REDUCES or call.caller == "AccumulateGrad":
        return False
    hook = int(trace.gradients.start_us.searchsorted(call.launch_us, side="right")) - 1
    return first <= hook < end and (call.caller is None or bool(call.launch_us <= trace.gradients.end_us[hook]))


def _pattern(
    trace: Trace, rows: slice, events: slice, collectives: tuple[int, ...], *, searched_unused: bool, forwards: int
) -> Pattern:
    starts, ends, tensor = trace.gradients.start_us[rows], trace.gradients.end_us[rows], trace.gradients.tensor[rows]
    times, touched = trace.reducer.start_us[events], trace.reducer.tensor[events]
    hook = starts[1:].searchsorted(times, "right")
    copied_in = trace.reducer.are(ReducerAction.COPY_IN, events) & (times <= ends[hook])
    own = copied_in & (touched == tensor[hook])
    unused = trace.reducer.are(ReducerAction.ZERO_FILL, events)
    if searched_unused:
        # The first hook also fills the slots of unused parameters: with zeros, or with a gradient left from before.
        unused |= copied_in & ~own & (hook == 0)
    # A last entry of None is what an index of -1 finds.
    tensors, modules = (*trace.tensors, None), (*trace.modules, None)

    def look_up(indices: Indices) -> tuple[Tensor | None, ...]:
        return tuple([tensors[index] for index in indices.tolist()])

    copy_times, hook_starts, hook_ends = times[copied_in].tolist(), starts.tolist(), ends.tolist()
    calls = []
    for index in collectives:
        call = trace.collectives[index]
        after = bisect_right(hook_starts, call.launch_us)
        calls.append(
            AllReduce(
                elements=call.elements,
                dtype=call.dtype,
                sparse=call.operation == "sparse_all_reduce",
                after=after,
                in_hook=call.launch_us <= hook_ends[after - 1],
                prepared=_count(copy_times, hook_starts[after - 1], call.launch_us),
            )
        )
    return Pattern(
        tensors=look_up(tensor),
        modules=tuple([modules[index] for index in trace.gradients.module[rows].tolist()]),
        copies=tuple(np.bincount(hook[own], minlength=len(starts)).tolist()),
        unused=tuple(found for found in look_up(touched[unused]) if found is not None),
        copied_back=look_up(touched[trace.reducer.are(ReducerAction.COPY_BACK, events)]),
        calls=tuple(calls),
        searched_unused=searched_unused,
        forwards=forwards,
    )


def gradient_slots(pattern: Pattern, *, only_copied: bool) -> list[Slot]:
    """Return the gradients of known shape, or just those that the reducer was seen to take."""
    return [
        Slot(tensor=tensor, module=pattern.modules[ready], ready=ready)
        for ready, tensor in enumerate(pattern.tensors)
        if tensor is not None and (pattern.copies[ready] or not only_copied)
    ]


def step_at(trace: Trace, time_us: float) -> int:
    """Return the position of the step that a moment belongs to."""
    return max(bisect_right(trace.steps, time_us, key=lambda step: step.start_us) - 1, 0)


def unsent_pass(trace: Trace, events: PassEvents) -> BackwardPass:
    """Return a pass with its step and its gradients, for a strategy to add what it sent."""
    return BackwardPass(
        step=step_at(trace, events.start_us),
        first_gradient=events.first_gradient,
        end_gradient=events.first_gradient + len(events.pattern.tensors),
    )


def calls_between(trace: Trace, start_us: float, end_us: float) -> range:
    """Return the positions in ``Trace.collectives`` of the calls made from one moment until just before another."""
    return range(*(bisect_left(trace.collectives, us, key=attrgetter("launch_us")) for us in (start_us, end_us)))


def hook_starts_us(trace: Trace, backward: BackwardPass) -> Times:
    """Return when each gradient of a pass became ready on the host."""
    return trace.gradients.start_us[backward.first_gradient : backward.end_gradient]


def backward_start_us(trace: Trace, backward: BackwardPass) -> float:
    """Return when autograd began a pass, which is some time before its first gradient."""
    first_us = trace.gradients.start_us[backward.first_gradient]
    begun = bisect_right(trace.phases, first_us, key=attrgetter("start_us"))
    earlier = (trace.phases[at] for at in reversed(range(begun)))
    return next((phase.start_us for phase in earlier if phase.kind == "backward"), float(first_us))


def pass_starts_us(trace: Trace, passes: Sequence[BackwardPass]) -> list[float]:
    """Return when each pass had its first gradient."""
    return [float(trace.gradients.start_us[one.first_gradient]) for one in passes]


def fullest_pattern(passes: Sequence[PassEvents]) -> Pattern | None:
    """Return the pass with the most gradients, the latest of equals."""
    return max((events.pattern for events in reversed(passes)), key=lambda found: len(found.tensors), default=None)


def trained_parameters(
    trace: Trace, buckets: Sequence[BucketContents], passes: Sequence[PassEvents], fullest: Pattern | None
) -> tuple[Slot, ...]:
    """Return the buckets' parameters, with those that are trained outside them.

    Beside ``fullest``, every pass that leads to an update counts, as a second model has passes of its own. A shape that
    several passes have is taken to be the same parameter.
    """
    starts_us = [events.start_us for events in passes]
    lasts = {bisect_left(starts_us, update.start_us) - 1 for update in trace.updates} - {-1}
    slots = [slot for bucket in buckets for slot in bucket.slots]
    inputs = {one.tensor for one in trace.batches}
    for pattern in dict.fromkeys(filter(None, [fullest, *(passes[at].pattern for at in sorted(lasts))])):
        left_out = Counter([*(slot.tensor for slot in slots), *trace.activation_leaves])
        outside = []
        for slot in gradient_slots(pattern, only_copied=False):
            left_out[slot.tensor] -= 1
            if left_out[slot.tensor] < 0:
                outside.append(slot)
        # A batch that requires a gradient gets one just as a parameter does.
        batches = (slot for slot in reversed(outside) if slot.tensor in inputs or is_batch(trace, slot.tensor))
        batch = next(batches, None) if buckets or slots else None
        slots += [slot for slot in outside if slot is not batch]
    return in_ready_order(slots)


def in_ready_order(slots: Iterable[Slot]) -> tuple[Slot, ...]:
    """Parameters without a gradient come last."""
    return tuple(sorted(slots, key=lambda slot: (slot.ready is None, slot.ready or 0)))


def is_batch(trace: Trace, tensor: Tensor | None) -> bool:
    """Whether a gradient has the size of the model's input, and so may be that of the batch."""
    first = trace.first_input
    return (
        first is not None
        and tensor is not None
        and tensor.elements == first.elements
        and first.shape[0] in tensor.shape[:2]
    )


def may_be_activation(trace: Trace, tensor: Tensor) -> bool:
    """Whether a gradient has a row for each sample or token, as that of a detached activation or of an input does."""
    first = trace.first_input
    rows = (first.shape[0], first.elements if first.is_index else None) if first else ()
    return is_batch(trace, tensor) or (len(tensor.shape) > 1 and tensor.shape[0] in rows)


def role_by_call(call: Collective, in_forward: bool) -> Role:
    """Tell a collective's purpose from the call alone. A strategy knows better for its own."""
    if "SyncBatchNorm" in (call.caller or ""):
        return "sync_batch_norm"
    if call.operation == "all_reduce" and call.caller == "AccumulateGrad":
        return "gradient_outside_buckets"
    if call.operation == "broadcast" and in_forward and call.caller is None:
        return "buffers"
    small = call.elements is not None and call.elements <= METRIC_ELEMENTS
    return "metric" if call.operation == "all_reduce" and small and call.caller is None else "other"
