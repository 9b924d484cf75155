"""Why an allocation failed: other processes, fragmentation or a real lack, from the figures of torch's message."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.cards import Holdings
from ddp_buckets_plugin.job.roster import Member, Roster
from ddp_buckets_plugin.model.crash import ListedProcess, OomMessage
from ddp_buckets_plugin.model.ending import LoggedEnding
from ddp_buckets_plugin.model.limits import FULL_SHARE, NOTABLE_SHARE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.questions.memory.parts import other_parts
from ddp_buckets_plugin.questions.memory.processes import LARGEST_CONTEXT_BYTES, could_be_context, stray_contexts
from ddp_buckets_plugin.schema.memory import (
    Gpu,
    GpuProcess,
    MemoryCategory,
    MemoryPart,
    OutOfMemory,
    OutOfMemoryCause,
    UnattributedContext,
)

#: The message rounds each size to 0.01 GiB.
_ROUNDING_BYTES = 11 * MIB
#: Less than this is not blamed for a failure. A desktop's display can hold nearly as much.
_WORTH_FREEING_BYTES = 256 * MIB
_ATTEMPT = re.compile(r"(?:slurm|attempt|restart|retry|(?<![a-z])try)[-_.]?(\d{1,12})", re.IGNORECASE)
_ROTATED = re.compile(r"\.(?:log|out|err)\.[\d-]+(?:\.gz)?$")


class Failure(Struct, frozen=True):
    report: OutOfMemory
    message: OomMessage
    #: The card as the message describes it.
    gpu: Gpu | None
    contexts: tuple[UnattributedContext, ...]


def is_much_unused(unused_bytes: int, capacity_bytes: int) -> bool:
    """Every allocator has some unused memory. This much is worth winning back."""
    return unused_bytes >= min(2 * _WORTH_FREEING_BYTES, NOTABLE_SHARE * capacity_bytes)


def explain_failures(
    messages: Sequence[OomMessage], roster: Roster, logs: Sequence[LoggedEnding] = ()
) -> list[Failure]:
    """Return one for each rank or GPU, the most telling first. Launchers repeat a message, and ranks echo it."""
    pids = {log.file: frozenset(log.pids) for log in logs}
    latest_first = sorted(_of_latest_attempt(messages), key=lambda message: _recency(message.file), reverse=True)
    failures = sorted((_explain(one, roster, pids.get(one.file, frozenset())) for one in latest_first), key=_worth)
    ranked = [failure.report for failure in failures if failure.report.rank is not None]
    kept: dict[tuple[int | None, ...], Failure] = {}
    for failure in failures:
        report = failure.report
        is_bare = bool(kept) and report.gpu is None and not report.parts
        if report.rank is not None:
            kept.setdefault((report.rank,), failure)
        elif not (is_bare or any(_is_same_request(report, other) for other in ranked)):
            kept.setdefault((None, report.gpu), failure)
    return list(kept.values())


def _is_same_request(one: OutOfMemory, other: OutOfMemory) -> bool:
    """A message rounds its figures, and a snapshot does not."""
    pairs = ((one.requested_bytes, other.requested_bytes), (one.free_bytes, other.free_bytes))
    return one.gpu == other.gpu and all(abs((a or 0) - (b or 0)) <= 2 * _ROUNDING_BYTES for a, b in pairs)


def _of_latest_attempt(messages: Sequence[OomMessage]) -> list[OomMessage]:
    numbers = [int(found[1]) if (found := _ATTEMPT.search(message.file)) else None for message in messages]
    latest = max((number for number in numbers if number is not None), default=None)
    return [message for message, number in zip(messages, numbers, strict=True) if number in (None, latest)]


def _recency(file: str) -> tuple[bool, list[tuple[str, int]]]:
    """Going by its name, since a copy loses a file's time. A rotated log is older than the one that goes on."""
    parts = re.findall(r"(\D*)(\d{0,18})", file)
    return not _ROTATED.search(file), [(text, int(digits or 0)) for text, digits in parts]


def _worth(failure: Failure) -> tuple[int, ...]:
    """Sort fatal failures first, and then those of which the most is known."""
    report = failure.report
    known = (report.capacity_bytes, report.requested_bytes, report.rank)
    return report.survived, report.cause == "unknown", *(each is None for each in known), report.rank or 0


def _explain(message: OomMessage, roster: Roster, rank_pids: Collection[int]) -> Failure:
    author, speaker = roster.author_of(message), message.speaker
    listed_pids = (row.pid for row in message.processes)
    host = (author and author.host) or roster.known_host(speaker.host) or roster.host_of(listed_pids)
    rank = author.rank if author else speaker.rank
    # A task's number is a rank only under some launchers, so the GPU has to agree.
    if rank is None and speaker.task == message.gpu:
        rank = speaker.task
    at_home = author is None or author.ordinal is None or message.gpu in (None, author.ordinal)
    index = author.gpu if author and author.gpu is not None and at_home and message.gpu is not None else message.gpu
    own, others = _split_own(message, author)
    members = {member.pid: member for row in others if (member := roster.of_pid(row.pid, host))}
    holdings: dict[int, Holdings] = {
        row.pid: {index: row.size_bytes} for row in others if row.pid and index is not None
    }
    contexts = tuple(stray_contexts(holdings, members, host))
    if rank_pids and own and (own.pid is None or own.pid in rank_pids):
        # torchrun's log names the ranks' pids. The message uses the same ones, so they tell which processes are ours.
        contexts = tuple(one for one in contexts if one.rank is not None) + tuple(
            UnattributedContext(
                host=host, pid=pid, name=None, gpu=gpu, bytes=size or 0, main_gpu=None, likely_ours=True
            )
            for pid, held in holdings.items()
            for gpu, size in held.items()
            if pid in rank_pids and pid not in members and could_be_context(size)
        )
    strays = {context.pid for context in contexts}
    ranks: dict[int | None, int] = {pid: member.rank for pid, member in members.items()}
    rows = [
        GpuProcess(pid=row.pid, rank=ranks.get(row.pid), bytes=row.size_bytes, extra=row.pid in strays)
        for row in others
    ]
    parts = _parts(message, own, rows)
    cause = _cause(message, parts, at_home)
    report = OutOfMemory(
        file=message.file,
        rank=rank,
        host=host,
        gpu=index,
        cause=cause,
        survived=message.caught or roster.is_of_another_start(message.file),
        requested_bytes=message.requested_bytes,
        free_bytes=message.free_bytes,
        capacity_bytes=message.total_bytes,
        parts=parts,
        fragmented=_is_fragmented(message) and cause != "limit",
    )
    if index is None or message.total_bytes is None or message.free_bytes is None:
        return Failure(report, message, None, contexts)
    if own:
        pid = own.pid if own.pid is not None else author.pid if author else None
        rows.insert(0, GpuProcess(pid=pid, rank=rank, bytes=own.size_bytes, extra=not at_home))
    used_bytes = max(message.total_bytes - message.free_bytes, 0)
    gpu = Gpu(host=host, index=index, name=None, total_bytes=message.total_bytes, used_bytes=used_bytes)
    return Failure(report, message, replace(gpu, processes=tuple(rows) or None), contexts)


def _split_own(message: OomMessage, author: Member | None) -> tuple[ListedProcess | None, list[ListedProcess]]:
    """In a container the message lists its own process like any other: it is the smallest that holds its tensors."""
    rows = list(message.processes)
    least_bytes = (message.reserved_bytes or 0) - _ROUNDING_BYTES
    named = [row for row in rows if row.pid is None or (author and row.pid == author.pid)]
    fitting = [row for row in rows if row.size_bytes >= least_bytes] if message.reserved_bytes is not None else []
    own = named[0] if named else min(fitting, key=lambda row: row.size_bytes, default=None)
    if own:
        rows.remove(own)
    return own, rows


def _parts(message: OomMessage, own: ListedProcess | None, rows: list[GpuProcess]) -> tuple[MemoryPart, ...]:
    allocated = message.allocated_bytes
    if allocated is None:
        return ()
    reserved = max(message.reserved_bytes or 0, allocated)
    sizes: list[tuple[MemoryCategory, int, str]] = [
        ("tensors", allocated, Reason.ALL_TENSORS),
        ("cache", reserved - allocated, Reason.CACHE_UNUSED),
        ("outside_allocator", own.size_bytes - reserved if own else 0, Reason.OWN_CONTEXT),
    ]
    parts = [MemoryPart(category=name, bytes=size, source="measured", note=note) for name, size, note in sizes]
    strays = tuple(row for row in rows if row.extra)
    stray_bytes = sum(row.bytes or 0 for row in strays)
    parts.append(MemoryPart(category="extra_context", bytes=stray_bytes, source="measured", holders=strays))
    parts += other_parts([row for row in rows if not row.extra], "measured")
    parts = [part for part in parts if part.bytes > 0]
    if message.total_bytes is not None and message.free_bytes is not None:
        rest_bytes = message.total_bytes - message.free_bytes - sum(part.bytes for part in parts)
        if rest_bytes > _ROUNDING_BYTES:
            note = Reason.NOT_IN_MESSAGE
            parts.append(MemoryPart(category="unexplained", bytes=rest_bytes, source="measured", note=note))
    return tuple(parts)


def unused_bytes_of(message: OomMessage) -> int:
    if message.reserved_bytes is None or message.allocated_bytes is None:
        return 0
    return message.reserved_bytes - message.allocated_bytes - message.pooled_bytes


def _is_fragmented(message: OomMessage) -> bool:
    unused_bytes, capacity_bytes = unused_bytes_of(message), message.total_bytes or message.reserved_bytes or 0
    if message.requested_bytes is None or not unused_bytes:
        return False
    would_fit = unused_bytes + (message.free_bytes or 0) >= message.requested_bytes > (message.free_bytes or 0)
    return would_fit and is_much_unused(unused_bytes, capacity_bytes)


def _cause(message: OomMessage, parts: tuple[MemoryPart, ...], at_home: bool) -> OutOfMemoryCause:
    requested, free = message.requested_bytes, message.free_bytes
    if message.kind == "host":
        return "host"
    if exceeds_the_card(message):
        return "too_large"
    if requested is None or free is None or not parts or message.kind != "allocator":
        return "unknown"
    if not at_home:
        return "wrong_gpu"
    if requested <= free:
        return "unknown" if message.allowed_bytes is None else "limit"
    in_the_way = what_was_in_the_way(message, parts)
    cause = max(in_the_way, key=in_the_way.__getitem__)
    if in_the_way[cause] >= (1 if cause == "fragmentation" else max(requested - free, _WORTH_FREEING_BYTES)):
        return cause
    # The cache's pieces and what is held beside them may make room only together.
    unused_bytes = unused_bytes_of(message)
    has_pieces = message.total_bytes is not None and is_much_unused(unused_bytes, message.total_bytes)
    if has_pieces and in_the_way[cause] >= max(requested - free - unused_bytes, _WORTH_FREEING_BYTES):
        return cause
    return "unknown" if message.total_bytes is None else "too_large"


def needs_the_cache_too(failure: Failure) -> bool:
    """Whether the room that others or a library hold would be enough only with the allocator's unused pieces."""
    report = failure.report
    if report.cause not in ("other_processes", "outside_allocator"):
        return False
    held_bytes = what_was_in_the_way(failure.message, report.parts)[report.cause]
    return held_bytes < (report.requested_bytes or 0) - (report.free_bytes or 0)


def would_fill_the_room(message: OomMessage) -> bool:
    """Whether the tensors, with the one that failed, take nearly all that the allocator could have."""
    room_bytes = (message.reserved_bytes or 0) + (message.free_bytes or 0)
    return (message.allocated_bytes or 0) + (message.requested_bytes or 0) >= FULL_SHARE * room_bytes


def exceeds_the_card(message: OomMessage) -> bool:
    """For an absurd request, torch gives no figures but "more than 1EB"."""
    return (message.requested_bytes or 0) > (message.total_bytes or 1 << 50)


def what_was_in_the_way(message: OomMessage, parts: Sequence[MemoryPart]) -> dict[OutOfMemoryCause, int]:
    """Return the room that the job could win back from each."""
    sizes = Counter({part.category: part.bytes for part in parts})
    # A process's own context, NCCL's buffers and library handles take less than this.
    usual_bytes = max(LARGEST_CONTEXT_BYTES, NOTABLE_SHARE * (message.total_bytes or 0))
    unlisted_bytes = sizes["unexplained"] if sizes["unexplained"] > usual_bytes else 0
    return {
        "other_processes": sizes["extra_context"] + sizes["other_processes"] + unlisted_bytes,
        "outside_allocator": sizes["outside_allocator"] if sizes["outside_allocator"] > usual_bytes else 0,
        "fragmentation": unused_bytes_of(message) if _is_fragmented(message) else 0,
    }
