"""Summaries of repeated measurements."""

import statistics
from collections.abc import Iterable

from ddp_buckets_plugin.schema.statistics import Spread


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
