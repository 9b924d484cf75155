"""What each rank, or each device under ``nn.DataParallel``, spends on its batch in time and in memory."""

import math

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.analysis.planning.kernels import launching_span
from ddp_buckets_plugin.model.columns import NO_INDEX, Times
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.report import RankReport, RunReport

#: The rest of a card is left for fragmentation, and for what the allocator does not see.
USABLE_SHARE = 0.9


class Worker(Struct, frozen=True, kw_only=True):
    #: The rank, or under ``nn.DataParallel`` the device.
    number: int
    batch_size: int | None
    device: str | None
    capacity_bytes: int | None
    max_batch_size: int | None
    #: Forward and backward passes without waiting, by the number of each steady step that has them.
    compute_us: dict[int, float]


def rank_workers(evidence: Evidence, report: RunReport) -> list[Worker]:
    steady = {step.number for step in report.steps if step.steady}
    return [
        Worker(
            number=rank.rank,
            batch_size=rank.batch_size or None,
            device=rank.device_name,
            capacity_bytes=rank.memory.capacity_bytes,
            max_batch_size=_rank_max_batch(rank),
            compute_us=_rank_compute_us(evidence.run.traces[rank.rank], evidence.reductions[rank.rank], steady),
        )
        for rank in report.ranks
    ]


def device_workers(trace: Trace, report: RunReport) -> list[Worker]:
    steady = {step.number for step in report.steps if step.steady}
    spans = _batch_spans(trace)
    if not (trace.complete and trace.has_kernels and len(spans.start_us)):
        return []
    numbers = np.unique(trace.compute.device[launching_span(trace.compute, spans) != NO_INDEX]).tolist()
    # ROCm's kernels and its allocator number the devices differently.
    cards = {} if trace.header.rocm else {device.index: device for device in trace.header.devices}
    workers = []
    for number, batch_size in zip(numbers, _chunks(trace.batch_size, len(numbers)), strict=True):
        card = cards.get(number)
        capacity_bytes = card.total_bytes if card else None
        workers.append(
            Worker(
                number=number,
                batch_size=batch_size,
                device=card.name if card else None,
                capacity_bytes=capacity_bytes,
                max_batch_size=_device_max_batch(trace, number, batch_size, capacity_bytes),
                compute_us=_by_step(trace, spans, _kernel_time_us(trace, spans, number), steady),
            )
        )
    return workers


def _chunks(batch_size: int | None, count: int) -> list[int | None]:
    """``nn.DataParallel`` cuts a batch with ``torch.chunk``, which leaves the last device the remainder."""
    size = math.ceil(batch_size / count) if batch_size and count else 0
    rest = (batch_size or 0) - size * (count - 1)
    return [*[size] * (count - 1), rest] if size and rest > 0 else [None] * count


def _batch_spans(trace: Trace) -> Intervals:
    """From each forward pass to the end of its backward pass. Input and the optimizer stay outside."""
    spans, start_us = [], None
    for phase in trace.phases:
        if phase.kind in ("ddp_forward", "data_parallel_forward") and start_us is None:
            start_us = phase.start_us
        elif phase.kind == "backward":
            spans.append((phase.start_us if start_us is None else start_us, phase.end_us))
            start_us = None
        elif phase.kind in ("input", "optimizer"):
            start_us = None
    return Intervals.of(spans)


def _rank_compute_us(trace: Trace, reduction: Reduction, steady: set[int]) -> dict[int, float]:
    spans = _batch_spans(trace)
    if not trace.complete or not len(spans.start_us):
        return {}
    if trace.has_kernels:
        return _by_step(trace, spans, _kernel_time_us(trace, spans), steady)
    # Buckets travel in the background, but the host sits out every other collective.
    waits = Intervals.of(
        (collective.launch_us, collective.end_us)
        for collective, role in zip(trace.collectives, reduction.roles, strict=True)
        if role not in ("bucket", "used_parameter_map") and collective.end_us is not None
    )
    lengths_us = spans.end_us - spans.start_us - waits.covered_us(spans.start_us, spans.end_us)
    return _by_step(trace, spans, lengths_us, steady)


def _kernel_time_us(trace: Trace, spans: Intervals, device: int | None = None) -> Times:
    kernels = trace.compute
    span = launching_span(kernels, spans)
    chosen = (span != NO_INDEX) & (True if device is None else kernels.device == device)
    durations_us = (kernels.end_us - kernels.start_us)[chosen]
    return np.asarray(np.bincount(span[chosen], durations_us, len(spans.start_us)), np.float64)


def _by_step(trace: Trace, spans: Intervals, lengths_us: Times, steady: set[int]) -> dict[int, float]:
    totals_us = np.concatenate(([0.0], np.cumsum(lengths_us)))
    times_us = {}
    for step in trace.steps:
        first, end = np.searchsorted(spans.start_us, (step.start_us, step.end_us))
        if step.number in steady and totals_us[end] > totals_us[first]:
            times_us[step.number] = float(totals_us[end] - totals_us[first])
    return times_us


def _rank_max_batch(rank: RankReport) -> int | None:
    parts = rank.memory.parts
    growing_bytes = sum(part.bytes for part in parts if part.category == "activations")
    fixed_bytes = sum(part.bytes for part in parts if part.category not in ("activations", "cache"))
    return _max_batch(rank.batch_size, rank.memory.capacity_bytes, fixed_bytes, growing_bytes)


def _device_max_batch(trace: Trace, device: int, batch_size: int | None, capacity_bytes: int | None) -> int | None:
    held = trace.allocations.allocated_bytes[trace.allocations.device == device]
    held = held[held >= 0]
    return _max_batch(batch_size, capacity_bytes, int(held.min()), int(np.ptp(held))) if len(held) else None


def _max_batch(batch_size: int | None, capacity_bytes: int | None, fixed_bytes: int, growing_bytes: int) -> int | None:
    if not batch_size or not capacity_bytes or growing_bytes <= 0:
        return None
    fitting = math.floor((USABLE_SHARE * capacity_bytes - fixed_bytes) / growing_bytes * batch_size)
    # The batch that ran did fit, however tightly.
    return max(batch_size, fitting)
