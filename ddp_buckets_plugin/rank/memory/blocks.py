"""An allocator's memory as blocks, each with a size, a lifetime and a category.

Peaks, savings and what-ifs all ask what is alive at some moment. Moments are positions among the allocator's events,
since many of those can share a timestamp.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from enum import IntEnum, auto

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike

from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import size_in_bytes
from ddp_buckets_plugin.model.trace import (
    CPU,
    NO_INDEX,
    NO_SIZE,
    Flags,
    Indices,
    Numbers,
    Sizes,
    Times,
    Trace,
)
from ddp_buckets_plugin.model.units import MIB

#: CUDA's allocator rounds a request up, and does not split off a remainder of this size or less.
ROUNDING_BYTES = MIB
#: CUDA's allocator hands out multiples of this.
SMALLEST_BLOCK_BYTES = 512
#: A weight or its gradient may also be held in half or in single precision.
CAST_WIDTHS = (2, 4)


class Category(IntEnum):
    """In stacking order, the longest-lived first. The names are those of ``MemoryCategory``."""

    PARAMETERS = 0
    BUCKETS = auto()
    OPTIMIZER = auto()
    BEFORE_WINDOW = auto()
    RETAINED = auto()
    GRADIENTS = auto()
    INPUTS = auto()
    ACTIVATIONS = auto()
    COMMUNICATION = auto()
    TEMPORARIES = auto()


class Blocks(Struct, frozen=True, kw_only=True):
    #: These have an entry for each event. The totals also count blocks that have no event in the window.
    time_us: Times
    allocated_bytes: Sizes
    reserved_bytes: Sizes
    #: False for old traces, whose totals count from the window's lowest point.
    has_totals: bool
    #: These have an entry for each block, by birth.
    size_bytes: Sizes
    #: ``NO_INDEX`` for a block from before the window, and the number of events for one that outlives it.
    born: Numbers
    freed: Numbers
    seen_freed: Flags
    category: Indices
    address: Sizes
    #: As ``Origins.kind`` and ``Origins.call_end_us``.
    origin: Indices
    call_end_us: Times

    def event_at(self, time_us: ArrayLike) -> Numbers:
        """Return the first event after each time."""
        return np.asarray(self.time_us.searchsorted(np.asarray(time_us), "right"))

    def of(self, category: Category) -> Flags:
        # numpy takes several times longer over an enum's member than over a number.
        return np.asarray(self.category == int(category))

    def alive_at(self, event: int) -> Flags:
        return (self.born <= event) & (event < self.freed)

    def alive_bytes(self, chosen: Flags) -> Sizes:
        """Return the bytes of the chosen blocks after each event."""
        change = np.zeros(len(self.time_us) + 1, np.int64)
        np.add.at(change, np.maximum(self.born[chosen], 0), self.size_bytes[chosen])
        np.subtract.at(change, self.freed[chosen], self.size_bytes[chosen])
        return change[:-1].cumsum()

    def peak_bytes(self, first_event: int = 0) -> int:
        return int(self.allocated_bytes[first_event:].max())

    def with_freed(self, chosen: Flags, events: Numbers) -> "Blocks":
        """Return the allocator as it would be if the chosen blocks were freed at these events."""
        changed = replace(self, freed=np.where(chosen, events, self.freed))
        saved_bytes = self.alive_bytes(chosen) - changed.alive_bytes(chosen)
        return replace(changed, allocated_bytes=self.allocated_bytes - saved_bytes)


def allocator_blocks(trace: Trace, device: int | None) -> Blocks | None:
    """Pair each allocation on a device with its free. Return None if the trace has no event for the device."""
    events = trace.allocations
    on_device = events.device == device
    has_totals = bool((events.allocated_bytes[on_device] >= 0).any())
    rows = np.flatnonzero(on_device & (events.allocated_bytes >= 0) if has_totals else on_device)
    if not len(rows):
        return None
    change = events.size_bytes[rows]
    born, freed = _lifetimes(change, events.address[rows])
    level, own = np.cumsum(change), rows[np.where(born == NO_INDEX, freed, born)]
    blocks = Blocks(
        time_us=events.time_us[rows],
        allocated_bytes=events.allocated_bytes[rows] if has_totals else level - min(int(level.min()), 0),
        reserved_bytes=events.reserved_bytes[rows],
        has_totals=has_totals,
        size_bytes=np.abs(events.size_bytes[own]),
        born=born,
        freed=freed,
        seen_freed=np.append(change, 0)[freed] < 0,
        category=np.full(len(born), int(Category.TEMPORARIES), np.int32),
        address=events.address[own],
        origin=trace.origins.kind[own] if trace.origins else np.full(len(own), NO_INDEX, np.int32),
        call_end_us=trace.origins.call_end_us[own] if trace.origins else np.full(len(own), np.nan),
    )
    return _with_unseen_frees(blocks, trace) if device == CPU and has_totals else blocks


def _with_unseen_frees(blocks: Blocks, trace: Trace) -> Blocks:
    """The host's counter misses what gloo's threads free, and carries over between windows. So count the blocks."""
    freed = blocks.freed.copy()
    unfreed: dict[int, list[int]] = defaultdict(list)
    for block in np.flatnonzero(~blocks.seen_freed).tolist():
        unfreed[int(blocks.size_bytes[block])].append(block)
    phase_starts_us = [-np.inf, *(phase.start_us for phase in trace.phases)]
    for call in trace.collectives:
        # A buffer that is made for one call is born in the same phase, and goes with the call's work.
        buffers = [(call.size_bytes, call.launch_us)]
        if call.operation in ("all_gather", "reduce_scatter") and call.start_us is not None:
            # gloo also holds the whole tensor, or a copy that it makes of it before its thread starts.
            buffers.append(
                (size_in_bytes(max(call.elements or 0, call.output_elements or 0), call.dtype), call.start_us)
            )
        for size_bytes, made_by_us in buffers:
            if not (candidates := unfreed.get(size_bytes or 0)) or call.end_us is None:
                continue
            since_us = phase_starts_us[bisect_right(phase_starts_us, call.launch_us) - 1]
            since, made, end = blocks.event_at([since_us, made_by_us, call.end_us]).tolist()
            at = bisect_left(candidates, made, key=blocks.born.item) - 1
            if at >= 0 and blocks.born[candidates[at]] >= since:
                block = candidates.pop(at)
                freed[block] = min(freed[block], end)
    blocks = replace(blocks, freed=freed)
    return replace(blocks, allocated_bytes=blocks.alive_bytes(np.ones(len(freed), np.bool_)))


def _lifetimes(change: Sizes, address: Sizes) -> tuple[Numbers, Numbers]:
    count = len(change)
    place = address if (address != NO_SIZE).all() else _stand_in_addresses(change)
    order = place.argsort(kind="stable")
    first, second = order[:-1], order[1:]
    freed = np.full(count, count)
    # A block whose address is given out again has gone by then, even if the trace lacks its free.
    ends = (place[first] == place[second]) & (change[first] > 0)
    freed[first[ends]] = second[ends]
    is_older = change < 0
    is_older[second[ends]] = False
    older, born = np.flatnonzero(is_older), np.flatnonzero(change > 0)
    return np.concatenate((np.full(len(older), NO_INDEX), born)), np.concatenate((older, freed[born]))


def _stand_in_addresses(change: Sizes) -> Sizes:
    """Without addresses, a free is taken to end the youngest block of its size."""
    places, alive = list(range(len(change))), defaultdict[int, list[int]](list)
    for event, size_bytes in enumerate(change.tolist()):
        if size_bytes > 0:
            alive[size_bytes].append(event)
        elif alive[-size_bytes]:
            places[event] = alive[-size_bytes].pop()
    return np.array(places, np.int64)


def with_gradients(blocks: Blocks, trace: Trace, reduction: Reduction) -> tuple[Blocks, Numbers]:
    """Mark the blocks that are gradients, and return for each one in a bucket when its hook had copied it.

    A gradient is the youngest block of its size when its hook ends, among those that outlive the backward pass.
    """
    found: dict[int, int] = {}
    sizes = [*(tensor.size_bytes for tensor in trace.tensors), None]
    starts_us = [phase.start_us for phase in trace.phases if phase.kind == "backward"]
    for backward in reduction.passes:
        rows = slice(backward.first_gradient, backward.end_gradient)
        hooks_us = trace.gradients.end_us[rows]
        begun_us = starts_us[bisect_right(starts_us, hooks_us[0]) - 1]
        hooks, first = blocks.event_at(hooks_us).tolist(), int(blocks.time_us.searchsorted(begun_us))
        young = np.arange(*blocks.born.searchsorted([first, hooks[-1]]))
        young = young[blocks.freed[young] >= hooks[-1]]
        coming = deque(
            zip(blocks.born[young].tolist(), blocks.size_bytes[young].tolist(), (-young).tolist(), strict=True)
        )
        bucketed = {slot.ready for bucket in backward.buckets for slot in bucket.slots if not slot.sparse}
        # By size, and the youngest first.
        waiting: list[tuple[int, int]] = []
        for ready, tensor in enumerate(trace.gradients.tensor[rows].tolist()):
            if (size_bytes := sizes[tensor]) is None:
                continue
            while coming and coming[0][0] < hooks[ready]:
                insort(waiting, coming.popleft()[1:])
            at = bisect_left(waiting, (size_bytes,))
            if at < len(waiting) and waiting[at][0] <= size_bytes + ROUNDING_BYTES * trace.has_kernels:
                found[-waiting.pop(at)[1]] = hooks[ready] if ready in bucketed else NO_INDEX
    copied, category = np.full(len(blocks.born), NO_INDEX), blocks.category.copy()
    copied[list(found)], category[list(found)] = list(found.values()), int(Category.GRADIENTS)
    return replace(blocks, category=category), copied
