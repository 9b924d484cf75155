"""How far each rank's clock is from the others, worked out from the collectives and not from the clocks."""

import numpy as np

from ddp_buckets_plugin.analysis.communication.calls import Calls, Numbers
from ddp_buckets_plugin.model.run import Run


def estimate_offsets(run: Run, calls: Calls, label: Numbers) -> dict[int, float]:
    """Return what to subtract from each rank's times to bring them onto one clock.

    Symmetric collectives end together. Ranks that share none are tied by their messages or broadcasts, and ranks that
    share nothing are left to their wall clocks.
    """
    timed = ~np.isnan(calls.end_us)
    shared = timed & (np.bincount(label[timed], minlength=len(label))[label] > 1)
    common_end_us = np.full(len(label), np.nan)
    offsets: dict[int, float] = {}
    origin_ns = next((trace.header.origin_ns for trace in run.traces.values()), None)

    def wall_offset_us(rank: int) -> float:
        own_ns = run.traces[rank].header.origin_ns
        return 0.0 if own_ns is None or origin_ns is None else (origin_ns - own_ns) / 1e3

    def settle(rank: int, offset_us: float) -> None:
        offsets[rank] = offset_us
        rows = calls.rows[rank]
        first = shared[rows] & np.isnan(common_end_us[label[rows]])
        common_end_us[label[rows][first]] = calls.end_us[rows][first] - offset_us

    def settle_if_tied(rank: int, symmetric: bool) -> bool:
        rows = calls.rows[rank]
        apart_us = calls.end_us[rows] - common_end_us[label[rows]]
        usable = ~np.isnan(apart_us) & (calls.symmetric[rows] == symmetric)
        if not usable.any():
            return False
        estimate_us = float(np.sort(apart_us[usable])[usable.sum() // 2])
        if not symmetric:
            # The two ends of a message differ by up to its duration, so a wall clock that is that close is better.
            doubt_us = float(np.median((calls.end_us[rows] - calls.start_us[rows])[usable]))
            estimate_us = wall_offset_us(rank) if abs(estimate_us - wall_offset_us(rank)) <= doubt_us else estimate_us
        settle(rank, estimate_us)
        return True

    for rank, rows in calls.rows.items():
        if not shared[rows].any():
            offsets[rank] = wall_offset_us(rank)
    while waiting := [rank for rank in calls.rows if rank not in offsets]:
        progress = sum(settle_if_tied(rank, symmetric=True) for rank in waiting)
        if not progress and not any(settle_if_tied(rank, symmetric=False) for rank in waiting):
            settle(waiting[0], wall_offset_us(waiting[0]))
    return offsets
