"""The GPUs on which this process has a CUDA context, and who else is on them, found only by calls that create none.

Nothing here initialises CUDA: doing so before the script does would fix the visible devices and break forks.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from msgspec.structs import replace

from ddp_buckets_plugin.model.record import AllocatorStats, RecordedContext, RecordedGpu, RecordedProcess
from ddp_buckets_plugin.recorder import driver, internals
from ddp_buckets_plugin.recorder.gaps import Gaps

#: Linux allows pids up to 2**22; Windows has no such bound but stays far below this one.
_MAX_PID = 1 << 28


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


@functools.cache
def process_contexts() -> ContextLog:
    return ContextLog()


def is_cuda_in_use() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def current_device() -> int | None:
    return int(torch.cuda.current_device()) if _ordinals() else None


def working_device(parameters: Iterable[torch.Tensor]) -> torch.device:
    """Where a model without a wrapper computes. Offloaded parameters lie on the host, while it works on a GPU."""
    device = next((parameter.device for parameter in parameters if not parameter.is_meta), torch.device("cpu"))
    ordinal = current_device() if device.type == "cpu" else None
    if ordinal is None or internals.has_primary_context(ordinal) is False:
        return device
    allocator = _read_allocator(ordinal)
    return torch.device("cuda", ordinal) if allocator and allocator.peak_allocated_bytes else device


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


def read_host_gpus(visible_uuids: Collection[str], gaps: Gaps) -> list[RecordedGpu]:
    """Return every GPU, and the MIG instances among ``visible_uuids``. If NVML cannot be asked, return none."""
    try:
        import pynvml
    except ImportError:
        gaps.add("The processes on each GPU were not recorded: install `nvidia-ml-py`.")
        return []
    try:
        pynvml.nvmlInit()
        try:
            return _read_all(pynvml, visible_uuids, gaps)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        gaps.add(f"The processes on each GPU were not recorded, as NVML is not available: {error}.")
        return []


def bare_uuid(uuid: str) -> str:
    """NVML writes a prefix that CUDA does not."""
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")


def _read_all(nvml: Any, visible_uuids: Collection[str], gaps: Gaps) -> list[RecordedGpu]:
    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        if handle := _ask(nvml, nvml.nvmlDeviceGetHandleByIndex, index):
            gpus.append(_read_gpu(nvml, handle, index, gaps))
    whole = {bare_uuid(gpu.uuid) for gpu in gpus if gpu.uuid}
    for uuid in visible_uuids:
        if uuid not in whole and (handle := _ask(nvml, nvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")):
            gpus.append(_read_gpu(nvml, handle, None, gaps))
    return gpus


def _read_gpu(nvml: Any, handle: Any, index: int | None, gaps: Gaps) -> RecordedGpu:
    label = "a MIG instance" if index is None else f"GPU {index}"
    memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    total_bytes = memory.total if memory else None
    return RecordedGpu(
        index=index,
        uuid=_text(_ask(nvml, nvml.nvmlDeviceGetUUID, handle)),
        name=_text(_ask(nvml, nvml.nvmlDeviceGetName, handle)),
        total_bytes=total_bytes,
        used_bytes=_used_bytes(nvml, handle, memory),
        processes=_read_processes(nvml, handle, label, total_bytes, gaps),
    )


def _used_bytes(nvml: Any, handle: Any, memory: Any) -> int | None:
    """The second version of the query leaves out what the driver reserves, as ``nvidia-smi`` does."""
    if version := getattr(nvml, "nvmlMemory_v2", None):
        memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, version) or memory
    return int(memory.used) if memory else None


def _read_processes(
    nvml: Any, handle: Any, label: str, total_bytes: int | None, gaps: Gaps
) -> tuple[RecordedProcess, ...] | None:
    try:
        rows = _list_processes(nvml, handle, "nvmlDeviceGetComputeRunningProcesses")
    except nvml.NVMLError as error:
        gaps.add(f"NVML gave no process list for {label}: {error}.")
        return None
    # Under MPS the first list may hold only the server, and this one its clients.
    rows += _ask(nvml, _list_processes, nvml, handle, "nvmlDeviceGetMPSComputeRunningProcesses") or []
    sizes = {row.pid: row.usedGpuMemory for row in rows}
    if any(not 0 < pid < _MAX_PID or (total_bytes and (size or 0) > total_bytes) for pid, size in sizes.items()):
        gaps.add(f"NVML's process list for {label} is scrambled, as on drivers from 535.43 up to 535.86.")
        return None
    if None in sizes.values():
        gaps.add(f"NVML gave no sizes for the processes on {label}, as under Windows and WSL.")
    return tuple(RecordedProcess(pid, size) for pid, size in sizes.items())


def _list_processes(nvml: Any, handle: Any, query: str) -> list[Any]:
    """The name without a version calls only the newest, and raises no NVMLError on a driver that lacks it."""
    for version in ("_v3", "_v2"):
        try:
            if function := getattr(nvml, query + version, None):
                return list(function(handle))
        except nvml.NVMLError_FunctionNotFound:
            continue
    raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _ask(nvml: Any, query: Callable[..., Any], *args: Any) -> Any:
    """Any query may be refused, unsupported or about a GPU that has been lost."""
    try:
        return query(*args)
    except nvml.NVMLError:
        return None


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
