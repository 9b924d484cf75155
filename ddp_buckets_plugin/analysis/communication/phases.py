"""Divide all of a rank's time into input, forward, backward and optimizer.

A delay often lies between the profiler's annotations, so each phase lasts until the next begins: the loss counts as
forward, and whatever follows the optimizer until the step ends counts as optimizer.
"""

from itertools import zip_longest
from typing import get_args

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.activity import RankActivity, on_device
from ddp_buckets_plugin.analysis.communication.calls import Flags, Numbers, step_numbers_at
from ddp_buckets_plugin.analysis.communication.traffic import Traffic
from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.communication import StepPhase

PHASES: tuple[StepPhase, ...] = get_args(StepPhase)
INPUT, FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))

_BEGINS = {
    "input": INPUT,
    "ddp_forward": FORWARD,
    "data_parallel_forward": FORWARD,
    "backward": BACKWARD,
    "optimizer": OPTIMIZER,
}


class Stretches(Struct, frozen=True, kw_only=True):
    """On the device's clock."""

    #: Into ``PHASES``.
    phase: Numbers
    step: Numbers
    start_us: Times
    end_us: Times


def trains(trace: Trace) -> bool:
    return any(phase.kind == "backward" for phase in trace.phases)


def divide_into_phases(trace: Trace, activity: RankActivity) -> Stretches:
    marks = _marks(trace)
    host_us = np.array([time_us for time_us, _ in marks], np.float64)
    step = step_numbers_at(trace, host_us)
    inside = step >= 0
    host_us, step = host_us[inside], step[inside]
    position = np.searchsorted([one.start_us for one in trace.steps], host_us, side="right") - 1
    first_us, last_us = activity.step_start_us[position], activity.step_end_us[position]
    start_us = np.clip(on_device(trace, host_us, trace.compute), first_us, last_us)
    return Stretches(
        phase=np.array([phase for _, phase in marks], np.int64)[inside],
        step=step,
        start_us=start_us,
        end_us=np.minimum(np.append(start_us[1:], np.inf)[: len(step)], last_us),
    )


def own_time_us(traffic: Traffic, rank: int, trace: Trace, activity: RankActivity) -> dict[int, Times]:
    """Return by step number the time in each of ``PHASES``, without the time that the rank was held by collectives."""
    stretches = divide_into_phases(trace, activity)
    start_us, end_us = stretches.start_us, stretches.end_us
    calls, rows = traffic.calls, traffic.calls.rows[rank]
    timed = ~np.isnan(calls.end_us[rows])

    def held_us(which: Flags) -> Times:
        spans = Intervals.union(calls.start_us[rows][which], calls.end_us[rows][which])
        # On the CPU an operator may itself be blocked in the collective, so it does not hide it.
        return (
            activity.exposed_part_us(spans, start_us, end_us)
            if trace.has_kernels
            else spans.covered_us(start_us, end_us)
        )

    # Buckets travel beside the backward pass and hold a rank only after it.
    not_bucket = ~traffic.is_bucket[rows]
    own_us = end_us - start_us - np.where(stretches.phase == BACKWARD, held_us(timed & not_bucket), held_us(timed))
    numbers, line = np.unique(stretches.step, return_inverse=True)
    table_us = np.zeros((len(numbers), len(PHASES)))
    np.add.at(table_us, (line, stretches.phase), own_us)
    return dict(zip(numbers.tolist(), table_us, strict=True))


def _marks(trace: Trace) -> list[tuple[float, int]]:
    """Return the host times at which a phase begins."""
    phases = [phase for phase in trace.phases if phase.kind in _BEGINS]
    has_forward = any(_BEGINS[phase.kind] == FORWARD for phase in phases)
    has_input = any(phase.kind == "input" for phase in phases)
    marks = [(step.start_us, INPUT if has_forward or has_input else FORWARD) for step in trace.steps]
    backward_end_us = -np.inf
    for phase, following in zip_longest(phases, phases[1:]):
        # A checkpoint runs its forward again inside the backward pass.
        if phase.start_us >= backward_end_us:
            marks.append((phase.start_us, _BEGINS[phase.kind]))
        if phase.kind == "input" and not has_forward:
            marks.append((phase.end_us, FORWARD))
        if phase.kind == "backward" and phase.end_us > backward_end_us:
            backward_end_us = phase.end_us
            accumulates = following is not None and following.kind != "optimizer"
            marks.append((phase.end_us, INPUT if accumulates else OPTIMIZER))
    return sorted(marks, key=lambda mark: mark[0])
