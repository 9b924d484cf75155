"""Say whether the ranks hold the same amount of memory and, if not, what makes up the difference."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, name_gpu, name_ranks
from ddp_buckets_plugin.questions.memory.parts import name_processes
from ddp_buckets_plugin.schema.memory import (
    GpuProcess,
    MemoryCategory,
    MemoryPart,
    RankMemory,
    UnattributedContext,
)

#: Healthy ranks differ by less than either.
_NOTABLE_DIFFERENCE_BYTES = 64 * MIB
_NOTABLE_DIFFERENCE_SHARE = 0.02
#: An unexplained difference makes the verdict from this share on. One that has a harmless explanation never does.
_HEADLINE_DIFFERENCE_SHARE = 0.1
#: By scope, the widest first.
_EQUAL_TOTALS = {
    "gpu": "The GPU of {who} has {amount} in use.",
    "allocator": "The allocator of {who} holds {amount}.",
    "tensors": "The known tensors of {who} take {amount}.",
}
_CATEGORY_WORDS: dict[MemoryCategory, str] = {
    "parameters": "parameters",
    "gradients": "gradients",
    "buckets": "buckets",
    "optimizer": "optimizer state",
    "activations": "activations and other tensors",
    "cache": "the allocator's cache",
    "outside_allocator": "outside the allocator, such as NCCL's buffers",
    "unexplained": "unexplained",
}


class Placement(Struct, frozen=True):
    host: str | None
    pid: int | None
    #: By the host's numbering where that is known, else by the process's own. None on the CPU, or if unknown.
    gpu: int | None
    device_name: str | None
    #: Those that share its GPU, the largest first.
    other_processes: Sequence[GpuProcess]
    #: Whether its process was found on the card, so that the card's figures are sure to be of this run.
    identified: bool


def describe_differences(
    ranks: dict[int, RankMemory],
    placements: dict[int, Placement],
    unattributed: list[UnattributedContext],
    why_unknown: str,
) -> tuple[str, str | None]:
    """Return the sentences, and a short form if the verdict should have one. ``why_unknown`` is empty on the CPU."""
    strays = {rank: [c for c in memory.extra_contexts or () if not c.working] for rank, memory in ranks.items()}
    holders = [rank for rank, contexts in strays.items() if contexts]
    count = sum(map(len, strays.values())) + sum(context.likely_ours for context in unattributed)
    totals, headline, cause = _compare_totals(ranks, placements)
    contexts = "" if cause == "extra_context" else _contexts_sentence(ranks, holders, unattributed, why_unknown)
    if cause == "extra_context" and not count:
        headline = None
    elif count and cause != "extra_context":
        headline = f"{counted(count, 'extra CUDA context')} {'takes' if count == 1 else 'take'} GPU memory."
    return " ".join(filter(None, (totals, _buckets_sentence(ranks), contexts))), headline


def buckets_equal(ranks: dict[int, RankMemory]) -> bool | None:
    sizes = [memory.bucket_bytes for memory in ranks.values() if memory.bucket_bytes]
    return len(set(sizes)) == 1 if len(sizes) > 1 else None


def _compare_totals(
    ranks: dict[int, RankMemory], placements: dict[int, Placement]
) -> tuple[str, str | None, MemoryCategory | None]:
    """Return the sentence, its short form if the verdict should have it, and what makes up most of the difference."""
    scope = next((s for s in _EQUAL_TOTALS if any(m.scope == s for m in ranks.values())), None)
    totals = {rank: memory.total_bytes or 0 for rank, memory in ranks.items() if scope and memory.scope == scope}
    if scope is None:
        return "Memory is not recorded: profile with `record_shapes=True` and `profile_memory=True`.", None, None
    high, low = max(totals, key=totals.__getitem__), min(totals, key=totals.__getitem__)
    difference_bytes = totals[high] - totals[low]
    if difference_bytes < max(_NOTABLE_DIFFERENCE_BYTES, _NOTABLE_DIFFERENCE_SHARE * totals[high]):
        amount = ("up to " if difference_bytes else "") + format_bytes(totals[high])
        who = "each rank" if len(totals) == len(ranks) > 1 else ("each of " * (len(totals) > 1) + name_ranks(totals))
        return _EQUAL_TOTALS[scope].format(who=who, amount=amount), None, None
    more, less = _names(high, low, placements, by_gpu=scope == "gpu")
    cause, reason = _reason(ranks[high], ranks[low], difference_bytes, placements[high])
    sentence = f"{more} holds {format_bytes(totals[high])} and {less} holds {format_bytes(totals[low])}: {reason}."
    large = difference_bytes >= _HEADLINE_DIFFERENCE_SHARE * totals[high]
    puzzling = cause == "unexplained" and scope == "gpu" and large and placements[high].identified
    stands_out = cause == "extra_context" or puzzling
    return sentence, f"{more} holds {format_bytes(difference_bytes)} more than {less}." if stands_out else None, cause


def _names(high: int, low: int, placements: dict[int, Placement], by_gpu: bool) -> tuple[str, str]:
    if not by_gpu:
        return f"Rank {high}", f"rank {low}"
    several_hosts = len({placement.host for placement in placements.values()}) > 1
    more, less = (name_gpu(placements[r].gpu, placements[r].host if several_hosts else None) for r in (high, low))
    return (more, less) if more != less else (f"Rank {high}'s GPU", f"rank {low}'s GPU")


def _reason(more: RankMemory, less: RankMemory, difference_bytes: int, place: Placement) -> tuple[MemoryCategory, str]:
    differences: Counter[MemoryCategory] = Counter()
    for sign, memory in ((1, more), (-1, less)):
        for part in memory.parts:
            differences[part.category] += sign * part.bytes
    [(category, size_bytes)] = differences.most_common(1)
    words = _words_for([part for part in more.parts if part.category == category], place)
    if size_bytes == difference_bytes:
        return category, f"the difference of {format_bytes(difference_bytes)} is {words}"
    if size_bytes < difference_bytes:
        return category, f"of the {format_bytes(difference_bytes)} between them, {format_bytes(size_bytes)} is {words}"
    return category, f"the largest difference, {format_bytes(size_bytes)}, is {words}"


def _words_for(parts: list[MemoryPart], place: Placement) -> str:
    """Say what some parts of one category are."""
    if parts[0].category == "other_processes":
        return f"held by {name_processes(place.other_processes)}"
    if parts[0].category != "extra_context":
        return _CATEGORY_WORDS[parts[0].category]
    ranks = [part.rank for part in parts if part.rank is not None]
    who = name_ranks(ranks) if len(ranks) == len(parts) else None
    if len(parts) == 1:
        return f"a CUDA context that {who or 'the process of another GPU'} holds there"
    return f"CUDA contexts that {who or 'the processes of other GPUs'} hold there"


def _buckets_sentence(ranks: dict[int, RankMemory]) -> str:
    sizes = sorted({memory.bucket_bytes for memory in ranks.values() if memory.bucket_bytes})
    equal = buckets_equal(ranks)
    if equal is None:
        return f"Buckets take {format_bytes(sizes[0])}." if sizes else ""
    if equal:
        return f"Buckets are equal on all ranks: {format_bytes(sizes[0])} each."
    return f"Buckets differ between ranks, from {format_bytes(sizes[0])} to {format_bytes(sizes[-1])}."


def _contexts_sentence(
    ranks: dict[int, RankMemory], holders: list[int], unattributed: list[UnattributedContext], why_unknown: str
) -> str:
    if holders:
        return f"{name_ranks(holders).capitalize()} {'hold' if len(holders) > 1 else 'holds'} memory on another GPU."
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
    if unknown:
        which = "" if len(unknown) == len(ranks) else f" for {name_ranks(unknown)}"
        return f"Contexts on other GPUs are not recorded{which}. {why_unknown}" if why_unknown else ""
    return "No rank holds an extra CUDA context."
