"""The collectives that a rank lacks although it was being profiled. Missing ranks and window edges do not count."""

from collections import Counter

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.calls import Calls
from ddp_buckets_plugin.analysis.communication.channels import Channels, joined, may_hold_subgroups
from ddp_buckets_plugin.analysis.run import Run
from ddp_buckets_plugin.model.columns import Flags, Numbers
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import counted

_ANY_CAUSE = (
    "Either the profiler lost events or the ranks ran different code. The time of these calls may include waiting; "
    "all others are matched as usual."
)
_FROM_CALLBACKS = (
    "The job is likely fine: on gloo, the profiler misses most calls that a comm hook such as PowerSGD makes after "
    "its first. Calls and sizes are then too low, and the first call's time may include the rest."
)


class MissingCall(Struct, frozen=True):
    """A collective that ``rank`` lacks, by the row of another rank's call."""

    rank: int
    row: int


def find_missing_calls(
    run: Run,
    calls: Calls,
    channels: Channels,
    label: Numbers,
    short: Flags,
    offsets_us: dict[int, float],
) -> list[MissingCall]:
    """``short`` marks the calls of collectives that have fewer members than their group."""
    missing = []
    for channel, rows in channels.items():
        everyone = joined(rows)
        suspects = np.unique(label[everyone[short[everyone]]])
        # With a rank's trace missing, its subgroup cannot be recognised, and would look like calls that others lost.
        unsure = channel.lacks_peers or (may_hold_subgroups(run, channel, rows) and not all_ranks_timed(run))
        for rank, own in rows.items() if len(suspects) and not unsure else ():
            absent = suspects[~np.isin(suspects, label[own])]
            if len(absent):
                inside = _within_window(run, calls, rank, label, absent, offsets_us)
                missing += [MissingCall(rank, row) for row in absent[inside].tolist()]
    return missing


def all_ranks_timed(run: Run) -> bool:
    return sum(trace.complete for trace in run.ranks.values()) == run.world_size


def describe_missing_calls(run: Run, calls: Calls, missing: list[MissingCall]) -> tuple[Problem, ...]:
    if not missing:
        return ()
    rank, _ = Counter(one.rank for one in missing).most_common(1)[0]
    row = next(one.row for one in missing if one.rank == rank)
    step = f" in step {calls.step[row]}" if calls.step[row] >= 0 else ""
    message = (
        f"{counted(len({one.row for one in missing}), 'collective')} could not be found on every rank. For one, rank "
        f"{calls.rank[row]} calls `{calls.kinds[row].name}`{step} and the trace of rank {rank} has no such call. "
        f"{_FROM_CALLBACKS if all(calls.kinds[one.row].may_follow_bucket for one in missing) else _ANY_CAUSE}"
    )
    return (ProblemKind.UNMATCHED_COLLECTIVES.at(run.ranks[rank].file, message),)


def _within_window(
    run: Run, calls: Calls, rank: int, label: Numbers, rows: Numbers, offsets_us: dict[int, float]
) -> Flags:
    """Whether the rank was being profiled when other ranks made the calls in ``rows``."""
    trace = run.ranks[rank]
    inside = np.zeros(len(rows), np.bool_)
    for other in np.unique(calls.rank[rows]).tolist():
        theirs, own = calls.rows[other], calls.rank[rows] == other
        both = theirs.start + np.flatnonzero(np.isin(label[theirs], label[calls.rows[rank]]))
        if not len(both):
            continue
        inside[own] = (rows[own] > both[0]) & (rows[own] < both[-1])
        if trace.has_step_marks and run.ranks[other].has_step_marks and trace.steps:
            # A rank's last step can outlast the other's window, as that of a rank does which has run out of data.
            times_us = (calls.launch_us if trace.has_kernels else calls.end_us)[rows[own]]
            in_time = times_us - offsets_us[other] + offsets_us[rank] <= trace.steps[-1].end_us
            shared_steps = np.intersect1d([step.number for step in trace.steps], calls.step[both])
            inside[own] |= np.isin(calls.step[rows[own]], shared_steps) & in_time
    return inside
