"""What the ranks' peaks come to for the run: their make-up, growth, fragmentation and the room for a larger batch."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.units import MIB, format_bytes
from ddp_buckets_plugin.questions.memory.crash import is_much_unused
from ddp_buckets_plugin.questions.memory.room import batch_room
from ddp_buckets_plugin.rank.memory.usage import Usage, recorded_gpu
from ddp_buckets_plugin.schema.memory import (
    PEAK_WORDS,
    PHASE_WORDS,
    AtPeak,
    Fragmentation,
    Memory,
    MemoryGrowth,
    PeakCategory,
    RankMemory,
)

#: Below this it takes over a hundred thousand steps to lose 8 GiB. A list of losses stays far below it.
_LEAST_GROWTH_BYTES = 64 << 10
_NAMED_PARTS = 3
#: Healthy ranks' peaks differ by less than either.
_NOTABLE_BYTES, _NOTABLE_SHARE = MIB, 0.02
#: A cache is worth a sentence from this share of the peak on.
_NOTABLE_CACHE_SHARE = 0.1
#: An allocator retries only when the card is nearly full. Below this, it was `empty_cache` that gave memory back.
_FULL_SHARE = 0.8
#: The record counts retries since the start, when cuDNN's search for a plan causes a few.
_START_UP_RETRIES = 5


def with_outlook(summary: Memory, run: Run, usages: Mapping[int, Usage], ranks: Mapping[int, RankMemory]) -> Memory:
    peaks = {rank: memory.at_peak for rank, memory in ranks.items() if memory.at_peak}
    fragmentation = _fragmentation(usages, ranks)
    sentences = []
    if peaks:
        high = max(peaks, key=lambda rank: peaks[rank].bytes)
        sentences = [_make_up(peaks, high), _difference(peaks, high, run)]
        sentences.append("" if fragmentation else _cache(usages[high], ranks[high]))
    return replace(
        summary,
        peak_summary=" ".join(filter(None, sentences)) or None,
        growth=_growth(usages, ranks),
        fragmentation=fragmentation,
        room=batch_room(run, ranks),
    )


def _make_up(peaks: dict[int, AtPeak], rank: int) -> str:
    peak = peaks[rank]
    largest = sorted(peak.parts, key=lambda part: -part.bytes)[:_NAMED_PARTS]
    named = [f"{format_bytes(part.bytes)} of {PEAK_WORDS[part.category]}" for part in largest]
    listed = " and ".join(filter(None, (", ".join(named[:-1]), *named[-1:])))
    when = (f" {PHASE_WORDS[peak.phase]}" if peak.phase else "") + (
        "" if peak.step is None else f" of step {peak.step}"
    )
    whose = f"Rank {rank}'s peak" if len(peaks) > 1 else "The peak"
    return f"{whose} is {format_bytes(peak.bytes)}{',' if when else ''}{when}" + (
        f", with {listed}." if listed else "."
    )


def _difference(peaks: dict[int, AtPeak], high: int, run: Run) -> str:
    low = min(peaks, key=lambda rank: peaks[rank].bytes)
    gap_bytes = peaks[high].bytes - peaks[low].bytes
    if gap_bytes < max(_NOTABLE_BYTES, _NOTABLE_SHARE * peaks[high].bytes):
        return "The ranks' peaks are alike." if len(peaks) > 1 else ""
    gaps: Counter[PeakCategory] = Counter({part.category: part.bytes for part in peaks[high].parts})
    gaps.subtract({part.category: part.bytes for part in peaks[low].parts})
    [(category, size_bytes)] = gaps.most_common(1)
    batches = [run.ranks[rank].batch_size if rank in run.ranks else None for rank in (high, low)]
    why = f"; its batch is {batches[0]:,} against {batches[1]:,}" if all(batches) and batches[0] != batches[1] else ""
    return (
        f"That is {format_bytes(gap_bytes)} above rank {low}'s, and the largest difference is "
        f"{format_bytes(size_bytes)} of {PEAK_WORDS[category]}{why}."
    )


def _cache(usage: Usage, memory: RankMemory) -> str:
    peak_bytes, reserved_bytes = memory.peak_allocated_bytes or 0, memory.peak_reserved_bytes or 0
    cache = usage.peak.cache if usage.peak else None
    if cache is None or reserved_bytes - peak_bytes < _NOTABLE_CACHE_SHARE * peak_bytes:
        return ""
    sentences = [f"Another {format_bytes(reserved_bytes - peak_bytes)} is reserved as a cache of freed blocks"]
    if cache.used_bytes and (elsewhen_bytes := min(cache.used_bytes, reserved_bytes) - peak_bytes) > 0:
        sentences[0] += f", of which other moments of the window use {format_bytes(elsewhen_bytes)}"
    if 4 * cache.largest_temporary_bytes >= reserved_bytes - peak_bytes:
        sentences[0] += f"; one temporary alone takes {format_bytes(cache.largest_temporary_bytes)}"
    if not cache.refills:
        sentences.append("That is harmless: the allocator never had to give it back to serve a request")
    return ". ".join(sentences) + "."


def _growth(usages: Mapping[int, Usage], ranks: Mapping[int, RankMemory]) -> MemoryGrowth | None:
    found = {rank: usage.peak.growth for rank, usage in usages.items() if usage.peak and usage.peak.growth}
    rank = max(found, key=lambda rank: found[rank].bytes_per_step, default=None)
    if rank is None or not _grows_notably(found[rank].bytes_per_step):
        return None
    growth, memory = found[rank], ranks[rank]
    needed_bytes = sum(part.bytes for part in memory.parts if part.category != "cache")
    steps_left = memory.capacity_bytes and max(memory.capacity_bytes - needed_bytes, 0) // growth.bytes_per_step
    return MemoryGrowth(
        rank=rank,
        ranks=tuple(rank for rank, own in found.items() if _grows_notably(own.bytes_per_step)),
        bytes_per_step=growth.bytes_per_step,
        steps=growth.steps,
        source=growth.source,
        steps_left=steps_left,
    )


def _grows_notably(bytes_per_step: int) -> bool:
    return bytes_per_step >= _LEAST_GROWTH_BYTES


def _fragmentation(usages: Mapping[int, Usage], ranks: Mapping[int, RankMemory]) -> Fragmentation | None:
    """A cache does harm only if a request fails in spite of it. The allocator then frees it, and retries."""
    found = {}
    for rank, usage in usages.items():
        memory, cache = ranks[rank], usage.peak.cache if usage.peak else None
        recorded = recorded_gpu(usage.record, usage.ordinal)
        times = unused_bytes = 0
        if not memory.capacity_bytes:
            continue
        others_bytes = sum(part.bytes for part in memory.parts if part.category in ("extra_context", "other_processes"))
        if cache and cache.fullest_bytes + others_bytes >= _FULL_SHARE * memory.capacity_bytes:
            times, unused_bytes = cache.refills, cache.unused_bytes
        elif cache is None and recorded and (stats := recorded.allocator) and stats.retries > _START_UP_RETRIES:
            times, unused_bytes = stats.retries, stats.peak_reserved_bytes - stats.peak_allocated_bytes
        if times and is_much_unused(unused_bytes, memory.capacity_bytes):
            found[rank] = times, unused_bytes
    if not found:
        return None
    times, unused_bytes = max(found.values())
    return Fragmentation(ranks=tuple(found), times=times, unused_bytes=unused_bytes)
