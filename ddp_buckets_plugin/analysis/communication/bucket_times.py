"""How long each bucket of the steady layout waits, transfers and stays exposed on one rank."""

from collections import Counter, defaultdict

import numpy as np

from ddp_buckets_plugin.analysis.communication.activity import RankActivity, unshared_start_us
from ddp_buckets_plugin.analysis.communication.traffic import Traffic, known, rate_of
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.communication import BucketTimes

UNTIMED_BUCKET = BucketTimes(
    transfer_us=None, wait_us=None, exposed_us=None, algbw_bytes_per_s=None, busbw_bytes_per_s=None
)


def time_buckets(
    traffic: Traffic, rank: int, trace: Trace, reduction: Reduction, activity: RankActivity, typical: frozenset[int]
) -> tuple[BucketTimes, ...]:
    """Return one entry for each of ``Reduction.buckets``."""
    calls, rows = traffic.calls, traffic.calls.rows[rank]
    start_us, end_us, transfer_us = calls.start_us[rows], calls.end_us[rows], traffic.transfer_us[rows]
    columns = (
        transfer_us,
        np.where(traffic.matching.whole[rows], end_us - start_us - transfer_us, np.nan),
        activity.exposed_us(unshared_start_us(start_us, end_us), end_us),
        traffic.message_bytes[rows],
        traffic.bus_bytes[rows],
        traffic.link_us[rows],
    )
    lines: list[list[float]] = np.array(columns).T.tolist()
    passes = [one for one in reduction.passes if one.steady and one.buckets]
    in_typical = [one for one in passes if 0 <= one.step < len(trace.steps) and trace.steps[one.step].number in typical]
    samples: dict[tuple[int, int], list[list[float]]] = defaultdict(list)
    for one in in_typical or passes:
        for place, positions in zip(_places(one.buckets), one.sent_by, strict=True):
            if positions:
                sent = [lines[position] for position in positions]
                samples[place].append(sent[0] if len(sent) == 1 else np.sum(sent, axis=0).tolist())
    return tuple(_medians(samples[place]) for place in _places(reduction.buckets))


def _places(buckets: tuple[BucketContents, ...]) -> list[tuple[int, int]]:
    """Name each bucket by its wrapper and its place there, since a pass need not include every wrapper."""
    seen: Counter[int] = Counter()
    places = []
    for bucket in buckets:
        places.append((bucket.wrapper, seen[bucket.wrapper]))
        seen[bucket.wrapper] += 1
    return places


def _medians(lines: list[list[float]]) -> BucketTimes:
    if not lines:
        return UNTIMED_BUCKET
    transfer_us, wait_us, exposed_us, message_bytes, bus_bytes, link_us = (
        median_of(map(known, column)) for column in zip(*lines, strict=True)
    )
    return BucketTimes(
        transfer_us=transfer_us,
        wait_us=wait_us,
        exposed_us=exposed_us,
        algbw_bytes_per_s=rate_of(message_bytes or 0, link_us or 0),
        busbw_bytes_per_s=rate_of(bus_bytes or 0, link_us or 0),
    )
