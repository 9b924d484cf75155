"""One model of the link: how long a collective takes, given its bytes and its ranks.

It is fed by the run's own transfers, by a link test (nccl-tests or the probe), or by a nominal speed.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import SEND_RECV, bus_factor
from ddp_buckets_plugin.model.limits import GUESS_ERROR, SAME_RATE_SHARE
from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from ddp_buckets_plugin.model.trace import Amounts, Times
from ddp_buckets_plugin.schema.communication import SizePoint

#: Sizes that span this ratio tell latency from rate. Fewer do only if they lie this close to a line.
_WIDE_RANGE = 16
_CLOSE_FIT = 0.05
#: A link test is taken to hold for sizes up to this factor beyond its smallest and its largest.
_REACH = 4
#: The share by which a measured rate may be off at least.
_LEAST_RATE_ERROR = 0.1
#: Links are sold in these multiples of a power of ten, and headers take up to this share of that.
_SOLD_AS = (1, 2, 2.5, 4, 5, 10)
_HEADER_SHARE = 0.08
_BYTES_PER_US_AT_ONE_GBIT = 125


class Link(Struct, frozen=True, kw_only=True):
    """time = latency + size / rate, for the collective that it was made from. Others scale by their bus factor."""

    bus_factor: float
    #: None when the sizes seen do not tell it; ``us_per_byte`` then covers the whole time.
    latency_us: float | None
    us_per_byte: float
    #: The share by which ``us_per_byte`` and ``latency_us`` may be off.
    rate_error: float
    #: A link test's own times say more than the line through them.
    test: LinkTest | None = None

    @property
    def bus_gbit(self) -> float:
        return self.bus_factor / (self.us_per_byte * _BYTES_PER_US_AT_ONE_GBIT)

    def us_per_byte_of(self, operation: str, ranks: int) -> float:
        return self.us_per_byte * (bus_factor(operation, ranks) / self.bus_factor)

    def time_us(self, operation: str, size_bytes: Amounts, ranks: int) -> Times:
        """NaN for the sizes on which a link test says nothing."""
        if self.test is None:
            return (self.latency_us or 0.0) + size_bytes * self.us_per_byte_of(operation, ranks)
        points = [size_point(sample.size_bytes, sample.time_us, self.bus_factor) for sample in self.test.samples]
        # A test that got as far as the plateau holds for all larger messages.
        smaller = next(point for point in points if point.size_bytes * _REACH >= points[-1].size_bytes)
        is_level = (
            smaller is not points[-1] and smaller.busbw_bytes_per_s > SAME_RATE_SHARE * points[-1].busbw_bytes_per_s
        )
        largest_bytes = math.inf if is_level else points[-1].size_bytes * _REACH
        covered = (size_bytes >= points[0].size_bytes / _REACH) & (size_bytes <= largest_bytes)
        return np.where(covered, interpolated_us(points, size_bytes, bus_factor(operation, ranks)), np.nan)


class Fabric(Struct, frozen=True, kw_only=True):
    """A link carried over to a group of another size."""

    ranks: int
    #: Those on which an all-reduce has ``latency_us``.
    measured_ranks: int
    latency_us: float
    hop_us: float
    us_per_bus_byte: float
    on_gloo: bool
    on_one_host: bool

    def wire_factor(self, operation: str) -> float:
        """Return the bytes that hold up the link for each byte of a message."""
        if self.ranks == 1:
            return 0.0
        if self.on_gloo and operation == "reduce_scatter":
            operation = "all_reduce"  # Gloo sums the whole, and then keeps one piece.
        if self.on_gloo and operation == "broadcast":
            # It sends whole copies down a tree. Within a host, the sender also gets the share of those that listen.
            return 1 - 1 / self.ranks if self.on_one_host else math.ceil(math.log2(self.ranks))
        return bus_factor(operation, self.ranks)

    def us_per_byte_of(self, operation: str) -> float:
        return self.us_per_bus_byte * self.wire_factor(operation)

    def latency_us_of(self, operation: str) -> float:
        added = self._hops(operation, self.ranks) - self._hops("all_reduce", self.measured_ranks)
        return max(self.latency_us + added * self.hop_us, 0.0) if self.ranks > 1 else 0.0

    def time_us(self, operation: str, size_bytes: Amounts) -> Times:
        return self.latency_us_of(operation) + size_bytes * self.us_per_byte_of(operation)

    def _hops(self, operation: str, ranks: int) -> float:
        """A ring hands data on once for each rank. NCCL can all-reduce over a tree instead, and gloo broadcasts so."""
        is_tree = operation == ("broadcast" if self.on_gloo else "all_reduce")
        rounds = 2 if operation == "all_reduce" or (self.on_gloo and operation == "reduce_scatter") else 1
        return rounds * (math.log2(ranks) if is_tree else ranks - 1)


def sold_gbit(link: Link) -> float:
    """Return a tested link's speed as its owner would name it, by the test's largest message."""
    gbit = link.bus_gbit
    if link.test:
        largest = link.test.samples[-1]
        gbit = largest.size_bytes * link.bus_factor / largest.time_us / _BYTES_PER_US_AT_ONE_GBIT
    sold = (multiple * 10.0 ** math.floor(math.log10(gbit)) for multiple in _SOLD_AS)
    return next((nominal for nominal in sold if abs(gbit / nominal - 1) <= _HEADER_SHARE), gbit)


def fitted_link(points: Sequence[SizePoint], factor: float) -> Link:
    """Pin the line to the quickest message, and give it the slope of least squares, which the largest ones decide.

    A free line would leave the latency to the noise of messages that take a thousand times as long.
    """
    sizes, times_us, calls = np.array([(point.size_bytes, point.time_us, point.calls) for point in points]).T
    latency_us: float | None = None
    us_per_byte = float((calls * times_us).sum() / (calls * sizes).sum())
    pivot = times_us.argmin()
    if sizes.max() >= 2 * sizes[pivot]:
        beyond = sizes - sizes[pivot]
        slope = float((calls * beyond * (times_us - times_us[pivot])).sum() / (calls * beyond**2).sum())
        intercept_us = float(times_us[pivot] - slope * sizes[pivot])
        on_line = len(points) > 2 and np.abs((intercept_us + slope * sizes) / times_us - 1).max() <= _CLOSE_FIT
        # Where even the largest message is mostly latency, the slope is noise.
        rises = slope * sizes.max() >= intercept_us / 2
        if slope > 0 and rises and intercept_us > 0 and (on_line or sizes.max() >= _WIDE_RANGE * sizes[pivot]):
            latency_us, us_per_byte = intercept_us, slope
    misses_us = [abs((latency_us or 0) + point.size_bytes * us_per_byte - point.time_us) for point in points]
    misfit = sum(misses_us) / sum(point.time_us for point in points)
    error = max(misfit, _LEAST_RATE_ERROR * (2 if latency_us is None else 1))
    return Link(bus_factor=factor, latency_us=latency_us, us_per_byte=us_per_byte, rate_error=error)


def measured_link(samples: Iterable[LinkSample], factor: float) -> Link | None:
    times_by_size = defaultdict(list)
    for sample in samples:
        times_by_size[sample.size_bytes].append(sample.time_us)
    points = [size_point(size, statistics.median(times), factor, len(times)) for size, times in times_by_size.items()]
    return fitted_link(points, factor) if points else None


def nominal_link(link_gbit: float, factor: float) -> Link:
    """A ring at the link's full rate, which real links fall short of."""
    us_per_byte = factor / (link_gbit * _BYTES_PER_US_AT_ONE_GBIT)
    return Link(bus_factor=factor, latency_us=None, us_per_byte=us_per_byte, rate_error=GUESS_ERROR)


def link_from_tests(
    tests: Iterable[LinkTest], operation: str, ranks: int, sizes: Amounts, spans_hosts: bool | None
) -> Link | None:
    """Return the tested link for a group. A test within one host says nothing of the network, nor the other way round.

    Of the rest, prefer the test with as many ranks, and then the one that covers the most of these sizes.
    """
    links = []
    for test in tests:
        # By default nccl-tests runs on one GPU, where it only copies.
        if test.operation == operation and test.world_size != 1 and {test.spans_hosts, spans_hosts} != {True, False}:
            test = replace(test, world_size=2) if operation == SEND_RECV else test
            factor = bus_factor(operation, test.world_size or ranks)
            points = [size_point(sample.size_bytes, sample.time_us, factor) for sample in test.samples]
            links.append(replace(fitted_link(points, factor), test=test))

    def worth(link: Link) -> tuple[bool, bool, float]:
        assert link.test
        covered = ~np.isnan(link.time_us(operation, sizes, ranks))
        return link.test.spans_hosts == spans_hosts, link.test.world_size == ranks, float(sizes[covered].sum())

    return max(links, key=worth, default=None)


def interpolated_us(points: Sequence[SizePoint], size_bytes: Amounts, factor: float) -> Times:
    """Below the smallest point a message takes no less time; above the largest it goes no faster."""
    sizes, rates = np.array([(point.size_bytes, point.busbw_bytes_per_s) for point in points]).T
    rate = np.exp(np.interp(np.log(size_bytes), np.log(sizes), np.log(rates)))
    return np.asarray(np.maximum(size_bytes, sizes[0]) * factor / rate * 1e6)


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
