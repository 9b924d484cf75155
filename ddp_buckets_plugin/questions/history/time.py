"""Time over the whole job. The window's rules judge its late ranks and its stalls, through the same step table."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

import numpy as np

from ddp_buckets_plugin.job.history import JobHistory
from ddp_buckets_plugin.job.step_table import lower_quartile
from ddp_buckets_plugin.model.causes import PHASES
from ddp_buckets_plugin.model.history_format import Part, Value
from ddp_buckets_plugin.model.limits import (
    DOMINANT_SHARE,
    NOTABLE_SHARE,
    STALL_SHARE,
    STEPS_TO_RULE_OUT_CHANCE,
    TIME_SLICE_US,
    USUAL_QUANTILE,
)
from ddp_buckets_plugin.model.statistics import noise_of
from ddp_buckets_plugin.model.trace import Flags, Numbers, Times
from ddp_buckets_plugin.questions.time.delays import Delays, SteadyDelay
from ddp_buckets_plugin.rank.history import Sum
from ddp_buckets_plugin.schema.history import HISTORY_PARTS, HistoryPace, LateRank, Slowdown, Stall, StallKind

#: The history sums its steps in stretches. Neighbouring ones are alike, so noise and change are judged between longer
#: periods: up to this many, each of at least this many stretches.
_PERIODS = 8
#: A change that has cost the job less than this in all may be a passing state of the machine.
_LEAST_LOSS_US = 300_000


def mean_step_us(job: JobHistory, rows: Numbers) -> float:
    sums = job.sums[:, rows].sum(axis=(0, 1))
    return float((sums[: len(Part)].sum() + sums[Sum.SLOW_US]) / (sums[Sum.USUAL_STEPS] + sums[Sum.SLOW_STEPS]))


def usual_parts_us(job: JobHistory) -> Times:
    """Return the mean rank's usual step for each timed stretch, in the order of ``HISTORY_PARTS`` up to waiting."""
    time_us = job.time_us.mean(axis=0)
    return np.column_stack((time_us[:, : len(Part)], time_us[:, len(Part) :].sum(axis=1)))


def measure_pace(job: JobHistory) -> HistoryPace | None:
    rows = job.timed[_untouched(job)]
    if len(rows) < 2 * _PERIODS:
        return None
    sums = job.sums[:, rows].mean(axis=0)
    usual_us, steps = sums[:, : len(Part)].sum(axis=1), sums[:, Sum.USUAL_STEPS]
    periods = np.array_split(np.arange(len(rows)), _PERIODS)
    slow_steps = float(sums[:, Sum.SLOW_STEPS].sum())
    return HistoryPace(
        steps=round(float(steps.sum()) + slow_steps),
        mean_us=mean_step_us(job, rows),
        usual_us=float(usual_us.sum() / steps.sum()),
        noise_us=noise_of([float(usual_us[period].sum() / steps[period].sum()) for period in periods]),
        slow_steps=round(slow_steps),
    )


def find_stalls(job: JobHistory) -> tuple[Stall, ...]:
    return tuple(sorted(_stalls(job), key=lambda stall: -stall.cost_us)) if len(job.timed) else ()


def _stalls(job: JobHistory) -> Iterator[Stall]:
    """Judge each kind as a window would: one step with its mean stall, among enough usual steps to rule out chance."""
    steps = job.sums[:, :, [Sum.USUAL_STEPS, Sum.SLOW_STEPS]].sum(axis=(1, 2)).max()
    for kind in get_args(StallKind):
        found = [own.stalls.get(kind) for own in job.histories]
        if (most := max(filter(None, found), key=lambda one: one.excess_us.sum(), default=None)) is None:
            continue
        excess_us = np.array([one.excess_us if one else np.zeros(len(Part)) for one in found]) / most.count
        # The ranks that do not stall wait in the reduction for the one that does.
        excess_us[:, Part.REDUCTION] = excess_us.sum(axis=1).max() - excess_us.sum(axis=1)
        parts_us = np.repeat(np.median(job.parts_us, axis=1, keepdims=True), STEPS_TO_RULE_OUT_CHANCE + 1, axis=1)
        parts_us[:, 1] += excess_us  # A stall in the first step would be put down to the profiler's start.
        if delay := Delays(job.table(parts_us), job.on_gpu).stall:
            yield Stall(
                kind=kind,
                ranks=tuple(sorted(delay.ranks)),
                count=most.count,
                first_steps=tuple(most.first_steps),
                length_us=delay.excess.us,
                in_loader=delay.excess.key.cause == "input",
                cost_us=float(delay.excess.us * most.count / steps),
            )


def find_late_rank(job: JobHistory) -> LateRank | None:
    """Find the rank that is late in the most periods, and the stretches over which it is."""
    count = len(job.timed)
    if len(job.ranks) < 2 or count < _PERIODS:
        return None
    periods = np.array_split(np.arange(count), min(count // _PERIODS, _PERIODS))
    worst = [delay.ranks[0] if (delay := _steady_delay(job, period)) else None for period in periods]
    if not (counts := Counter(rank for rank in worst if rank is not None)):
        return None
    ((rank, _),) = counts.most_common(1)
    struck = np.concatenate([period for period, late in zip(periods, worst, strict=True) if late == rank])
    excess_us = job.own_us[job.ranks.index(rank)] - lower_quartile(job.own_us, axis=0)[0]
    # The delay lasts while the rank's excess is nearer to that of the struck periods than to none.
    span = _highest_run(excess_us - np.median(excess_us[struck]) / 2)
    if len(span) < _PERIODS or not (delay := _steady_delay(job, span)):
        return None
    if delay.late_us[0] * len(span) * job.span < _LEAST_LOSS_US:
        return None
    return LateRank(
        ranks=tuple(delay.ranks),
        first_step=job.first_step if span[0] == 0 else int(job.timed[span[0]]) * job.span,
        last_step=job.last_step if span[-1] == count - 1 else int(job.timed[span[-1]] + 1) * job.span - 1,
        late_us=delay.late_us[0],
        phase=PHASES[delay.phases[0]],
        in_loader=delay.excess.key.cause == "input",
        cost_us=min(delay.gain.gain_us, delay.late_us[0]),
        step_us=float(job.parts_us[:, span].sum(axis=2).mean()),
    )


def _steady_delay(job: JobHistory, at: Numbers) -> SteadyDelay | None:
    """Many stretches are averaged in groups, which keeps the table small for thousands of ranks."""
    groups = np.array_split(at, min(len(at), 2 * _PERIODS))
    parts_us = np.stack([job.parts_us[:, group].mean(axis=1) for group in groups], axis=1)
    core_wait_us = job.core_wait_us(job.timed[at])
    if (delay := Delays(job.table(parts_us, core_wait_us), job.on_gpu).steady) is None:
        return None
    # Its peers may have waited for a core just as long, but while they were waiting for it anyway.
    late_us = delay.late_us[0] - np.nan_to_num(core_wait_us[job.ranks.index(delay.ranks[0])])
    return delay if late_us >= (NOTABLE_SHARE * parts_us.sum(axis=2).mean() if job.on_gpu else TIME_SLICE_US) else None


def _highest_run(values: Times) -> Numbers:
    """Return the consecutive positions whose values have the highest sum."""
    sums = np.concatenate(([0.0], values.cumsum()))
    end = int((sums - np.minimum.accumulate(sums)).argmax())
    return np.arange(int(sums[: end + 1].argmin()), end)


def find_slowdown(job: JobHistory, late: LateRank | None) -> Slowdown | None:
    """Set the usual step at the end of the job against that at its start."""
    if not len(at := comparable_stretches(job)):
        return None
    parts_us, length = usual_parts_us(job)[at], max(len(at) // (2 * _PERIODS), _PERIODS)
    step_us, ends = parts_us.sum(axis=1), (slice(length), slice(-length, None))
    from_us, to_us = (float(np.median(step_us[end])) for end in ends)
    first, last = (job.timed[at[end]] for end in ends)

    # More input in each step, a rank that has become late and a busier machine all explain a longer step.
    growth_us = float(np.quantile(step_us[ends[1]], USUAL_QUANTILE)) - from_us
    growth_us -= from_us * max(_elements(job, last) / _elements(job, first) - 1, 0.0)
    if late and late.first_step > first[-1] * job.span and late.last_step >= last[0] * job.span:
        growth_us -= late.cost_us
    # While one rank waits for a core, all may wait for it. So take every rank's added waiting off the growth, but keep
    # what each rank's own work grew beyond its own waiting.
    waited_us = np.nan_to_num(job.core_wait_us(last) - job.core_wait_us(first))
    before_us, after_us = (np.median(job.own_us[:, at[end]], axis=1) for end in ends)
    growth_us = min(growth_us, max(growth_us - waited_us.sum(), (after_us - before_us - waited_us).min()))
    least_us = DOMINANT_SHARE * from_us if job.on_gpu else max(STALL_SHARE * from_us, TIME_SLICE_US)
    if growth_us < least_us or (step_us - from_us).sum() * job.span < _LEAST_LOSS_US:
        return None
    # Extend the line through the points at a tenth and a fifth of the growth back to where the growth was 0.
    tenth, fifth = (_highest_run(step_us - from_us - share * (to_us - from_us))[0] for share in (0.1, 0.2))
    began = max(min(2 * tenth - fifth, tenth), 0)
    by_part_us = np.median(parts_us[ends[1]], axis=0) - np.median(parts_us[ends[0]], axis=0)
    return Slowdown(
        first_step=int(job.timed[at[began]]) * job.span,
        from_us=from_us,
        to_us=to_us,
        part=list(HISTORY_PARTS)[int(by_part_us.argmax())],
    )


def comparable_stretches(job: JobHistory) -> Numbers:
    """Return the positions in ``job.timed`` that can be compared, or none if they are too few to show a change.

    These are the stretches that profiling did not slow or, if there are more of them, those that it did. Before CUDA
    12.6, CUPTI stays attached after the first window, and slows all later steps alike.
    """
    is_untouched = _untouched(job)
    at = max(np.flatnonzero(is_untouched), np.flatnonzero(~is_untouched), key=len)
    return at if len(at) >= 3 * _PERIODS else at[:0]


def _untouched(job: JobHistory) -> Flags:
    return np.asarray(job.sums[:, job.timed, Sum.SLOWED_STEPS].sum(axis=0) == 0)


def _elements(job: JobHistory, rows: Numbers) -> float:
    """Return the elements of a step's input around these stretches, or 1 where they were not counted."""
    steps = np.arange(rows[0], rows[-1] + 1) * job.span
    counts = [np.interp(steps, own.steps, own.values).mean() for own in job.series(Value.ELEMENTS).values()]
    return float(np.mean(counts or [1.0])) or 1.0
