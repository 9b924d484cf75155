"""Find the memory that processes hold on GPUs other than their own, and what the signs say about its cause."""

import re
from collections import Counter

from ddp_buckets_plugin.analysis.memory.cards import Holdings, largest
from ddp_buckets_plugin.analysis.memory.joining import JoinedHost
from ddp_buckets_plugin.analysis.memory.usage import Usage, Visit, recorded_gpu
from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.schema.memory import ContextCause, ExtraContext, UnattributedContext

#: Contexts take 100 MiB or more. Rows of 0 or a few MiB are NCCL's mappings of peer GPUs, and occur in correct jobs.
_SMALLEST_CONTEXT_BYTES = 32 * MIB
#: No bare context has been reported larger.
_LARGEST_CONTEXT_BYTES = 2 * GIB
#: More than a barrier's or a metric's tensor.
_SMALLEST_CHECKPOINT_BYTES = MIB
_CAUSES_BY_CALL: tuple[tuple[str, ContextCause], ...] = (
    (r"empty_cache", "empty_cache"),
    (r"barrier", "barrier"),
    (r"pin_memory|DataLoader", "pinning"),
    (r"mem_get_info|get_memory_info", "memory_query"),
    (r"_object", "object_collective"),
    (r"\bload\b|load_(?:checkpoint|file|from)", "checkpoint"),
)


def extra_contexts(host: JoinedHost, usage: Usage, homes: set[int | None]) -> tuple[ExtraContext, ...] | None:
    """Return a rank's contexts on other GPUs, or None if nothing tells. ``homes`` are the GPUs of the host's ranks."""
    own = host.seats[usage.rank].gpu
    holdings = host.holdings_of(usage.rank)
    sizes = {gpu: size for gpu, size in holdings.items() if gpu != own and _is_context(size)}
    found: list[tuple[int | None, int | None]] = []
    for ordinal in usage.visits:
        gpu = host.gpu_of(usage, ordinal)
        if gpu is None and len(sizes) == len(usage.visits) == 1:
            gpu = next(iter(sizes))
        # With the numbering unknown, a visit is most likely one of the contexts that the list already shows.
        if gpu is not None or not sizes:
            found.append((gpu, ordinal))
    found += [(gpu, None) for gpu in sizes.keys() - {gpu for gpu, _ in found}]
    if not found:
        return () if _all_gpus_checked(host, usage, homes) else None
    on_every_gpu = len(found) > 1 and len(found) + 1 >= max(usage.visible_gpus, len(homes))
    return tuple(
        _context(usage, gpu, ordinal, None if gpu is None else sizes.get(gpu), gpu in homes, on_every_gpu)
        for gpu, ordinal in sorted(found, key=lambda pair: (pair[0] is None, pair[0] or 0))
    )


def _is_context(size_bytes: int | None) -> bool:
    return size_bytes is None or size_bytes >= _SMALLEST_CONTEXT_BYTES


def _all_gpus_checked(host: JoinedHost, usage: Usage, homes: set[int | None]) -> bool:
    if usage.record:
        visible = [gpu for gpu in usage.record.gpus if gpu.ordinal is not None]
        if all(gpu.has_context is not None for gpu in visible) and (visible or not usage.on_gpu):
            return True
    # Some drivers give 0 bytes for every process in a container, which would hide a context.
    sized = any(_is_context(size) for size in host.holdings_of(usage.rank).values())
    listed = {index for index, gpu in host.cards.gpus.items() if gpu.processes is not None}
    return sized and homes - {None} <= listed


def _context(
    usage: Usage, gpu: int | None, ordinal: int | None, size_bytes: int | None, is_home: bool, on_every_gpu: bool
) -> ExtraContext:
    visit = None if ordinal is None else usage.visits[ordinal]
    recorded = recorded_gpu(usage.record, ordinal)
    appearance = recorded.context if recorded else None
    working = usage.data_parallel or bool(visit and visit.working and not is_home)
    return ExtraContext(
        gpu=gpu,
        bytes=size_bytes,
        since=_since(appearance) if appearance else None,
        working=working,
        allocated_bytes=visit.allocated_bytes if visit else None,
        cause=None if working else _cause(usage, ordinal, visit, appearance, on_every_gpu),
    )


def _since(appearance: RecordedContext) -> str:
    if appearance.location:
        call = f", in `{appearance.call}`" if appearance.call else ""
        return f"It appeared at `{appearance.location}`{call}."
    if appearance.stage == "start":
        return "It was there before the script began."
    if appearance.stage == "startup":
        return "It appeared during start-up, before the first iteration."
    if appearance.iteration is None:
        return "It appeared during training."
    return f"It appeared during training, by iteration {appearance.iteration + 1:,}."


def _cause(
    usage: Usage, ordinal: int | None, visit: Visit | None, appearance: RecordedContext | None, on_every_gpu: bool
) -> ContextCause | None:
    """Go from the most telling sign to the least."""
    for pattern, cause in _CAUSES_BY_CALL:
        if appearance and re.search(pattern, appearance.call or ""):
            return cause
    stage = appearance.stage if appearance else None
    held_tensors = bool(visit and (visit.allocated_bytes or 0) >= _SMALLEST_CHECKPOINT_BYTES)
    active = bool(visit and visit.active)
    signs: tuple[tuple[bool, ContextCause], ...] = (
        (stage == "start", "before_script"),
        (on_every_gpu, "every_gpu"),
        (held_tensors and not active and stage != "training", "checkpoint"),
        (usage.record is not None and ordinal is not None and usage.record.current_device == ordinal, "device_not_set"),
        (active or held_tensors, "stray_tensor"),
        (stage == "training", "during_training"),
    )
    return next((cause for shows, cause in signs if shows), None)


def unattributed_contexts(host: JoinedHost, ranks_missing: bool, ranks_unplaced: bool) -> list[UnattributedContext]:
    """Find processes that look like a rank with an extra context, but cannot be tied to one.

    ``ranks_unplaced`` tells whether any rank of the run lacks a process, on whichever host.
    """
    if any(usage.data_parallel for usage in host.ranks):
        return []
    holdings = host.cards.holdings
    names = {process.pid: process.name for gpu in host.cards.gpus.values() for process in gpu.processes or ()}
    rank_pids = {seat.pid for seat in host.seats.values() if seat.pid is not None}
    rank_names = {names[pid] for pid in rank_pids}
    seated = {seat.gpu for seat in host.seats.values() if seat.pid is not None}
    vacant = {seat.gpu for seat in host.seats.values() if seat.pid is None}
    mains = Counter(largest(held) for held in holdings.values())
    found = []
    for pid, held in holdings.items():
        main = largest(held)
        is_traced_rank = bool({main, None} & vacant) if host.ranks else ranks_unplaced
        is_missing_rank = ranks_missing and (not rank_names or names[pid] in rank_names)
        if pid in rank_pids or main in seated or not (is_traced_rank or is_missing_rank):
            continue
        found += [
            UnattributedContext(
                host=host.name,
                pid=pid,
                name=names[pid],
                gpu=gpu,
                bytes=size_bytes,
                main_gpu=main,
                likely_ours=not host.foreign and mains[main] == 1 and bool({gpu, main, None} & (seated | vacant)),
            )
            for gpu, size_bytes in _beside_other_owners(held, set(mains)).items()
        ]
    return found


def _beside_other_owners(held: Holdings, mains: set[int]) -> dict[int, int]:
    """A stray context sits on another's main GPU, and is small. A process that spreads its work does neither."""
    main = largest(held)
    most_bytes = max(_LARGEST_CONTEXT_BYTES, (held[main] or 0) // 2)
    sizes = {gpu: size or 0 for gpu, size in held.items() if gpu in mains and gpu != main}
    return {gpu: size for gpu, size in sizes.items() if _SMALLEST_CONTEXT_BYTES <= size <= most_bytes}
