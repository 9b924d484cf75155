"""What the link should do at each message size: from nccl-tests, the probe, or a nominal speed."""

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.operations import SEND_RECV, bus_factor
from ddp_buckets_plugin.analysis.communication.traffic import Amounts
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.link import LinkTest
from ddp_buckets_plugin.schema.communication import SizePoint, Yardstick

#: A nominal speed says nothing about latency. Without an allowance every small message would fail against it.
_NOMINAL_LATENCY_US = 100.0
_NOMINAL_SIZES = 4.0 ** np.arange(1, 18)
#: How far beyond its smallest and largest size a measurement is taken to hold.
_REACH = 4


class Standard(Struct, frozen=True):
    """A yardstick, and the sizes that it can judge."""

    yardstick: Yardstick
    smallest_bytes: float
    largest_bytes: float

    def expected_us(self, size_bytes: Amounts, factor: float) -> Times:
        """Return the time at the yardstick's bus bandwidth for each size; NaN for sizes that it says nothing on."""
        points = self.yardstick.points
        sizes, rates = np.array([(point.size_bytes, point.busbw_bytes_per_s) for point in points]).T
        rate = np.exp(np.interp(np.log(size_bytes), np.log(sizes), np.log(rates)))
        # Below its smallest size a message takes no less time; above its largest it goes no faster.
        time_us = np.maximum(size_bytes, sizes[0]) * factor / rate * 1e6
        return np.where((size_bytes >= self.smallest_bytes) & (size_bytes <= self.largest_bytes), time_us, np.nan)


def choose_standard(
    tests: tuple[LinkTest, ...], link_gbit: float | None, operation: str, group_size: int | None, sizes: Amounts
) -> Standard | None:
    """A speed that the user gives comes first; then the test with as many ranks, that covers the most sizes."""
    if group_size is None:
        return None
    if link_gbit:
        return _nominal(link_gbit, bus_factor(operation, group_size), sizes)
    standards = [_measured(test, operation, group_size) for test in tests if test.operation == operation]

    def worth(standard: Standard) -> tuple[bool, float]:
        covered = (sizes >= standard.smallest_bytes) & (sizes <= standard.largest_bytes)
        return standard.yardstick.world_size == group_size, float(sizes[covered].sum())

    return max(standards, key=worth, default=None)


def size_point(size_bytes: float, time_us: float, factor: float, calls: int = 1, warmup: bool = False) -> SizePoint:
    algbw = float(size_bytes / time_us * 1e6)
    return SizePoint(
        size_bytes=round(size_bytes),
        calls=calls,
        time_us=float(time_us),
        algbw_bytes_per_s=algbw,
        busbw_bytes_per_s=algbw * factor,
        warmup=warmup,
    )


def _nominal(link_gbit: float, factor: float, sizes: Amounts) -> Standard:
    shown = _NOMINAL_SIZES[(sizes.min() / _REACH <= _NOMINAL_SIZES) & (sizes.max() * _REACH >= _NOMINAL_SIZES)]
    points = tuple(
        size_point(size, _NOMINAL_LATENCY_US + size * factor * 8 / (link_gbit * 1e3), factor)
        for size in np.union1d(shown, [sizes.min(), sizes.max()])
    )
    return Standard(Yardstick(source="nominal", label=f"a {link_gbit:g} Gbit/s link", points=points), 0, np.inf)


def _measured(test: LinkTest, operation: str, group_size: int) -> Standard:
    world_size = 2 if operation == SEND_RECV else test.world_size
    factor = bus_factor(operation, world_size or group_size)
    points = tuple(size_point(sample.size_bytes, sample.time_us, factor) for sample in test.samples)
    label = f"{'the probe' if test.tool == 'probe' else test.tool} ({test.file})"
    # A test that got as far as the plateau holds for all larger messages.
    half = next(point for point in points if point.size_bytes * _REACH >= points[-1].size_bytes)
    level = half is not points[-1] and points[-1].busbw_bytes_per_s < 1.25 * half.busbw_bytes_per_s
    return Standard(
        Yardstick(source=test.tool, label=label, points=points, world_size=world_size),
        points[0].size_bytes / _REACH,
        np.inf if level else points[-1].size_bytes * _REACH,
    )
