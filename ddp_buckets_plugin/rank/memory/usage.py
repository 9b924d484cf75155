"""What a rank's own trace and record say about its devices. An ordinal is the process's own number for a GPU."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.record import Record, RecordedGpu
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import CPU, NO_SIZE, Device, Trace
from ddp_buckets_plugin.rank.memory.blocks import Blocks, allocator_blocks
from ddp_buckets_plugin.rank.memory.optimizer import derive_optimizer_state, with_master_copy, without_offloaded
from ddp_buckets_plugin.rank.memory.peak import MemoryTimeline, PeakSummary
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.strategies.strategy import TensorMemory

#: A second GPU with this share of the main one's work is part of the training, not a slip.
_WORKING_SHARE = 0.05
#: Where allocations stand in for work, fewer than these prove nothing.
_WORKING_ALLOCATIONS = 20


class Allocator(Struct, frozen=True, kw_only=True):
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None
    #: The least that it was seen to reserve, which its process holds at any time after warm-up.
    least_reserved_bytes: int | None
    source: Source
    #: What the peak covers, where that is not the window or the record's span.
    note: str | None = None


class OtherGpuUse(Struct, frozen=True, kw_only=True):
    """Signs of a rank on a GPU other than its own."""

    allocated_bytes: int | None
    #: Whether it ran kernels or allocated there during the window.
    active: bool
    working: bool


class Usage(Struct, frozen=True, kw_only=True):
    #: Set once the trace has its place in a window.
    rank: int = 0
    host: str | None
    pid: int | None
    on_gpu: bool
    ordinal: int | None
    device: Device | None
    #: 0 when the trace does not list them.
    visible_gpus: int
    data_parallel: bool
    #: That of its GPU; of host memory when it has none.
    allocator: Allocator | None
    #: Whether its memory events come without the allocator's totals, as those of old releases of torch do.
    lacks_totals: bool = False
    other_gpus: dict[int, OtherGpuUse]
    tensors: TensorMemory
    #: None where the allocator's events are not known.
    peak: PeakSummary | None
    #: Without the parameters, which are large and the same on every rank.
    record: Record | None

    @property
    def on_mig(self) -> bool:
        """A MIG instance has its memory to itself, whatever else runs on the card."""
        return bool(self.device and "MIG" in (self.device.name or ""))

    @property
    def least_bytes(self) -> int:
        """What its process must hold on its GPU while it trains."""
        reserved_bytes = self.allocator.least_reserved_bytes if self.allocator else None
        return reserved_bytes or self.tensors.parameters.size_bytes or 0


def usage_of(trace: Trace, reduction: Reduction, tensors: TensorMemory) -> Usage:
    record = trace.record
    kernel_us, counts = _kernel_time_us(trace), _allocation_counts(trace)
    ordinal = _own_ordinal(trace, kernel_us or counts)
    recorded = recorded_gpu(record, ordinal)
    on_gpu = trace.has_kernels or ordinal is not None
    visible = {gpu.ordinal for gpu in record.gpus if gpu.ordinal is not None} if record else set()
    blocks = allocator_blocks(trace, ordinal if on_gpu else CPU)
    if tensors.optimizer.size_bytes is None:
        derived = derive_optimizer_state(trace, reduction, tensors.parameters.size_bytes)
        tensors = replace(tensors, optimizer=derived or tensors.optimizer)
    tensors = without_offloaded(replace(tensors, optimizer=with_master_copy(tensors.optimizer, reduction)), trace)
    timeline = MemoryTimeline(blocks, trace, reduction, tensors, on_gpu) if blocks and blocks.has_totals else None
    peak, allocator = timeline.summary() if timeline else None, _allocator(blocks, recorded)
    if peak and allocator:
        allocator = replace(allocator, peak_allocated_bytes=peak.at_peak.bytes)
    return Usage(
        host=(record and record.host) or trace.header.host,
        pid=(record and record.pid) or trace.header.pid,
        on_gpu=on_gpu,
        ordinal=ordinal,
        device=_device(trace, ordinal, recorded),
        visible_gpus=max(len(trace.header.devices), len(visible)),
        lacks_totals=bool(len(totals := trace.allocations.allocated_bytes) and (totals == NO_SIZE).all()),
        data_parallel=any(phase.kind == "data_parallel_forward" for phase in trace.phases),
        allocator=allocator,
        other_gpus={} if ordinal is None else _other_gpus(trace, ordinal, kernel_us, counts),
        tensors=tensors,
        peak=peak,
        record=record and replace(record, wrappers=(), trained=(), environment={}, first_blocks=None),
    )


def recorded_gpu(record: Record | None, ordinal: int | None) -> RecordedGpu | None:
    if record is None or ordinal is None:
        return None
    return next((gpu for gpu in record.gpus if gpu.ordinal == ordinal), None)


def _own_ordinal(trace: Trace, work: dict[int, float]) -> int | None:
    if trace.record and trace.record.model_device is not None:
        return trace.record.model_device
    if work:
        return max(work, key=work.__getitem__)
    return 0 if trace.has_kernels and len(trace.header.devices) == 1 else None


def allocator_device(trace: Trace) -> int | None:
    """Return the device whose allocator speaks for the rank. Host memory does so only for a rank without a GPU."""
    ordinal = _own_ordinal(trace, _kernel_time_us(trace) or _allocation_counts(trace))
    return CPU if ordinal is None and not trace.has_kernels else ordinal


def _kernel_time_us(trace: Trace) -> dict[int, float]:
    """Empty on ROCm, where a kernel's device is a number of the driver's and no ordinal."""
    if trace.header.rocm or not trace.has_kernels:
        return {}
    kernels = trace.compute if len(trace.compute.device) else trace.communication
    duration_us = kernels.end_us - kernels.start_us
    ordinals = set(kernels.device.tolist()) - {CPU}
    return {ordinal: float(duration_us[kernels.device == ordinal].sum()) for ordinal in sorted(ordinals)}


def _allocation_counts(trace: Trace) -> dict[int, float]:
    counts = Counter(trace.allocations.device.tolist())
    return {ordinal: counts[ordinal] for ordinal in sorted(counts) if ordinal >= 0}


def _device(trace: Trace, ordinal: int | None, recorded: RecordedGpu | None) -> Device | None:
    devices = trace.header.devices
    if ordinal is None:
        alike = len({(device.name, device.total_bytes) for device in devices}) == 1
        return devices[0] if trace.has_kernels and alike else None
    if recorded and recorded.name:
        return Device(ordinal, recorded.name, recorded.total_bytes)
    return next((device for device in devices if device.index == ordinal), None)


def _allocator(blocks: Blocks | None, recorded: RecordedGpu | None) -> Allocator | None:
    if blocks and blocks.has_totals:
        reserved = blocks.reserved_bytes[blocks.reserved_bytes > 0]
        return Allocator(
            peak_allocated_bytes=blocks.peak_bytes(),
            peak_reserved_bytes=int(reserved.max()) if len(reserved) else None,
            least_reserved_bytes=int(reserved.min()) if len(reserved) else None,
            source="measured",
        )
    if recorded is None or recorded.allocator is None:
        return None
    return Allocator(
        peak_allocated_bytes=recorded.allocator.peak_allocated_bytes,
        peak_reserved_bytes=recorded.allocator.peak_reserved_bytes or None,
        least_reserved_bytes=recorded.allocator.reserved_bytes or None,
        source="recorded",
    )


def _other_gpus(
    trace: Trace, own: int, kernel_us: dict[int, float], counts: dict[int, float]
) -> dict[int, OtherGpuUse]:
    work = kernel_us or {ordinal: count for ordinal, count in counts.items() if count >= _WORKING_ALLOCATIONS}
    most_work = max(work.values(), default=0.0)
    recorded_gpus = trace.record.gpus if trace.record else ()
    ordinals = {*kernel_us, *counts, *(gpu.ordinal for gpu in recorded_gpus if _shows_context(gpu))}
    other_gpus = {}
    for ordinal in sorted(ordinal for ordinal in ordinals if ordinal is not None and ordinal != own):
        recorded = recorded_gpu(trace.record, ordinal)
        peaks = [_allocator(blocks, recorded) for blocks in (allocator_blocks(trace, ordinal), None)]
        other_gpus[ordinal] = OtherGpuUse(
            allocated_bytes=max((peak.peak_allocated_bytes for peak in peaks if peak), default=None),
            active=ordinal in kernel_us or ordinal in counts,
            working=ordinal in work and work[ordinal] >= _WORKING_SHARE * most_work,
        )
    return other_gpus


def _shows_context(gpu: RecordedGpu) -> bool:
    return bool(gpu.has_context or (gpu.allocator and gpu.allocator.peak_reserved_bytes))
