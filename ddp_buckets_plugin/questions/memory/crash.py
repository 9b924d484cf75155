"""Why an allocation failed: other processes, fragmentation or a real lack, from the figures of torch's message."""

from collections.abc import Sequence
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.roster import Member, Roster
from ddp_buckets_plugin.model.crash import ListedProcess, OomMessage
from ddp_buckets_plugin.model.units import GIB, MIB, counted, format_bytes, name_ranks
from ddp_buckets_plugin.questions.memory.contexts import LARGEST_CONTEXT_BYTES, SMALLEST_CONTEXT_BYTES
from ddp_buckets_plugin.questions.memory.parts import name_processes
from ddp_buckets_plugin.rank.memory.usage import most_overhead_bytes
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
#: Every allocator has some unused memory. From the smaller of these on, it is worth winning back.
_MUCH_UNUSED_BYTES, _MUCH_UNUSED_SHARE = GIB, 0.05
#: A display takes less, and freeing that would save no job.
_WORTH_FREEING_BYTES = 256 * MIB
#: The contexts of one job's ranks differ by less.
_ALIKE_SHARE = 0.1
#: From this share of its card on, a job is close to its limit whatever else is there.
_NEARLY_FULL_SHARE = 0.9
_WHAT_WOULD_TELL = (
    "The whole message, `nvidia-smi` output from just before the crash, or a trace with `profile_memory=True` of a "
    "smaller batch would show it."
)


class Failure(Struct, frozen=True):
    report: OutOfMemory
    #: The card as the message describes it.
    gpu: Gpu | None
    contexts: tuple[UnattributedContext, ...]


def is_much_unused(unused_bytes: int, capacity_bytes: int) -> bool:
    return unused_bytes >= min(_MUCH_UNUSED_BYTES, _MUCH_UNUSED_SHARE * capacity_bytes)


def explain_failures(messages: Sequence[OomMessage], roster: Roster) -> list[Failure]:
    """Return one for each rank or GPU, the most telling first. Launchers repeat a message, and ranks echo it."""
    failures = sorted((_explain(message, roster) for message in messages), key=_worth)
    kept: dict[tuple[int | None, ...], Failure] = {}
    figures = set()
    for failure in failures:
        report = failure.report
        same = (report.gpu, report.requested_bytes, report.free_bytes)
        if report.rank is None and (same in figures or (kept and report.gpu is None and not report.parts)):
            continue
        kept.setdefault((report.rank,) if report.rank is not None else (None, report.gpu), failure)
        figures.add(same)
    return list(kept.values())


def _worth(failure: Failure) -> tuple[int, ...]:
    report = failure.report
    known = (report.capacity_bytes, report.requested_bytes, report.rank)
    return report.survived, report.cause == "unknown", *(each is None for each in known), report.rank or 0


def _explain(message: OomMessage, roster: Roster) -> Failure:
    author, speaker = roster.author_of(message), message.speaker
    host = (author and author.host) or speaker.host or roster.host_of(row.pid for row in message.processes)
    # A task's number is a rank only under some launchers, so the GPU has to agree.
    rank = (
        author.rank
        if author
        else speaker.task
        if speaker.rank is None and speaker.task == message.gpu
        else speaker.rank
    )
    at_home = author is None or author.ordinal is None or message.gpu in (None, author.ordinal)
    index = author.gpu if author and author.gpu is not None and at_home and message.gpu is not None else message.gpu
    own, others = _split_own(message, author)
    is_distributed = rank is not None or speaker.task is not None or (roster.world_size or 0) > 1
    contexts = _contexts(others, roster, host, index, is_distributed)
    strays = {context.pid for context in contexts if context.likely_ours}
    rows = [
        GpuProcess(pid=row.pid, rank=_rank(roster.of_pid(row.pid, host)), bytes=row.size_bytes, extra=row.pid in strays)
        for row in others
    ]
    parts = _parts(message, own, rows)
    cause, explanation = _cause(message, parts, rows, at_home)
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
        explanation=explanation,
    )
    if index is None or message.total_bytes is None or message.free_bytes is None:
        return Failure(report, None, contexts)
    if own:
        pid = own.pid if own.pid is not None else author.pid if author else None
        rows.insert(0, GpuProcess(pid=pid, rank=rank, bytes=own.size_bytes, extra=not at_home))
    used_bytes = max(message.total_bytes - message.free_bytes, 0)
    gpu = Gpu(host=host, index=index, name=None, total_bytes=message.total_bytes, used_bytes=used_bytes)
    return Failure(report, replace(gpu, processes=tuple(rows) or None), contexts)


def _rank(member: Member | None) -> int | None:
    return member.rank if member else None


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


def _contexts(
    others: list[ListedProcess], roster: Roster, host: str | None, gpu: int | None, is_distributed: bool
) -> tuple[UnattributedContext, ...]:
    """A rank's stray context is known by its pid, or else by being small and like the others."""
    members = {row.pid: roster.of_pid(row.pid, host) for row in others}
    small = [row for row in others if SMALLEST_CONTEXT_BYTES <= row.size_bytes <= LARGEST_CONTEXT_BYTES]
    usual_bytes = median(row.size_bytes for row in small) if small else 0
    alike = [row for row in small if abs(row.size_bytes - usual_bytes) <= _ALIKE_SHARE * usual_bytes]
    found = []
    for row in others:
        member = members[row.pid]
        home = None if member is None else member.ordinal if member.gpu is None else member.gpu
        if member:
            is_context = home != gpu and row.size_bytes >= SMALLEST_CONTEXT_BYTES
        else:
            is_context = not any(members.values()) and row in alike and (len(alike) > 1 or is_distributed)
        if is_context and row.pid is not None and gpu is not None:
            found.append(
                UnattributedContext(
                    host=host,
                    pid=row.pid,
                    name=None,
                    gpu=gpu,
                    bytes=row.size_bytes,
                    main_gpu=home,
                    likely_ours=True,
                    rank=_rank(member),
                )
            )
    return tuple(found)


def _parts(message: OomMessage, own: ListedProcess | None, rows: list[GpuProcess]) -> tuple[MemoryPart, ...]:
    allocated = message.allocated_bytes
    if allocated is None:
        return ()
    reserved = max(message.reserved_bytes or 0, allocated)
    strays, strangers = [row for row in rows if row.extra], [row for row in rows if not row.extra]
    sizes: list[tuple[MemoryCategory, int, str]] = [
        ("activations", allocated, "All the tensors of the process: the model, its state and the batch."),
        ("cache", reserved - allocated, "Reserved by the allocator and not in use."),
        ("outside_allocator", own.size_bytes - reserved if own else 0, "Its CUDA context, NCCL and other libraries."),
        ("extra_context", _held(strays), f"Held by {_holders(strays)}, whose work is on other GPUs."),
        ("other_processes", _held(strangers), f"Held by {_holders(strangers)}."),
    ]
    if message.total_bytes is not None and message.free_bytes is not None:
        rest_bytes = message.total_bytes - message.free_bytes - sum(max(size, 0) for _, size, _ in sizes)
        whose = "The driver's own memory, or processes" if own else "The process's own context, and processes"
        rest_bytes *= rest_bytes > _ROUNDING_BYTES
        sizes.append(("unexplained", rest_bytes, f"{whose} that the message does not list."))
    return tuple(
        MemoryPart(category=name, bytes=size, source="measured", note=note) for name, size, note in sizes if size > 0
    )


def _held(rows: Sequence[GpuProcess]) -> int:
    return sum(row.bytes or 0 for row in rows)


def _holders(rows: Sequence[GpuProcess]) -> str:
    ranks = [row.rank for row in rows if row.rank is not None]
    return name_ranks(ranks) if rows and len(ranks) == len(rows) else name_processes(rows)


def _unused_bytes(message: OomMessage) -> int:
    if message.reserved_bytes is None or message.allocated_bytes is None:
        return 0
    return message.reserved_bytes - message.allocated_bytes - message.pooled_bytes


def _is_fragmented(message: OomMessage) -> bool:
    unused_bytes, capacity_bytes = _unused_bytes(message), message.total_bytes or message.reserved_bytes or 0
    if message.requested_bytes is None or not unused_bytes:
        return False
    would_fit = unused_bytes + (message.free_bytes or 0) >= message.requested_bytes > (message.free_bytes or 0)
    return would_fit and is_much_unused(unused_bytes, capacity_bytes)


def _cause(
    message: OomMessage, parts: tuple[MemoryPart, ...], rows: list[GpuProcess], at_home: bool
) -> tuple[OutOfMemoryCause, str]:
    requested, free, total = message.requested_bytes, message.free_bytes, message.total_bytes
    if requested is not None and message.kind != "host" and requested > (total or 1 << 50):
        size = "more than 1 EB" if total is None else f"{format_bytes(requested)}, more than the whole card"
        return "too_large", f"It asked for one tensor of {size}. Check the shapes that go into that operator."
    if requested is None or free is None or not parts or message.kind != "allocator":
        return _cause_without_figures(message)
    asked = f"It asked for {format_bytes(requested)} when {format_bytes(free)} was free."
    if not at_home:
        return "wrong_gpu", f"{asked} NCCL's lines give this rank another GPU, so it should not allocate here at all."
    if requested <= free:
        if message.allowed_bytes is not None:
            return (
                "limit",
                f"{asked} With what it held, that would pass its limit of {format_bytes(message.allowed_bytes)}.",
            )
        return "unknown", f"{asked} That is enough, so another process had just let go, or the driver refused it."
    cause, reason = _what_was_in_the_way(message, {part.category: part.bytes for part in parts}, rows, requested - free)
    return cause, f"{asked} {reason}"


def _cause_without_figures(message: OomMessage) -> tuple[OutOfMemoryCause, str]:
    size = "" if message.requested_bytes is None else f" It asked for {format_bytes(message.requested_bytes)}."
    if message.kind == "host":
        return "host", f"The machine's own memory ran out, not a GPU's.{size}"
    if message.kind == "driver":
        return "unknown", (
            "CUDA or a library failed outside PyTorch's allocator, as when a context is made on a full GPU. The "
            "message has no sizes, so the cause is unknown. `nvidia-smi` output from that time would show it."
        )
    if message.allocated_bytes is not None:
        held = f"Its tensors took {format_bytes(message.allocated_bytes)}, but the failed request is not recorded"
        return "unknown", f"{held}, so the cause is unknown. The job's log would show it."
    lack = "PyTorch's error is cut short or lacks the GPU's totals, so the cause is unknown."
    return "unknown", f"{size} {lack} {_WHAT_WOULD_TELL}".strip()


def _what_was_in_the_way(
    message: OomMessage, sizes: dict[MemoryCategory, int], rows: list[GpuProcess], missing_bytes: int
) -> tuple[OutOfMemoryCause, str]:
    """Of what could have made room for the request, take the largest."""
    total, unused_bytes = message.total_bytes, _unused_bytes(message)
    tensors, unused = format_bytes(sizes.get("activations", 0)), format_bytes(max(unused_bytes, 0))
    overhead_bytes = most_overhead_bytes(total)
    unlisted_bytes = sizes.get("unexplained", 0) * (sizes.get("unexplained", 0) > overhead_bytes)
    outside_bytes = sizes.get("outside_allocator", 0) * (sizes.get("outside_allocator", 0) > overhead_bytes)
    options: dict[OutOfMemoryCause, int] = {
        "other_processes": _held(rows) + unlisted_bytes,
        "outside_allocator": outside_bytes,
        "fragmentation": unused_bytes * _is_fragmented(message),
    }
    cause = max(options, key=options.__getitem__)
    if cause == "fragmentation" and options[cause]:
        return cause, f"The allocator held {unused} unused beside {tensors} of tensors, but in pieces too small for it."
    if options[cause] >= max(missing_bytes, _WORTH_FREEING_BYTES):
        if cause == "outside_allocator":
            return (
                cause,
                f"The process held {format_bytes(outside_bytes)} outside PyTorch, beside {tensors} of tensors.",
            )
        return cause, _others_sentence(message, rows, options[cause], unlisted_bytes > _held(rows))
    if total is None:
        blind = "A snapshot does not show who else is on the card; the job's log does."
        return "unknown", f"Its tensors took {tensors}, and {unused} was cached, so fragmentation is not why. {blind}"
    others = options["other_processes"]
    rest = f"other processes held {format_bytes(others)}" if others else "no other process held much"
    return "too_large", (
        f"Its tensors took {tensors} of the card's {format_bytes(total)}; {unused} was cached and {rest}. "
        f"The job needs at least {format_bytes(missing_bytes)} more than the card has."
    )


def _others_sentence(message: OomMessage, rows: list[GpuProcess], others_bytes: int, mostly_unlisted: bool) -> str:
    own_bytes, total_bytes = message.reserved_bytes or message.allocated_bytes or 0, message.total_bytes or 0
    held, own = format_bytes(others_bytes), f"PyTorch held {format_bytes(own_bytes)} of {format_bytes(total_bytes)}."
    if mostly_unlisted:
        return f"{own} Another {held} was in use, most likely by other processes, which this message does not list."
    strays = [row for row in rows if row.extra]
    kind = f" in {counted(len(strays), 'extra context')}" if len(strays) == len(rows) else ""
    who = _holders(rows)
    sentence = f"{own} {who[0].upper()}{who[1:]} held {held}{kind}; without that, the allocation would have fitted."
    is_full = own_bytes >= _NEARLY_FULL_SHARE * total_bytes
    return sentence + " The job nearly fills the card by itself, so a later one may still fail." * is_full
