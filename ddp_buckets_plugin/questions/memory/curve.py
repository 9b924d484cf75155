"""One rank's allocator over the window, with its steps and buckets marked."""

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.causes import StepPhase
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import CPU, PhaseKind, Sizes, Times, Trace
from ddp_buckets_plugin.rank.memory.blocks import allocator_blocks
from ddp_buckets_plugin.rank.memory.peak import MemoryTimeline, category_name
from ddp_buckets_plugin.rank.memory.usage import allocator_device
from ddp_buckets_plugin.rank.summary import RankDetail
from ddp_buckets_plugin.schema.memory import MemoryCurve, MemoryLayer, MemoryMark, PeakStep
from ddp_buckets_plugin.schema.timeline import PhaseSpan

#: About one for each pixel of a wide chart.
_TIME_SLICES = 1000
#: More could not be told apart.
_MOST_BUCKET_MARKS = 1000
#: Fewer, since each point has a value for every category.
_STEP_SLICES = 300
_PHASES: dict[PhaseKind, StepPhase] = {
    "input": "input",
    "ddp_forward": "forward",
    "data_parallel_forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
}


def memory_curve(evidence: Evidence, rank: int) -> MemoryCurve:
    """Times count from the start of the window."""
    detail = evidence.run.detail(rank)
    trace, device = detail.trace, allocator_device(detail.trace)
    if (blocks := allocator_blocks(trace, device)) is None:
        return MemoryCurve(rank=rank, unknown=Reason.NO_ALLOCATOR_EVENTS)
    notes = [Reason.CPU_TOTALS] if device == CPU else []
    if not blocks.has_totals:
        notes.append(Reason.CURVE_IS_RELATIVE)
    if not trace.complete:
        notes.append(Reason.CURVE_ENDS_EARLY)
    usage = evidence.run.ranks[rank].usage
    timeline = (
        MemoryTimeline(blocks, trace, detail.reduction, usage.tensors, usage.on_gpu) if blocks.has_totals else None
    )
    time_us, reserved = blocks.time_us, blocks.reserved_bytes
    allocated = timeline.total_bytes if timeline else blocks.allocated_bytes
    origin_us = min([float(time_us[0]), *(step.start_us for step in trace.steps[:1])])
    kept = _extremes(time_us, allocated, reserved)
    return MemoryCurve(
        rank=rank,
        time_us=tuple((time_us[kept] - origin_us).round(3).tolist()),
        allocated_bytes=tuple(allocated[kept].tolist()),
        reserved_bytes=tuple(reserved[kept].tolist()) if reserved.min() >= 0 and reserved.any() else None,
        marks=_marks(trace, detail.reduction, origin_us),
        peak_step=_peak_step(timeline, detail) if timeline else None,
        sent_noun=detail.reduction.shards.noun if detail.reduction.shards else "bucket",
        notes=tuple(notes),
    )


def _peak_step(timeline: MemoryTimeline, detail: RankDetail) -> PeakStep:
    trace, blocks = detail.trace, timeline.blocks
    peak_us = float(blocks.time_us[timeline.peak_event])
    step = next((step for step in trace.steps if step.start_us <= peak_us <= step.end_us), None)
    start_us, end_us = (step.start_us, step.end_us) if step else (float(blocks.time_us[0]), float(blocks.time_us[-1]))
    # The event before the step gives the level at its start.
    first, end = max(int(blocks.time_us.searchsorted(start_us)) - 1, 0), int(blocks.event_at(end_us))
    total_bytes = timeline.total_bytes[first:end]
    events = first + _extremes(blocks.time_us[first:end], total_bytes, total_bytes, _STEP_SLICES)
    levels = timeline.levels(np.append(events, events[-1]))
    time_us = np.append(np.maximum(blocks.time_us[events], start_us), end_us) - start_us
    inside = [phase for phase in trace.phases if start_us <= phase.start_us < end_us and phase.kind in _PHASES]
    return PeakStep(
        step=step.number if step else None,
        time_us=tuple(time_us.round(3).tolist()),
        layers=tuple(MemoryLayer(category_name(at), tuple(row.tolist())) for at, row in enumerate(levels) if row.any()),
        peak_time_us=round(peak_us - start_us, 3),
        peak_bytes=int(total_bytes.max()),
        phases=tuple(PhaseSpan(_PHASES[one.kind], one.start_us - start_us, one.end_us - start_us) for one in inside),
        marks=tuple(
            mark
            for mark in _marks(trace, detail.reduction, start_us, end_us)
            if mark.kind != "step" and 0 <= mark.time_us <= end_us - start_us
        ),
    )


def _extremes(time_us: Times, allocated: Sizes, reserved: Sizes, slices: int = _TIME_SLICES) -> NDArray[np.intp]:
    """Keep the highest, lowest and last point of each slice of time. The last is the level until the next event."""
    if len(time_us) <= 3 * slices:
        return np.arange(len(time_us))
    edges = np.searchsorted(time_us, np.linspace(time_us[0], time_us[-1], slices, endpoint=False)).tolist()
    kept = {0, int(reserved.argmax())}
    for start, end in zip(edges, [*edges[1:], len(time_us)], strict=True):
        if start < end:
            kept |= {start + int(allocated[start:end].argmax()), start + int(allocated[start:end].argmin()), end - 1}
    return np.array(sorted(kept))


def _marks(trace: Trace, reduction: Reduction, origin_us: float, end_us: float = np.inf) -> tuple[MemoryMark, ...]:
    marks = [MemoryMark(kind="step", time_us=step.start_us - origin_us, number=step.number) for step in trace.steps]
    launches = [
        MemoryMark(kind="bucket", time_us=trace.collectives[carriers[0]].launch_us - origin_us, number=position)
        for backward in reduction.passes
        for position, carriers in enumerate(backward.sent_by)
        if carriers and origin_us <= trace.collectives[carriers[0]].launch_us <= end_us
    ]
    marks += launches[:_MOST_BUCKET_MARKS]
    # A rebuild takes several broadcasts in a row.
    for collective, role, before in zip(trace.collectives, reduction.roles, (None, *reduction.roles), strict=False):
        if role == "rebuild" and before != "rebuild":
            marks.append(MemoryMark(kind="rebuild", time_us=collective.launch_us - origin_us, number=None))
    return tuple(sorted(marks, key=lambda mark: mark.time_us))
