"""One rank's allocator over the window, with its steps and buckets marked."""

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.memory.blocks import allocator_blocks
from ddp_buckets_plugin.analysis.memory.usage import CPU_TOTALS, allocator_device
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import CPU, Sizes, Times, Trace
from ddp_buckets_plugin.schema.memory import MemoryCurve, MemoryMark

#: About one for each pixel of a wide chart.
_TIME_SLICES = 1000
#: More could not be told apart.
_MOST_BUCKET_MARKS = 1000


def memory_curve(evidence: Evidence, rank: int) -> MemoryCurve:
    """Times count from the start of the window."""
    detail = evidence.run.detail(rank)
    trace, device = detail.trace, allocator_device(detail.trace)
    if (blocks := allocator_blocks(trace, device)) is None:
        reason = "The trace has no allocator events for this rank's device. Profile with `profile_memory=True`."
        return MemoryCurve(rank=rank, unknown=reason)
    notes = [CPU_TOTALS] if device == CPU else []
    if not blocks.has_totals:
        notes.append("This trace has no totals, so the curve shows the bytes above the window's lowest point.")
    if not trace.complete:
        notes.append("The trace is cut short, so the curve may end early.")
    time_us, allocated, reserved = blocks.time_us, blocks.allocated_bytes, blocks.reserved_bytes
    origin_us = min([float(time_us[0]), *(step.start_us for step in trace.steps[:1])])
    kept = _extremes(time_us, allocated, reserved)
    return MemoryCurve(
        rank=rank,
        time_us=tuple((time_us[kept] - origin_us).round(3).tolist()),
        allocated_bytes=tuple(allocated[kept].tolist()),
        reserved_bytes=tuple(reserved[kept].tolist()) if reserved.min() >= 0 and reserved.any() else None,
        marks=_marks(trace, detail.reduction, origin_us),
        notes=tuple(notes),
    )


def _extremes(time_us: Times, allocated: Sizes, reserved: Sizes) -> NDArray[np.intp]:
    """Keep the highest, lowest and last point of each slice of time. The last is the level until the next event."""
    if len(time_us) <= 3 * _TIME_SLICES:
        return np.arange(len(time_us))
    edges = np.searchsorted(time_us, np.linspace(time_us[0], time_us[-1], _TIME_SLICES, endpoint=False)).tolist()
    kept = {0, int(reserved.argmax())}
    for start, end in zip(edges, [*edges[1:], len(time_us)], strict=True):
        if start < end:
            kept |= {start + int(allocated[start:end].argmax()), start + int(allocated[start:end].argmin()), end - 1}
    return np.array(sorted(kept))


def _marks(trace: Trace, reduction: Reduction, origin_us: float) -> tuple[MemoryMark, ...]:
    marks = [MemoryMark(kind="step", time_us=step.start_us - origin_us, number=step.number) for step in trace.steps]
    launches = [
        MemoryMark(kind="bucket", time_us=trace.collectives[carriers[0]].launch_us - origin_us, number=position)
        for backward in reduction.passes
        for position, carriers in enumerate(backward.sent_by)
        if carriers
    ]
    marks += launches[:_MOST_BUCKET_MARKS]
    # A rebuild takes several broadcasts in a row.
    for collective, role, before in zip(trace.collectives, reduction.roles, (None, *reduction.roles), strict=False):
        if role == "rebuild" and before != "rebuild":
            marks.append(MemoryMark(kind="rebuild", time_us=collective.launch_us - origin_us, number=None))
    return tuple(sorted(marks, key=lambda mark: mark.time_us))
