"""Charge every moment of one rank's steps to a cause. Communication is left for later, as it takes all ranks.

The timeline is cut into segments wherever a step, a phase or a holdup begins or ends. Kernels are far too many for
that, so each segment only asks how much of it they cover.
"""

from enum import IntEnum

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.causes import CAUSES, INPUT, LONG_US, PHASES, Cause, Key, Place
from ddp_buckets_plugin.model.columns import among, distinct, sorted_by, take
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import NO_INDEX, Activity, Flags, Holdups, Numbers, Times, Trace
from ddp_buckets_plugin.rank.activity import RankActivity, divide_into_phases, trains
from ddp_buckets_plugin.schema.timeline import Holdup

#: Where holdups overlap, the later one here is charged.
_PRECEDENCE: tuple[Cause, ...] = ("launch", "host", "host_sync", "copy", "input", "allocator", "compile", "gc")
#: The longest places keep their names, which bounds the size of a report.
_MOST_PLACES = 20
_MOST_DRAWN = 500
_QUEUED, _IN_GRAPH, _COPIES, _ELSEWHERE = Place("queued"), Place("graph"), Place("copies"), Place("elsewhere")
_OWN_PLACES = (_QUEUED, _IN_GRAPH, _COPIES, _ELSEWHERE, None)


class _Gap(IntEnum):
    """Why the GPU ran nothing."""

    #: The host had launched nothing more.
    STARVED = 0
    #: The next kernel was queued, and started soon.
    QUEUED = 1
    #: A CUDA graph had been launched. The profiler can miss its kernels.
    IN_GRAPH = 2
    #: The next kernel was queued, and something unseen held it.
    STUCK = 3


class OwnCauses(Struct, frozen=True):
    keys: tuple[Key, ...]
    #: A row for each step and a column for each key. With its exposed communication, a row adds up to the step.
    time_us: Times


class _Charge(Struct, frozen=True):
    """The part of each segment that lies in ``during`` goes to that segment's cause and place."""

    during: Intervals
    #: One for each segment, or one for all.
    cause: Numbers | int
    where: Numbers | int


class _Segments(Struct, frozen=True, kw_only=True):
    start_us: Times
    end_us: Times
    #: Positions in ``Trace.steps`` and in ``PHASES``.
    step: Numbers
    phase: Numbers
    is_left_over: Flags
    charges: tuple[_Charge, ...]
    #: ``NO_INDEX`` finds the last, which is None.
    places: tuple[Place | None, ...]


def own_causes(trace: Trace, activity: RankActivity) -> OwnCauses:
    segments = _charge(trace, activity, activity.step_start_us.min(initial=0.0), activity.step_end_us.max(initial=0.0))
    # A row for each charge and a column for each segment.
    amounts_us = np.array([one.during.covered_us(segments.start_us, segments.end_us) for one in segments.charges])
    cause, where = np.empty((2, *amounts_us.shape), np.intp)
    for row, one in enumerate(segments.charges):
        cause[row], where[row] = one.cause, one.where % len(segments.places)
    if len(segments.places) > _MOST_PLACES:
        totals_us = np.bincount(where.ravel(), amounts_us.ravel(), len(segments.places)).astype(np.float64)
        totals_us[-len(_OWN_PLACES) :] = np.inf
        where[among(where, np.argsort(-totals_us, kind="stable")[_MOST_PLACES:])] = segments.places.index(_ELSEWHERE)
    kept, shape = (amounts_us > 1e-6).nonzero(), (len(CAUSES), len(PHASES), len(segments.places), 2)
    parts = cause[kept], segments.phase[kept[1]], where[kept], segments.is_left_over[kept[1]]
    firsts, column = distinct(np.ravel_multi_index(parts, shape))
    time_us = np.zeros((len(trace.steps), len(firsts)))
    np.add.at(time_us, (segments.step[kept[1]], column), amounts_us[kept])
    has_phases = trains(trace)
    keys = (
        Key(CAUSES[own_cause], PHASES[own_phase] if has_phases else None, segments.places[place], is_left_over)
        for own_cause, own_phase, place, is_left_over in zip(*(part[firsts].tolist() for part in parts), strict=True)
    )
    return OwnCauses(tuple(keys), time_us)


def holdups_in_step(trace: Trace, activity: RankActivity, position: int, origin_us: float) -> tuple[Holdup, ...]:
    """Return the longest stretches of a step in which the device idles, counted from ``origin_us``."""
    from_us, to_us = float(activity.step_start_us[position]), float(activity.step_end_us[position])
    segments, found = _charge(trace, activity, from_us, to_us), list[Holdup]()
    for charge in segments.charges:
        amounts_us = charge.during.covered_us(segments.start_us, segments.end_us)
        cause, where, _ = np.broadcast_arrays(charge.cause, charge.where, amounts_us)
        drawn = (segments.step == position) & (amounts_us >= (to_us - from_us) / _MOST_DRAWN)
        # A cause that is scattered over short stretches still has a place: the longest of them.
        own = np.flatnonzero((segments.step == position) & (amounts_us > 0))
        own = own[np.argsort(-amounts_us[own])]
        drawn[own[distinct(cause[own])[0]]] = True
        for row in np.flatnonzero(drawn & (cause != CAUSES.index("compute"))):
            idle = charge.during.clipped(segments.start_us[row], segments.end_us[row])
            place = segments.places[where[row]]
            holdup = Holdup(
                cause=CAUSES[cause[row]],
                where=place.label if place else None,
                start_us=float(idle.start_us[0]) - origin_us,
                end_us=float(idle.end_us[-1]) - origin_us,
                us=float(amounts_us[row]),
            )
            found.append(holdup)
    # Many short gaps over a long stretch come first, so that solid ones are drawn on top of them.
    return tuple(sorted(found, key=lambda one: one.us / (one.end_us - one.start_us)))


def _charge(trace: Trace, activity: RankActivity, *span_us: float) -> _Segments:
    nothing = np.empty(0)
    holdups = trace.holdups or Holdups(nothing, nothing, nothing.astype(np.int32), nothing.astype(np.int32), ())
    places = (*holdups.places, *_OWN_PLACES)
    present = {CAUSES[cause] for cause in set(holdups.cause.tolist())}
    layers = [(holdups.cause == CAUSES.index(cause), holdups.end_us) for cause in _PRECEDENCE if cause in present]
    if trace.has_kernels:
        starved, queued, in_graph, stuck = _idle(trace, *span_us)
        if blocking := [CAUSES.index(cause) for cause in present & {"host_sync", "copy"}]:
            layers.insert(0, (among(holdups.cause, blocking), _lead_spent_us(holdups, starved)))
    phases = divide_into_phases(trace, activity)
    edges_us = np.concatenate([phases.start_us, phases.end_us, holdups.start_us, *(ends[own] for own, ends in layers)])
    edges_us = edges_us[distinct(edges_us)[0]]
    stretch = _holding(phases.start_us, phases.end_us, edges_us[:-1])
    start_us, end_us, stretch = edges_us[:-1][stretch >= 0], edges_us[1:][stretch >= 0], stretch[stretch >= 0]
    cause = np.full(len(start_us), CAUSES.index("launch" if trace.has_kernels else "compute"))
    where = np.full(len(start_us), NO_INDEX)
    for chosen, until_us in layers:
        rows = chosen.nonzero()[0]
        found = _holding(holdups.start_us[rows], until_us[rows], start_us)
        held = rows[found[found >= 0]]
        cause[found >= 0], where[found >= 0] = holdups.cause[held], holdups.where[held]

    def always(during: Intervals, own: Cause, place: Place | None = None) -> _Charge:
        return _Charge(during, CAUSES.index(own), places.index(place))

    if trace.has_kernels:
        copying = Intervals.union(trace.copies.start_us, trace.copies.end_us) if trace.copies else Intervals.of(())
        compute, communication = activity.compute.clipped(*span_us), activity.communication.clipped(*span_us)
        charges: tuple[_Charge, ...] = (
            _Charge(starved, cause, where),
            always(queued, "launch", _QUEUED),
            always(in_graph, "launch", _IN_GRAPH),
            always(stuck, "unknown"),
            always(compute, "compute"),
            always(copying.clipped(*span_us).without(compute).without(communication), "compute", _COPIES),
        )
    else:
        charges = (_Charge(activity.communication.without(activity.compute).gaps(*span_us), cause, where),)
    position = {step.number: row for row, step in enumerate(trace.steps)}
    step = np.array([position[number] for number in phases.step.tolist()], np.int64)[stretch]
    # A DataLoader starts its workers before it labels anything.
    starts_loader = phases.is_left_over[stretch] & (cause == CAUSES.index("input"))
    phase, is_left_over = (
        np.where(starts_loader, INPUT, phases.phase[stretch]),
        phases.is_left_over[stretch] & ~starts_loader,
    )
    return _Segments(
        start_us=start_us,
        end_us=end_us,
        step=step,
        phase=phase,
        is_left_over=is_left_over,
        charges=charges,
        places=places,
    )


def _holding(start_us: Times, end_us: Times, times_us: Times) -> Numbers:
    """Return, of spans that are sorted by their start, the one that holds each time and reaches furthest."""
    # Only a span that reaches as far as all before it can be the answer.
    rows = (end_us >= np.maximum.accumulate(end_us)).nonzero()[0]
    found = take(rows, start_us[rows].searchsorted(times_us, "right") - 1, NO_INDEX)
    found[take(end_us, found, -np.inf) <= times_us] = NO_INDEX
    return found


def _idle(trace: Trace, from_us: float, to_us: float) -> list[Intervals]:
    """Return when the GPU ran nothing: one set of times for each kind of ``_Gap``."""
    start_us, end_us, launch_us = _work_by_start(trace, from_us, to_us)
    gaps = Intervals.union(start_us, end_us).gaps(from_us, to_us)
    del end_us
    # A kernel without a launch was queued before the window. After the last kernel, nothing is queued.
    is_starved = np.append(launch_us, np.inf)[start_us.searchsorted(gaps.end_us)] > gaps.start_us
    kinds = np.where(is_starved, np.int8(_Gap.STARVED), np.int8(_Gap.QUEUED))
    long = (gaps.end_us - gaps.start_us >= LONG_US).nonzero()[0]
    # All kernels of a CUDA graph have one launch.
    ordered_us = np.sort(launch_us)
    of_graph = among(launch_us, ordered_us[1:][ordered_us[1:] == ordered_us[:-1]])
    pending = Intervals.union(launch_us[of_graph], start_us[of_graph])
    in_graph = pending.uncovered_us(gaps.start_us[long], gaps.end_us[long]) < LONG_US
    # A copy from pageable memory starts only once the host has staged its data.
    before_copy = among(gaps.end_us[long], trace.copies.start_us if trace.copies else [])
    kinds[long] = np.where(is_starved[long] | before_copy, np.int8(_Gap.STARVED), np.int8(_Gap.STUCK))
    kinds[long[in_graph]] = np.int8(_Gap.IN_GRAPH)
    return [Intervals(gaps.start_us[own], gaps.end_us[own]) for own in (kinds == int(kind) for kind in _Gap)]


def _work_by_start(trace: Trace, from_us: float, to_us: float) -> list[Times]:
    """Return the starts, ends and launches of the kernels and copies that bear on a span."""
    work: list[Activity] = [trace.compute, trace.communication, *filter(None, [trace.copies])]

    def joined(column: str) -> Times:
        return np.concatenate([getattr(own, column) for own in work])

    rows = sorted_by(np.flatnonzero((joined("end_us") >= from_us) & ~(joined("launch_us") > to_us)), joined("start_us"))
    return [joined(column)[rows] for column in ("start_us", "end_us", "launch_us")]


def _lead_spent_us(holdups: Holdups, starved: Intervals) -> Times:
    """Return until when each call is to blame for a starving GPU.

    While the host waits for the GPU, the GPU is busy. It idles afterwards, because the host has lost its lead, and
    that lead would have bridged as much idle time as the host has waited.
    """
    if not len(starved.start_us):
        return holdups.end_us
    done_us = np.cumsum(starved.end_us - starved.start_us)
    allowed_us = starved.covered_us(np.full_like(holdups.end_us, -np.inf), holdups.end_us)
    allowed_us += starved.uncovered_us(holdups.start_us, holdups.end_us)
    gap = np.minimum(done_us.searchsorted(allowed_us), len(done_us) - 1)
    return np.asarray(np.maximum(starved.end_us[gap] - np.maximum(done_us[gap] - allowed_us, 0.0), holdups.end_us))
