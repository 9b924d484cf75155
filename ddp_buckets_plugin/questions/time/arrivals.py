"""Who arrives last at each collective, by how much and in which phase, and whether that could be noise."""

import math
from functools import cache

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.calls import rows_by_label
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.statistics import known
from ddp_buckets_plugin.model.trace import NO_INDEX, Flags, Numbers, Times
from ddp_buckets_plugin.rank.activity import OPTIMIZER, PHASES, unshared_start_us
from ddp_buckets_plugin.schema.communication import Arrivals, Straggler

_MAP_RANKS = 64
_LISTED = 8
#: The ranks whose phases stand for "the others".
_COMPARED_RANKS = 8
#: A delay matters from this share of the step. It must also exceed a floor, which on the CPU is a few time slices
#: of the scheduler.
_LATE_SHARE = 0.05
_GPU_FLOOR_US = 500.0
_CPU_FLOOR_US = 10_000.0
#: The share of the delay that the rank's own work must account for.
_EXPLAINED = 0.5
_RECURRING_SHARE = 0.75
_DOMINANT_SHARE = 0.1
_MANY_RANKS = 4
#: The chance of blaming some rank of a run in which delays strike at random.
_FALSE_ALARM = 0.002


class Lateness(Struct, frozen=True, kw_only=True):
    #: Those that share a timed collective with another.
    ranks: list[int]
    steps: list[int]
    #: A line for each rank and a column for each step; NaN where the rank shared no collective.
    late_us: Times
    #: For each rank, the collectives at which it arrived last.
    last_count: Numbers
    #: Like ``late_us``: of its calls that came last, the position of the one that was waited for longest.
    latest_call: Numbers


class _Meetings(Struct, frozen=True, kw_only=True):
    #: For each call, how long the median rank waited for it.
    late_us: Times
    #: How much longer than the median rank it waited itself. The root of a broadcast can be the only one to wait
    #: for a slow rank, and is then late at the next collective through no fault of its own.
    held_us: Times
    #: The positions of the calls that came last.
    last: Numbers


class _Suspect(Struct, frozen=True, kw_only=True):
    """A line for each step. The tables have a column for each of ``PHASES``, and NaN where a trace lacks the step."""

    rank: int
    last_count: int
    #: Without a backward pass, all of a step counts as one phase that has no name.
    has_phases: bool
    late_us: Times
    is_late: Flags
    #: The steps in which it was not late because another rank was later still.
    is_masked: Flags
    own_us: Times
    usual_us: Times


def arrival_map(evidence: Evidence) -> Arrivals:
    lateness = measure_lateness(evidence.run, evidence.matching)
    late_us = np.nan_to_num(lateness.late_us)
    shown = outliers_and_sample(late_us.sum(axis=1), _MAP_RANKS)
    return Arrivals(
        ranks=tuple(lateness.ranks[line] for line in shown),
        steps=tuple(lateness.steps),
        late_us=tuple(tuple(map(known, line)) for line in lateness.late_us[shown].tolist()),
        last_rank=tuple(lateness.ranks[int(column.argmax())] if column.any() else None for column in late_us.T),
        unknown=None if lateness.steps else why_no_arrivals(evidence.run),
        rank_count=len(lateness.ranks),
        latest_call=tuple(
            tuple(None if call == NO_INDEX else call for call in line) for line in lateness.latest_call[shown].tolist()
        ),
    )


def why_no_arrivals(run: Run) -> str:
    if (run.world_size or len(run.ranks)) <= 1:
        return "The run has one rank, so nobody waits."
    if sum(own.complete for own in run.ranks.values()) < 2:
        return "This takes the whole traces of at least two ranks. Put every rank's trace in the run's folder."
    return "The ranks share no timed collective in this window."


def outliers_and_sample(scores: Times, limit: int) -> list[int]:
    """Return up to ``limit`` positions in rising order: the highest scores, the lowest, and a spread of the rest."""
    if len(scores) <= limit:
        return list(range(len(scores)))
    order = np.argsort(-scores, kind="stable")
    rest = order[limit // 2 :]
    sample = rest[np.linspace(0, len(rest) - 1, limit - limit // 2).astype(int)]
    return sorted([*order[: limit // 2].tolist(), *sample.tolist()])


def measure_lateness(run: Run, matching: Matching) -> Lateness:
    calls, label = matching.calls, matching.label
    usable = ~np.isnan(calls.end_us) & ~calls.point_to_point
    rows = np.flatnonzero(usable & (np.bincount(label[usable], minlength=len(label))[label] > 1))
    ranks, line = np.unique(calls.rank[rows], return_inverse=True)
    on_gpu = np.array([run.ranks[rank].has_kernels for rank in ranks.tolist()], np.bool_)[line]
    # On the CPU a call may queue for one of gloo's threads, but the rank has arrived once it has made the call.
    arrival_us = np.where(on_gpu, calls.start_us[rows], np.minimum(calls.launch_us[rows], calls.start_us[rows]))
    if any(own.strategy == "zero_redundancy" for own in run.ranks.values()):
        after_update = np.array([calls.kinds[row].role == "parameter_broadcast" for row in rows.tolist()], np.bool_)
        arrival_us = np.where(after_update, np.fmin(calls.ready_us[rows], arrival_us), arrival_us)
    offset_us = np.array([matching.offsets_us[rank] for rank in ranks.tolist()])[line]
    meetings = _meetings(run, matching, rows, arrival_us, offset_us)
    behind_us = meetings.late_us
    if (on_gpu & matching.calls.is_bucket[rows]).any():
        # A bucket's kernel starts later than it was full if it queues behind a bucket that is still waiting.
        ready_us = np.where(calls.is_bucket[rows], np.minimum(calls.ready_us[rows], arrival_us), arrival_us)
        behind_us = _meetings(run, matching, rows, ready_us, offset_us).late_us
    late_us, held_us = _once_per_pass(matching.calls.backward_pass[rows], meetings.late_us, behind_us), meetings.held_us
    # Calls that are in flight together must not count one delay twice.
    for own in rows_by_label(line):
        came_us = arrival_us[own]
        late_us[own] = came_us - unshared_start_us(came_us - late_us[own], came_us)
        if held_us[own].any():
            held_us[own] = came_us + held_us[own] - unshared_start_us(came_us, came_us + held_us[own])

    in_step = calls.step[rows] >= 0
    steps, column = np.unique(calls.step[rows][in_step], return_inverse=True)
    table_us = np.full((len(ranks), len(steps)), np.nan)
    table_us[line[in_step], column] = 0.0
    np.add.at(table_us, (line[in_step], column), (late_us - held_us)[in_step])
    last_count = np.bincount(line[meetings.last], minlength=len(ranks))
    last = meetings.last[in_step[meetings.last]]
    # Of the calls that share a cell, the one that is assigned last stays.
    last = last[np.lexsort((-last, meetings.late_us[last]))]
    first_rows = np.array([calls.rows[rank].start for rank in ranks.tolist()], np.int64)
    latest_call = np.full(table_us.shape, NO_INDEX)
    latest_call[line[last], steps.searchsorted(calls.step[rows[last]])] = rows[last] - first_rows[line[last]]
    return Lateness(
        ranks=ranks.tolist(),
        steps=steps.tolist(),
        late_us=table_us.clip(0).round(3),
        last_count=last_count,
        latest_call=latest_call,
    )


def _meetings(run: Run, matching: Matching, rows: Numbers, arrival_us: Times, offset_us: Times) -> _Meetings:
    calls = matching.calls
    _, collective = np.unique(matching.label[rows], return_inverse=True)
    # A symmetric collective ends at one moment on all ranks, which is a better origin than any clock.
    origin_us = np.where(calls.symmetric[rows], calls.end_us[rows], offset_us)
    came_us, left_us = arrival_us - origin_us, calls.end_us[rows] - origin_us
    members = np.bincount(collective)
    first = np.cumsum(members) - members
    last = np.lexsort((came_us, collective))[first + members - 1]
    last_came_us = came_us[last][collective]
    wait_us = np.maximum(np.minimum(last_came_us, left_us) - came_us, 0.0)

    def median_us(values_us: Times) -> Times:
        return values_us[np.lexsort((values_us, collective))][first + members // 2][collective]

    exposed_us = _exposed_wait_us(run, matching, rows, arrival_us, wait_us)
    usual_us = median_us(exposed_us)
    return _Meetings(
        late_us=np.clip(median_us(wait_us) - (last_came_us - came_us), 0.0, usual_us),
        held_us=np.where(calls.symmetric[rows], 0.0, np.maximum(exposed_us - usual_us, 0.0)),
        last=last[np.bincount(collective, wait_us) > 0],
    )


def _exposed_wait_us(run: Run, matching: Matching, rows: Numbers, arrival_us: Times, wait_us: Times) -> Times:
    """Waiting behind compute costs nothing. Buckets are the exception: a late one holds up those behind it."""
    exposed_us, ranks = wait_us.copy(), matching.calls.rank[rows]
    waits = np.flatnonzero((wait_us > 0) & ~matching.calls.is_bucket[rows])
    for own in (waits[positions] for positions in rows_by_label(ranks[waits])):
        summary = run.ranks[int(ranks[own[0]])]
        if summary.has_kernels:
            exposed_us[own] -= summary.compute.covered_us(arrival_us[own], arrival_us[own] + wait_us[own])
    return np.maximum(exposed_us, 0.0)


def _once_per_pass(backward_pass: Numbers, late_us: Times, behind_us: Times) -> Times:
    """A rank that is behind is late at every bucket of a pass, but delays the pass only once.

    That delay is the furthest that it falls behind, and no more than the others waited for it: on a busy link they
    may not wait at all.
    """
    buckets = np.flatnonzero(backward_pass >= 0)
    order = buckets[np.lexsort((behind_us[buckets], backward_pass[buckets]))]
    furthest = order[np.diff(backward_pass[order], append=-1) != 0]
    waited_us = np.bincount(backward_pass[buckets], late_us[buckets])
    delay_us = np.where(backward_pass >= 0, 0.0, late_us)
    delay_us[furthest] = np.minimum(behind_us[furthest], waited_us[backward_pass[furthest]])
    return delay_us


def find_stragglers(run: Run, matching: Matching, steady: frozenset[int], step_us: float) -> tuple[Straggler, ...]:
    """Return those that are last most often or late by the most, the most frequent first."""
    lateness = measure_lateness(run, matching)
    if not lateness.steps:
        return ()
    columns = [i for i, number in enumerate(lateness.steps) if number in steady] or list(range(len(lateness.steps)))
    late_us = np.nan_to_num(lateness.late_us[:, columns])
    floor_us = _GPU_FLOOR_US if run.ranks[lateness.ranks[0]].has_kernels else _CPU_FLOOR_US
    is_late = late_us >= max(_LATE_SHARE * step_us, floor_us)
    by_delay = np.argsort(-late_us.sum(axis=1), kind="stable").tolist()
    by_count = np.argsort(-lateness.last_count, kind="stable").tolist()
    lines = dict.fromkeys(line for pair in zip(by_count, by_delay, strict=True) for line in pair)
    # Of many ranks only the punctual half are compared with, so that a whole slow host does not set the norm.
    others = by_delay[len(by_delay) // 2 :] if len(by_delay) > _COMPARED_RANKS else by_delay
    others = others[:: math.ceil(len(others) / _COMPARED_RANKS)]

    @cache
    def own_us(line: int) -> Times:
        own = run.ranks[lateness.ranks[line]]
        by_step = dict(zip((step.number for step in own.steps), own.activity.own_us, strict=True))
        return _leading_to(lateness.steps, dict(sorted(by_step.items())))[columns]

    found = []
    for line in [line for line in lines if lateness.last_count[line] or is_late[line].any()][:_LISTED]:
        suspect = _Suspect(
            rank=lateness.ranks[line],
            last_count=int(lateness.last_count[line]),
            has_phases=run.ranks[lateness.ranks[line]].trains,
            late_us=late_us[line],
            is_late=is_late[line],
            is_masked=is_late.any(axis=0) & ~is_late[line],
            own_us=own_us(line),
            usual_us=_median_of_known(np.array([own_us(other) for other in others if other != line])),
        )
        # No scheduler delays a GPU, so there a rank stands out once it costs more than all the others together.
        dominates = (
            floor_us == _GPU_FLOOR_US and len(late_us) >= _MANY_RANKS and 2 * late_us[line].sum() > late_us.sum()
        )
        dominates &= int((late_us[line] >= _DOMINANT_SHARE * step_us).sum()) >= max(3, _RECURRING_SHARE * len(columns))
        found.append(_judge(suspect, floor_us, bool(dominates) or _beyond_chance(is_late, line)))
    return tuple(sorted(found, key=lambda one: (-one.last_count, -one.late_us_per_step, one.rank)))


def _leading_to(steps: list[int], own_us: dict[int, Times]) -> Times:
    """Return the work before each of ``steps``, with that of the steps in between, in which ranks do not meet."""
    table_us = np.zeros((len(steps) + 1, len(PHASES)))
    if own_us:
        lines_us = np.array(list(own_us.values()))
        # A slow optimizer delays the next step. The last one in the window stands in for the one before it.
        lines_us[:, OPTIMIZER] = np.roll(lines_us[:, OPTIMIZER], 1)
        np.add.at(table_us, np.searchsorted(steps, list(own_us)), lines_us)
    table_us[:-1][~np.isin(steps, list(own_us))] = np.nan
    return table_us[:-1]


def _median_of_known(tables_us: Times) -> Times:
    known = (~np.isnan(tables_us)).sum(axis=0, keepdims=True)
    ordered_us = np.sort(tables_us, axis=0)
    return np.take_along_axis(ordered_us, np.maximum(known - 1, 0) // 2, axis=0).squeeze(0)


def _judge(suspect: _Suspect, floor_us: float, beyond_chance: bool) -> Straggler:
    late_steps = int(suspect.is_late.sum())
    mostly = 2 * late_steps > len(suspect.is_late)
    excess_us = suspect.own_us - suspect.usual_us
    compared = ~np.isnan(excess_us).any(axis=1)
    when = compared & (suspect.is_late if late_steps else suspect.late_us > 0)
    typical_us = np.median(excess_us[when], axis=0) if when.any() else None
    phase, phase_excess_us, consistent = None, None, False
    if typical_us is not None and typical_us.sum() >= _EXPLAINED * np.median(suspect.late_us[when]):
        worst = int(typical_us.argmax())
        phase, phase_excess_us = PHASES[worst] if suspect.has_phases else None, float(typical_us[worst])
        usual_us = float(np.median(suspect.usual_us[compared, worst]))
        # What a step proves is the delay that both the phase and the others' waiting show.
        proven_us = np.minimum(excess_us[compared, worst], suspect.late_us[compared] / _EXPLAINED)
        recurs = late_steps >= _RECURRING_SHARE * len(suspect.is_late)
        recurs = recurs and (_is_regular(proven_us) or _is_many_times_slower(proven_us, usual_us, floor_us))
        # On the CPU, a little in each phase is how one core differs from another.
        consistent = (beyond_chance or recurs) and (floor_us == _GPU_FLOOR_US or phase_excess_us >= floor_us)
    late_us = float(np.median(suspect.late_us) if mostly else suspect.late_us.mean())
    if not consistent and (steady := _masked_excess(suspect, floor_us)):
        phase, phase_excess_us, consistent = PHASES[steady[0]] if suspect.has_phases else None, steady[1], True
        late_us = min(late_us, phase_excess_us)
    return Straggler(
        rank=suspect.rank,
        last_count=suspect.last_count,
        late_us_per_step=late_us,
        phase=phase,
        phase_excess_us=phase_excess_us,
        late_steps=late_steps,
        consistent=consistent,
    )


def _masked_excess(suspect: _Suspect, floor_us: float) -> tuple[int, float] | None:
    """Find a phase that is longer in every step, in a rank that is late whenever no other delay hides it."""
    late_steps, open_steps = int(suspect.is_late.sum()), int((~suspect.is_masked).sum())
    compared = ~np.isnan(suspect.own_us + suspect.usual_us).any(axis=1)
    if not suspect.is_masked.any() or min(late_steps, compared.sum()) < max(3, _RECURRING_SHARE * open_steps):
        return None
    # The others' usual step, since their own delays would cancel this one.
    excess_us = suspect.own_us[compared] - np.median(suspect.usual_us[compared], axis=0)
    least_us = np.percentile(excess_us, 25, axis=0)
    worst = int(least_us.argmax())
    # Time that merely moved from one phase to another delays nobody.
    is_net = np.percentile(excess_us.sum(axis=1), 75) >= least_us[worst]
    is_steady = is_net and least_us[worst] >= 2 * floor_us and _is_regular(excess_us[:, worst])
    return (worst, float(np.median(excess_us[:, worst]))) if is_steady else None


def _is_regular(excess_us: Times) -> bool:
    """Whether the excess hardly varies. The limits are about those of a t-test at ``_FALSE_ALARM``."""
    low_us, middle_us, high_us = np.percentile(excess_us, (25, 50, 75))
    return len(excess_us) > 2 and bool(high_us - low_us < min(0.1 * (len(excess_us) - 2), 0.4) * middle_us)


def _is_many_times_slower(excess_us: Times, usual_us: float, floor_us: float) -> bool:
    """Whether the phase takes three times as long as usual, step after step. Fewer steps need a longer delay."""
    low_us, middle_us, high_us = np.percentile(excess_us, (25, 50, 75))
    least_us = max(2 * usual_us, floor_us * max(2, 9 / len(excess_us)))
    spread = min(0.5, 0.1 * len(excess_us))
    return len(excess_us) > 1 and bool(low_us >= least_us and high_us - low_us < spread * middle_us)


def _beyond_chance(is_late: Flags, line: int) -> bool:
    """Whether a rank has far more than its share of all delays, by the Chernoff bound on a binomial tail."""
    own, everyone, fair = int(is_late[line].sum()), int(is_late.sum()), 1 / len(is_late)
    if own < 3 or own < min(0.8, 3 * fair) * everyone:
        return False
    share = own / everyone
    divergence = share * math.log(share / fair)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - fair))
    return len(is_late) * math.exp(-everyone * divergence) < _FALSE_ALARM
