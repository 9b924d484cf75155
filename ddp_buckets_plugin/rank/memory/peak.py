"""A rank's memory by category at any moment, and what that says of its peak and its growth."""

from collections import Counter
from functools import cache
from statistics import fmean
from typing import cast

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import NO_INDEX, Flags, Numbers, Sizes, Trace
from ddp_buckets_plugin.rank.activity import trains
from ddp_buckets_plugin.rank.memory.blocks import Blocks, Category
from ddp_buckets_plugin.rank.memory.categories import phase_spans, sort_blocks
from ddp_buckets_plugin.schema.memory import AtPeak, BlockGroup, MemoryCategory, PeakPart, PeakPhase
from ddp_buckets_plugin.strategies.strategy import TensorMemory

MOST_BLOCK_GROUPS = 6
#: Where frees are missing, the blocks come to more than the allocator's total. These are the likeliest to be gone.
_FIRST_TO_DOUBT = (Category.RETAINED, Category.COMMUNICATION, Category.TEMPORARIES, Category.INPUTS)
#: One step leaves what its successor frees, and two more show whether anything else is left every time.
_STEPS_FOR_GROWTH = 3


class Growth(Struct, frozen=True):
    bytes_per_step: int
    steps: int
    #: What makes most of it.
    source: BlockGroup | None


class CacheUse(Struct, frozen=True):
    """How a GPU's allocator used what it reserved."""

    #: What held a block at any time in the window. None without addresses.
    used_bytes: int | None
    largest_temporary_bytes: int
    #: How often it gave memory back and at once took more, as it does when no cached block fits a request.
    refills: int
    #: The most that it held unused before one of those, and what it had reserved then.
    unused_bytes: int = 0
    fullest_bytes: int = 0


class PeakSummary(Struct, frozen=True, kw_only=True):
    """It is alike on most ranks, which then share one copy."""

    at_peak: AtPeak
    #: The most that the blocks which follow the batch come to.
    growing_bytes: int
    #: By how much ``gradient_as_bucket_view`` would lower the peak. None where the blocks do not tell.
    view_saving_bytes: int | None
    growth: Growth | None
    cache: CacheUse | None


@cache
def category_name(category: int) -> MemoryCategory:
    return cast(MemoryCategory, Category(category).name.lower())


def buffer_bytes(trace: Trace, reduction: Reduction) -> int:
    """Return the size of the modules' buffers, from the record or from their broadcast before a forward pass."""
    if any(setup.kind == "constructor" for setup in reduction.setups) and not reduction.setups_repeat:
        return 0  # The window may have seen them made.
    if trace.record and trace.record.wrappers:
        return sum(wrapper.buffer_bytes for wrapper in trace.record.wrappers)
    calls = [call for call, role in zip(trace.collectives, reduction.roles, strict=True) if role == "buffers"]
    forward = phase_spans(trace, "ddp_forward").start_us.searchsorted([call.launch_us for call in calls])
    return int(np.bincount(forward, [call.size_bytes or 0 for call in calls]).max(initial=0)) if calls else 0


class MemoryTimeline:
    """The window's blocks, together with what was there before it."""

    def __init__(self, blocks: Blocks, trace: Trace, reduction: Reduction, tensors: TensorMemory, on_gpu: bool) -> None:
        self._trace, self._reduction, self._tensors, self._on_gpu = trace, reduction, tensors, on_gpu
        found = sort_blocks(blocks, trace, reduction, on_gpu)
        self.blocks = blocks = found.blocks
        self.grows, self.copied = found.grows, found.copied
        #: Whether the gradients live on from before the window, as after ``zero_grad(set_to_none=False)``.
        self._keeps_gradients = (
            bool(reduction.passes) and not (blocks.of(Category.GRADIENTS) & ~found.freed_in_hook).any()
        )
        self._older_bytes = self._lasting_from_before()
        self._older_buckets = self._older_bytes.pop(Category.BUCKETS, 0)
        #: After each event. On the CPU it is more than the allocator's own count.
        self.total_bytes = blocks.allocated_bytes
        if not on_gpu:
            older_bytes = sum(self._older_bytes.values()) + buffer_bytes(trace, reduction)
            self.total_bytes = self.total_bytes + older_bytes + self._unseen_buckets()
        #: The last of equals, since the CPU's first step lacks what the step before left.
        self.peak_event = len(self.total_bytes) - 1 - int(self.total_bytes[::-1].argmax())

    def _lasting_from_before(self) -> dict[Category, int]:
        """Share out what has no event in the window among the tensors that are known to exist."""
        blocks, tensors, first_input = self.blocks, self._tensors, self._trace.first_input

        def still_older(category: Category, size_bytes: int | None) -> int:
            return max((size_bytes or 0) - int(blocks.size_bytes[blocks.of(category) & ~blocks.seen_freed].sum()), 0)

        known = {
            # Gathered parameters come on top of the shards.
            Category.PARAMETERS: (tensors.parameters.size_bytes or 0)
            if self._trace.marks.labels
            else still_older(Category.PARAMETERS, tensors.parameters.size_bytes),
            Category.BUCKETS: tensors.buckets.size_bytes or 0,
            Category.OPTIMIZER: still_older(Category.OPTIMIZER, tensors.optimizer.size_bytes),
            Category.GRADIENTS: (tensors.gradients.size_bytes or 0) * self._keeps_gradients,
        }
        if any(setup.kind == "constructor" for setup in self._reduction.setups):
            known[Category.BUCKETS] *= self._reduction.setups_repeat
        if not self._on_gpu:
            return known
        if first_input and not self.blocks.of(Category.INPUTS).any():
            known[Category.INPUTS] = first_input.size_bytes or 0
        # Of the older blocks, those that the window frees may be among the known tensors too: rebuilt buckets are.
        at_start = (
            blocks.allocated_bytes[0] - blocks.size_bytes[blocks.alive_at(0) & ~blocks.of(Category.BEFORE_WINDOW)].sum()
        )
        room_bytes, placed = int(at_start), {}
        for category, size_bytes in known.items():
            # What does not fit is on another device, as an offloaded optimizer is.
            if size_bytes <= room_bytes:
                placed[category], room_bytes = size_bytes, room_bytes - size_bytes
        return placed

    def _unseen_buckets(self) -> Sizes:
        """The buckets from before the window, which go as a rebuild makes the new ones."""
        return np.maximum(self._older_buckets - self.blocks.alive_bytes(self.blocks.of(Category.BUCKETS)), 0)

    def levels(self, events: Numbers) -> Sizes:
        """Return a row for each category, with a column for each of some rising events that adds up to its total."""
        blocks, changes = self.blocks, np.zeros((len(Category), len(events) + 1), np.int64)
        np.add.at(changes, (blocks.category, events.searchsorted(blocks.born)), blocks.size_bytes)
        np.subtract.at(changes, (blocks.category, events.searchsorted(blocks.freed)), blocks.size_bytes)
        levels = changes[:, :-1].cumsum(axis=1)
        levels[Category.BEFORE_WINDOW] = 0
        levels[Category.BUCKETS] = np.maximum(levels[Category.BUCKETS], self._older_buckets)
        for category, size_bytes in self._older_bytes.items():
            levels[category] += size_bytes
        rest = self.total_bytes[events] - levels.sum(axis=0)
        levels[Category.BEFORE_WINDOW], excess = np.maximum(rest, 0), np.maximum(-rest, 0)
        for category in dict.fromkeys((*_FIRST_TO_DOUBT, *reversed(Category))) if excess.any() else ():
            gone = np.minimum(levels[category], excess)
            levels[category] -= gone
            excess -= gone
        return levels

    def phase_at(self, event: int) -> PeakPhase:
        time_us, trace = self.blocks.time_us[event], self._trace
        around = [phase.kind for phase in trace.phases if phase.start_us <= time_us <= phase.end_us]
        for kind in ("backward", "optimizer", "input"):
            if kind in around:
                return kind
        coming = (phase.kind for phase in trace.phases if phase.start_us > time_us)
        following = next((kind for kind in coming if kind in ("backward", "optimizer", "input")), None)
        return "forward" if following == "backward" or not trains(trace) or "ddp_forward" in around else "other"

    def summary(self) -> PeakSummary:
        peak_bytes, saved_bytes = int(self.total_bytes[self.peak_event]), self._saved_by_views()
        growing_bytes = self.blocks.alive_bytes(self.grows) + self._older_bytes.get(Category.INPUTS, 0)
        return PeakSummary(
            at_peak=self._at_peak(),
            growing_bytes=int(np.minimum(growing_bytes, self.total_bytes).max()),
            view_saving_bytes=None if saved_bytes is None else peak_bytes - int((self.total_bytes - saved_bytes).max()),
            growth=self._growth(),
            cache=self._cache() if self._on_gpu and self.blocks.reserved_bytes.min() > 0 else None,
        )

    def _at_peak(self) -> AtPeak:
        event, time_us = self.peak_event, self.blocks.time_us[self.peak_event]
        sizes = self.levels(np.array([event]))[:, 0].tolist()
        return AtPeak(
            step=next((step.number for step in self._trace.steps if step.start_us <= time_us <= step.end_us), None),
            phase=self.phase_at(event),
            bytes=sum(sizes),
            parts=tuple(PeakPart(category_name(category), size) for category, size in enumerate(sizes) if size),
            blocks=self._largest(self.blocks.alive_at(event) & (self.blocks.born >= 0)),
        )

    def _largest(self, chosen: Flags) -> tuple[BlockGroup, ...]:
        """Blocks of one size, category and maker are told as one, so that a deep model's layers fill one row."""
        blocks, kinds = self.blocks, self._trace.origins.kinds if self._trace.origins else ()
        columns = (blocks.size_bytes, blocks.category, blocks.origin)
        counts = Counter(zip(*(column[chosen].tolist() for column in columns), strict=True))
        groups = []
        for key in sorted(counts, key=lambda key: -key[0] * counts[key])[:MOST_BLOCK_GROUPS]:
            size_bytes, category, origin = key
            maker = kinds[origin] if origin >= 0 else None
            groups.append(
                BlockGroup(
                    category=category_name(category),
                    bytes=size_bytes * counts[key],
                    count=counts[key],
                    operator=maker and (maker.node or maker.operator),
                    module=maker and maker.module,
                )
            )
        return tuple(groups)

    def _saved_by_views(self) -> Sizes | None:
        """With views a gradient lives only until its hook has copied it, so a peak before the gradients stays."""
        blocks, reduction, copied = self.blocks, self._reduction, self.copied
        passes, duplicate_bytes = reduction.passes, self._tensors.duplicate_bytes
        one_per_step = 0 < len({backward.step for backward in passes}) == len(passes) and not reduction.setups_repeat
        has_slots = all(any(bucket.slots for bucket in one.buckets) for one in passes)
        if not (duplicate_bytes and one_per_step and has_slots):
            return None
        if not (copied != NO_INDEX).any():
            return np.full(len(blocks.time_us), duplicate_bytes)  # They are there at every moment.
        is_older = self.blocks.of(Category.GRADIENTS) & (blocks.born == NO_INDEX)
        early = blocks.with_freed((copied != NO_INDEX) | is_older, np.where(is_older, 0, copied))
        return np.asarray(np.minimum(blocks.allocated_bytes - early.allocated_bytes, duplicate_bytes))

    def _growth(self) -> Growth | None:
        """What every step leaves behind. A one-off, or a queue of batches, shows in only one half of the window."""
        blocks, trace = self.blocks, self._trace
        steps = [step for at, step in enumerate(trace.steps) if at not in self._reduction.warmup_steps]
        if self._reduction.passes:
            last_us = trace.gradients.end_us.max(initial=0)
            steps = [step for step in steps if step.start_us < last_us]
        if len(steps) < _STEPS_FOR_GROWTH or not trace.complete:
            return None
        edges = blocks.event_at([steps[0].start_us, *(step.end_us for step in steps[:-1])])
        kept = (blocks.freed == len(blocks.time_us)) & (edges[0] <= blocks.born) & (blocks.born < edges[-1])
        kept &= ~among(blocks.category, (Category.PARAMETERS, Category.BUCKETS, Category.OPTIMIZER))
        if self._reduction.shards and not self._on_gpu:
            kept &= ~self.blocks.of(Category.COMMUNICATION)  # gloo's own thread may free these, which leaves no event.
        born_in = edges.searchsorted(blocks.born[kept], "right") - 1
        left_bytes = np.bincount(born_in, blocks.size_bytes[kept], len(steps) - 1)
        middle = len(steps) // 2
        rate = min(fmean(left_bytes[:middle]), fmean(left_bytes[middle:]))
        if self._on_gpu:
            # The GPU's total also shows the frees that have no event.
            ends = np.maximum(blocks.event_at([step.end_us for step in steps]) - 1, 0)
            rise = (self.total_bytes[ends[-1]] - self.total_bytes[ends[0]]) / (len(steps) - 1)
            rate = rate if 2 * rise >= rate else max(rise, 0)
        return Growth(round(rate), len(steps), next(iter(self._largest(kept)), None) if rate else None)

    def _cache(self) -> CacheUse:
        blocks = self.blocks
        used_bytes = None
        if (blocks.address >= 0).all():
            lasting_bytes = blocks.allocated_bytes[0] - blocks.size_bytes[blocks.alive_at(0)].sum()
            used_bytes = int(
                lasting_bytes + Intervals.union(blocks.address, blocks.address + blocks.size_bytes).length_us
            )
        largest_bytes = int(blocks.size_bytes[self.blocks.of(Category.TEMPORARIES)].max(initial=0))
        unused_bytes = blocks.reserved_bytes - blocks.allocated_bytes
        # `empty_cache` also gives memory back, but between operators. A retry does so within one, for one request.
        births = blocks.born[blocks.born > 0]
        births = births[blocks.reserved_bytes[births] < blocks.reserved_bytes[births - 1]]
        requested_bytes = blocks.allocated_bytes[births] - blocks.allocated_bytes[births - 1]
        before = births[unused_bytes[births - 1] >= requested_bytes] - 1
        if not len(before):
            return CacheUse(used_bytes, largest_bytes, 0)
        worst = before[unused_bytes[before].argmax()]
        return CacheUse(
            used_bytes, largest_bytes, len(before), int(unused_bytes[worst]), int(blocks.reserved_bytes[worst])
        )
