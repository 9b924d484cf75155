"""A rank's contexts on GPUs other than its own, by its trace, its record and the listings, and what made them."""

import re
from collections.abc import Sequence

from ddp_buckets_plugin.job.hosts import Host
from ddp_buckets_plugin.model.limits import NOTABLE_BYTES
from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.questions.memory.processes import could_be_context
from ddp_buckets_plugin.rank.memory.usage import OtherGpuUse, Usage, recorded_gpu
from ddp_buckets_plugin.schema.memory import ContextCause, ExtraContext, UnattributedContext

_CAUSES_BY_CALL: tuple[tuple[str, ContextCause], ...] = (
    (r"empty_cache", "empty_cache"),
    (r"barrier", "barrier"),
    (r"pin_memory|DataLoader", "pinning"),
    (r"mem_get_info|get_memory_info", "memory_query"),
    (r"_object", "object_collective"),
    (r"\bload\b|load_(?:checkpoint|file|from)", "checkpoint"),
)


def extra_contexts(host: Host, usage: Usage, listed: Sequence[UnattributedContext]) -> tuple[ExtraContext, ...] | None:
    """Return a rank's contexts on other GPUs, or None if nothing tells. ``listed`` are those that listings show."""
    homes = set(host.gpus.values())
    sizes = {context.gpu: context.bytes or None for context in listed}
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
    return tuple(
        _context(usage, gpu, ordinal, None if gpu is None else sizes.get(gpu), gpu in homes, on_every_gpu)
        for gpu, ordinal in sorted(found, key=lambda pair: (pair[0] is None, pair[0] or 0))
    )


def _all_gpus_checked(host: Host, usage: Usage, homes: set[int | None]) -> bool:
    if usage.record:
        visible = [gpu for gpu in usage.record.gpus if gpu.ordinal is not None]
        if all(gpu.has_context is not None for gpu in visible) and (visible or not usage.on_gpu):
            return True
    # Some drivers give 0 bytes for every process in a container, which would hide a context.
    sized = any(could_be_context(size) for size in host.holdings_of(usage).values())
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
        appeared=appearance,
        working=working,
        allocated_bytes=use.allocated_bytes if use else None,
        cause=None if working else _cause(usage, ordinal, use, appearance, on_every_gpu),
    )


def _cause(
    usage: Usage, ordinal: int | None, use: OtherGpuUse | None, appearance: RecordedContext | None, on_every_gpu: bool
) -> ContextCause | None:
    """Go from the most telling sign to the least."""
    for pattern, cause in _CAUSES_BY_CALL:
        if appearance and re.search(pattern, appearance.call or ""):
            return cause
    stage = appearance.stage if appearance else None
    held_tensors = bool(use and (use.allocated_bytes or 0) >= NOTABLE_BYTES)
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
