"""Bandwidth by message size for each operation, with waiting and warm-up set apart."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from ddp_buckets_plugin.job.calls import rows_by_label
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.link import fitted_link, interpolated_us, link_from_tests, nominal_link, size_point
from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.model.collective import POINT_TO_POINT, SEND_RECV, bus_factor
from ddp_buckets_plugin.model.limits import NCCL_LATENCY_US, SMALL_CALL_BYTES
from ddp_buckets_plugin.model.side_files import LinkTest
from ddp_buckets_plugin.model.statistics import rate_of
from ddp_buckets_plugin.model.trace import Amounts, Flags, Numbers, Times
from ddp_buckets_plugin.schema.communication import Bandwidth, LinkFit, SizePoint, TimerReading, Yardstick

_CURVE_POINTS = 24
_NOMINAL_SIZES = 4.0 ** np.arange(1, 18)
_MOST_SERIES = 12
_MOST_POINTS = 40
#: The first calls of a size are warm-up for as long as they take this much longer than its median.
_WARMUP_RATIO = 2


class _Series(NamedTuple):
    name: str
    operation: str
    group_size: int
    within_host: bool


class _Reference(Struct, frozen=True):
    """What a series is judged by, as it is drawn and as a time for any size."""

    drawn: Yardstick
    time_us: Callable[[Amounts], Times]


def bandwidth_by_size(evidence: Evidence, matching: Matching, steady: frozenset[int]) -> tuple[Bandwidth, ...]:
    """Return a series for each operation, group size and kind of link, the one that moves the most bytes first."""
    rows = np.flatnonzero((matching.message_bytes > 0) & (matching.link_us > 0) & (matching.group_size > 1))
    has_network = bool(matching.across_hosts.any())
    _, once = np.unique(matching.label[rows], return_index=True)
    series: dict[_Series, list[int]] = defaultdict(list)
    for row, group_size in zip(rows[once].tolist(), matching.group_size[rows[once]].tolist(), strict=True):
        call = matching.calls.kinds[row]
        name, operation = call.name, call.operation
        if operation in POINT_TO_POINT:
            name, operation = name.partition(":")[0] + ":send/recv", SEND_RECV
        # Only a job on several hosts has two kinds of link.
        is_inside = has_network and bool(matching.within_host[row])
        series[_Series(name, operation, group_size, is_inside)].append(row)
    busiest = sorted(series, key=lambda key: -matching.message_bytes[series[key]].sum())[:_MOST_SERIES]
    return tuple(_series(evidence, matching, steady, key, np.array(series[key])) for key in busiest)


def _series(evidence: Evidence, matching: Matching, steady: frozenset[int], key: _Series, rows: Numbers) -> Bandwidth:
    name, operation, group_size, is_inside = key
    whole = matching.whole[rows]
    rows = rows[whole] if whole.any() else rows
    factor = bus_factor(operation, group_size)
    sizes = matching.message_bytes[rows]
    spans_hosts = True if matching.across_hosts[rows].any() else False if matching.within_host[rows].all() else None
    reference = _reference(evidence, key, sizes, spans_hosts)
    points: list[SizePoint] = []
    settled = np.ones(len(rows), np.bool_)
    in_warmup_step = (matching.calls.step[rows] >= 0) & ~np.isin(matching.calls.step[rows], list(steady))
    in_warmup_step &= not in_warmup_step.all()
    for own in rows_by_label(_size_classes(sizes)):
        settled[own] = ~_warmup(matching, rows[own], in_warmup_step[own])
        for chosen, warmup in ((own[settled[own]], False), (own[~settled[own]], True)):
            if len(chosen):
                points.append(_point(matching, rows[chosen], factor, warmup, reference))
    judged = [point for point in points if not point.warmup and point.expected_busbw_bytes_per_s]
    taken_us = sum(point.calls * point.time_us for point in judged)
    due_us = sum(p.calls * p.size_bytes * factor / (p.expected_busbw_bytes_per_s or 1) * 1e6 for p in judged)
    # Groups of one size run side by side, so a step holds the calls of only one of them.
    busiest_rank = np.bincount(matching.calls.rank[rows[settled]]).max() / settled.sum()
    steps = len(np.unique(matching.calls.step[rows[settled]]))
    return Bandwidth(
        name=name,
        group_size=group_size,
        within_host=is_inside,
        points=tuple(points),
        fit=_fit([point for point in points if not point.warmup], operation, group_size),
        lower_bound=not whole.any(),
        yardstick=reference.drawn if reference else None,
        yardstick_pct=100 * due_us / taken_us if judged else None,
        lost_us_per_step=float(max(0.0, taken_us - due_us) * busiest_rank / steps) if judged else None,
        timer=_timer_reading(matching, rows),
    )


def _reference(evidence: Evidence, key: _Series, sizes: Amounts, spans_hosts: bool | None) -> _Reference | None:
    """A speed that the user gives comes before any link test. For a job on several hosts it is the network's."""
    operation, ranks = key.operation, key.group_size
    factor = bus_factor(operation, ranks)
    if (link_gbit := evidence.assumptions.link_gbit) and not key.within_host:
        shown = _NOMINAL_SIZES[(sizes.min() / 4 <= _NOMINAL_SIZES) & (sizes.max() * 4 >= _NOMINAL_SIZES)]
        shown = np.union1d(shown, [sizes.min(), sizes.max()])
        # A nominal speed says nothing about latency. So it gets an allowance, and does not judge the smallest calls.
        times_us = NCCL_LATENCY_US + nominal_link(link_gbit, factor).time_us(operation, shown, ranks)
        points = tuple(size_point(size, time_us, factor) for size, time_us in zip(shown, times_us, strict=True))
        drawn = Yardstick(source="nominal", label=f"a {link_gbit:g} Gbit/s link", points=points)
        return _Reference(
            drawn, lambda size: np.where(size > SMALL_CALL_BYTES, interpolated_us(points, size, factor), np.nan)
        )
    link = link_from_tests(evidence.run.all_of(LinkTest), operation, ranks, sizes, spans_hosts)
    if link is None or (test := link.test) is None:
        return None
    drawn = Yardstick(
        source=test.tool,
        label=f"{'the probe' if test.tool == 'probe' else test.tool} ({test.file})",
        points=tuple(size_point(sample.size_bytes, sample.time_us, link.bus_factor) for sample in test.samples),
        world_size=test.world_size,
    )
    return _Reference(drawn, lambda size_bytes: link.time_us(operation, size_bytes, ranks))


def _fit(points: list[SizePoint], operation: str, ranks: int) -> LinkFit:
    link, sizes = fitted_link(points, bus_factor(operation, ranks)), [point.size_bytes for point in points]
    drawn = np.unique(np.geomspace(min(sizes), max(sizes), _CURVE_POINTS).round())
    curve = zip(drawn, link.time_us(operation, drawn, ranks), strict=True)
    return LinkFit(
        latency_us=link.latency_us,
        algbw_bytes_per_s=1e6 / link.us_per_byte,
        busbw_bytes_per_s=1e6 / link.us_per_byte * link.bus_factor,
        curve=tuple(size_point(size, time_us, link.bus_factor) for size, time_us in curve),
    )


def _size_classes(sizes: Amounts) -> Numbers:
    """Give each size a class of its own, unless there are too many to draw."""
    distinct, classes = np.unique(sizes, return_inverse=True)
    if len(distinct) <= _MOST_POINTS:
        return classes
    return np.searchsorted(np.geomspace(distinct[0], distinct[-1], _MOST_POINTS + 1)[1:-1], sizes)


def _warmup(matching: Matching, rows: Numbers, in_warmup_step: Flags) -> Flags:
    """Mark, among the calls of one size, those of warm-up steps and the slow first ones that set up a connection."""
    warmup = in_warmup_step.copy()
    rest = np.flatnonzero(~warmup)
    if len(rest):
        times_us = matching.link_us[rows[rest]]
        warmup[rest[: np.argmin(times_us > _WARMUP_RATIO * np.median(times_us))]] = True
    return warmup


def _point(matching: Matching, rows: Numbers, factor: float, warmup: bool, reference: _Reference | None) -> SizePoint:
    sizes = matching.message_bytes[rows]
    size_bytes = float(np.sort(sizes)[len(rows) // 2])
    time_us = float(np.median(matching.link_us[rows] * (size_bytes / sizes)))
    point = size_point(size_bytes, time_us, factor, len(rows), warmup)
    if reference is None:
        return point
    expected = rate_of(size_bytes * factor, reference.time_us(np.array([size_bytes]))[0])
    return structs.replace(point, expected_busbw_bytes_per_s=expected)


def _timer_reading(matching: Matching, rows: Numbers) -> TimerReading:
    label = matching.label
    members = np.flatnonzero(np.isin(label, label[rows]))
    longest_us = np.zeros(len(label))
    np.fmax.at(longest_us, label[members], matching.calls.duration_us[members])
    total_us, transfer_us = float(longest_us[label[rows]].sum()), float(matching.transfer_us[rows].sum())
    return TimerReading(
        size_bytes=float(matching.message_bytes[rows].sum()),
        total_us=total_us,
        waiting_us=total_us - transfer_us,
        sharing_us=transfer_us - float(matching.link_us[rows].sum()),
    )
