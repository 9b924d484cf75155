"""The typical step of two runs, each difference set against the noise of the steady steps."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.comparison.change import metric_change, unjudged
from ddp_buckets_plugin.analysis.comparison.noise import LEAST_NOISE, noise_between
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.schema.communication import StepTimes
from ddp_buckets_plugin.schema.comparison import MetricChange
from ddp_buckets_plugin.schema.report import RunReport


class _Series(NamedTuple):
    #: The figure that the run's own report shows; None without a steady step.
    typical: float | None
    #: For each steady step, the median over ranks.
    steps: list[float]


def step_change(base: RunReport, run: RunReport) -> MetricChange:
    return _timed("step_time", "Step time", _durations(base), _durations(run))


def sample_change(base: RunReport, run: RunReport) -> MetricChange:
    return _timed("sample_time", "Time per sample", _per_sample(base), _per_sample(run))


def part_changes(base: RunReport, run: RunReport) -> list[MetricChange]:
    # A part that doubles from next to nothing is no news.
    least_noise = LEAST_NOISE * (_durations(base).typical or 0.0)
    parts: tuple[tuple[str, str, Callable[[RunReport], _Series]], ...] = (
        ("compute", "Compute", lambda report: _series(report, lambda step: step.compute_us + step.overlapped_us)),
        ("exposed", "Exposed communication", _exposed),
        ("wait", "Waiting for other ranks", lambda report: _series(report, lambda step: step.wait_us)),
    )
    before, after = (_series(report, lambda step: step.overlap_pct) for report in (base, run))
    noise = noise_between(before.steps, after.steps)
    return [
        *(_timed(id, label, series(base), series(run), least_noise) for id, label, series in parts),
        # More overlap is not always better: a slower backward pass hides more.
        unjudged(metric_change("overlap", "Overlap", "pct", before.typical, after.typical, noise)),
    ]


def steady_steps_us(report: RunReport) -> list[float]:
    return _durations(report).steps


def _timed(id: str, label: str, base: _Series, run: _Series, least_noise: float = 0.0) -> MetricChange:
    noise = noise_between(base.steps, run.steps)
    metric = metric_change(
        id, label, "us", base.typical, run.typical, None if noise is None else max(noise, least_noise)
    )
    if not metric.change or noise is not None:
        return metric
    return replace(unjudged(metric), note="One steady step does not show the noise.")


def _series(report: RunReport, part: Callable[[StepTimes], float | None]) -> _Series:
    by_step: dict[int | None, list[float | None]] = defaultdict(list)
    for rank in report.ranks:
        for step in rank.steps:
            by_step[step.step].append(part(step))
    medians = (median_of(by_step[step.number]) for step in report.steps if step.steady)
    steps = [median for median in medians if median is not None]
    typical = median_of(part(rank.typical_step) for rank in report.ranks if rank.typical_step)
    return _Series(typical if steps else None, steps)


def _durations(report: RunReport) -> _Series:
    return _series(report, lambda step: step.duration_us)


def _exposed(report: RunReport) -> _Series:
    series = _series(report, lambda step: step.exposed_us)
    return series._replace(typical=report.communication.exposed_us) if series.steps else series


def _per_sample(report: RunReport) -> _Series:
    sizes = [rank.batch_size for rank in report.ranks if rank.batch_size]
    if not sizes:
        return _Series(None, [])
    global_batch = sum(sizes) / len(sizes) * (report.world_size or 1)
    return _series(report, lambda step: step.duration_us / global_batch)
