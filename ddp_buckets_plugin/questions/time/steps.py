"""Each rank's steps by cause, its mean step, and how fast the job goes."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.step_table import StepTable, of
from ddp_buckets_plugin.job.timing import TimedRank
from ddp_buckets_plugin.model.causes import CAUSES, Cause, Key, Place, StepPhase
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE
from ddp_buckets_plugin.model.statistics import known, median_of
from ddp_buckets_plugin.model.trace import Times
from ddp_buckets_plugin.rank.summary import RankSummary
from ddp_buckets_plugin.schema.communication import CauseTime, StepTimes
from ddp_buckets_plugin.schema.figures import StepInfo

#: A smaller share of the step is added to the largest entry of its cause, which bounds the size of a report.
_NEGLIGIBLE = 0.002


class Pace(Struct, frozen=True, kw_only=True):
    """Over the steps that typical figures rest on. See ``RunSummary``."""

    step_us: float | None = None
    mean_step_us: float | None = None
    host_step_us: float | None = None
    unprofiled_step_us: float | None = None
    samples_per_step: int | None = None
    samples_per_s: float | None = None
    elements_per_s: float | None = None
    sent_bytes_per_step: int | None = None


def steps_of(own: TimedRank) -> tuple[StepTimes, ...]:
    return tuple(_mean_step(own, [row], number) for row, number in enumerate(own.numbers))


def typical_step(own: TimedRank, numbers: list[int]) -> StepTimes | None:
    """Return the mean of these steps."""
    return _mean_step(own, own.rows_of(numbers), None) if numbers else None


def _mean_step(own: TimedRank, rows: list[int], number: int | None) -> StepTimes:
    def mean_of(values: Times) -> float | None:
        present = [value for row in rows if (value := known(values.item(row))) is not None]
        return round(statistics.fmean(present), 3) if present else None

    times_us = (own.time_us[rows].mean(axis=0) if len(rows) > 1 else own.time_us[rows[0]]).tolist()
    return StepTimes(
        step=number,
        duration_us=round(sum(times_us), 3),
        transfer_us=mean_of(own.transfer_us),
        wait_us=mean_of(own.wait_us),
        overlap_pct=mean_of(own.overlap_pct),
        causes=_causes(own.keys, times_us),
    )


def _causes(keys: Sequence[Key], times_us: Sequence[float]) -> tuple[CauseTime, ...]:
    """Return them in the order of ``CAUSES``, and within a cause the longest first."""
    least_us = _NEGLIGIBLE * sum(times_us)
    present = sorted((CAUSES.index(keys[at].cause), -us, at) for at, us in enumerate(times_us) if us > 1e-3)
    kept: dict[tuple[Cause, StepPhase | None, Place | None], float] = defaultdict(float)
    longest: dict[int, int] = {}
    for cause, _, at in present:
        first = longest.setdefault(cause, at)
        kept[keys[at if times_us[at] >= least_us else first][:3]] += times_us[at]
    return tuple(
        CauseTime(cause, phase, round(us, 3), place.label if place else None)
        for (cause, phase, place), us in kept.items()
    )


def _sample_readers(evidence: Evidence) -> list[RankSummary]:
    """Return the ranks whose batch is their replica's whole one: the first stages that run no later stage too."""
    split = evidence.split
    firsts = (own for rank, own in evidence.run.ranks.items() if split.data and split.stages.get(rank) == 0)
    return [own for own in firsts if own.complete and not own.axes.has_several_stages]


def describe_steps(evidence: Evidence) -> tuple[StepInfo, ...]:
    """A rank without a trace is taken to do as much as the others do on average."""
    run, timing = evidence.run, evidence.timing
    durations_us: dict[int, list[float]] = defaultdict(list)
    for timed in timing.ranks.values():
        for number, duration_us in zip(timed.numbers, timed.time_us.sum(axis=1).tolist(), strict=True):
            durations_us[number].append(duration_us)
    samples: dict[int, list[float]] = defaultdict(list)
    elements: dict[int, list[float]] = defaultdict(list)
    owners = _sample_readers(evidence)
    if any(own.trains for own in owners):
        for own in owners:
            for row, step in enumerate(own.steps):
                samples[step.number].append(own.work.distinct_samples[row])
                elements[step.number].append(own.work.elements[row])

    def total(amounts: list[float]) -> float | None:
        return known(statistics.fmean(amounts) * (evidence.split.data or 0)) if amounts else None

    return tuple(
        StepInfo(
            number=number,
            steady=number in timing.steady,
            duration_us=round(statistics.fmean(durations_us[number]), 3) if durations_us[number] else None,
            samples=total(samples[number]),
            elements=total(elements[number]),
        )
        for number in sorted({step.number for own in run.ranks.values() for step in own.steps})
    )


def measure_pace(evidence: Evidence, steps: Sequence[StepInfo]) -> Pace:
    run, timing = evidence.run, evidence.timing
    owners = [own for own in run.ranks.values() if own.complete]
    durations_us = [
        duration_us
        for rank, own in timing.ranks.items()
        for duration_us in own.time_us[own.rows_of(timing.typical[rank])].sum(axis=1).tolist()
    ]
    table = timing.table
    in_table = set(table.steps if table else ())
    on_host_us = [
        step.end_us - step.start_us
        for rank in timing.ranks
        for step in run.ranks[rank].steps
        if step.number in in_table and run.ranks[rank].has_step_marks
    ]

    def per_s(amounts: list[float | None]) -> float | None:
        if not (table and any(amounts)) or None in amounts:
            return None
        return sum(filter(None, amounts)) / len(amounts) / table.mean_step_us * 1e6

    typical = [step for step in steps if step.number in in_table]
    readers = _sample_readers(evidence)
    samples = [own.work.samples_per_update or 0 for own in readers]
    sent = [own.work.sent_bytes_per_update for own in owners]
    shapes = {own.work.sample_shape for own in readers}
    lengths_vary = len(shapes) > 1 or None in shapes
    return Pace(
        step_us=round(statistics.median(durations_us), 3) if durations_us else None,
        mean_step_us=round(statistics.fmean(durations_us), 3) if durations_us else None,
        host_step_us=round(statistics.fmean(on_host_us), 3) if on_host_us else None,
        unprofiled_step_us=_unprofiled_us(owners, table),
        samples_per_step=round(statistics.fmean(samples) * (evidence.split.data or 0))
        if samples and all(samples)
        else None,
        samples_per_s=per_s([step.samples for step in typical]),
        elements_per_s=per_s([step.elements for step in typical]) if lengths_vary else None,
        sent_bytes_per_step=max((size or 0 for size in sent), default=None) if None not in sent else None,
    )


def _unprofiled_us(owners: Sequence[RankSummary], table: StepTable | None) -> float | None:
    """The host times these steps. If they are shorter than a step's kernels, it was still running ahead of the GPU."""
    step_us = median_of(own.usage.record.unprofiled_step_us for own in owners if own.usage.record)
    kernels_us = table.mean_us(of("compute", "transfer")) if table and any(own.has_kernels for own in owners) else 0.0
    return step_us if step_us and step_us >= (1 - NOTABLE_SHARE) * kernels_us else None


def loader_has_workers(table: StepTable) -> bool | None:
    """Tell by the class of the iterator that the ranks wait for, if that is torch's or torchdata's."""
    name = next((key.place.name for key, _ in table.largest(of("input")) if key.place and key.place.name), "")
    return "MultiProcessing" in name if "DataLoaderIter" in name else None
