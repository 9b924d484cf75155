"""The passes of one rank as the planner needs them: when gradients were ready, and how long a batch computes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.trace import NO_INDEX, Activity, Phase, Times, Trace

#: More steps than this, the latest ones, would only make the plan slower.
_MOST_STEPS = 16
#: The step's number, and the pass's place among that step's passes.
PassKey = tuple[int, int]


class PassTimes(Struct, frozen=True):
    """One rank's pass on its own clock."""

    ready_us: Times
    forward_start_us: float
    start_us: float
    end_us: float
    arrived_us: float


def steady_passes(trace: Trace, reduction: Reduction) -> dict[PassKey, BackwardPass]:
    """Return the passes that sent their buckets, or without DDP those that would: the last one of each step."""
    by_step = defaultdict(list)
    for backward in reduction.passes:
        wanted = (backward.steady and backward.buckets) or not reduction.has_reducer
        wanted = wanted and trace.steps[backward.step].number not in trace.untimed_steps
        if wanted and backward.step not in reduction.warmup_steps and backward.end_gradient > backward.first_gradient:
            by_step[backward.step].append(backward)
    return {
        (trace.steps[step].number, place): backward
        for step in sorted(by_step)[-_MOST_STEPS:]
        for place, backward in enumerate(by_step[step] if reduction.has_reducer else by_step[step][-1:])
    }


def pass_times(trace: Trace, backward: BackwardPass) -> PassTimes | None:
    rows = slice(backward.first_gradient, backward.end_gradient)
    host_ready_us = trace.gradients.end_us[rows]
    ready_us = np.fmax.accumulate(trace.gradients.device_ready_us[rows]) if trace.has_kernels else host_ready_us
    if np.isnan(ready_us).any():
        return None
    begun = [phase for phase in trace.phases if phase.start_us <= host_ready_us[-1]]
    start_us, end_us = _last_span(begun, "backward", trace.has_kernels) or (ready_us[0], ready_us[-1])
    forward = _last_span(begun, "ddp_forward", trace.has_kernels)
    ends = [trace.collectives[position].end_us for carriers in backward.sent_by for position in carriers]
    return PassTimes(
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


def launching_span(kernels: Activity, spans: Intervals) -> NDArray[np.intp]:
    """Return each kernel's position in ``spans``, which is not empty, or ``NO_INDEX``."""
    span = spans.start_us.searchsorted(kernels.launch_us, side="right") - 1
    return np.where((span >= 0) & (kernels.launch_us <= spans.end_us[span]), span, NO_INDEX)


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


def _kernel_time_us(trace: Trace, spans: Intervals, device: int) -> Times:
    kernels = trace.compute
    span = launching_span(kernels, spans)
    chosen = (span != NO_INDEX) & (kernels.device == device)
    durations_us = (kernels.end_us - kernels.start_us)[chosen]
    return np.asarray(np.bincount(span[chosen], durations_us, len(spans.start_us)), np.float64)


def _by_step(trace: Trace, spans: Intervals, lengths_us: Times) -> dict[int, float]:
    totals_us = np.concatenate(([0.0], np.cumsum(lengths_us)))
    times_us = {}
    for step in trace.steps:
        first, end = spans.start_us.searchsorted((step.start_us, step.end_us))
        if totals_us[end] > totals_us[first] and step.number not in trace.untimed_steps:
            times_us[step.number] = float(totals_us[end] - totals_us[first])
    return times_us


def device_compute_us(trace: Trace) -> dict[int, dict[int, float]]:
    """Return the kernel time of the passes by device and step number, for a process that drives several GPUs."""
    spans = _batch_spans(trace)
    if not (trace.complete and trace.has_kernels and len(spans.start_us)):
        return {}
    devices = np.unique(trace.compute.device[launching_span(trace.compute, spans) != NO_INDEX]).tolist()
    return {device: _by_step(trace, spans, _kernel_time_us(trace, spans, device)) for device in devices}
