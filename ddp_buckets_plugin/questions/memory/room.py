"""How large a batch fits. The peak moves between phases as the batch grows, so every rival moment is scaled."""

import math
from collections.abc import Mapping, Sequence

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.rank.memory.peak import Moment, PeakSummary
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.memory import OUTSIDE_ALLOCATOR, BatchRoom, RankMemory

#: The rest of a card is left for fragmentation, and for what the allocator does not see.
USABLE_SHARE = 0.9


def peak_moment(moments: Sequence[Moment], factor: float) -> Moment:
    return max(moments, key=lambda moment: moment.at(factor))


def budget_bytes(memory: RankMemory) -> float | None:
    """What the allocator's peak may be. What ran did fit, however tightly."""
    if not memory.capacity_bytes:
        return None
    outside_bytes = memory.bytes_of(*OUTSIDE_ALLOCATOR)
    return max(USABLE_SHARE * memory.capacity_bytes - outside_bytes, memory.peak_allocated_bytes or 0)


def largest_batch(moments: Sequence[Moment], batch_size: int | None, budget: float | None) -> int | None:
    growing = [moment for moment in moments if moment.growing_bytes]
    if not (growing and batch_size and budget):
        return None
    if any(moment.fixed_bytes > budget for moment in moments):
        return 0
    return math.floor(min(batch_size * (budget - moment.fixed_bytes) / moment.growing_bytes for moment in growing))


def max_batch_size(rank: RankReport, peak: PeakSummary | None) -> int | None:
    """Return the largest batch that fits a rank's card, under the run's own settings."""
    return largest_batch(peak.moments, rank.batch_size, budget_bytes(rank.memory)) if peak else None


def batch_room(run: Run, ranks: Mapping[int, RankMemory]) -> BatchRoom | None:
    """Without a card of known size, savings are priced in the samples that fit into the present peak."""
    limits: dict[int, tuple[int, int | None, int | None]] = {}
    for rank, own in run.ranks.items():
        memory, peak = ranks[rank], own.usage.peak
        if peak is None or not own.batch_size:
            continue
        budget = budget_bytes(memory) or peak.at_peak.bytes
        context_bytes = memory.bytes_of("extra_context")
        if (largest := largest_batch(peak.moments, own.batch_size, budget)) is not None:
            with_views = largest_batch(peak.moments_with_views, own.batch_size, budget)
            limits[rank] = largest, with_views, largest_batch(peak.moments, own.batch_size, budget + context_bytes)
    if not limits:
        return None
    rank = min(limits, key=lambda rank: (limits[rank][0], -(ranks[rank].peak_allocated_bytes or 0)))
    largest, own = limits[rank][0], run.ranks[rank]
    assert own.usage.peak
    assert own.batch_size
    has_contexts = any(memory.bytes_of("extra_context") for memory in ranks.values())
    moments, factor = own.usage.peak.moments, 1 + 1 / own.batch_size
    return BatchRoom(
        rank=rank,
        batch_size=own.batch_size,
        bytes_per_sample=peak_moment(moments, factor).at(factor) - own.usage.peak.at_peak.bytes,
        samples_from_views=_gain([each[1] for each in limits.values()], largest),
        samples_from_contexts=_gain([each[2] for each in limits.values()], largest) if has_contexts else None,
    )


def _gain(limits: Sequence[int | None], largest: int) -> int | None:
    return None if None in limits else min(limit or 0 for limit in limits) - largest
