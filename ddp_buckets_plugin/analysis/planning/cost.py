"""What an all-reduce costs: a latency and a rate, fitted to the run's own transfers."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.link_fit import fit_link
from ddp_buckets_plugin.analysis.communication.operations import bus_factor
from ddp_buckets_plugin.analysis.communication.yardsticks import size_point
from ddp_buckets_plugin.model.link import LinkSample

_LEAST_RATE_DOUBT = 0.1
_NOMINAL_RATE_DOUBT = 0.4
_BYTES_PER_US_AT_ONE_GBIT = 125


class LinkCost(Struct, frozen=True, kw_only=True):
    #: None when the sizes seen do not tell it; ``us_per_byte`` then covers the whole time.
    latency_us: float | None
    us_per_byte: float
    #: The share by which ``us_per_byte`` may be off.
    rate_doubt: float


def fit_cost(samples: Iterable[LinkSample]) -> LinkCost | None:
    times_by_size = defaultdict(list)
    for sample in samples:
        times_by_size[sample.size_bytes].append(sample.time_us)
    if not times_by_size:
        return None
    points = [size_point(size, statistics.median(times), 1, len(times)) for size, times in times_by_size.items()]
    fit = fit_link(points, 1)
    us_per_byte = 1e6 / fit.algbw_bytes_per_s
    misses_us = [abs((fit.latency_us or 0) + point.size_bytes * us_per_byte - point.time_us) for point in points]
    misfit = sum(misses_us) / sum(point.time_us for point in points)
    doubt = max(misfit, _LEAST_RATE_DOUBT * (2 if fit.latency_us is None else 1))
    return LinkCost(latency_us=fit.latency_us, us_per_byte=us_per_byte, rate_doubt=doubt)


def nominal_cost(link_gbit: float, ranks: int) -> LinkCost:
    """A ring all-reduce at the link's full rate, which real links fall short of."""
    us_per_byte = bus_factor("all_reduce", ranks) / (link_gbit * _BYTES_PER_US_AT_ONE_GBIT)
    return LinkCost(latency_us=None, us_per_byte=us_per_byte, rate_doubt=_NOMINAL_RATE_DOUBT)


def bus_gbit(cost: LinkCost, ranks: int) -> float:
    return bus_factor("all_reduce", ranks) / (cost.us_per_byte * _BYTES_PER_US_AT_ONE_GBIT)
