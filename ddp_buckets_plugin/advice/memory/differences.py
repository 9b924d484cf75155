"""Say whether the ranks hold the same amount of memory and, if not, what makes up the difference."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ddp_buckets_plugin.advice.memory.processes import name_processes
from ddp_buckets_plugin.model.limits import NOTABLE_BYTES, SMALL_SHARE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.units import counted, format_bytes, name_gpu, name_ranks, sentence_case
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.memory.account import Placement
from ddp_buckets_plugin.schema.memory import (
    CATEGORY_WORDS,
    MemoryCategory,
    MemoryPart,
    PeakPart,
    RankMemory,
    UnattributedContext,
)

#: By scope, the widest first.
_EQUAL_TOTALS = {
    "gpu": "The GPU of {who} has {amount} in use.",
    "allocator": "The allocator of {who} holds {amount}.",
    "tensors": "The known tensors of {who} take {amount}.",
}
_WORDS: dict[MemoryCategory, str] = CATEGORY_WORDS | {
    "cache": "the allocator's cache",
    "outside_allocator": "outside the allocator, such as NCCL's buffers",
    "unexplained": "unexplained",
}


def describe_differences(facts: Facts) -> str:
    ranks, unattributed = facts.account.ranks, facts.memory.unattributed_contexts
    holders = [rank for rank, memory in ranks.items() if any(not one.working for one in memory.extra_contexts or ())]
    totals, cause = _compare_totals(ranks, facts.account.placements)
    contexts = "" if cause == "extra_context" else _contexts_sentence(facts, holders, unattributed)
    return " ".join(filter(None, (totals, _buckets_sentence(ranks, facts.memory.buckets_equal), contexts)))


def are_alike(more_bytes: int, less_bytes: int) -> bool:
    return more_bytes - less_bytes < max(NOTABLE_BYTES, SMALL_SHARE * more_bytes)


def largest_difference(
    more: Iterable[MemoryPart | PeakPart], less: Iterable[MemoryPart | PeakPart]
) -> tuple[MemoryCategory, int]:
    """Return the category of which one rank holds the most beyond another, and how much that is."""
    differences: Counter[MemoryCategory] = Counter()
    for sign, parts in ((1, more), (-1, less)):
        for part in parts:
            differences[part.category] += sign * part.bytes
    return differences.most_common(1)[0]


def _compare_totals(
    ranks: dict[int, RankMemory], placements: dict[int, Placement]
) -> tuple[str, MemoryCategory | None]:
    """Return the sentence, and what makes up most of the difference."""
    scope = next((s for s in _EQUAL_TOTALS if any(m.scope == s for m in ranks.values())), None)
    totals = {rank: memory.total_bytes or 0 for rank, memory in ranks.items() if scope and memory.scope == scope}
    if scope is None:
        return "Memory is not recorded: profile with `record_shapes=True` and `profile_memory=True`.", None
    high, low = max(totals, key=totals.__getitem__), min(totals, key=totals.__getitem__)
    difference_bytes = totals[high] - totals[low]
    if are_alike(totals[high], totals[low]):
        amount = ("up to " if difference_bytes else "") + format_bytes(totals[high])
        who = name_ranks(totals)
        if len(totals) > 1:
            who = "each rank" if len(totals) == len(ranks) else f"each of {who}"
        return _EQUAL_TOTALS[scope].format(who=who, amount=amount), None
    more, less = _names(high, low, placements, by_gpu=scope == "gpu")
    cause, reason = _reason(ranks[high], ranks[low], difference_bytes)
    return f"{more} holds {format_bytes(totals[high])} and {less} holds {format_bytes(totals[low])}: {reason}.", cause


def _names(high: int, low: int, placements: dict[int, Placement], by_gpu: bool) -> tuple[str, str]:
    if not by_gpu:
        return f"Rank {high}", f"rank {low}"
    several_hosts = len({placement.host for placement in placements.values()}) > 1
    more, less = (name_gpu(placements[r].gpu, placements[r].host if several_hosts else None) for r in (high, low))
    return (more, less) if more != less else (f"Rank {high}'s GPU", f"rank {low}'s GPU")


def _reason(more: RankMemory, less: RankMemory, difference_bytes: int) -> tuple[MemoryCategory, str]:
    category, size_bytes = largest_difference(more.parts, less.parts)
    words = _words_for([part for part in more.parts if part.category == category])
    if size_bytes == difference_bytes:
        return category, f"the difference of {format_bytes(difference_bytes)} is {words}"
    if size_bytes < difference_bytes:
        return category, f"of the {format_bytes(difference_bytes)} between them, {format_bytes(size_bytes)} is {words}"
    return category, f"the largest difference, {format_bytes(size_bytes)}, is {words}"


def _words_for(parts: list[MemoryPart]) -> str:
    """Say what some parts of one category are."""
    if parts[0].category == "other_processes":
        return f"held by {name_processes(parts[0].holders)}"
    if parts[0].category != "extra_context":
        return _WORDS[parts[0].category]
    ranks = [part.rank for part in parts if part.rank is not None]
    who = name_ranks(ranks) if len(ranks) == len(parts) else None
    if len(parts) == 1:
        return f"a CUDA context that {who or 'the process of another GPU'} holds there"
    return f"CUDA contexts that {who or 'the processes of other GPUs'} hold there"


def _buckets_sentence(ranks: dict[int, RankMemory], equal: bool | None) -> str:
    sizes = sorted({memory.bucket_bytes for memory in ranks.values() if memory.bucket_bytes})
    if equal is None:
        return f"Buckets take {format_bytes(sizes[0])}." if sizes else ""
    if equal:
        return f"Buckets are equal on all ranks: {format_bytes(sizes[0])} each."
    return f"Buckets differ between ranks, from {format_bytes(sizes[0])} to {format_bytes(sizes[-1])}."


def _contexts_sentence(facts: Facts, holders: list[int], unattributed: Sequence[UnattributedContext]) -> str:
    ranks = facts.account.ranks
    if holders:
        verb = "hold" if len(holders) > 1 else "holds"
        return f"{sentence_case(name_ranks(holders))} {verb} memory on another GPU."
    if first := next((context for context in unattributed if context.likely_ours), None):
        who = f"Process {first.pid}, which could not be tied to a rank," if first.rank is None else f"Rank {first.rank}"
        return (
            f"{who} holds {format_bytes(first.bytes)} on "
            f"GPU {first.gpu} beside its main GPU{'' if first.main_gpu is None else f' {first.main_gpu}'}."
        )
    unknown = [rank for rank, memory in ranks.items() if memory.extra_contexts is None]
    if unknown and unattributed:
        contexts = counted(len(unattributed), "extra CUDA context")
        return f"The list of processes shows {contexts}, which may be another job's."
    if unknown and not facts.account.may_use_gpus:
        return ""
    if unknown:
        which = "" if len(unknown) == len(ranks) else f" for {name_ranks(unknown)}"
        why = ranks[unknown[0]].unknown["extra_contexts"]
        says_it_all = not which and why != Reason.PID_NOT_LISTED
        return why if says_it_all else f"Contexts on other GPUs are not recorded{which}. {why}"
    return "No rank holds an extra CUDA context."
