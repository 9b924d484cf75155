"""Line up the ranks' calls where the trace gives no sequence numbers, and with them the ranks' clocks.

Calls of one kind (operation and size) are paired in order within a step when both sides have equally many. Those
pairs give the offset between the clocks. What is left is paired by time, so a lost or extra call costs only itself.
Each rank is aligned with all that came before it, so a call that the first rank lost still matches among the rest.
"""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.calls import Calls
from ddp_buckets_plugin.model.limits import MOST
from ddp_buckets_plugin.model.trace import NO_INDEX, Flags, Numbers, Times

#: How fast the clocks of two hosts may run apart.
_DRIFT = 5e-5
#: A search for the offset tries this many partners for a call, each on this many calls.
_SEARCH_WIDTH = 64
#: The obvious pairing of calls gives way to another only if that brings their ends this many times closer together.
BETTER_FIT = 4
#: Among fewer calls than this, some other offset would fit better by chance.
_CALLS_TO_OVERRULE = 8
#: Bounds the work of pairing calls by time.
_PAIRING_ROUNDS = 6
#: If this share of the pairs end together by the wall clocks, those clocks are right.
_CONFIRMING_SHARE = 0.1


class Lane(Struct, frozen=True, kw_only=True):
    """The calls of one rank in launch order, by its host's wall clock."""

    kind: Numbers
    step: Numbers
    start_us: Times
    #: The launch, for a call that was not timed.
    end_us: Times
    #: Whether it was timed, and ends at the same moment on all ranks. Such calls tie the clocks together.
    anchor: Flags
    #: A time that rises with the launches. It keeps the calls in order when those of other lanes are added.
    order_us: Times


class Tolerance(Struct, frozen=True, kw_only=True):
    #: How far apart the ends of one collective may lie.
    slack_us: float
    #: Whether the lanes may belong to different groups, so that pairs by order can be false.
    mixed: bool
    #: Whether two calls are paired only if they ran at the same time.
    must_overlap: bool
    #: Whether the lanes may number the same step differently, as under DDP's ``join()``.
    may_be_shifted: bool = False


def align(lanes: list[Lane], tolerance: Tolerance) -> list[Numbers]:
    """Label each lane's calls, so that the calls of one collective share a label."""
    known = lanes[0]
    labels = [np.arange(len(known.kind))]
    for given in lanes[1:]:
        lane = _renumbered(known, given, tolerance.slack_us) if tolerance.may_be_shifted else given
        partner, offset_us = _find_partners(known, lane, tolerance)
        new = partner == NO_INDEX
        if new.any():
            partner[new] = len(known.kind) + np.arange(new.sum())
            known = _extended(known, lane, new, offset_us)
        labels.append(partner)
    return labels


def pair_nearest(kind_a: Numbers, time_a_us: Times, kind_b: Numbers, time_b_us: Times) -> tuple[Numbers, Numbers]:
    """Return the positions in a and b of pairs of one kind: first each other's nearest, then the same of the rest."""
    partner = np.full(len(kind_a), NO_INDEX, np.int64)
    a, b = np.arange(len(kind_a)), np.arange(len(kind_b))
    for _ in range(_PAIRING_ROUNDS):
        if not len(a) or not len(b):
            break
        in_b = _nearest(kind_a[a], time_a_us[a], kind_b[b], time_b_us[b])
        in_a = _nearest(kind_b[b], time_b_us[b], kind_a[a], time_a_us[a])
        mutual = (in_a[in_b] == np.arange(len(a))) & (kind_a[a] == kind_b[b[in_b]])
        partner[a[mutual]] = b[in_b[mutual]]
        a, b = a[~mutual], np.delete(b, in_b[mutual])
    paired = np.flatnonzero(partner != NO_INDEX)
    return paired, partner[paired]


def _renumbered(known: Lane, lane: Lane, slack_us: float) -> Lane:
    """Shift the lane's steps by the number under which most pairs ran together, by the wall clocks."""

    def fit(shifted: Lane) -> float:
        partner = _pair_in_order(known, shifted)
        own = np.flatnonzero((partner != NO_INDEX) & lane.anchor)
        return float(_overlap(known, partner[own], lane, own, 0.0, slack_us).mean()) if len(own) else 0.0

    most = len(np.unique(lane.step)) // 2
    best = max((replace(lane, step=lane.step + shift) for shift in sorted(range(-most, most + 1), key=abs)), key=fit)
    return best if fit(best) >= MOST else lane


def _find_partners(known: Lane, lane: Lane, tolerance: Tolerance) -> tuple[Numbers, float]:
    """Return the position in ``known`` of each of the lane's calls, and by how much the lane's clock is ahead."""
    partner, slack_us = _pair_in_order(known, lane), tolerance.slack_us
    apart_us = _ends_apart_us(known, lane, partner)
    offset_us = middle_us(apart_us) if len(apart_us) else 0.0
    misfit_us = middle_us(np.abs(apart_us - offset_us)) if len(apart_us) else np.inf
    if tolerance.mixed and (confirmed_us := confirmed_offset_us(apart_us, slack_us)) is not None:
        offset_us = confirmed_us
    elif not len(apart_us) or (misfit_us > slack_us and _may_be_overruled(known, lane, partner, slack_us)):
        found_us, found_misfit_us = _search_offset(known, lane)
        if found_misfit_us * BETTER_FIT < misfit_us:
            partner[:], offset_us = NO_INDEX, found_us
    if tolerance.must_overlap:
        own = np.flatnonzero((partner != NO_INDEX) & lane.anchor)
        own = own[known.anchor[partner[own]]]
        partner[own[~_overlap(known, partner[own], lane, own, offset_us, slack_us)]] = NO_INDEX
    if (partner == NO_INDEX).any():
        _pair_by_time(known, lane, partner, offset_us, slack_us)
    return partner, offset_us


def _may_be_overruled(known: Lane, lane: Lane, partner: Numbers, slack_us: float) -> bool:
    """On a slow link even true pairs end far apart. So they are kept if every call has one, and each pair overlaps."""
    if lane.anchor.sum() < _CALLS_TO_OVERRULE:
        return False
    own = np.flatnonzero(lane.anchor & known.anchor[partner])
    return bool((partner == NO_INDEX).any() or not _overlap(known, partner[own], lane, own, 0.0, slack_us).all())


def _pair_in_order(known: Lane, lane: Lane) -> Numbers:
    kinds = max(known.kind.max(), lane.kind.max()) + 1
    known_keys, keys = known.step * kinds + known.kind, lane.step * kinds + lane.kind
    if np.array_equal(known_keys, keys) and (np.diff(known.order_us) >= 0).all():
        return np.arange(len(keys))
    known_order, order = np.lexsort((known.order_us, known_keys)), np.argsort(keys, kind="stable")
    known_keys, keys = known_keys[known_order], keys[order]
    known_first, first = np.searchsorted(known_keys, keys), np.searchsorted(keys, keys)
    as_many = np.searchsorted(known_keys, keys, "right") - known_first == np.searchsorted(keys, keys, "right") - first
    partner = np.full(len(keys), NO_INDEX, np.int64)
    partner[order[as_many]] = known_order[(known_first + np.arange(len(keys)) - first)[as_many]]
    return partner


def _ends_apart_us(known: Lane, lane: Lane, partner: Numbers) -> Times:
    """Return how much later each pair ends in the lane, for the pairs that say most about the clocks."""
    paired = partner != NO_INDEX
    anchored = paired & lane.anchor & known.anchor[partner]
    own = anchored if anchored.any() else paired
    apart_us: Times = lane.end_us[own] - known.end_us[partner[own]]
    return apart_us


def _search_offset(known: Lane, lane: Lane) -> tuple[float, float]:
    """Find the offset under which most ends coincide, by trying partners for a few calls of the lane."""
    shared = np.isin(lane.kind, known.kind)
    usable = np.flatnonzero(shared & lane.anchor if (shared & lane.anchor).any() else shared)
    if not len(usable):
        return 0.0, np.inf
    windows_apart_us = float(np.median(lane.end_us) - np.median(known.end_us))

    def candidates_us(pivot: int) -> Times:
        apart_us: Times = lane.end_us[pivot] - known.end_us[known.kind == lane.kind[pivot]]
        return apart_us[np.argsort(np.abs(apart_us - windows_apart_us))[:_SEARCH_WIDTH]]

    # Three calls are tried, since any one may be the very call that the other ranks lack.
    offsets_us = np.concatenate([candidates_us(usable[len(usable) * fifths // 5]) for fifths in (1, 2, 3)])
    offsets_us = offsets_us[np.argsort(np.abs(offsets_us - windows_apart_us))]
    sample = usable[:: max(1, len(usable) // _SEARCH_WIDTH)]
    tried_us = (lane.end_us[sample] - offsets_us[:, None]).ravel()
    nearest = _nearest(np.tile(lane.kind[sample], len(offsets_us)), tried_us, known.kind, known.end_us)
    misses_us = np.sort(np.abs(known.end_us[nearest] - tried_us).reshape(len(offsets_us), -1))
    # The upper median, since every candidate fits its own pivot exactly.
    misfits_us = misses_us[:, len(sample) // 2]
    best = np.argmin(np.round(misfits_us))
    return float(offsets_us[best]), float(misfits_us[best])


def _pair_by_time(known: Lane, lane: Lane, partner: Numbers, offset_us: float, slack_us: float) -> None:
    taken = np.zeros(len(known.kind), np.bool_)
    taken[partner[partner != NO_INDEX]] = True
    own, free = np.flatnonzero(partner == NO_INDEX), np.flatnonzero(~taken)
    in_own, in_free = pair_nearest(lane.kind[own], lane.end_us[own] - offset_us, known.kind[free], known.end_us[free])
    own, free = own[in_own], free[in_free]
    need_not_overlap = ~(lane.anchor[own] & known.anchor[free]) & (lane.step[own] == known.step[free])
    plausible = need_not_overlap | _overlap(known, free, lane, own, offset_us, slack_us)
    partner[own[plausible]] = free[plausible]


def _overlap(known: Lane, theirs: Numbers, lane: Lane, own: Numbers, offset_us: float, slack_us: float) -> Flags:
    """Mark the pairs of calls that ran at the same time."""
    slack_us += _DRIFT * float(np.ptp(lane.end_us))
    last_start_us = np.maximum(known.start_us[theirs], lane.start_us[own] - offset_us)
    return last_start_us <= np.minimum(known.end_us[theirs], lane.end_us[own] - offset_us) + slack_us


def _nearest(kind: Numbers, time_us: Times, their_kind: Numbers, their_time_us: Times) -> Numbers:
    """Return for each call the nearest of theirs, which is of the same kind if they have one."""
    earliest_us = min(time_us.min(), their_time_us.min())
    # The kinds are moved far apart in time, so that one search serves all and finds the same kind first.
    stretch_us = 3 * (max(time_us.max(), their_time_us.max()) - earliest_us) + 1
    places = kind * stretch_us + (time_us - earliest_us)
    their_places = their_kind * stretch_us + (their_time_us - earliest_us)
    order = np.argsort(their_places, kind="stable")
    ordered = their_places[order]
    nearest: Numbers = order[np.searchsorted((ordered[1:] + ordered[:-1]) / 2, places)]
    return nearest


def _extended(known: Lane, lane: Lane, new: Flags, offset_us: float) -> Lane:
    return Lane(
        kind=np.concatenate((known.kind, lane.kind[new])),
        step=np.concatenate((known.step, lane.step[new])),
        start_us=np.concatenate((known.start_us, lane.start_us[new] - offset_us)),
        end_us=np.concatenate((known.end_us, lane.end_us[new] - offset_us)),
        anchor=np.concatenate((known.anchor, lane.anchor[new])),
        order_us=np.concatenate((known.order_us, lane.order_us[new] - offset_us)),
    )


def middle_us(values_us: Times) -> float:
    """Return a median that is one of the values, so that it never falls between two clusters."""
    return float(np.sort(values_us)[len(values_us) // 2])


def confirmed_offset_us(apart_us: Times, slack_us: float) -> float | None:
    """Return the small offset between two wall clocks, if enough pairs of calls end together by those clocks.

    Where subgroups are unnamed, most pairs can be calls of different groups, so the median of all is no guide.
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
