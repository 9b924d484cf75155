"""What the highest peak is made of, why the ranks' peaks differ, and what the cache is for."""

import re

from ddp_buckets_plugin.advice.memory.differences import are_alike, largest_difference
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE, LARGE_SHARE
from ddp_buckets_plugin.model.units import format_bytes, listed
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.rank.memory.usage import Usage
from ddp_buckets_plugin.schema.memory import CATEGORY_WORDS, PHASE_WORDS, AtPeak, MemoryCategory, RankMemory

_NAMED_PARTS = 3
_OF_THE_PASSES: tuple[MemoryCategory, ...] = ("activations", "temporaries", "inputs")
_LOSS = re.compile(r"cross_entropy|nll_?loss|log_?softmax|LMLoss|loss_utils", re.IGNORECASE)


def describe_peak(facts: Facts) -> str | None:
    peaks = {rank.rank: rank.memory.at_peak for rank in facts.ranks if rank.memory.at_peak}
    if not peaks:
        return None
    high, account = max(peaks, key=lambda rank: peaks[rank].bytes), facts.account
    cache = "" if facts.memory.fragmentation else _cache(account.usages[high], account.ranks[high])
    sentences = _make_up(peaks, high), describe_dominant(peaks[high]), _difference(peaks, high, facts.evidence.run)
    return " ".join(filter(None, (*sentences, cache)))


def describe_dominant(peak: AtPeak) -> str:
    """Name the logits, or any one tensor of the passes, if it takes a large part of the peak."""
    passing = [group for group in peak.blocks if group.category in _OF_THE_PASSES]
    logits_bytes = sum(group.bytes for group in passing if _LOSS.search(f"{group.operator} {group.line}"))
    if logits_bytes > DOMINANT_SHARE * peak.bytes:
        return (
            f"The loss's copies of the logits take {format_bytes(logits_bytes)}, {logits_bytes / peak.bytes:.0%} of "
            "the peak. Checkpointing does not shrink those; a smaller batch does, or a loss computed in chunks."
        )
    largest = max(passing, key=lambda group: group.bytes / group.count, default=None)
    if largest is None or (size_bytes := largest.bytes / largest.count) <= DOMINANT_SHARE * peak.bytes:
        return ""
    place = next((f", made by `{name}`," for name in (largest.line, largest.module, largest.operator) if name), "")
    return f"One tensor{place} takes {format_bytes(size_bytes)}, {size_bytes / peak.bytes:.0%} of the peak."


def _make_up(peaks: dict[int, AtPeak], rank: int) -> str:
    peak = peaks[rank]
    largest = sorted(peak.parts, key=lambda part: -part.bytes)[:_NAMED_PARTS]
    named = [f"{format_bytes(part.bytes)} of {CATEGORY_WORDS[part.category]}" for part in largest]
    size = f"at least {format_bytes(peak.bytes)}" if peak.is_lower_bound else format_bytes(peak.bytes)
    when = f" {PHASE_WORDS[peak.phase]}" if peak.phase else ""
    when += "" if peak.step is None else f" of step {peak.step}"
    whose = f"Rank {rank}'s peak" if len(peaks) > 1 else "The peak"
    sentence = f"{whose} is {size},{when}" if when else f"{whose} is {size}"
    return f"{sentence}, with {listed(named)}." if named else f"{sentence}."


def _difference(peaks: dict[int, AtPeak], high: int, run: Run) -> str:
    low = min(peaks, key=lambda rank: peaks[rank].bytes)
    gap_bytes = peaks[high].bytes - peaks[low].bytes
    if are_alike(peaks[high].bytes, peaks[low].bytes):
        return "The ranks' peaks are alike." if len(peaks) > 1 else ""
    category, size_bytes = largest_difference(peaks[high].parts, peaks[low].parts)
    batches = [run.ranks[rank].batch_size if rank in run.ranks else None for rank in (high, low)]
    why = f"; its batch is {batches[0]:,} against {batches[1]:,}" if all(batches) and batches[0] != batches[1] else ""
    return (
        f"That is {format_bytes(gap_bytes)} above rank {low}'s, and the largest difference is "
        f"{format_bytes(size_bytes)} of {CATEGORY_WORDS[category]}{why}."
    )


def _cache(usage: Usage, memory: RankMemory) -> str:
    peak_bytes, reserved_bytes = memory.peak_allocated_bytes or 0, memory.peak_reserved_bytes or 0
    cache = usage.peak.cache if usage.peak else None
    if cache is None or reserved_bytes - peak_bytes < LARGE_SHARE * peak_bytes:
        return ""
    sentences = [f"Another {format_bytes(reserved_bytes - peak_bytes)} is reserved as a cache of freed blocks"]
    if cache.used_bytes and (elsewhen_bytes := min(cache.used_bytes, reserved_bytes) - peak_bytes) > 0:
        sentences[0] += f", of which other moments of the window use {format_bytes(elsewhen_bytes)}"
    if cache.largest_temporary_bytes > DOMINANT_SHARE * (reserved_bytes - peak_bytes):
        sentences[0] += f"; one temporary alone takes {format_bytes(cache.largest_temporary_bytes)}"
    if not cache.refills:
        sentences.append("It does no harm at this batch, but it grows with a larger one, and the plan counts it")
    return ". ".join(sentences) + "."
