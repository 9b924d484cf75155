"""Cut the fullest optimizer step out of a trace, as blocks that repeat and state that lasts."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Device, ReducerAction, Sizes, Trace
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.memory.blocks import ROUNDING_BYTES, Category
from ddp_buckets_plugin.rank.memory.categories import inside, label_spans, phase_spans
from ddp_buckets_plugin.rank.memory.peak import MemoryTimeline
from ddp_buckets_plugin.whatif.memory.makers import Makers, frozen_weights
from ddp_buckets_plugin.whatif.memory.pairs import find_pairs
from ddp_buckets_plugin.whatif.memory.step import (
    GATHERING_STREAM,
    REDUCING_STREAM,
    TICK_US,
    OptimizerStep,
    Pass,
    State,
    StepBlocks,
    born_between,
    joined,
    new_blocks,
    without_middle_passes,
)

#: Keeps the order of events that share a timestamp.
_EVENT_US = 1e-7
#: An optimizer hardly ever keeps more tensors for each parameter.
_MOST_STATES = 4
#: What cuBLAS keeps for each thread that computes: up to Ampere, and from Hopper on.
WORKSPACE_BYTES, _HOPPER = (8 * MIB + 128 * 1024, 32 * MIB), 9


def traced_step(
    timeline: MemoryTimeline, trace: Trace, reduction: Reduction, device: Device | None
) -> OptimizerStep | None:
    """Return None if the window holds no backward pass."""
    start_us, end_us = _fullest_round(timeline, trace, reduction)
    passes = _passes(trace, start_us, end_us)
    if not passes or not np.ptp(timeline.blocks.time_us.searchsorted([start_us, end_us])):
        return None
    blocks = _all_blocks(timeline, trace)
    # DDP's first bucket can outlive its rebuild by some steps. It is no part of a steady one.
    spare_bytes = blocks["size"] - sum(bucket.size_bytes or 0 for bucket in reduction.buckets)
    is_old = (blocks["category"] == Category.BEFORE_WINDOW) & (spare_bytes >= 0) & (spare_bytes <= ROUNDING_BYTES)
    is_old &= reduction.has_reducer & (len(reduction.buckets) > 1)
    old, blocks = blocks[is_old], blocks.compress(~is_old)
    # What the step frees of the step before stands for what it leaves to the next.
    inherited = blocks[(blocks["born"] < start_us) & (start_us <= blocks["freed"]) & (blocks["freed"] < end_us)]
    own = blocks.compress(born_between(blocks, start_us, end_us))
    updates = [one for one in trace.phases if one.kind == "optimizer" and passes[-1].end_us <= one.start_us < end_us]
    update_us = (updates[0].start_us, updates[-1].end_us) if updates else (passes[-1].end_us,) * 2
    is_state = np.isin(own["category"], (Category.OPTIMIZER, Category.BUCKETS, Category.PARAMETERS))
    is_state &= np.isinf(own["freed"])
    if (own["category"][is_state] == Category.BUCKETS).any():
        inherited = inherited[inherited["category"] == Category.GRADIENTS]  # The others are the first buckets.
    repeating = _repeating(own.compress(~is_state), inherited, start_us, end_us)
    cleared_us = repeating["freed"][(repeating["category"] == Category.GRADIENTS) & (repeating["freed"] > update_us[0])]
    last_event = max(int(timeline.blocks.time_us.searchsorted(end_us)) - 1, 0)
    lasting = timeline.levels(np.array([last_event]))[:, 0].astype(np.float64)
    left = joined(own[~is_state & (own["freed"] >= end_us)], old[old["freed"] >= end_us])
    lasting -= np.bincount(left["category"], left["size"], len(Category))
    if trace.operators and len(trace.operators.maker):
        repeating = _learn_from_makers(repeating, passes, trace, reduction, device)
    # A model that computes its own loss leaves nothing of the samples to be saved after it has returned.
    returned_us = phase_spans(trace, "ddp_forward").end_us
    returned_us = returned_us[returned_us < passes[0].backward_us].max(initial=-np.inf)
    is_saved = (repeating["category"] == Category.ACTIVATIONS) & (repeating["batch_power"] > 0)
    is_saved &= born_between(repeating, returned_us, passes[0].backward_us) & (returned_us > start_us)
    step = OptimizerStep(
        start_us=start_us,
        end_us=end_us,
        blocks=repeating,
        state=_state(lasting, passes[0], trace, reduction, device),
        passes=passes,
        update_us=update_us,
        cleared_us=float(cleared_us.max()) if len(cleared_us) else end_us,
        has_outer_loss=bool(is_saved.any()),
        operators=trace.operators,
    )
    return without_middle_passes(step) if len(passes) > 2 else step


def _fullest_round(timeline: MemoryTimeline, trace: Trace, reduction: Reduction) -> tuple[float, float]:
    """A round is the profiler's steps up to one with an update. A window may begin and end within one."""
    edges_us = np.array([*(step.start_us for step in trace.steps), trace.steps[-1].end_us])
    updated = np.unique(edges_us.searchsorted([one.start_us for one in trace.updates], "right"))
    ends = updated[(updated > 0) & (updated < len(edges_us))].tolist() or list(range(1, len(edges_us)))
    rounds, backward_us = list(pairwise([0, *ends])), phase_spans(trace, "backward").start_us
    most_passes = max(np.ptp(backward_us.searchsorted(edges_us[list(one)])) for one in rounds)

    def worth(one: tuple[int, int]) -> tuple[int, ...]:
        span_us = edges_us[list(one)]
        first, end = timeline.blocks.time_us.searchsorted(span_us)
        is_whole, is_steady = np.ptp(backward_us.searchsorted(span_us)) == most_passes, one[0] not in warm_up
        return bool(is_whole), is_steady, int(timeline.total_bytes[first:end].max(initial=0)), one[0]

    warm_up = reduction.warmup_steps
    first, end = max(rounds, key=worth)
    return float(edges_us[first]), float(edges_us[end])


def _passes(trace: Trace, start_us: float, end_us: float) -> tuple[Pass, ...]:
    spans, passes = phase_spans(trace, "backward"), []
    next_us = np.append(spans.start_us[1:], np.inf)
    reduced_us = np.append(
        label_spans(trace, "reduce").end_us, trace.reducer.end_us[trace.reducer.action == ReducerAction.COPY_BACK]
    )
    for at in range(*spans.start_us.searchsorted([start_us, end_us])):
        backward_us, last_us = float(spans.start_us[at]), float(spans.end_us[at])
        hooks_us = trace.gradients.end_us[slice(*trace.gradients.start_us.searchsorted([backward_us, last_us]))]
        # DDP and FSDP finish their work after the last node.
        last_us = max(last_us, float(reduced_us[reduced_us < next_us[at]].max(initial=0)))
        passes.append(Pass(start_us=start_us, backward_us=backward_us, end_us=last_us, hooks_us=hooks_us))
        start_us = last_us
    return tuple(passes)


def _all_blocks(timeline: MemoryTimeline, trace: Trace) -> StepBlocks:
    traced = timeline.blocks
    # Position -1 is before the window, and the one before it after the window.
    time_us = np.append(traced.time_us + _EVENT_US * np.arange(len(traced.time_us)), [np.inf, -np.inf])
    blocks = new_blocks(traced.size_bytes, time_us[traced.born], time_us[traced.freed], Category.TEMPORARIES)
    blocks["category"], blocks["batch_power"], blocks["length_power"] = traced.category, timeline.grows, timeline.grows
    blocks["copied"] = np.where(timeline.copied == NO_INDEX, np.nan, time_us[timeline.copied - 1] + _EVENT_US / 2)
    blocks["stream"][inside(label_spans(trace, "gather"), blocks["born"])] = GATHERING_STREAM
    reducing = label_spans(trace, "reduce")
    rows = np.flatnonzero(inside(reducing, blocks["born"]))
    # The first block of each reduction is its input, which the backward pass fills.
    is_later = np.diff(reducing.start_us.searchsorted(blocks["born"][rows]), prepend=NO_INDEX) == 0
    blocks["stream"][rows[is_later]] = REDUCING_STREAM
    return blocks


def _repeating(own: StepBlocks, inherited: StepBlocks, start_us: float, end_us: float) -> StepBlocks:
    """A block that outlives the step goes when one of about its size from the step before did. Changes ``own``."""
    waiting = defaultdict[int, deque[int]](deque)
    leaving = np.flatnonzero(own["freed"] >= end_us)
    for block, size in enumerate(inherited["size"].tolist()):
        waiting[round(size)].append(block)
    unmatched = []
    for block, size in zip(leaving.tolist(), own["size"][leaving].tolist(), strict=True):
        if queue := waiting.get(round(size)):
            own["freed"][block] = inherited["freed"][queue.popleft()] + end_us - start_us
        else:
            unmatched.append(block)
    # The allocator may have rounded the two up differently, or the batches differ. So pair the rest by their order.
    rest = inherited[[block for queue in waiting.values() for block in queue]]
    rest, unmatched = np.sort(rest, order="size")[::-1], sorted(unmatched, key=lambda block: -own["size"][block])
    rest["born"], rest["freed"] = end_us - TICK_US, rest["freed"] + end_us - start_us
    own["freed"][unmatched] = [*rest["freed"][: len(unmatched)], *[end_us] * (len(unmatched) - len(rest))]
    return joined(own, rest[len(unmatched) :])


def _state(lasting_bytes: Amounts, first: Pass, trace: Trace, reduction: Reduction, device: Device | None) -> State:
    """``lasting_bytes`` is by category."""

    def shared_out(category: Category, sizes: Sequence[int | None] | Sizes) -> Amounts:
        weights, total_bytes = np.array([size for size in sizes if size] or [1.0]), lasting_bytes[category]
        if 0 <= total_bytes - weights.sum() < min(ROUNDING_BYTES, weights.sum()):
            return weights.astype(np.float64)  # A byte more would keep a tensor out of the gap that its like left.
        return np.asarray(weights * total_bytes / weights.sum()) if total_bytes > 0 else np.empty(0)

    trained = [slot.tensor.size_bytes or 0 for slot in reversed(reduction.parameters)]
    recorded = [one for wrapper in (trace.record.wrappers if trace.record else ()) for one in wrapper.parameters]
    if recorded:
        trained = [one.tensor.size_bytes or 0 for one in recorded if one.trainable]
    parameters = shared_out(Category.PARAMETERS, [one.tensor.size_bytes for one in recorded] or trained)
    owned_bytes = sum(trained) / (reduction.shards.ranks or 1 if reduction.shards and reduction.has_reducer else 1)
    copies = max(round(lasting_bytes[Category.OPTIMIZER] / max(owned_bytes, 1)), 1)
    optimizer = shared_out(Category.OPTIMIZER, np.repeat(np.array(trained, np.int64), min(copies, _MOST_STATES)))
    buckets = shared_out(Category.BUCKETS, [bucket.size_bytes for bucket in reduction.buckets])
    gradients, input_bytes = shared_out(Category.GRADIENTS, trained), max(lasting_bytes[Category.INPUTS], 0)
    known_bytes = sum(part.sum() for part in (parameters, optimizer, buckets, gradients)) + input_bytes
    other_bytes, is_hopper = max(lasting_bytes.sum() - known_bytes, 0), device and (device.generation or 0) >= _HOPPER
    workspace_bytes = min(other_bytes / 2, WORKSPACE_BYTES[bool(is_hopper)])
    other_bytes -= 2 * workspace_bytes
    unsharded, frozen = np.empty((2, 0))
    if reduction.shards and "parameters" in reduction.shards.splits:
        unsharded = parameters * (reduction.shards.ranks or 1)
    elif trace.operators and not recorded and other_bytes > ROUNDING_BYTES:
        calls = range(*trace.operators.calls.start_us.searchsorted([first.start_us, first.backward_us]).tolist())
        frozen = np.array(frozen_weights(trace.operators, calls, [one.tensor for one in reduction.parameters]), float)
        # A weight may be used twice.
        frozen = frozen[frozen.cumsum() <= other_bytes]
    # A model that is larger than the card was built elsewhere.
    was_whole = unsharded.sum() + parameters.sum() < ((device and device.total_bytes) or np.inf)
    return State(
        parameters=parameters,
        frozen=frozen,
        buckets=buckets,
        optimizer=optimizer,
        gradients=gradients,
        input_bytes=input_bytes,
        workspace_bytes=workspace_bytes,
        other_bytes=other_bytes - frozen.sum(),
        unsharded=unsharded if was_whole else np.empty(0),
        rebuilds=not reduction.find_unused_parameters,
    )


def sequence_lengths(trace: Trace) -> set[int]:
    """The second dimension of token ids, or of a batch of sequences of vectors, in each pass.

    A second model, such as a discriminator, is given data of another kind, whose length does not count.
    """
    data = trace.first_input
    if not (data and len(data.shape) == (2 if data.is_index else 3)):
        return set()
    alike = (one.tensor for one in trace.batches if one.tensor and one.tensor.dtype == data.dtype)
    return {one.shape[1] for one in (data, *alike) if len(one.shape) == len(data.shape)}


def sequence_length(trace: Trace) -> int | None:
    """That of the fullest step."""
    return max(sequence_lengths(trace), default=None)


def _learn_from_makers(
    blocks: StepBlocks, passes: Sequence[Pass], trace: Trace, reduction: Reduction, device: Device | None
) -> StepBlocks:
    assert trace.operators
    makers, length = (
        Makers(blocks, trace.operators, [slot.tensor for slot in reduction.parameters]),
        sequence_length(trace),
    )
    if on_gpu := device is not None or trace.has_kernels:
        makers.find_requests()
    makers.find_casts()
    latent = blocks[:0]
    if on_gpu and trace.batch_size:
        in_forward = np.any([born_between(blocks, one.start_us, one.backward_us) for one in passes], axis=0)
        makers.settle_growth({trace.batch_size, trace.batch_size * (length or 1)}, in_forward)
        latent = makers.find_staging(device)
    if length:
        makers.find_scores(length)
    find_pairs(blocks, passes, trace, reduction)
    return joined(blocks, latent)
