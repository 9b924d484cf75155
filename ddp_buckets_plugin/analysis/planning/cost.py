"""What an all-reduce costs: a latency and a rate, fitted to the run's own transfers."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.link import LinkSample

#: Sizes closer than this ratio cannot tell latency from rate.
_DISTINCT_SIZES = 1.5
_LEAST_RATE_DOUBT = 0.1
_BYTES_PER_US_AT_ONE_GBIT = 125


class LinkCost(Struct, frozen=True, kw_only=True):
    #: None when the sizes seen do not tell it; ``us_per_byte`` then covers the whole time.
    latency_us: float | None
    us_per_byte: float
    #: The share by which ``us_per_byte`` may be off.
    rate_doubt: float


def fit_cost(samples: Iterable[LinkSample]) -> LinkCost | None:
    """Fit time = latency + size / rate to the median time of each size."""
    times_by_size = defaultdict(list)
    for sample in samples:
        if sample.size_bytes > 0 and sample.time_us > 0:
            times_by_size[sample.size_bytes].append(sample.time_us)
    if not times_by_size:
        return None
    sizes = np.array(list(times_by_size), np.float64)
    times = np.array([statistics.median(each) for each in times_by_size.values()])
    latency_us, us_per_byte = None, float(times.sum() / sizes.sum())
    if sizes.max() >= _DISTINCT_SIZES * sizes.min():
        # Long transfers scatter more, and unweighted they would decide the latency too.
        slope, intercept = np.polyfit(sizes, times, 1, w=times**-0.5)
        if slope > 0:
            latency_us, us_per_byte = (float(intercept), float(slope)) if intercept > 0 else (0.0, us_per_byte)
    misfit = float(np.abs((latency_us or 0) + sizes * us_per_byte - times).sum() / times.sum())
    doubt = max(misfit, _LEAST_RATE_DOUBT * (2 if latency_us is None else 1))
    return LinkCost(latency_us=latency_us, us_per_byte=us_per_byte, rate_doubt=doubt)


def nominal_cost(link_gbit: float, ranks: int) -> LinkCost:
    """A ring all-reduce at the link's full rate, which real links fall short of."""
    us_per_byte = _trips(ranks) / (link_gbit * _BYTES_PER_US_AT_ONE_GBIT)
    return LinkCost(latency_us=None, us_per_byte=us_per_byte, rate_doubt=0.4)


def bus_gbit(cost: LinkCost, ranks: int) -> float:
    return _trips(ranks) / (cost.us_per_byte * _BYTES_PER_US_AT_ONE_GBIT)


def _trips(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks
