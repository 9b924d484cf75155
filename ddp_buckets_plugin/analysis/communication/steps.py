"""Where the time of each step goes, and which steps are typical."""

from collections import defaultdict

import numpy as np

from ddp_buckets_plugin.analysis.communication.activity import RankActivity
from ddp_buckets_plugin.analysis.communication.traffic import Traffic, known
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.communication import StepTimes
from ddp_buckets_plugin.schema.report import StepInfo

#: The last step is only the profiler stopping if it trains nothing and is this much shorter than the others.
_STUB_SHARE = 0.5


def steady_steps(evidence: Evidence) -> frozenset[int]:
    """Return the numbers of the steps that are neither warm-up nor a stub on any rank."""
    numbers: set[int] = set()
    left_out: set[int] = set()
    for rank, trace in evidence.run.traces.items():
        numbers.update(step.number for step in trace.steps)
        left_out.update(trace.steps[position].number for position in evidence.reductions[rank].warmup_steps)
        if trace.complete and _ends_in_stub(trace):
            left_out.add(trace.steps[-1].number)
    return frozenset(numbers - left_out)


def typical_numbers(trace: Trace, steady: frozenset[int]) -> frozenset[int]:
    """Return the steps that a rank's typical figures rest on: the steady ones, or the rest if there are none."""
    numbers = [step.number for step in trace.steps]
    return steady.intersection(numbers) or frozenset(numbers[:-1] if _ends_in_stub(trace) else numbers)


def describe_steps(evidence: Evidence, steady: frozenset[int], timed: list[StepTimes]) -> tuple[StepInfo, ...]:
    durations_us: dict[int | None, list[float]] = defaultdict(list)
    for step in timed:
        durations_us[step.step].append(step.duration_us)
    numbers = sorted({step.number for trace in evidence.run.traces.values() for step in trace.steps})
    return tuple(StepInfo(number=n, steady=n in steady, duration_us=median_of(durations_us[n])) for n in numbers)


def measure_steps(traffic: Traffic, rank: int, trace: Trace, activity: RankActivity) -> Times:
    """Return a line for each step, with the columns that ``as_step_times`` takes."""
    matching, calls = traffic.matching, traffic.calls
    rows = np.arange(calls.rows[rank].start, calls.rows[rank].stop)
    rows = rows[~np.isnan(calls.end_us[rows])]
    steps_us = activity.step_start_us, activity.step_end_us
    compute_us = activity.compute.covered_us(*steps_us)

    def total_and_exposed_us(start_us: Times, end_us: Times) -> tuple[Times, Times]:
        spans = Intervals.union(start_us, end_us)
        return spans.covered_us(*steps_us), activity.exposed_part_us(spans, *steps_us)

    start_us, end_us = calls.start_us[rows], calls.end_us[rows]
    moving_us = np.clip(matching.transfer_start_us[rows], start_us, end_us)
    all_us, exposed_us = total_and_exposed_us(activity.communication.start_us, activity.communication.end_us)
    calls_us, exposed_calls_us = total_and_exposed_us(start_us, end_us)
    transfer_us, exposed_transfer_us = total_and_exposed_us(moving_us, end_us)

    numbers = [step.number for step in trace.steps]
    blind = set(calls.step[rows].tolist()).difference(calls.step[rows[matching.whole[rows]]].tolist())
    unknown = np.array([np.nan if number in blind else 0.0 for number in numbers])
    if not matching.whole[rows].any() and trace.collectives:
        unknown[:] = np.nan
    tail_us = np.minimum(activity.exposed_us(moving_us, end_us), traffic.link_us[rows])
    buckets = traffic.is_bucket[rows]
    last_bucket_us = dict(zip(calls.step[rows[buckets]].tolist(), tail_us[buckets].tolist(), strict=True))
    duration_us, overlapped_us = activity.step_end_us - activity.step_start_us, all_us - exposed_us
    columns = (
        duration_us,
        compute_us - overlapped_us,
        overlapped_us,
        exposed_us,
        duration_us - compute_us - exposed_us,
        transfer_us,
        calls_us - transfer_us + unknown,
        exposed_calls_us - exposed_transfer_us + unknown,
        np.array([last_bucket_us.get(number, 0.0 if last_bucket_us else np.nan) for number in numbers]),
    )
    return np.maximum(np.array(columns).T, 0.0).round(3)


def as_step_times(number: int | None, line: list[float]) -> StepTimes:
    duration, compute, overlapped, exposed, other, transfer, wait, exposed_wait, last_bucket = line
    return StepTimes(
        step=number,
        duration_us=duration,
        compute_us=compute,
        overlapped_us=overlapped,
        exposed_us=exposed,
        other_us=other,
        transfer_us=transfer,
        wait_us=known(wait),
        overlap_pct=100 * overlapped / (overlapped + exposed) if overlapped + exposed > 0 else None,
        exposed_wait_us=known(exposed_wait),
        last_bucket_exposed_us=known(last_bucket),
    )


def typical_step(lines: Times) -> StepTimes:
    """Return the median duration, divided as the middle half of the steps divide theirs. Medians would not add up.

    Where only some steps communicate, as under gradient accumulation, no step is typical, and the mean stands in.
    """
    # A step that another rank's window lacks counts its waiting as transfer, so it must not mix with the rest.
    knows_wait = ~np.isnan(lines[:, 6])
    if (knows_wait & (lines[:, 2] + lines[:, 3] > 0)).any():
        lines = lines[knows_wait]
    lines = lines[np.argsort(lines[:, 0], kind="stable")]
    median_us = (lines[len(lines) // 2, 0] + lines[(len(lines) - 1) // 2, 0]) / 2
    communicates = lines[:, 2] + lines[:, 3] > 0
    mixed = communicates.any() and not communicates.all()
    if not mixed:
        outer = (len(lines) + 1) // 4
        lines = lines[outer : len(lines) - outer]
    present = ~np.isnan(lines)
    mean = np.where(present.any(0), np.where(present, lines, 0).sum(0) / np.maximum(present.sum(0), 1), np.nan)
    return as_step_times(None, (mean if mixed or mean[0] <= 0 else mean * (median_us / mean[0])).round(3).tolist())


def _ends_in_stub(trace: Trace) -> bool:
    """Whether the last step is what remained between the last call of ``step()`` and the profiler's stop."""
    if len(trace.steps) < 2:
        return False
    last, before = trace.steps[-1], trace.steps[-2]
    if len(trace.gradients.start_us) and trace.gradients.start_us[-1] >= last.start_us:
        return False
    return len(trace.gradients.start_us) > 0 or (
        last.end_us - last.start_us < _STUB_SHARE * (before.end_us - before.start_us)
        and not (trace.collectives and trace.collectives[-1].launch_us >= last.start_us)
    )
