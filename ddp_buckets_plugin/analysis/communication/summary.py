"""All communication results of a run."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.arrivals import why_no_arrivals
from ddp_buckets_plugin.analysis.communication.bandwidth import bandwidth_by_size
from ddp_buckets_plugin.analysis.communication.matching import Matching
from ddp_buckets_plugin.analysis.communication.steps import (
    UNTIMED_BUCKET,
    as_step_times,
    describe_steps,
    measure_steps,
    steady_steps,
    time_buckets,
    typical_numbers,
    typical_step,
)
from ddp_buckets_plugin.analysis.communication.stragglers import find_stragglers
from ddp_buckets_plugin.analysis.communication.table import TRUNCATED, operation_stats
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.ranks import RankSummary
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
    run, matching, steady = evidence.run, evidence.matching, steady_steps(evidence.run)
    ranks = {rank: _of_rank(matching, rank, own, steady) for rank, own in run.ranks.items()}
    typical = [own.typical_step for own in ranks.values() if own.typical_step]
    step_us = median_of(step.duration_us for step in typical) or 0.0
    bandwidth = bandwidth_by_size(evidence, matching, steady)
    last_arrivers = find_stragglers(run, matching, steady, step_us)
    # One rank's step, so that the parts belong together. The lower middle one, because of two ranks it waits less.
    communicating = sorted((s for s in typical if s.overlap_pct is not None), key=lambda step: step.exposed_us)
    middle = communicating[(len(communicating) - 1) // 2] if communicating else None
    unknown = {}
    if not bandwidth:
        reasons = (row.unknown.get("algbw_bytes_per_s") for own in ranks.values() for row in own.operations)
        unknown["bandwidth"] = next(filter(None, reasons), "The traces hold no communication between ranks.")
    if not matching.matched:
        unknown["last_arrivers"] = why_no_arrivals(run)
    if middle is None and ranks:
        unknown["exposed_us"] = next(iter(ranks.values())).unknown.get("overlap_pct", "No steady step communicates.")
    summary = Communication(
        bandwidth=bandwidth,
        matched=matching.matched,
        unmatched=matching.unmatched,
        last_arrivers=last_arrivers,
        exposed_us=middle.exposed_us if middle else None,
        last_bucket_exposed_us=middle.last_bucket_exposed_us if middle else None,
        exposed_wait_us=middle.exposed_wait_us if middle else None,
        on_gpu=any(own.has_kernels for own in run.ranks.values()),
        trains=any(own.trains for own in run.ranks.values()),
        unknown=unknown,
    )
    steps = describe_steps(run, steady, [step for own in ranks.values() for step in own.steps])
    return CommunicationResult(ranks=ranks, summary=summary, steps=steps)


def _of_rank(matching: Matching, rank: int, own: RankSummary, steady: frozenset[int]) -> RankCommunication:
    operations = operation_stats(matching, rank, own)
    if not own.complete:
        unknown = dict.fromkeys(("overlap_pct", "typical_step", "wait_us", "bucket_times"), TRUNCATED)
        untimed = (UNTIMED_BUCKET,) * own.bucket_count
        return RankCommunication(operations=operations, bucket_times=untimed, unknown=unknown)
    lines = measure_steps(matching, rank, own)
    numbers = typical_numbers(own, steady)
    typical = typical_step(lines[[step.number in numbers for step in own.steps]]) if numbers else None
    unknown = {}
    if own.overlap_pct is None:
        unknown["overlap_pct"] = _why_untimed(operations)
    if typical is None:
        unknown["typical_step"] = "The trace has no steps. Call the profiler's `step()` once in each iteration."
    elif typical.wait_us is None:
        unknown["wait_us"] = unknown.get("overlap_pct", _WAIT_UNKNOWN)
    return RankCommunication(
        overlap_pct=own.overlap_pct,
        operations=operations,
        typical_step=typical,
        steps=tuple(as_step_times(step.number, line) for step, line in zip(own.steps, lines.tolist(), strict=True)),
        bucket_times=time_buckets(matching, rank, own, numbers),
        unknown=unknown,
    )


def _why_untimed(operations: tuple[OperationStats, ...]) -> str:
    reasons = (row.unknown.get("total_latency_us") for row in operations)
    return next(filter(None, reasons), "The trace holds no communication.")
