"""The GPUs on which this process has a CUDA context, found only by calls that create none.

Nothing here initialises CUDA: doing so before the script does would fix the visible devices and break forks.
"""

import torch
from msgspec.structs import replace

from ddp_buckets_plugin.model.record import AllocatorStats, RecordedContext, RecordedGpu
from ddp_buckets_plugin.recorder import driver, internals
from ddp_buckets_plugin.recorder.gaps import Gaps
from ddp_buckets_plugin.recorder.nvml import bare_uuid, read_host_gpus


class ContextLog:
    """When each context was first seen, by ordinal."""

    def __init__(self) -> None:
        self.seen: dict[int, RecordedContext] = {}

    def new_ordinals(self) -> list[int]:
        if not is_cuda_in_use():
            # An NCCL barrier, or another library, makes a context without `torch.cuda` hearing of it.
            return [ordinal for ordinal in driver.ordinals_with_context() if ordinal not in self.seen]
        return [
            ordinal for ordinal in _ordinals() if ordinal not in self.seen and internals.has_primary_context(ordinal)
        ]

    def poll(self, stage: str, iteration: int | None = None) -> None:
        for ordinal in self.new_ordinals():
            self.seen[ordinal] = RecordedContext(stage=stage, iteration=iteration)


def is_cuda_in_use() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def current_device() -> int | None:
    return int(torch.cuda.current_device()) if _ordinals() else None


def read_gpus(contexts: ContextLog, gaps: Gaps) -> tuple[RecordedGpu, ...]:
    """Return the GPUs that the process can see, by ordinal, and then the host's others."""
    visible = [_read_visible(ordinal, contexts) for ordinal in _ordinals()]
    if any(gpu.has_context is None for gpu in visible):
        gaps.add("This build of torch cannot tell on which GPUs the process has an idle context.")
    if visible and torch.version.hip:
        gaps.add("The processes on each GPU are not recorded on ROCm.")
    elif visible:
        with gaps.attempt("the processes on each GPU"):
            return _join(visible, read_host_gpus([gpu.uuid for gpu in visible if gpu.uuid], gaps), gaps)
    return tuple(visible)


def _ordinals() -> range:
    return range(torch.cuda.device_count() if is_cuda_in_use() else 0)


def _read_visible(ordinal: int, contexts: ContextLog) -> RecordedGpu:
    properties = torch.cuda.get_device_properties(ordinal)
    has_context = internals.has_primary_context(ordinal)
    allocator = None if has_context is False else _read_allocator(ordinal)
    if has_context is None and allocator and allocator.peak_reserved_bytes:
        has_context = True
    known_uuid = getattr(properties, "uuid", None) or driver.device_uuid(ordinal)
    return RecordedGpu(
        ordinal=ordinal,
        uuid=bare_uuid(str(known_uuid)) if known_uuid else None,
        name=properties.name,
        total_bytes=properties.total_memory,
        has_context=has_context,
        context=contexts.seen.get(ordinal),
        allocator=allocator if has_context else None,
    )


def _read_allocator(ordinal: int) -> AllocatorStats | None:
    try:
        stats = torch.cuda.memory_stats(ordinal)
        return AllocatorStats(
            allocated_bytes=stats["allocated_bytes.all.current"],
            peak_allocated_bytes=stats["allocated_bytes.all.peak"],
            reserved_bytes=stats["reserved_bytes.all.current"],
            peak_reserved_bytes=stats["reserved_bytes.all.peak"],
            retries=stats.get("num_alloc_retries", 0),
        )
    except (KeyError, RuntimeError):  # A pluggable allocator keeps no statistics.
        return None


def _join(visible: list[RecordedGpu], host: list[RecordedGpu], gaps: Gaps) -> tuple[RecordedGpu, ...]:
    """Join by UUID: NVML ignores ``CUDA_VISIBLE_DEVICES``, and can order the GPUs differently from CUDA."""
    others = {bare_uuid(gpu.uuid): gpu for gpu in host if gpu.uuid}
    joined, unmatched = [], False
    for gpu in visible:
        match = others.pop(gpu.uuid or "", None)
        unmatched |= match is None
        joined.append(gpu if match is None else _merge(gpu, match))
    if host and unmatched:
        # One of NVML's remaining GPUs is then the process's own, and would pass for another.
        gaps.add("A GPU of this process could not be matched to one of NVML's by UUID, so its processes are unknown.")
        return tuple(joined)
    return (*joined, *others.values())


def _merge(gpu: RecordedGpu, match: RecordedGpu) -> RecordedGpu:
    return replace(
        gpu,
        index=match.index,
        uuid=match.uuid,
        total_bytes=match.total_bytes or gpu.total_bytes,
        used_bytes=match.used_bytes,
        processes=match.processes,
    )
