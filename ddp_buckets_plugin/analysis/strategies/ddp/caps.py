"""Which caps can have produced a layout."""

import math
from collections.abc import Sequence

from msgspec import Struct

from ddp_buckets_plugin.analysis.strategies.ddp.rule import DEFAULT_CAP_BYTES, FIRST_LIMIT_BYTES
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.units import MIB


class CapInterval(Struct, frozen=True):
    """The caps above ``low_bytes`` and up to ``high_bytes``."""

    low_bytes: int
    high_bytes: float

    def admits(self, cap_bytes: int) -> bool:
        return self.low_bytes < cap_bytes <= self.high_bytes

    def roundest_bytes(self) -> int:
        """Return the cap in the interval that a person is most likely to have typed."""
        if self.admits(DEFAULT_CAP_BYTES):
            return DEFAULT_CAP_BYTES
        for step_mb in (100, 50, 10, 5, 1, 0.5, 0.1, 0.01, 0.001):
            cap_bytes = int((self.low_bytes // (step_mb * MIB) + 1) * step_mb * MIB)
            if self.admits(cap_bytes):
                return cap_bytes
        return self.low_bytes + 1


def cap_interval(buckets: Sequence[Sequence[Slot]], *, small_first: bool) -> CapInterval | None:
    """Return the caps under which the rule fills ``buckets`` in this order, or None if there are none.

    ``small_first`` says that the first bucket of each dtype closes at 1 MiB instead.
    """
    by_dtype: dict[str | None, list[Sequence[Slot]]] = {}
    for slots in buckets:
        if slots and not slots[0].sparse:
            by_dtype.setdefault(slots[0].tensor.dtype, []).append(slots)
    low, high = 0, math.inf
    for series in by_dtype.values():
        for position, slots in enumerate(series):
            still_open = sum(slot.tensor.size_bytes or 0 for slot in slots[:-1])
            closed_at = math.inf if position == len(series) - 1 else still_open + (slots[-1].tensor.size_bytes or 0)
            if position > 0 or not small_first:
                low, high = max(low, still_open), min(high, closed_at)
            elif not still_open < FIRST_LIMIT_BYTES <= closed_at:
                return None
    return CapInterval(low, high) if low < high else None


def fits_default(buckets: Sequence[Sequence[Slot]]) -> bool:
    interval = cap_interval(buckets, small_first=True)
    return interval is not None and interval.admits(DEFAULT_CAP_BYTES)


def fits_some_cap(buckets: Sequence[Sequence[Slot]]) -> bool:
    return any(cap_interval(buckets, small_first=small_first) for small_first in (True, False))
