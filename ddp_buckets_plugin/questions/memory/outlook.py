"""Whether memory grows from step to step, and whether the allocator's cache is in pieces."""

from collections.abc import Mapping

from ddp_buckets_plugin.model.limits import LEAST_GROWTH_BYTES
from ddp_buckets_plugin.questions.memory.out_of_memory import is_much_unused
from ddp_buckets_plugin.rank.memory.usage import Usage, recorded_gpu
from ddp_buckets_plugin.schema.memory import Fragmentation, MemoryGrowth, RankMemory

#: An allocator retries only when the card is nearly full. Below this, it was `empty_cache` that gave memory back.
_RETRYING_SHARE = 0.8
#: The record counts retries since the start, when cuDNN's search for a plan causes a few.
_START_UP_RETRIES = 5


def find_growth(usages: Mapping[int, Usage], ranks: Mapping[int, RankMemory]) -> MemoryGrowth | None:
    found = {rank: usage.peak.growth for rank, usage in usages.items() if usage.peak and usage.peak.growth}
    rank = max(found, key=lambda rank: found[rank].bytes_per_step, default=None)
    if rank is None or found[rank].bytes_per_step < LEAST_GROWTH_BYTES:
        return None
    growth = found[rank]
    return MemoryGrowth(
        rank=rank,
        ranks=tuple(rank for rank, own in found.items() if own.bytes_per_step >= LEAST_GROWTH_BYTES),
        bytes_per_step=growth.bytes_per_step,
        steps=growth.steps,
        source=growth.source,
        steps_left=ranks[rank].steps_until_full(growth.bytes_per_step),
    )


def find_fragmentation(usages: Mapping[int, Usage], ranks: Mapping[int, RankMemory]) -> Fragmentation | None:
    """A cache does harm only if a request fails in spite of it. The allocator then frees it, and retries."""
    found = {}
    for rank, usage in usages.items():
        memory, cache = ranks[rank], usage.peak.cache if usage.peak else None
        recorded = recorded_gpu(usage.record, usage.ordinal)
        times = unused_bytes = 0
        if not memory.capacity_bytes:
            continue
        others_bytes = memory.bytes_of("extra_context", "other_processes")
        if cache and cache.fullest_bytes + others_bytes >= _RETRYING_SHARE * memory.capacity_bytes:
            times, unused_bytes = cache.refills, cache.unused_bytes
        elif cache is None and recorded and (stats := recorded.allocator) and stats.retries > _START_UP_RETRIES:
            times, unused_bytes = stats.retries, stats.peak_reserved_bytes - stats.peak_allocated_bytes
        if times and is_much_unused(unused_bytes, memory.capacity_bytes):
            found[rank] = times, unused_bytes
    if not found:
        return None
    times, unused_bytes = max(found.values())
    return Fragmentation(ranks=tuple(found), times=times, unused_bytes=unused_bytes)
