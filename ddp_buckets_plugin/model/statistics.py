"""Summaries of repeated measurements, and whether a change exceeds their noise."""

import math
import statistics
from collections.abc import Iterable, Sequence

from msgspec import Struct

#: One step shows no scatter, so this share of it stands in.
_NOISE_OF_ONE_STEP = 0.03
#: Clocks and temperature move even a steady job by this share between runs.
LEAST_NOISE = 0.01


class Spread(Struct, frozen=True, kw_only=True):
    count: int
    minimum: float
    lower_quartile: float
    median: float
    upper_quartile: float
    maximum: float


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


def noise_between(base: Sequence[float], run: Sequence[float]) -> float | None:
    """Return the noise, or None unless each side has two steps.

    Only the spread of each side towards the other counts, so that one slow step in the slower run cannot hide a
    regression. The factor keeps false alarms at or under about 5% from two steps up. It stops shrinking with more
    steps, since what drifts between two runs does not average out.
    """
    first, second = spread_of(base), spread_of(run)
    if first is None or second is None or (steps := min(first.count, second.count)) < 2:
        return None
    low, high = (first, second) if first.median <= second.median else (second, first)
    facing = math.hypot(low.upper_quartile - low.median, high.median - high.lower_quartile)
    return max(max(3.0, 9 / (steps - 1)) * facing, LEAST_NOISE * low.median)


def known(value: float) -> float | None:
    """Turn the NaN of a table into the None of a result."""
    return None if value != value else float(value)


def rate_of(size_bytes: float, time_us: float) -> float | None:
    return float(size_bytes / time_us * 1e6) if size_bytes > 0 and time_us > 0 else None


def step_noise_us(steps_us: Sequence[float]) -> float:
    """Return the least change of the typical step that is worth acting on."""
    if len(steps_us) < 2:
        return _NOISE_OF_ONE_STEP * sum(steps_us)
    return max(statistics.stdev(steps_us) / math.sqrt(len(steps_us)), LEAST_NOISE * statistics.median(steps_us))


def gain_noise_us(gains_us: Sequence[float], on_kernels: bool) -> float:
    """Return a 95% bound on the typical gain. Only steps that gain less count against it."""
    count = len(gains_us)
    if count == 1:
        # Kernels take the same time in each step, but one step on the host proves nothing.
        return 0.0 if on_kernels else math.inf
    middle_us = statistics.median(gains_us)
    deviation_us = math.sqrt(2 * sum(max(middle_us - gain_us, 0) ** 2 for gain_us in gains_us) / (count - 1))
    students_t = 2 + 10 / (count - 1) ** 2
    return students_t * deviation_us / math.sqrt(count)
