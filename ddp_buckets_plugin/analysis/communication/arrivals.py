"""Who arrives last at each collective, and how long the others wait for each rank in each step."""

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.activity import rank_activity, unshared_start_us
from ddp_buckets_plugin.analysis.communication.calls import Numbers, rows_by_label
from ddp_buckets_plugin.analysis.communication.traffic import Traffic, describe_traffic, known
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.run import Run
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


def arrival_map(evidence: Evidence) -> Arrivals:
    lateness = measure_lateness(evidence.run, describe_traffic(evidence))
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
    if (run.world_size or len(run.traces)) <= 1:
        return "The run has one rank, so nobody waits."
    if sum(trace.complete for trace in run.traces.values()) < 2:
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


def measure_lateness(run: Run, traffic: Traffic) -> Lateness:
    calls, label = traffic.calls, traffic.matching.label
    usable = ~np.isnan(calls.end_us) & ~calls.point_to_point
    rows = np.flatnonzero(usable & (np.bincount(label[usable], minlength=len(label))[label] > 1))
    ranks, line = np.unique(calls.rank[rows], return_inverse=True)
    on_gpu = np.array([run.traces[rank].has_kernels for rank in ranks.tolist()], np.bool_)[line]
    # On the CPU a call may queue for one of gloo's threads, but the rank has arrived once it has made the call.
    arrival_us = np.where(on_gpu, calls.start_us[rows], np.minimum(calls.launch_us[rows], calls.start_us[rows]))
    offset_us = np.array([traffic.matching.offsets_us[rank] for rank in ranks.tolist()])[line]
    late_us, is_last = _late_at_each(run, traffic, rows, arrival_us, offset_us)
    _keep_latest_bucket(traffic.backward_pass[rows], late_us)

    in_step = calls.step[rows] >= 0
    steps, column = np.unique(calls.step[rows][in_step], return_inverse=True)
    for own in rows_by_label(line):
        if late_us[own].any():
            late_us[own] = arrival_us[own] - unshared_start_us(arrival_us[own] - late_us[own], arrival_us[own])
    table_us = np.full((len(ranks), len(steps)), np.nan)
    table_us[line[in_step], column] = 0.0
    np.add.at(table_us, (line[in_step], column), late_us[in_step])
    last_count = np.bincount(line[is_last], minlength=len(ranks))
    return Lateness(ranks=ranks.tolist(), steps=steps.tolist(), late_us=table_us, last_count=last_count)


def _late_at_each(
    run: Run, traffic: Traffic, rows: Numbers, arrival_us: Times, offset_us: Times
) -> tuple[Times, Numbers]:
    """Return how long the median rank waited for each call, and the positions of the calls that came last."""
    calls = traffic.calls
    _, collective = np.unique(traffic.matching.label[rows], return_inverse=True)
    # A symmetric collective ends at one moment on all ranks, which is a better origin than any clock.
    origin_us = np.where(calls.symmetric[rows], calls.end_us[rows], offset_us)
    came_us, left_us = arrival_us - origin_us, calls.end_us[rows] - origin_us
    members = np.bincount(collective)
    first = np.cumsum(members) - members
    last = np.lexsort((came_us, collective))[first + members - 1]
    wait_us = np.maximum(np.minimum(came_us[last][collective], left_us) - came_us, 0.0)

    def median_us(values_us: Times) -> Times:
        return values_us[np.lexsort((values_us, collective))][first + members // 2][collective]

    late_us = np.maximum(median_us(wait_us) - (came_us[last][collective] - came_us), 0.0)
    # Waiting behind compute costs nothing. Buckets are the exception: a late one holds up those behind it.
    felt_us = wait_us.copy()
    for own in rows_by_label(calls.rank[rows]):
        trace = run.traces[int(calls.rank[rows[own[0]]])]
        own = own[(wait_us[own] > 0) & (traffic.backward_pass[rows[own]] < 0)]
        if trace.has_kernels and len(own):
            felt_us[own] = rank_activity(trace).exposed_us(arrival_us[own], arrival_us[own] + wait_us[own])
    anyone_waited = np.bincount(collective, wait_us) > 0
    return np.minimum(late_us, median_us(felt_us)), last[anyone_waited]


def _keep_latest_bucket(backward_pass: Numbers, late_us: Times) -> None:
    """A rank that is behind is late at every bucket of a pass, but the pass is delayed only once."""
    buckets = np.flatnonzero(backward_pass >= 0)
    order = buckets[np.lexsort((late_us[buckets], backward_pass[buckets]))]
    late_us[order[:-1][np.diff(backward_pass[order]) == 0]] = 0.0
