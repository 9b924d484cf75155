"""How large a difference between two medians step-to-step variation alone can produce."""

import math
from collections.abc import Sequence

from ddp_buckets_plugin.analysis.statistics import spread_of

#: Clocks and temperature move even a steady job by this share between runs.
LEAST_NOISE = 0.01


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
    return max(max(3.0, 9 / (steps - 1)) * facing, LEAST_NOISE * first.median)
