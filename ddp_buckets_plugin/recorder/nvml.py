"""The host's GPUs and the processes on them, as NVML reports them. NVML creates no CUDA context."""

from collections.abc import Callable, Collection
from typing import Any

from ddp_buckets_plugin.model.record import RecordedGpu, RecordedProcess
from ddp_buckets_plugin.recorder.gaps import Gaps

#: Linux allows pids up to 2**22; Windows has no such bound but stays far below this one.
_MAX_PID = 1 << 28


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
