"""Fit time = latency + size / rate to the median times of a few message sizes."""

import numpy as np

from ddp_buckets_plugin.analysis.communication.yardsticks import size_point
from ddp_buckets_plugin.schema.communication import LinkFit, SizePoint

#: Sizes that span this ratio tell latency from rate. Fewer do only if they lie this close to a line.
_WIDE_RANGE = 16
_CLOSE_FIT = 0.05
_CURVE_POINTS = 24


def fit_link(points: list[SizePoint], factor: float) -> LinkFit:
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
    drawn = np.unique(np.geomspace(sizes.min(), sizes.max(), _CURVE_POINTS).round())
    return LinkFit(
        latency_us=latency_us,
        algbw_bytes_per_s=1e6 / us_per_byte,
        busbw_bytes_per_s=1e6 / us_per_byte * factor,
        curve=tuple(size_point(size, (latency_us or 0) + size * us_per_byte, factor) for size in drawn),
    )
