"""Bandwidth by message size for each operation, with waiting and warm-up set apart."""

from collections import defaultdict

import numpy as np
from msgspec import structs

from ddp_buckets_plugin.analysis.communication.bandwidth_summary import TimerReading, describe_bandwidth
from ddp_buckets_plugin.analysis.communication.calls import Flags, Numbers, rows_by_label
from ddp_buckets_plugin.analysis.communication.link_fit import fit_link
from ddp_buckets_plugin.analysis.communication.operations import SEND_RECV, bus_factor
from ddp_buckets_plugin.analysis.communication.traffic import Amounts, Traffic, rate_of
from ddp_buckets_plugin.analysis.communication.yardsticks import Standard, choose_standard, size_point
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.model.collective import POINT_TO_POINT
from ddp_buckets_plugin.schema.communication import Bandwidth, SizePoint

_MOST_SERIES = 12
_MOST_POINTS = 40
#: The first calls of a size are warm-up for as long as they take this much longer than its median.
_WARMUP_RATIO = 2


def bandwidth_by_size(evidence: Evidence, traffic: Traffic, steady: frozenset[int]) -> tuple[Bandwidth, ...]:
    """Return a series for each operation and group size, the one that moves the most bytes first."""
    matching = traffic.matching
    rows = np.flatnonzero((traffic.message_bytes > 0) & (traffic.link_us > 0) & (matching.group_size > 1))
    _, once = np.unique(matching.label[rows], return_index=True)
    series: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    for row, group_size in zip(rows[once].tolist(), matching.group_size[rows[once]].tolist(), strict=True):
        call = traffic.calls.collectives[row]
        if call.operation in POINT_TO_POINT:
            series[call.name.partition(":")[0] + ":send/recv", SEND_RECV, group_size].append(row)
        else:
            series[call.name, call.operation, group_size].append(row)
    busiest = sorted(series, key=lambda key: -traffic.message_bytes[series[key]].sum())[:_MOST_SERIES]
    return tuple(_series(evidence, traffic, steady, key, np.array(series[key])) for key in busiest)


def _series(
    evidence: Evidence, traffic: Traffic, steady: frozenset[int], key: tuple[str, str, int], rows: Numbers
) -> Bandwidth:
    name, operation, group_size = key
    whole = traffic.matching.whole[rows]
    rows = rows[whole] if whole.any() else rows
    factor = bus_factor(operation, group_size)
    sizes = traffic.message_bytes[rows]
    standard = choose_standard(evidence.run.link_tests, evidence.assumptions.link_gbit, operation, group_size, sizes)
    points: list[SizePoint] = []
    settled = np.ones(len(rows), np.bool_)
    in_warmup_step = (traffic.calls.step[rows] >= 0) & ~np.isin(traffic.calls.step[rows], list(steady))
    in_warmup_step &= not in_warmup_step.all()
    for own in rows_by_label(_size_classes(sizes)):
        settled[own] = ~_warmup(traffic, rows[own], in_warmup_step[own])
        for chosen, warmup in ((own[settled[own]], False), (own[~settled[own]], True)):
            if len(chosen):
                points.append(_point(traffic, rows[chosen], factor, warmup, standard))
    judged = [point for point in points if not point.warmup and point.expected_busbw_bytes_per_s]
    taken_us = sum(point.calls * point.time_us for point in judged)
    due_us = sum(p.calls * p.size_bytes * factor / (p.expected_busbw_bytes_per_s or 1) * 1e6 for p in judged)
    # Groups of one size run side by side, so a step holds the calls of only one of them.
    busiest_rank = np.bincount(traffic.calls.rank[rows[settled]]).max() / settled.sum()
    steps = len(np.unique(traffic.calls.step[rows[settled]]))
    bandwidth = Bandwidth(
        name=name,
        group_size=group_size,
        points=tuple(points),
        fit=fit_link([point for point in points if not point.warmup], factor),
        lower_bound=not whole.any(),
        yardstick=standard.yardstick if standard else None,
        yardstick_pct=100 * due_us / taken_us if judged else None,
        lost_us_per_step=float(max(0.0, taken_us - due_us) * busiest_rank / steps) if judged else None,
    )
    summary = describe_bandwidth(bandwidth, operation, _timer_reading(traffic, rows))
    return structs.replace(bandwidth, summary=summary)


def _size_classes(sizes: Amounts) -> Numbers:
    """Give each size a class of its own, unless there are too many to draw."""
    distinct, classes = np.unique(sizes, return_inverse=True)
    if len(distinct) <= _MOST_POINTS:
        return classes
    return np.searchsorted(np.geomspace(distinct[0], distinct[-1], _MOST_POINTS + 1)[1:-1], sizes)


def _warmup(traffic: Traffic, rows: Numbers, in_warmup_step: Flags) -> Flags:
    """Mark, among the calls of one size, those of warm-up steps and the slow first ones that set up a connection."""
    warmup = in_warmup_step.copy()
    rest = np.flatnonzero(~warmup)
    if len(rest) > 2:
        times_us = traffic.link_us[rows[rest]]
        warmup[rest[: np.argmin(times_us > _WARMUP_RATIO * np.median(times_us))]] = True
    return warmup


def _point(traffic: Traffic, rows: Numbers, factor: float, warmup: bool, standard: Standard | None) -> SizePoint:
    sizes = traffic.message_bytes[rows]
    size_bytes = float(np.sort(sizes)[len(rows) // 2])
    time_us = float(np.median(traffic.link_us[rows] * (size_bytes / sizes)))
    point = size_point(size_bytes, time_us, factor, len(rows), warmup)
    if standard is None:
        return point
    expected = rate_of(size_bytes * factor, standard.expected_us(np.array([size_bytes]), factor)[0])
    return structs.replace(point, expected_busbw_bytes_per_s=expected)


def _timer_reading(traffic: Traffic, rows: Numbers) -> TimerReading:
    label = traffic.matching.label
    members = np.flatnonzero(np.isin(label, label[rows]))
    longest_us = np.zeros(len(label))
    np.fmax.at(longest_us, label[members], traffic.calls.duration_us[members])
    total_us, transfer_us = float(longest_us[label[rows]].sum()), float(traffic.transfer_us[rows].sum())
    return TimerReading(
        size_bytes=float(traffic.message_bytes[rows].sum()),
        total_us=total_us,
        waiting_us=total_us - transfer_us,
        sharing_us=transfer_us - float(traffic.link_us[rows].sum()),
    )
