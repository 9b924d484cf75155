"""What each block of an allocator is, told by when it was born and freed, by its size, and by what made it."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import (
    NO_INDEX,
    Flags,
    Indices,
    LabelKind,
    Numbers,
    PhaseKind,
    Sizes,
    Times,
    Trace,
)
from ddp_buckets_plugin.rank.memory.blocks import (
    CAST_WIDTHS,
    ROUNDING_BYTES,
    SMALLEST_BLOCK_BYTES,
    Blocks,
    Category,
    with_gradients,
)

_MOST_PADDING = 0.07


class SortedBlocks(Struct, frozen=True):
    blocks: Blocks
    #: These have an entry for each block. Whether its size follows the batch's.
    grows: Flags
    #: For a gradient in a bucket, the event by which its hook had copied it; else ``NO_INDEX``.
    copied: Numbers
    freed_in_hook: Flags


class _Lives:
    """When each block was born and freed, and what is known of its maker."""

    def __init__(self, blocks: Blocks, trace: Trace, on_gpu: bool) -> None:
        self.blocks, self.trace, self.on_gpu = blocks, trace, on_gpu
        self.is_older = blocks.born == NO_INDEX
        self.born_us = np.where(self.is_older, -np.inf, blocks.time_us[blocks.born])
        self.freed_us = np.append(blocks.time_us, np.inf)[blocks.freed]
        self.backward = phase_spans(trace, "backward")
        #: The number of backward passes that had begun at its birth.
        self.passes_before = self.backward.start_us.searchsorted(self.born_us, "right")
        self.next_backward_us = np.append(self.backward.start_us, np.inf)[self.passes_before]
        self.in_backward = inside(self.backward, self.born_us)
        self.optimizer = phase_spans(trace, "optimizer")
        self.in_optimizer = inside(self.optimizer, self.born_us)
        self.in_update = inside(_updating(self.optimizer, self.backward), self.born_us)
        self.in_forward = ~(self.is_older | self.in_backward | self.in_update)
        self.within_call = self.freed_us <= blocks.call_end_us
        self.freed_in_hook = inside(Intervals.union(trace.gradients.start_us, trace.gradients.end_us), self.freed_us)
        kinds = trace.origins.kinds if trace.origins else ()
        makers = np.array([*((one.computes, one.communicates, one.batchless) for one in kinds), (False,) * 3])
        #: Those of its ``Origin``.
        self.computes, self.communicates, self.batchless = makers[blocks.origin].T

    def size_among(self, sizes_bytes: Iterable[int | None]) -> tuple[Numbers, Sizes]:
        """Return the position of the size that each block was asked for, or ``NO_INDEX``, and the sorted sizes."""
        sizes, own = np.array(sorted({size for size in sizes_bytes if size}), np.int64), self.blocks.size_bytes
        at = sizes.searchsorted(own, "right") - 1
        slack = np.where(own > ROUNDING_BYTES, ROUNDING_BYTES, SMALLEST_BLOCK_BYTES - 1) * self.on_gpu
        return np.where((at >= 0) & (own - np.append(sizes, 0)[at] <= slack), at, NO_INDEX), sizes


def phase_spans(trace: Trace, kind: PhaseKind) -> Intervals:
    return Intervals.of((phase.start_us, phase.end_us) for phase in trace.phases if phase.kind == kind)


def label_spans(trace: Trace, kind: LabelKind) -> Intervals:
    return Intervals.of((label.start_us, label.end_us) for label in trace.marks.labels if label.kind == kind)


def inside(spans: Intervals, time_us: Times) -> Flags:
    return np.asarray(spans.start_us.searchsorted(time_us, "right") > spans.end_us.searchsorted(time_us))


def _updating(steps: Intervals, backward: Intervals) -> Intervals:
    """From the end of a backward pass to that of the optimizer's step, which takes in clipping and unscaling."""
    since_us = np.append(-np.inf, backward.end_us)[backward.end_us.searchsorted(steps.start_us, "right")]
    follows_pass = since_us > np.append(-np.inf, steps.end_us[:-1])[: len(since_us)]
    return Intervals.union(np.where(follows_pass, since_us, steps.start_us), steps.end_us)


def sort_blocks(blocks: Blocks, trace: Trace, reduction: Reduction, on_gpu: bool) -> SortedBlocks:
    marked, copied = with_gradients(blocks, trace, reduction)
    lives = _Lives(marked, trace, on_gpu)
    weight, weight_counts = _weight_sizes(lives, reduction)
    is_gradient = marked.of(Category.GRADIENTS) | _are_passing_gradients(lives, weight)
    if not trace.has_shapes:
        is_gradient |= lives.in_backward & (lives.freed_us > _end_around(lives.backward, lives.born_us))
    is_state = lives.in_optimizer & (lives.freed_us > _end_around(lives.optimizer, lives.born_us))
    is_bucket = _are_buckets(lives, reduction) & ~is_gradient
    is_input = _are_inputs(lives)
    rules = (
        *_of_fsdp(lives, reduction, is_gradient),
        (is_gradient, Category.GRADIENTS),
        (lives.is_older, Category.BEFORE_WINDOW),
        (is_state, Category.OPTIMIZER),
        (is_bucket, Category.BUCKETS),
        (_are_parameters(lives, reduction), Category.PARAMETERS),
        (_are_retained(lives), Category.RETAINED),
        (_are_sent(lives, reduction, ~(is_gradient | is_state | is_bucket)), Category.COMMUNICATION),
        (is_input, Category.INPUTS),
        (lives.in_forward & (lives.freed_us > lives.next_backward_us), Category.ACTIVATIONS),
    )
    category = np.full(len(blocks.born), int(Category.TEMPORARIES), np.int32)
    for chosen, kind in reversed(rules):
        category[chosen] = int(kind)
    grows = _grow_with_batch(lives, category, weight, weight_counts)
    return SortedBlocks(replace(blocks, category=category), grows, copied, lives.freed_in_hook)


def _of_fsdp(lives: _Lives, reduction: Reduction, is_gradient: Flags) -> list[tuple[Flags, Category]]:
    """FSDP gathers parameters and packs gradients into blocks of its own, none of which follows the batch."""
    if not lives.trace.marks.labels or not reduction.shards or reduction.has_reducer:
        return []
    gathering, unpacking, reducing = (
        inside(label_spans(lives.trace, kind), lives.born_us) for kind in ("gather", "unpack", "reduce")
    )
    steps_us = np.append(lives.optimizer.start_us, np.inf)
    is_used = lives.freed_us > steps_us[steps_us.searchsorted(lives.born_us)]
    wholes = [unit.wire_bytes for unit in reduction.buckets]
    is_shard = reducing & is_used & ((lives.size_among(wholes)[0] < 0) | (reduction.shards.ranks == 1))
    # FSDP1 has no label for its gathers, but makes one block for the whole unit.
    is_flat = (lives.size_among(unit.size_bytes for unit in reduction.buckets)[0] >= 0) & ~lives.computes
    return [
        (is_shard, Category.GRADIENTS),
        (gathering | reducing, Category.COMMUNICATION),
        (unpacking | (is_flat & ~is_gradient & ~lives.is_older), Category.PARAMETERS),
    ]


def _end_around(spans: Intervals, time_us: Times) -> Times:
    return np.asarray(np.append(spans.end_us, np.inf)[spans.end_us.searchsorted(time_us)])


def _weight_sizes(lives: _Lives, reduction: Reduction) -> tuple[Numbers, Numbers]:
    """Return which parameter's size each block has, and how many parameters can have each of those sizes."""
    counts = _count_by_size(tuple([slot.tensor for slot in reduction.parameters]))
    weight, sizes = lives.size_among(counts)
    return weight, np.array([counts[size] for size in sizes.tolist()], np.int64)


@lru_cache(maxsize=4)
def _count_by_size(parameters: tuple[Tensor, ...]) -> Mapping[int, int]:
    return Counter(
        size_bytes
        for tensor in parameters
        for size_bytes in {tensor.size_bytes or 0, *(tensor.elements * width for width in CAST_WIDTHS)}
    )


def _are_passing_gradients(lives: _Lives, weight: Numbers) -> Flags:
    """Those that go into a bucket view or are added to an older gradient, and those of the step before the window."""
    ends_in_hook = (weight >= 0) & lives.in_backward & lives.freed_in_hook & ~lives.within_call
    return np.asarray(ends_in_hook | (lives.is_older & inside(phase_spans(lives.trace, "zero_grad"), lives.freed_us)))


def _are_buckets(lives: _Lives, reduction: Reduction) -> Flags:
    """The reducer makes its buffers as it is built or rebuilt, and keeps them through the next backward pass."""
    if not (reduction.has_reducer and reduction.setups):
        return np.zeros(len(lives.born_us), bool)
    at, _ = lives.size_among(bucket.size_bytes for bucket in (*reduction.buckets, *reduction.first_iteration))
    after_setup = lives.backward.start_us.searchsorted([setup.start_us for setup in reduction.setups], "right")
    outlives = lives.freed_us > _end_around(lives.backward, lives.born_us)
    made_early = lives.in_forward & among(lives.passes_before, after_setup) & ~lives.computes
    return np.asarray((at >= 0) & made_early & outlives)


def _are_parameters(lives: _Lives, reduction: Reduction) -> Flags:
    """The window can begin before the model is made. It then shows a lasting block for nearly every parameter."""
    chosen: Flags = lives.in_forward & (lives.passes_before == 0) & np.isinf(lives.freed_us)
    if not np.count_nonzero(chosen):
        return chosen
    sizes = [slot.tensor.size_bytes or 0 for slot in reduction.parameters]
    chosen &= lives.size_among(sizes)[0] >= 0
    return np.asarray(chosen & (lives.blocks.size_bytes[chosen].sum() >= sum(sizes)))


def _are_retained(lives: _Lives) -> Flags:
    """A variable holds a batch or an output until the next step replaces it. These outlive that step as well."""
    ends_us = np.array([step.end_us for step in lives.trace.steps])
    backward_ends_us = np.append(lives.backward.end_us, [np.inf, np.inf])
    next_step_end_us = np.append(ends_us, [np.inf, np.inf])[ends_us.searchsorted(lives.born_us) + 1]
    has_later_pass = np.isfinite(backward_ends_us[lives.backward.end_us.searchsorted(lives.born_us)])
    return np.asarray(np.isinf(lives.freed_us) & np.isfinite(next_step_end_us) & has_later_pass)


def _are_sent(lives: _Lives, reduction: Reduction, eligible: Flags) -> Flags:
    """A buffer that is made for a call is the youngest block of its size at the launch, and is born in its phase."""
    trace, found = lives.trace, np.asarray(lives.communicates & ~lives.is_older)
    in_place = {
        bucket.size_bytes for bucket in (*reduction.buckets, *reduction.first_iteration) if reduction.has_reducer
    }
    calls = [
        (call.launch_us, size_bytes)
        for call in trace.collectives
        if call.size_bytes and call.elements and call.size_bytes not in in_place
        for size_bytes in {call.size_bytes, call.size_bytes * (call.output_elements or 0) // call.elements} - {0}
    ]
    if not calls:
        return found
    at, sizes = lives.size_among(size_bytes for _, size_bytes in calls)
    by_size: dict[int, list[int]] = defaultdict(list)
    for block in np.flatnonzero((at >= 0) & eligible & ~lives.is_older).tolist():
        by_size[int(sizes[at[block]])].append(block)
    edges_us = sorted(time_us for phase in trace.phases for time_us in (phase.start_us, phase.end_us))
    for launch_us, size_bytes in calls:
        candidates = by_size.get(size_bytes, [])
        if (position := bisect_left(candidates, launch_us, key=lives.born_us.item) - 1) >= 0:
            block = candidates[position]
            same_phase = bisect_left(edges_us, lives.born_us[block]) == bisect_left(edges_us, launch_us)
            found[block] |= same_phase and lives.freed_us[block] >= launch_us
    return found


def _are_inputs(lives: _Lives) -> Flags:
    """What the loader makes, and what is moved or made before the first operator that computes."""
    loading = inside(phase_spans(lives.trace, "input"), lives.born_us)
    early = lives.in_forward & ~loading & (lives.blocks.origin >= 0)
    computing = np.flatnonzero(early & lives.computes & ~lives.batchless)
    # The blocks are in order of birth, so the last to be written is the first of its pass.
    first_us = np.full(len(lives.backward.start_us) + 1, np.inf)
    first_us[lives.passes_before[computing[::-1]]] = lives.born_us[computing[::-1]]
    moved = early & (lives.born_us < first_us[lives.passes_before]) & np.isfinite(lives.blocks.call_end_us)
    return np.asarray((loading | (moved & ~lives.batchless)) & ~lives.within_call)


def _are_padded_weights(lives: _Lives, grows: Flags) -> Flags:
    """On the CPU, oneDNN copies a weight into a slightly larger layout for the length of one operator."""
    own, gradients = lives.blocks.size_bytes, lives.blocks.of(Category.GRADIENTS)
    sizes = np.unique(np.append(own[gradients], 0))
    is_close = own <= (1 + _MOST_PADDING) * sizes[sizes.searchsorted(own, "right") - 1]
    return np.asarray(is_close & lives.within_call & ~among(own, own[grows & ~lives.within_call]))


def _grow_with_batch(lives: _Lives, category: Indices, weight: Numbers, weight_counts: Numbers) -> Flags:
    """A block that could be either is taken to grow, which errs on the safe side for a larger batch."""
    size_bytes, batch_size = lives.blocks.size_bytes, lives.trace.batch_size
    of_samples = (Category.INPUTS, Category.ACTIVATIONS, Category.TEMPORARIES, Category.RETAINED)
    grows = among(category, of_samples) & ~lives.in_update & ~lives.batchless
    # A block as large as a parameter is a copy of it or of its gradient, unless the samples make that size too.
    forward = grows & lives.in_forward & ~lives.within_call & (weight >= 0)
    is_shared = np.bincount(weight[forward], minlength=len(weight_counts)) > weight_counts * max(
        len(lives.backward.start_us), 1
    )
    is_shared[weight[forward & (lives.computes | (category == int(Category.INPUTS)))]] = True
    grows &= np.append(is_shared, True)[weight]
    if lives.on_gpu:
        grows &= size_bytes > SMALLEST_BLOCK_BYTES
    else:
        grows &= (size_bytes % (batch_size or 1) == 0) & ~_are_padded_weights(lives, grows)
    # What the window's first step frees of the step before is like that step's own blocks.
    return np.asarray(grows | ((category == int(Category.BEFORE_WINDOW)) & among(size_bytes, size_bytes[grows])))
