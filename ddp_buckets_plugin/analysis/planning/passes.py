"""When the gradients of the steady backward passes were ready, over all ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.replay import Layout, Passes
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.trace import Phase, Trace

#: More steps than this, the latest ones, would only make the plan slower.
_MOST_STEPS = 16

#: The step's number, and the pass's place among that step's passes.
_PassKey = tuple[int, int]


class _PassTimes(Struct, frozen=True):
    """One rank's pass on its own clock."""

    ready_us: Times
    forward_start_us: float
    start_us: float
    end_us: float
    arrived_us: float


def steady_passes(trace: Trace, reduction: Reduction) -> dict[_PassKey, BackwardPass]:
    """Return the passes that sent their buckets, or without DDP those that would: the last one of each step."""
    by_step = defaultdict(list)
    for backward in reduction.passes:
        wanted = (backward.steady and backward.buckets) or not reduction.is_ddp
        if wanted and backward.step not in reduction.warmup_steps and backward.end_gradient > backward.first_gradient:
            by_step[backward.step].append(backward)
    return {
        (trace.steps[step].number, place): backward
        for step in sorted(by_step)[-_MOST_STEPS:]
        for place, backward in enumerate(by_step[step] if reduction.is_ddp else by_step[step][-1:])
    }


def measure_passes(evidence: Evidence) -> list[Passes]:
    """Return the passes that can be replayed, grouped by the wrappers that they reduce."""
    trace, reduction = evidence.run.traces[evidence.reference_rank], evidence.reductions[evidence.reference_rank]
    passes = steady_passes(trace, reduction)
    layout = Layout.of(reduction.buckets)
    peers = [
        (other, steady_passes(other, evidence.reductions[rank]))
        for rank, other in evidence.run.traces.items()
        if reduction.is_ddp and other is not trace and other.complete and other.has_kernels == trace.has_kernels
    ]
    groups = defaultdict(list)
    for key, backward in passes.items():
        own = _times_of(trace, backward)
        if own is not None and _has_steady_order(backward, reduction, layout):
            theirs = [_times_of(other, found[key]) for other, found in peers if key in found]
            groups[_wrappers(backward)].append(_latest(own, [times for times in theirs if times is not None]))
    counts = Counter(_wrappers(backward) for backward in passes.values())
    step_count = len({step for step, _ in passes})
    return [_stacked(wrappers, counts[wrappers] / step_count, rows) for wrappers, rows in groups.items()]


def _wrappers(backward: BackwardPass) -> tuple[int, ...]:
    return tuple(sorted({bucket.wrapper for bucket in backward.buckets})) or (0,)


def _has_steady_order(backward: BackwardPass, reduction: Reduction, layout: Layout) -> bool:
    """A layout names gradients by their place in the ready order, which a dynamic graph changes from pass to pass."""
    if not reduction.is_ddp:
        places = [slot.ready for slot in reduction.parameters if slot.ready is not None]
        return backward.end_gradient - backward.first_gradient == max(places, default=-1) + 1
    expected = layout.last_gradient[layout.positions_of(_wrappers(backward))]
    return bool(len(expected)) and np.array_equal(Layout.of(backward.buckets).last_gradient, expected)


def _times_of(trace: Trace, backward: BackwardPass) -> _PassTimes | None:
    rows = slice(backward.first_gradient, backward.end_gradient)
    host_ready_us = trace.gradients.end_us[rows]
    ready_us = np.fmax.accumulate(trace.gradients.device_ready_us[rows]) if trace.has_kernels else host_ready_us
    if np.isnan(ready_us).any():
        return None
    begun = [phase for phase in trace.phases if phase.start_us <= host_ready_us[-1]]
    start_us, end_us = _last_span(begun, "backward", trace.has_kernels) or (ready_us[0], ready_us[-1])
    forward = _last_span(begun, "ddp_forward", trace.has_kernels)
    ends = [trace.collectives[position].end_us for carriers in backward.sent_by for position in carriers]
    return _PassTimes(
        ready_us=ready_us,
        forward_start_us=min(start_us, forward[0]) if forward else start_us,
        start_us=start_us,
        end_us=max(end_us, ready_us.max()),
        arrived_us=float(np.array(ends or [None], np.float64).max()),
    )


def _last_span(phases: Sequence[Phase], kind: str, on_device: bool) -> tuple[float, float] | None:
    phase = next((phase for phase in reversed(phases) if phase.kind == kind), None)
    if phase is None:
        return None
    start_us, end_us = (phase.device_start_us, phase.device_end_us) if on_device else (phase.start_us, phase.end_us)
    return None if start_us is None or end_us is None else (start_us, end_us)


def _latest(own: _PassTimes, others: Sequence[_PassTimes]) -> _PassTimes:
    """Ranks leave an all-reduce together, so the last bucket's arrival puts them on one clock."""
    ready_us, end_us = own.ready_us, own.end_us
    for other in others:
        shift_us = own.arrived_us - other.arrived_us
        if len(other.ready_us) == len(ready_us) and not np.isnan(shift_us):
            ready_us, end_us = np.maximum(ready_us, other.ready_us + shift_us), max(end_us, other.end_us + shift_us)
    return _PassTimes(ready_us, own.forward_start_us, own.start_us, end_us, own.arrived_us)


def _stacked(wrappers: tuple[int, ...], per_step: float, rows: Sequence[_PassTimes]) -> Passes:
    origin_us = np.array([row.forward_start_us for row in rows])
    gradient_count = min(len(row.ready_us) for row in rows)
    return Passes(
        wrappers=wrappers,
        per_step=per_step,
        ready_us=np.array([row.ready_us[:gradient_count] for row in rows]) - origin_us[:, None],
        start_us=np.array([row.start_us for row in rows]) - origin_us,
        end_us=np.array([row.end_us for row in rows]) - origin_us,
        arrived_us=np.array([row.arrived_us for row in rows]) - origin_us,
    )
