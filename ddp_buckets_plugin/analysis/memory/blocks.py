"""An allocator's memory as blocks, each with a size, a lifetime and a category.

Peaks, savings and what-ifs all ask what is alive at some moment. Moments are positions among the allocator's events,
since many of those can share a timestamp.
"""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from enum import IntEnum

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike

from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import NO_INDEX, NO_SIZE, Allocations, Flags, Indices, Numbers, Sizes, Times, Trace
from ddp_buckets_plugin.model.units import MIB

#: CUDA's allocator rounds a request up, and does not split off a remainder of this size or less.
_ROUNDING_BYTES = MIB


class Category(IntEnum):
    OTHER = 0
    GRADIENT = 1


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
    category: Indices

    def event_at(self, time_us: ArrayLike) -> Numbers:
        """Return the first event after each time."""
        return np.asarray(self.time_us.searchsorted(np.asarray(time_us), "right"))

    def alive_at(self, event: int) -> Flags:
        return (self.born <= event) & (event < self.freed)

    def alive_bytes(self, chosen: Flags) -> Sizes:
        """Return the bytes of the chosen blocks after each event."""
        change = np.zeros(len(self.time_us) + 1, np.int64)
        np.add.at(change, np.maximum(self.born[chosen], 0), self.size_bytes[chosen])
        np.subtract.at(change, self.freed[chosen], self.size_bytes[chosen])
        return np.cumsum(change[:-1])

    def peak_bytes(self, first_event: int = 0) -> int:
        return int(self.allocated_bytes[first_event:].max())

    def with_freed(self, chosen: Flags, events: Numbers) -> "Blocks":
        """Return the allocator as it would be if the chosen blocks were freed at these events."""
        changed = replace(self, freed=np.where(chosen, events, self.freed))
        saved_bytes = self.alive_bytes(chosen) - changed.alive_bytes(chosen)
        return replace(changed, allocated_bytes=self.allocated_bytes - saved_bytes)


def allocator_blocks(events: Allocations, device: int | None) -> Blocks | None:
    """Pair each allocation on a device with its free. Return None if the trace has no event for the device."""
    on_device = events.device == device
    has_totals = bool((events.allocated_bytes[on_device] >= 0).any())
    rows = np.flatnonzero(on_device & (events.allocated_bytes >= 0) if has_totals else on_device)
    if not len(rows):
        return None
    change = events.size_bytes[rows]
    born, freed = _lifetimes(change, events.address[rows])
    level = np.cumsum(change)
    return Blocks(
        time_us=events.time_us[rows],
        allocated_bytes=events.allocated_bytes[rows] if has_totals else level - min(int(level.min()), 0),
        reserved_bytes=events.reserved_bytes[rows],
        has_totals=has_totals,
        size_bytes=np.abs(change[np.where(born == NO_INDEX, freed, born)]),
        born=born,
        freed=freed,
        category=np.full(len(born), Category.OTHER, np.int32),
    )


def _lifetimes(change: Sizes, address: Sizes) -> tuple[Numbers, Numbers]:
    count = len(change)
    place = address if (address != NO_SIZE).all() else _stand_in_addresses(change)
    order = np.argsort(place, kind="stable")
    first, second = order[:-1], order[1:]
    pairs = (place[first] == place[second]) & (change[first] > 0) & (change[second] < 0)
    freed = np.full(count, count)
    freed[first[pairs]] = second[pairs]
    is_older = change < 0
    is_older[second[pairs]] = False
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
    """Mark the blocks that are bucketed gradients, and return for each such block when its hook had copied it.

    A gradient is the youngest block of its size when its hook ends, among those that outlive the backward pass.
    """
    copied = np.full(len(blocks.born), NO_INDEX)
    for backward in reduction.passes:
        hooks_us = trace.gradients.end_us[backward.first_gradient : backward.end_gradient]
        begun_us = max(p.start_us for p in trace.phases if p.kind == "backward" and p.start_us <= hooks_us[0])
        hooks, first = blocks.event_at(hooks_us).tolist(), int(blocks.time_us.searchsorted(begun_us))
        young = np.arange(*blocks.born.searchsorted([first, hooks[-1]]))
        coming = deque(young[blocks.freed[young] >= hooks[-1]].tolist())
        slots = (slot for bucket in backward.buckets for slot in bucket.slots if not slot.sparse)
        waiting: list[tuple[int, int]] = []
        for ready, size_bytes in sorted((s.ready, s.tensor.size_bytes or 0) for s in slots if s.ready is not None):
            while coming and blocks.born[coming[0]] < hooks[ready]:
                insort(waiting, (int(blocks.size_bytes[coming[0]]), -coming.popleft()))
            at = bisect_left(waiting, (size_bytes,))
            if at < len(waiting) and waiting[at][0] <= size_bytes + _ROUNDING_BYTES * trace.has_kernels:
                copied[-waiting.pop(at)[1]] = hooks[ready]
    category = np.where(copied == NO_INDEX, blocks.category, Category.GRADIENT).astype(np.int32)
    return replace(blocks, category=category), copied
