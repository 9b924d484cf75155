"""List the processes on each GPU, find the memory that they hold on GPUs other than their own, and name its cause."""

import re
from collections import Counter

from msgspec.structs import replace

from ddp_buckets_plugin.job.cards import Holdings, largest
from ddp_buckets_plugin.job.hosts import JoinedHost
from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.model.units import GIB, MIB, name_ranks
from ddp_buckets_plugin.rank.memory.usage import OtherGpuUse, Usage, recorded_gpu
from ddp_buckets_plugin.schema.memory import ContextCause, ExtraContext, Gpu, GpuProcess, UnattributedContext

#: Contexts take 100 MiB or more. Rows of 0 or a few MiB are NCCL's mappings of peer GPUs, and occur in correct jobs.
SMALLEST_CONTEXT_BYTES = 32 * MIB
#: No bare context has been reported larger.
LARGEST_CONTEXT_BYTES = 2 * GIB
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
    own = host.rank_processes[usage.rank].gpu
    holdings = host.holdings_of(usage.rank)
    sizes = {gpu: size for gpu, size in holdings.items() if gpu != own and _is_context(size)}
    found: list[tuple[int | None, int | None]] = []
    for ordinal in usage.other_gpus:
        gpu = host.gpu_of(usage, ordinal)
        if gpu is None and len(sizes) == len(usage.other_gpus) == 1:
            gpu = next(iter(sizes))
        # With the numbering unknown, such a use is most likely one of the contexts that the list already shows.
        if gpu is not None or not sizes:
            found.append((gpu, ordinal))
    found += [(gpu, None) for gpu in sizes.keys() - {gpu for gpu, _ in found}]
    if not found:
        return () if _all_gpus_checked(host, usage, homes) else None
    on_every_gpu = len(found) > 1 and len(found) + 1 >= max(usage.visible_gpus, len(homes))
    contexts = (
        _context(usage, gpu, ordinal, None if gpu is None else sizes.get(gpu), gpu in homes, on_every_gpu)
        for gpu, ordinal in sorted(found, key=lambda pair: (pair[0] is None, pair[0] or 0))
    )
    seen = age_note(host)
    return tuple(
        replace(context, since=context.since or (seen if context.gpu in sizes else None)) for context in contexts
    )


def _is_context(size_bytes: int | None) -> bool:
    return size_bytes is None or size_bytes >= SMALLEST_CONTEXT_BYTES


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
    use = None if ordinal is None else usage.other_gpus[ordinal]
    recorded = recorded_gpu(usage.record, ordinal)
    appearance = recorded.context if recorded else None
    working = usage.data_parallel or bool(use and use.working and not is_home)
    return ExtraContext(
        gpu=gpu,
        bytes=size_bytes,
        since=_since(appearance) if appearance else None,
        working=working,
        allocated_bytes=use.allocated_bytes if use else None,
        cause=None if working else _cause(usage, ordinal, use, appearance, on_every_gpu),
    )


def _since(appearance: RecordedContext) -> str:
    if appearance.location:
        call = f", in `{appearance.call}`" if appearance.call else ""
        return f"It appeared at `{appearance.location}`{call}."
    if appearance.stage == "start":
        return "It was there before the script imported torch."
    if appearance.stage == "startup":
        return "It appeared during start-up, before the first iteration."
    if appearance.iteration is None:
        return "It appeared during training."
    return f"It appeared during training, by iteration {appearance.iteration + 1:,}."


def _cause(
    usage: Usage, ordinal: int | None, use: OtherGpuUse | None, appearance: RecordedContext | None, on_every_gpu: bool
) -> ContextCause | None:
    """Go from the most telling sign to the least."""
    for pattern, cause in _CAUSES_BY_CALL:
        if appearance and re.search(pattern, appearance.call or ""):
            return cause
    stage = appearance.stage if appearance else None
    held_tensors = bool(use and (use.allocated_bytes or 0) >= _SMALLEST_CHECKPOINT_BYTES)
    active = bool(use and use.active)
    signs: tuple[tuple[bool, ContextCause], ...] = (
        (stage == "start", "before_script"),
        (on_every_gpu, "every_gpu"),
        (held_tensors and not active and stage != "training", "checkpoint"),
        (usage.record is not None and ordinal is not None and usage.record.current_device == ordinal, "device_not_set"),
        (active or held_tensors, "stray_tensor"),
        (stage == "training", "during_training"),
    )
    return next((cause for shows, cause in signs if shows), None)


def unattributed_contexts(
    host: JoinedHost, ranks_missing: bool, ranks_unplaced: bool, untraced: bool = False
) -> list[UnattributedContext]:
    """Find processes that look like a rank with an extra context, but cannot be tied to one.

    ``ranks_unplaced`` tells whether any rank of the run lacks a process, on whichever host. In an ``untraced`` run
    the listing is all that there is of the job.
    """
    if host.foreign or any(usage.data_parallel for usage in host.ranks):
        return []
    holdings = host.cards.holdings
    names = {process.pid: process.name for gpu in host.cards.gpus.values() for process in gpu.processes or ()}
    rank_pids = {process.pid for process in host.rank_processes.values() if process.pid is not None}
    rank_names = {names[pid] for pid in rank_pids}
    occupied = {process.gpu for process in host.rank_processes.values() if process.pid is not None}
    vacant = {process.gpu for process in host.rank_processes.values() if process.pid is None}
    mains = Counter(largest(held) for held in holdings.values())
    found = []
    for pid, held in holdings.items():
        main = largest(held)
        is_traced_rank = bool({main, None} & vacant) if host.ranks else ranks_unplaced
        is_missing_rank = ranks_missing and (not rank_names or names[pid] in rank_names)
        if pid in rank_pids or main in occupied or not (is_traced_rank or is_missing_rank or untraced):
            continue
        found += [
            UnattributedContext(
                host=host.name,
                pid=pid,
                name=names[pid],
                gpu=gpu,
                bytes=size_bytes,
                main_gpu=main,
                likely_ours=not host.doubt
                and mains[main] == 1
                and (untraced or bool({gpu, main, None} & (occupied | vacant))),
            )
            for gpu, size_bytes in _beside_other_owners(held, set(mains)).items()
        ]
    return found


def _beside_other_owners(held: Holdings, mains: set[int]) -> dict[int, int]:
    """A stray context sits on another's main GPU, and is small. A process that spreads its work does neither."""
    main = largest(held)
    most_bytes = max(LARGEST_CONTEXT_BYTES, (held[main] or 0) // 2)
    sizes = {gpu: size or 0 for gpu, size in held.items() if gpu in mains and gpu != main}
    return {gpu: size for gpu, size in sizes.items() if SMALLEST_CONTEXT_BYTES <= size <= most_bytes}


def list_gpus(
    host: JoinedHost, contexts: dict[int, tuple[ExtraContext, ...] | None], unattributed: list[UnattributedContext]
) -> list[Gpu]:
    if not host.cards.gpus:
        return _traced_gpus(host)
    ranks = {process.pid: rank for rank, process in host.rank_processes.items() if process.pid is not None}
    extra = {(context.pid, context.gpu) for context in unattributed} | {
        (pid, context.gpu) for pid, rank in ranks.items() for context in contexts[rank] or () if not context.working
    }
    gpus = []
    for index, card in host.cards.gpus.items():
        processes = tuple(
            GpuProcess(
                pid=process.pid,
                rank=None if process.graphics_only else ranks.get(process.pid),
                bytes=process.size_bytes,
                name=process.name,
                extra=(process.pid, index) in extra and not process.graphics_only,
                graphics_only=process.graphics_only,
            )
            for process in card.processes or ()
        )
        device = next((usage.device for usage in host.ranks if host.rank_processes[usage.rank].gpu == index), None)
        traced_name = device.name if device and not host.foreign else None
        gpus.append(
            Gpu(
                host=host.name,
                index=index,
                name=card.name or traced_name,
                total_bytes=card.total_bytes or (device.total_bytes if device and traced_name else None),
                used_bytes=card.used_bytes,
                processes=None if card.processes is None else processes,
            )
        )
    return gpus


def _traced_gpus(host: JoinedHost) -> list[Gpu]:
    """List the GPUs that the ranks run on. Equal numbers are the same GPU only on a host that is known."""
    owners: dict[tuple[int | None, int | None], Usage] = {}
    for usage in host.ranks:
        gpu = host.rank_processes[usage.rank].gpu
        if usage.on_gpu:
            owners.setdefault((gpu, usage.rank if gpu is None or host.name is None else None), usage)
    return [
        Gpu(
            host=host.name,
            index=index,
            name=usage.device.name if usage.device else None,
            total_bytes=usage.device.total_bytes if usage.device else None,
        )
        for (index, _), usage in owners.items()
    ]


def age_note(host: JoinedHost) -> str | None:
    listing = host.cards.listing
    if listing is None or not listing.age or host.foreign:
        return None
    return (
        f"{listing.origin} is {listing.age}. It has their process ids, but in a container those repeat, so it may be "
        "from another launch."
    )


def attribution_note(host: JoinedHost) -> str | None:
    """Say why processes were not tied to ranks by their ids, if they were not."""
    listing = host.cards.listing
    if listing is None:
        return None
    origin = listing.origin[0].upper() + listing.origin[1:] if listing.file is None else listing.origin
    by_size = [usage.rank for usage in host.ranks if host.rank_processes[usage.rank].pid not in (None, usage.pid)]
    absent = [rank for rank, process in host.rank_processes.items() if process.pid is None]
    if not host.ranks:
        return f"{origin} fits the host of no trace, so its processes are not attributed to ranks."
    if host.foreign:
        return (
            f"{origin} is not of this run, but of another job or another time: it lists none of the run's processes, "
            f"and {host.foreign}. Its figures are not attributed to ranks."
        )
    if absent and not listing.pids:
        return (
            f"{origin} lists no compute processes, so nothing is attributed to ranks. Either the job was not running, "
            "or a container hid them: run `nvidia-smi` on the host, or start the container with `--pid=host`."
        )
    if host.doubt:
        return (
            f"{origin} may be of another job, so its figures are not attributed to ranks: it lists none of the run's "
            f"process ids, and {host.doubt}. If the job ran in a container, start that with `--pid=host`."
        )
    if absent:
        return (
            f"{origin} has no process that can be tied to {name_ranks(absent)}, so that memory is not attributed. "
            f"It may {'' if listing.simultaneous else 'be from another time, or '}list the host's process ids while "
            "the job saw a container's: start the container with `--pid=host`."
        )
    if by_size:
        return (
            f"{origin} has other process ids than the traces, as happens in containers. Each rank was taken to be the "
            "only process on its GPU that is large enough to hold what its allocator reserved."
        )
    return None
