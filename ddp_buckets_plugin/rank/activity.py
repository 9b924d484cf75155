"""When one rank computed and communicated, and how its steps divide into phases, on its device's clock.

A delay often lies between the profiler's annotations, so each phase lasts until the next begins: the loss counts as
forward, and whatever follows the optimizer until the step ends counts as optimizer. Where steps end with the update, as
the launcher's do, that work opens the next step, and lasts until the DataLoader is asked for a batch or, in a job
without one, for as long as it works on the weights.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from ddp_buckets_plugin.model.causes import BACKWARD, FORWARD, INPUT, OPTIMIZER, PHASES
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import NO_INDEX, Activity, Flags, Indices, Numbers, Step, Times, Trace

_LEFT_OVER = len(PHASES)
_BEGINS = {
    "input": INPUT,
    "ddp_forward": FORWARD,
    "data_parallel_forward": FORWARD,
    "backward": BACKWARD,
    "optimizer": OPTIMIZER,
}


class RankActivity(Struct, frozen=True, kw_only=True):
    compute: Intervals
    communication: Intervals
    #: One for each of ``Trace.steps``.
    step_start_us: Times
    step_end_us: Times


class Stretches(Struct, frozen=True, kw_only=True):
    """On the device's clock."""

    #: Into ``PHASES``.
    phase: Numbers
    #: See ``Key``.
    is_left_over: Flags
    step: Numbers
    start_us: Times
    end_us: Times


def rank_activity(trace: Trace) -> RankActivity:
    edges_us = np.array([(step.start_us, step.end_us) for step in trace.steps], np.float64).reshape(-1, 2)
    edges_us = on_device(trace, edges_us, trace.compute, trace.communication)
    return RankActivity(
        compute=Intervals.union(trace.compute.start_us, trace.compute.end_us),
        communication=Intervals.union(trace.communication.start_us, trace.communication.end_us),
        step_start_us=edges_us[:, 0],
        step_end_us=edges_us[:, 1],
    )


def on_device(trace: Trace, host_us: ArrayLike, *work: Activity) -> Times:
    """Return when the GPU reached each point of the program: once the work launched before that point was done."""
    times_us = np.asarray(host_us, np.float64)
    if not trace.has_kernels:
        return times_us
    for kernels in work:
        launch_us = np.where(np.isnan(kernels.launch_us), -np.inf, kernels.launch_us)
        order = launch_us.argsort(kind="stable")
        done_us = np.concatenate(([-np.inf], np.maximum.accumulate(kernels.end_us[order])))
        times_us = np.maximum(times_us, done_us[launch_us[order].searchsorted(host_us)])
    return times_us


def unshared_start_us(start_us: Times, end_us: Times) -> Times:
    """Cut each call's span down to the time after all earlier ones ended, so that no moment counts twice."""
    order = start_us.argsort(kind="stable")
    earlier_end_us = np.empty_like(end_us)
    earlier_end_us[order] = np.fmax.accumulate(np.concatenate(([-np.inf], end_us[order])))[:-1]
    return np.minimum(np.maximum(start_us, earlier_end_us), end_us)


def trains(trace: Trace) -> bool:
    return any(phase.kind == "backward" for phase in trace.phases)


def divide_into_phases(trace: Trace, activity: RankActivity) -> Stretches:
    marks = _marks(trace)
    host_us = np.array([time_us for time_us, _ in marks], np.float64)
    step = step_numbers_at(trace.steps, host_us)
    inside = step >= 0
    host_us, step = host_us[inside], step[inside]
    position = np.searchsorted([one.start_us for one in trace.steps], host_us, side="right") - 1
    first_us, last_us = activity.step_start_us[position], activity.step_end_us[position]
    start_us = np.clip(on_device(trace, host_us, trace.compute), first_us, last_us)
    phase = np.array([phase for _, phase in marks], np.int64)[inside]
    return Stretches(
        phase=np.where(phase == _LEFT_OVER, OPTIMIZER, phase),
        is_left_over=phase == _LEFT_OVER,
        step=step,
        start_us=start_us,
        end_us=np.minimum(np.append(start_us[1:], np.inf)[: len(step)], last_us),
    )


def phases_at(trace: Trace, host_us: Times) -> Indices:
    marks = _marks(trace)
    found = np.searchsorted([time_us for time_us, _ in marks], host_us, side="right")
    return np.array([INPUT, *(INPUT if phase == _LEFT_OVER else phase for _, phase in marks)], np.int32)[found]


def _marks(trace: Trace) -> list[tuple[float, int]]:
    """Return the host times at which a phase begins."""
    phases = [phase for phase in trace.phases if phase.kind in _BEGINS]
    has_forward = any(_BEGINS[phase.kind] == FORWARD for phase in phases)
    has_input = any(phase.kind == "input" for phase in phases)

    def leading_to(kind: str | None) -> int:
        """What leads straight to a backward pass is a forward pass without a label, and any loading before it."""
        return INPUT if kind != "backward" and (has_forward or has_input) else FORWARD

    updates = any(phase.kind == "optimizer" for phase in phases)
    kinds, starts_us = [*(phase.kind for phase in phases), None], [phase.start_us for phase in phases]
    marks, follow_ups_us = [], [*trace.follow_ups_us, np.inf]
    for step in trace.steps:
        opening = bisect_left(starts_us, step.start_us)
        follow_up_us = follow_ups_us[bisect_left(follow_ups_us, step.start_us)]
        if kinds[opening] == "input" and updates:
            marks.append((step.start_us, _LEFT_OVER))
        elif kinds[opening] and follow_up_us < starts_us[opening]:
            marks += [(step.start_us, _LEFT_OVER), (follow_up_us, leading_to(kinds[opening]))]
        else:
            marks.append((step.start_us, leading_to(kinds[opening])))
    backward_end_us, step_ends_us = -np.inf, [*(step.end_us for step in trace.steps), np.inf]
    for phase, following in zip_longest(phases, phases[1:]):
        # A checkpoint runs its forward again inside the backward pass.
        if phase.start_us >= backward_end_us:
            marks.append((phase.start_us, _BEGINS[phase.kind]))
        if phase.kind == "input" and not has_forward:
            marks.append((phase.end_us, FORWARD))
        if phase.kind == "backward" and phase.end_us > backward_end_us:
            backward_end_us = phase.end_us
            # What follows a step's last pass lies after its collectives, with or without an optimizer.
            step_end_us = step_ends_us[bisect_left(step_ends_us, phase.end_us)]
            accumulates = following and following.kind != "optimizer" and following.start_us < step_end_us
            marks.append((phase.end_us, leading_to(following.kind) if accumulates else OPTIMIZER))
    return sorted(marks, key=lambda mark: mark[0])


def step_numbers_at(steps: Sequence[Step], times_us: Times) -> Numbers:
    """Return the step that each host time falls in. The gap between two steps counts for the earlier one."""
    if not steps:
        return np.full(len(times_us), NO_INDEX, np.int64)
    edges_us = [*(step.start_us for step in steps), steps[-1].end_us]
    numbers = np.array([NO_INDEX, *(step.number for step in steps), NO_INDEX], np.int64)
    return numbers[np.searchsorted(edges_us, times_us, side="right")]
