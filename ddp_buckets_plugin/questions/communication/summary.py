"""All communication results of a run: where the time of each step and bucket goes, and which steps are typical."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.call_causes import describe_causes, with_communication
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.statistics import known, median_of, rate_of
from ddp_buckets_plugin.model.trace import NO_INDEX, Times
from ddp_buckets_plugin.questions.communication.bandwidth import bandwidth_by_size
from ddp_buckets_plugin.questions.communication.operations import NO_KERNELS, TRUNCATED, operation_stats
from ddp_buckets_plugin.questions.time.arrivals import find_stragglers, why_no_arrivals
from ddp_buckets_plugin.rank.activity import unshared_start_us
from ddp_buckets_plugin.rank.causes import Key
from ddp_buckets_plugin.rank.summary import RankSummary
from ddp_buckets_plugin.schema.communication import BucketTimes, Communication, OperationStats, StepTimes
from ddp_buckets_plugin.schema.report import StepInfo

#: How far a step's duration may be from the median for its parts to be scaled to it.
_TYPICAL_SPREAD = 0.1
_WAIT_UNKNOWN = (
    "Waiting shows only against the other ranks' calls. Put every rank's trace of the same steps in the run's folder."
)
UNTIMED_BUCKET = BucketTimes(
    transfer_us=None, wait_us=None, exposed_us=None, algbw_bytes_per_s=None, busbw_bytes_per_s=None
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
    communicating = [(r, s) for r, own in ranks.items() if (s := own.typical_step) and s.overlap_pct is not None]
    communicating.sort(key=lambda pair: pair[1].exposed_us)
    middle_rank, middle = communicating[(len(communicating) - 1) // 2] if communicating else (None, None)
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
        exposed_rank=middle_rank,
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
    keys, causes_us = with_communication(matching, rank, own, lines[:, 3], lines[:, 7])
    lines = np.column_stack((lines, causes_us))
    numbers = typical_numbers(own, steady)
    chosen = lines[[step.number in numbers for step in own.steps]]
    typical = typical_step(chosen, keys) if numbers else None
    weights = (
        dict(zip((s.number for s in own.steps if s.number in numbers), typical_weights(chosen), strict=True))
        if numbers
        else {}
    )
    unknown = {}
    if own.overlap_pct is None:
        unknown["overlap_pct"] = _why_untimed(operations)
    if typical is None:
        no_steps = "The trace has no steps. Call the profiler's `step()` once in each iteration."
        unknown["typical_step"] = NO_KERNELS if own.steps else no_steps
    elif typical.wait_us is None:
        unknown["wait_us"] = unknown.get("overlap_pct", _WAIT_UNKNOWN)
    return RankCommunication(
        overlap_pct=own.overlap_pct,
        operations=operations,
        typical_step=typical,
        steps=tuple(
            as_step_times(step.number, line, keys)
            for step, line in zip(own.steps, lines.tolist(), strict=True)
            if step.number not in own.untimed_steps
        ),
        bucket_times=time_buckets(matching, rank, own, weights),
        unknown=unknown,
    )


def _why_untimed(operations: tuple[OperationStats, ...]) -> str:
    reasons = (row.unknown.get("total_latency_us") for row in operations)
    return next(filter(None, reasons), "The trace holds no communication of a kind that is known.")


def steady_steps(run: Run) -> frozenset[int]:
    """Return the numbers of the steps that are timed, and neither warm-up nor a stub on any rank."""
    numbers: set[int] = set()
    left_out: set[int] = set()
    for own in run.ranks.values():
        numbers.update(step.number for step in own.steps)
        left_out.update(own.warmup_steps, own.untimed_steps)
        if own.complete and own.ends_in_stub:
            left_out.add(own.steps[-1].number)
    return frozenset(numbers - left_out)


def typical_numbers(own: RankSummary, steady: frozenset[int]) -> frozenset[int]:
    """Return the steps that a rank's typical figures rest on: the steady ones, or the rest if there are none."""
    numbers = [step.number for step in own.steps]
    rest = frozenset(numbers[:-1] if own.ends_in_stub else numbers).difference(own.untimed_steps)
    return steady.intersection(numbers) or rest


def describe_steps(run: Run, steady: frozenset[int], timed: list[StepTimes]) -> tuple[StepInfo, ...]:
    durations_us: dict[int | None, list[float]] = defaultdict(list)
    for step in timed:
        durations_us[step.step].append(step.duration_us)
    numbers = sorted({step.number for own in run.ranks.values() for step in own.steps})
    return tuple(StepInfo(number=n, steady=n in steady, duration_us=median_of(durations_us[n])) for n in numbers)


def measure_steps(matching: Matching, rank: int, own: RankSummary) -> Times:
    """Return a line for each step, with the columns that ``as_step_times`` takes."""
    calls = matching.calls
    rows = np.arange(calls.rows[rank].start, calls.rows[rank].stop)
    rows = rows[~np.isnan(calls.end_us[rows])]
    activity = own.activity
    steps_us, compute_us, exposed_us = (activity.start_us, activity.end_us), activity.compute_us, activity.exposed_us

    def total_and_exposed_us(start_us: Times, end_us: Times) -> tuple[Times, Times]:
        spans = Intervals.union(start_us, end_us)
        return spans.covered_us(*steps_us), spans.apart_from_us(own.compute, *steps_us)

    start_us, end_us = calls.start_us[rows], calls.end_us[rows]
    moving_us = np.clip(matching.transfer_start_us[rows], start_us, end_us)
    calls_us, exposed_calls_us = total_and_exposed_us(start_us, end_us)
    transfer_us, exposed_transfer_us = total_and_exposed_us(moving_us, end_us)

    numbers = [step.number for step in own.steps]
    blind = set(calls.step[rows].tolist()).difference(calls.step[rows[matching.whole[rows]]].tolist())
    unknown = np.array([np.nan if number in blind else 0.0 for number in numbers])
    # A rank of several that shows no call may communicate in ways that the trace does not name.
    if not matching.whole[rows].any() and (len(own.calls.kind) or (own.header.world_size or 1) > 1):
        unknown[:] = np.nan
    tail_us = np.minimum(own.compute.uncovered_us(moving_us, end_us), matching.link_us[rows])
    buckets = matching.calls.is_bucket[rows]
    last_bucket_us = dict(zip(calls.step[rows[buckets]].tolist(), tail_us[buckets].tolist(), strict=True))
    duration_us, overlapped_us = activity.end_us - activity.start_us, activity.communication_us - exposed_us
    columns = (
        duration_us,
        compute_us - overlapped_us,
        overlapped_us,
        exposed_us,
        duration_us - compute_us - exposed_us,
        transfer_us,
        calls_us - transfer_us + unknown,
        exposed_calls_us - exposed_transfer_us + unknown,
        # A gloo thread that waits for a core can stamp its call's end after the step's.
        np.minimum([last_bucket_us.get(n, 0.0 if last_bucket_us else np.nan) for n in numbers], exposed_transfer_us),
    )
    return np.maximum(np.array(columns).T, 0.0).round(3)


def as_step_times(number: int | None, line: list[float], keys: Sequence[Key] = ()) -> StepTimes:
    """The line ends with a column for each of ``keys``."""
    duration, compute, overlapped, exposed, other, transfer, wait, exposed_wait, last_bucket, *causes_us = line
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
        causes=describe_causes(keys, causes_us),
    )


def typical_weights(lines: Times) -> Times:
    """Weigh the middle half of the steps so that they make up the median duration. Medians would not add up.

    Where only some steps communicate, as under gradient accumulation, no step is typical, and the mean stands in.
    """
    # A step that another rank's window lacks counts its waiting as transfer, so it must not mix with the rest.
    knows_wait, communicates = ~np.isnan(lines[:, 6]), lines[:, 2] + lines[:, 3] > 0
    rows = np.flatnonzero(knows_wait if (knows_wait & communicates).any() else np.ones(len(lines), np.bool_))
    rows = rows[np.argsort(lines[rows, 0], kind="stable")]
    weights, median_us = np.zeros(len(lines)), float(np.median(lines[rows, 0]))
    if communicates[rows].any() and not communicates[rows].all():
        weights[rows] = 1 / len(rows)
    else:
        middle = rows[(len(rows) + 1) // 4 : len(rows) - (len(rows) + 1) // 4]
        # In a short window a stalled step can be in the middle half, and scaling it down would shrink the compute.
        off_us = np.abs(lines[middle, 0] - median_us)
        middle = middle[off_us <= off_us.min() + _TYPICAL_SPREAD * median_us]
        total_us = lines[middle, 0].sum()
        weights[middle] = median_us / total_us if total_us > 0 else 1 / len(middle)
    return weights


def typical_step(lines: Times, keys: Sequence[Key] = ()) -> StepTimes:
    weights = typical_weights(lines)
    present = weights @ ~np.isnan(lines)
    mean = weights @ np.nan_to_num(lines) * weights.sum() / np.where(present > 0, present, np.nan)
    return as_step_times(None, mean.round(3).tolist(), keys)


def time_buckets(matching: Matching, rank: int, own: RankSummary, typical: dict[int, float]) -> tuple[BucketTimes, ...]:
    """Return one entry for each of ``Reduction.buckets``. ``typical`` has the weight of each typical step."""
    calls, rows = own.calls, matching.calls.rows[rank]
    transfer_us = matching.transfer_us[rows]
    # Waits are counted as the step counts them, so that they add up: once, and only while nothing moves.
    moving_us, timed = np.clip(matching.transfer_start_us[rows], calls.start_us, calls.end_us), ~np.isnan(calls.end_us)
    moving = Intervals.union(moving_us[timed], calls.end_us[timed])
    wait_us = moving.uncovered_us(unshared_start_us(calls.start_us, calls.end_us), calls.end_us)
    columns = (
        transfer_us,
        np.where(matching.whole[rows], wait_us, np.nan),
        calls.exposed_us,
        matching.message_bytes[rows],
        matching.bus_bytes[rows],
    )
    lines: list[list[float]] = np.array(columns).T.tolist()
    carriers: dict[tuple[int, int], list[list[float]]] = defaultdict(list)
    for line, bucket, backward in zip(lines, calls.bucket.tolist(), calls.backward_pass.tolist(), strict=True):
        if bucket != NO_INDEX:
            carriers[bucket, backward].append(line)
    in_typical = [key for key in carriers if own.pass_steps[key[1]] in typical]
    samples: list[list[list[float]]] = [[] for _ in range(own.bucket_count)]
    for key in in_typical or carriers:
        sent = carriers[key]
        line = sent[0] if len(sent) == 1 else np.sum(sent, axis=0).tolist()
        samples[key[0]].append([*line, typical.get(own.pass_steps[key[1]], 0.0)])
    return tuple(_medians(own_lines, sum(typical.values())) for own_lines in samples)


def _medians(lines: list[list[float]], total_weight: float) -> BucketTimes:
    if not lines:
        return UNTIMED_BUCKET
    transfer_us, wait_us, exposed_us, message_bytes, bus_bytes, _ = (
        median_of(map(known, column)) for column in zip(*lines, strict=True)
    )
    weighed = [(line[1], line[-1]) for line in lines if line[-1] and known(line[1]) is not None]
    if weighed:
        wait_us = float(total_weight * sum(us * weight for us, weight in weighed) / sum(w for _, w in weighed))
    if any(line[3] != message_bytes for line in lines):  # A hook such as PowerSGD sends no one size.
        message_bytes = bus_bytes = None
    return BucketTimes(
        transfer_us=transfer_us,
        wait_us=wait_us,
        exposed_us=exposed_us,
        algbw_bytes_per_s=rate_of(message_bytes or 0, transfer_us or 0),
        busbw_bytes_per_s=rate_of(bus_bytes or 0, transfer_us or 0),
    )
