"""Summaries of repeated measurements, and whether a change exceeds their noise."""

import math
import statistics
from collections.abc import Iterable, Sequence

from msgspec import Struct

#: Clocks and temperature move even a steady job by this share between runs.
LEAST_NOISE = 0.01
_CHANCE = 0.05


class Spread(Struct, frozen=True, kw_only=True):
    count: int
    minimum: float
    lower_quartile: float
    median: float
    upper_quartile: float
    maximum: float


class Estimate(Struct, frozen=True):
    """What a change would do to the mean step. A negative change is a gain."""

    change_us: float
    #: None where a single step shows no scatter.
    uncertainty_us: float | None

    @property
    def gain_us(self) -> float:
        return -self.change_us


def median_of(values: Iterable[float | None]) -> float | None:
    """Return the median of the known values."""
    known = [value for value in values if value is not None]
    return float(statistics.median(known)) if known else None


def spread_of(values: Iterable[float | None]) -> Spread | None:
    known = sorted(float(value) for value in values if value is not None)
    if not known:
        return None
    lower, median, upper = statistics.quantiles(known, method="inclusive") if len(known) > 1 else known * 3
    return Spread(
        count=len(known), minimum=known[0], lower_quartile=lower, median=median, upper_quartile=upper, maximum=known[-1]
    )


def margin_of(standard_error: float, degrees_of_freedom: int, tests: int = 1) -> float:
    """Return how far an estimate can be off by chance. Of ``tests`` such estimates, all hold 19 times in 20.

    This is the one test of whether a difference exceeds noise. Student's t comes from Wallace's approximation.
    """
    z = statistics.NormalDist().inv_cdf(1 - _CHANCE / 2 / tests)
    z *= (8 * degrees_of_freedom + 3) / (8 * degrees_of_freedom + 1)
    return standard_error * math.sqrt(degrees_of_freedom * math.expm1(z**2 / degrees_of_freedom))


def noise_of(samples: Sequence[float]) -> float | None:
    """Return how far the mean of the samples can be off by chance. One sample does not tell."""
    if len(samples) < 2:
        return None
    mean = statistics.fmean(samples)
    variance = math.fsum((sample - mean) ** 2 for sample in samples) / (len(samples) - 1)
    return margin_of(math.sqrt(variance / len(samples)), len(samples) - 1)


def known(value: float) -> float | None:
    """Turn the NaN of a table into the None of a result."""
    return None if value != value else float(value)


def rate_of(size_bytes: float, time_us: float) -> float | None:
    return float(size_bytes / time_us * 1e6) if size_bytes > 0 and time_us > 0 else None
