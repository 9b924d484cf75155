"""Who arrives last at each collective, and how long the others wait for each rank in each step."""

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.activity import unshared_start_us
from ddp_buckets_plugin.analysis.communication.calls import rows_by_label
from ddp_buckets_plugin.analysis.communication.matching import Matching
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.run import Run
from ddp_buckets_plugin.analysis.statistics import known
from ddp_buckets_plugin.model.columns import Numbers, Times
from ddp_buckets_plugin.schema.communication import Arrivals

_MAP_RANKS = 64


class Lateness(Struct, frozen=True, kw_only=True):
    #: Those that share a timed collective with another.
    ranks: list[int]
    steps: list[int]
    #: A line for each rank and a column for each step; NaN where the rank shared no collective.
    late_us: Times
    #: For each rank, the collectives at which it arrived last.
    last_count: Numbers


class _Meetings(Struct, frozen=True, kw_only=True):
    #: For each call, how long the median rank waited for it.
    late_us: Times
    #: How much longer than the median rank it waited itself. The root of a broadcast can be the only one to wait
    #: for a slow rank, and is then late at the next collective through no fault of its own.
    held_us: Times
    #: The positions of the calls that came last.
    last: Numbers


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
    return Lateness(
        ranks=ranks.tolist(), steps=steps.tolist(), late_us=table_us.clip(0).round(3), last_count=last_count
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
