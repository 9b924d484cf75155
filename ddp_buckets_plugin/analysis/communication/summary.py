"""All communication results of a run."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.activity import RankActivity, rank_activity
from ddp_buckets_plugin.analysis.communication.arrivals import why_no_arrivals
from ddp_buckets_plugin.analysis.communication.bandwidth import bandwidth_by_size
from ddp_buckets_plugin.analysis.communication.bucket_times import UNTIMED_BUCKET, time_buckets
from ddp_buckets_plugin.analysis.communication.phases import trains
from ddp_buckets_plugin.analysis.communication.steps import (
    as_step_times,
    describe_steps,
    measure_steps,
    steady_steps,
    typical_numbers,
    typical_step,
)
from ddp_buckets_plugin.analysis.communication.stragglers import find_stragglers
from ddp_buckets_plugin.analysis.communication.table import TRUNCATED, operation_stats
from ddp_buckets_plugin.analysis.communication.traffic import Traffic, describe_traffic
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.schema.communication import BucketTimes, Communication, OperationStats, StepTimes
from ddp_buckets_plugin.schema.report import StepInfo

_WAIT_UNKNOWN = (
    "Waiting shows only against the other ranks' calls. Put every rank's trace of the same steps in the run's folder."
)


class RankCommunication(Struct, frozen=True, kw_only=True):
    overlap_pct: float | None = None
    operations: tuple[OperationStats, ...]
    typical_step: StepTimes | None = None
    steps: tuple[StepTimes, ...] = ()
    #: One for each of ``Reduction.buckets``.
    bucket_times: tuple[BucketTimes, ...]
    unknown: dict[str, str]


class CommunicationResult(Struct, frozen=True, kw_only=True):
    ranks: dict[int, RankCommunication]
    summary: Communication
    steps: tuple[StepInfo, ...]


def summarise_communication(evidence: Evidence) -> CommunicationResult:
    run, traffic, steady = evidence.run, describe_traffic(evidence), steady_steps(evidence)
    activities = {rank: rank_activity(trace) for rank, trace in run.traces.items() if trace.complete}
    ranks = {rank: _of_rank(evidence, traffic, rank, activities.get(rank), steady) for rank in run.traces}
    typical = [own.typical_step for own in ranks.values() if own.typical_step]
    step_us = median_of(step.duration_us for step in typical) or 0.0
    bandwidth = bandwidth_by_size(evidence, traffic, steady)
    last_arrivers = find_stragglers(run, traffic, activities, steady, step_us)
    # One rank's step, so that the parts belong together. The lower middle one, because of two ranks it waits less.
    communicating = sorted((s for s in typical if s.overlap_pct is not None), key=lambda step: step.exposed_us)
    middle = communicating[(len(communicating) - 1) // 2] if communicating else None
    unknown = {}
    if not bandwidth:
        reasons = (row.unknown.get("algbw_bytes_per_s") for own in ranks.values() for row in own.operations)
        unknown["bandwidth"] = next(filter(None, reasons), "The traces hold no communication between ranks.")
    if not evidence.matching.matched:
        unknown["last_arrivers"] = why_no_arrivals(run)
    if middle is None and ranks:
        unknown["exposed_us"] = next(iter(ranks.values())).unknown.get("overlap_pct", "No steady step communicates.")
    summary = Communication(
        bandwidth=bandwidth,
        matched=evidence.matching.matched,
        unmatched=evidence.matching.unmatched,
        last_arrivers=last_arrivers,
        exposed_us=middle.exposed_us if middle else None,
        last_bucket_exposed_us=middle.last_bucket_exposed_us if middle else None,
        exposed_wait_us=middle.exposed_wait_us if middle else None,
        on_gpu=any(trace.has_kernels for trace in run.traces.values()),
        trains=any(map(trains, run.traces.values())),
        unknown=unknown,
    )
    steps = describe_steps(evidence, steady, [step for own in ranks.values() for step in own.steps])
    return CommunicationResult(ranks=ranks, summary=summary, steps=steps)


def _of_rank(
    evidence: Evidence, traffic: Traffic, rank: int, activity: RankActivity | None, steady: frozenset[int]
) -> RankCommunication:
    trace, reduction = evidence.run.traces[rank], evidence.reductions[rank]
    operations = operation_stats(traffic, rank, trace)
    if activity is None:
        unknown = dict.fromkeys(("overlap_pct", "typical_step", "wait_us", "bucket_times"), TRUNCATED)
        untimed = (UNTIMED_BUCKET,) * len(reduction.buckets)
        return RankCommunication(operations=operations, bucket_times=untimed, unknown=unknown)
    lines = measure_steps(traffic, rank, trace, activity)
    numbers = typical_numbers(trace, steady)
    typical = typical_step(lines[[step.number in numbers for step in trace.steps]]) if numbers else None
    total_us = activity.communication.length_us
    unknown = {}
    if total_us <= 0:
        unknown["overlap_pct"] = _why_untimed(operations)
    if typical is None:
        unknown["typical_step"] = "The trace has no steps. Call the profiler's `step()` once in each iteration."
    elif typical.wait_us is None:
        unknown["wait_us"] = unknown.get("overlap_pct", _WAIT_UNKNOWN)
    return RankCommunication(
        overlap_pct=100 * activity.compute.overlap_us(activity.communication) / total_us if total_us > 0 else None,
        operations=operations,
        typical_step=typical,
        steps=tuple(as_step_times(step.number, line) for step, line in zip(trace.steps, lines.tolist(), strict=True)),
        bucket_times=time_buckets(traffic, rank, trace, reduction, activity, numbers),
        unknown=unknown,
    )


def _why_untimed(operations: tuple[OperationStats, ...]) -> str:
    reasons = (row.unknown.get("total_latency_us") for row in operations)
    return next(filter(None, reasons), "The trace holds no communication.")
