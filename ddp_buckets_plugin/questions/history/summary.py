"""The history as the report has it: its curves, and what changed in it."""

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.history import JobHistory
from ddp_buckets_plugin.model.history_format import Value
from ddp_buckets_plugin.model.trace import Amounts
from ddp_buckets_plugin.questions.history import replicas
from ddp_buckets_plugin.questions.history.memory import find_host_growth
from ddp_buckets_plugin.questions.history.time import (
    comparable_stretches,
    find_late_rank,
    find_slowdown,
    find_stalls,
    mean_step_us,
    measure_pace,
    usual_parts_us,
)
from ddp_buckets_plugin.rank.history import Sum
from ddp_buckets_plugin.schema.history import History, HistoryPoint, Range


def summarise_history(job: JobHistory, evidence: Evidence) -> History:
    # The stages of a pipeline do different work.
    late = find_late_rank(job) if evidence.split.pipeline == 1 or not evidence.run.ranks else None
    return History(
        started_s=min(process.started_s for process in job.processes),
        first_step=job.first_step,
        last_step=job.last_step,
        rank_count=len(job.ranks),
        on_gpu=job.on_gpu,
        stretch_steps=job.span,
        points=_points(job),
        mean_step_us=mean_step_us(job, np.arange(job.sums.shape[1])) if len(job.timed) else None,
        pace=measure_pace(job),
        is_short=not len(comparable_stretches(job)),
        allocator_retries=int(np.fmax.reduce(job.levels(Value.RETRIES)[:, :, 2], axis=None, initial=0)),
        stalls=find_stalls(job),
        late_rank=late,
        slowdown=find_slowdown(job, late),
        host_growth=find_host_growth(job),
        unsynced_buffers=replicas.find_unsynced_buffers(job),
        broadcasts_buffers=any(process.broadcasts_buffers for process in job.processes),
        same_data=replicas.find_same_data(job, evidence),
        repeated_epoch=replicas.find_repeated_epoch(job),
        local_clipping=replicas.find_local_clipping(job, evidence),
    )


def _points(job: JobHistory) -> tuple[HistoryPoint, ...]:
    allocated, peaks, host = (
        _ranges(job.levels(kind)[:, :, ::2]) for kind in (Value.ALLOCATED, Value.PEAK, Value.HOST)
    )
    rates = _ranges(_learning_rates(job))
    points = [
        HistoryPoint(
            step=row * job.span,
            allocated_bytes=allocated[row],
            peak_bytes=round(peak.high) if (peak := peaks[row]) else None,
            host_bytes=host[row],
            learning_rate=rates[row],
        )
        for row in range(job.sums.shape[1])
    ]
    usual_us, own_us = usual_parts_us(job), job.own_us
    has_steps = (job.sums[:, :, [Sum.USUAL_STEPS, Sum.SLOW_STEPS]].sum(axis=2) > 0).all(axis=0)
    for row in np.flatnonzero(has_steps & bool(len(job.timed))):
        # A stretch that has only slow steps is set against the next one with a usual step.
        at = min(int(job.timed.searchsorted(row)), len(job.timed) - 1)
        stall_us = max(mean_step_us(job, np.array([row])) - usual_us[at].sum(), 0.0)
        points[row] = replace(
            points[row],
            parts_us=tuple(np.round([*usual_us[at], stall_us], 1).tolist()),
            own_us=Range(round(float(own_us[:, at].min()), 1), round(float(own_us[:, at].max()), 1)),
            slowest_rank=job.ranks[int(own_us[:, at].argmax())],
        )
    return tuple(points[job.first_step // job.span :])


def _learning_rates(job: JobHistory) -> Amounts:
    """Return each rank's rate as each stretch ended. It holds until the next that was noted."""
    rates = np.full((len(job.ranks), job.sums.shape[1], 1), np.nan, np.float32)
    for at, own in enumerate(job.histories):
        if noted := own.series.get(Value.RATES):
            rows = np.arange(noted.steps[0] // job.span, own.last_step // job.span + 1)
            latest = (noted.steps // job.span).searchsorted(rows, "right") - 1
            rates[at, rows, 0] = noted.values.astype(np.uint32).view(np.float32)[latest]
    return np.where(np.isfinite(rates), rates, np.float32(np.nan)).astype(np.float64)


def _ranges(values: Amounts) -> list[Range | None]:
    """``values`` are by rank and stretch, with any number for each."""
    lows, highs = np.fmin.reduce(values, axis=(0, 2)).tolist(), np.fmax.reduce(values, axis=(0, 2)).tolist()
    return [Range(low, high) if low == low else None for low, high in zip(lows, highs, strict=True)]
