"""How long each bucket transfers, waits and is exposed, in the mean step."""

import math
import statistics
from collections.abc import Collection

import numpy as np

from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.statistics import rate_of
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts
from ddp_buckets_plugin.rank.activity import unshared_start_us
from ddp_buckets_plugin.rank.summary import RankSummary
from ddp_buckets_plugin.schema.communication import BucketTimes


def time_buckets(matching: Matching, rank: int, own: RankSummary, typical: Collection[int]) -> tuple[BucketTimes, ...]:
    """Return one entry for each of ``Reduction.buckets``. ``typical`` has the numbers of the steps to average."""
    calls, rows = own.calls, matching.calls.rows[rank]
    # Waits are counted as the step counts them, so that they add up: once, and only while nothing moves.
    moving_us, timed = np.clip(matching.transfer_start_us[rows], calls.start_us, calls.end_us), ~np.isnan(calls.end_us)
    moving = Intervals.union(moving_us[timed], calls.end_us[timed])
    wait_us = moving.uncovered_us(unshared_start_us(calls.start_us, calls.end_us), calls.end_us)
    figures = np.column_stack(
        (
            matching.transfer_us[rows],
            np.where(matching.whole[rows], wait_us, np.nan),
            calls.exposed_us,
            matching.message_bytes[rows],
            matching.bus_bytes[rows],
        )
    )
    # A comm hook may send a bucket in several calls.
    by_pass: dict[tuple[int, int], Amounts] = {}
    for row, sending in enumerate(zip(calls.bucket.tolist(), calls.backward_pass.tolist(), strict=True)):
        if sending[0] != NO_INDEX:
            by_pass[sending] = by_pass[sending] + figures[row] if sending in by_pass else figures[row]
    in_typical = [(bucket, backward) for bucket, backward in by_pass if own.pass_steps[backward] in typical]
    sendings: list[list[list[float]]] = [[] for _ in range(own.bucket_count)]
    for bucket, backward in in_typical or by_pass:
        sendings[bucket].append(by_pass[bucket, backward].tolist())
    return tuple(map(_mean_times, sendings))


def _mean_times(sendings: list[list[float]]) -> BucketTimes:
    if not sendings:
        return BucketTimes()
    present = ([value for value in column if not math.isnan(value)] for column in zip(*sendings, strict=True))
    transfers_us, waits_us, exposed_us, sizes, bus_sizes = present
    transfer_us = statistics.fmean(transfers_us) if transfers_us else None
    # A hook such as PowerSGD sends no one size.
    has_rate = transfer_us and len(sizes) == len(sendings) and len(set(sizes)) == 1
    return BucketTimes(
        transfer_us=transfer_us,
        wait_us=statistics.fmean(waits_us) if waits_us else None,
        exposed_us=statistics.fmean(exposed_us) if exposed_us else None,
        algbw_bytes_per_s=rate_of(sizes[0], transfer_us or 0) if has_rate else None,
        busbw_bytes_per_s=rate_of(bus_sizes[0], transfer_us or 0) if has_rate and bus_sizes else None,
    )
