"""How far each rank's clock is from the others, worked out from the collectives and not from the clocks."""

import numpy as np

from ddp_buckets_plugin.analysis.communication.calls import Calls
from ddp_buckets_plugin.model.columns import Numbers, Times

_CONFIRMING_SHARE = 0.1


def middle_us(values_us: Times) -> float:
    """Return a median that is one of the values, so that it never falls between two clusters."""
    return float(np.sort(values_us)[len(values_us) // 2])


def confirmed_offset_us(apart_us: Times, slack_us: float) -> float | None:
    """Return the small error of two wall clocks under which a good part of the ends coincide, which is no chance.

    Among unnamed subgroups most pairs of calls can be false, and then their median is no guide.
    """
    close_us = apart_us[np.abs(apart_us) <= slack_us]
    return middle_us(close_us) if len(close_us) > _CONFIRMING_SHARE * len(apart_us) else None


def estimate_offsets(calls: Calls, label: Numbers, mixed_slack_us: float | None) -> dict[int, float]:
    """Return what to subtract from each rank's times to bring them onto one clock.

    Symmetric collectives end together. Ranks that share none are tied by their messages or broadcasts, and ranks that
    share nothing are left to their wall clocks. ``mixed_slack_us`` is given if labels may still join subgroups.
    """
    timed = ~np.isnan(calls.end_us)
    shared = timed & (np.bincount(label[timed], minlength=len(label))[label] > 1)
    common_end_us = np.full(len(label), np.nan)
    offsets: dict[int, float] = {}

    def settle(rank: int, offset_us: float) -> None:
        offsets[rank] = offset_us
        rows = calls.rows[rank]
        first = shared[rows] & np.isnan(common_end_us[label[rows]])
        common_end_us[label[rows][first]] = calls.end_us[rows][first] - offset_us

    def settle_if_tied(rank: int, symmetric: bool) -> bool:
        rows, wall_us = calls.rows[rank], calls.wall_offsets_us[rank]
        apart_us = calls.end_us[rows] - wall_us - common_end_us[label[rows]]
        usable = ~np.isnan(apart_us) & (calls.symmetric[rows] == symmetric)
        if not usable.any():
            return False
        durations_us = None if symmetric else (calls.end_us[rows] - calls.start_us[rows])[usable]
        settle(rank, wall_us + _clock_error_us(apart_us[usable], durations_us, mixed_slack_us))
        return True

    for rank, rows in calls.rows.items():
        if not shared[rows].any():
            offsets[rank] = calls.wall_offsets_us[rank]
    while waiting := [rank for rank in calls.rows if rank not in offsets]:
        progress = sum(settle_if_tied(rank, symmetric=True) for rank in waiting)
        if not progress and not any(settle_if_tied(rank, symmetric=False) for rank in waiting):
            settle(waiting[0], calls.wall_offsets_us[waiting[0]])
    return offsets


def _clock_error_us(apart_us: Times, durations_us: Times | None, mixed_slack_us: float | None) -> float:
    """``durations_us`` is given for calls that need not end together."""
    error_us = middle_us(apart_us)
    if durations_us is not None:
        # The two ends of a message differ by up to its duration, so a wall clock that is that close is better.
        return 0.0 if abs(error_us) <= middle_us(durations_us) else error_us
    confirmed_us = None if mixed_slack_us is None else confirmed_offset_us(apart_us, mixed_slack_us)
    return error_us if confirmed_us is None else confirmed_us
