"""Find the calls that make up each collective on all ranks, and with them tell transfer from waiting."""

from collections import Counter

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.calls import Calls, Flags, Numbers, tabulate_calls
from ddp_buckets_plugin.analysis.communication.channels import (
    Channel,
    label_channel,
    may_hold_subgroups,
    sort_into_channels,
)
from ddp_buckets_plugin.analysis.communication.clocks import estimate_offsets
from ddp_buckets_plugin.analysis.communication.messages import pair_without_peers, time_messages
from ddp_buckets_plugin.analysis.communication.subgroups import split_subgroups, subgroup_sizes
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.model.units import counted


class Matching(Struct, frozen=True, kw_only=True):
    #: By rank, one for each of ``Trace.collectives``: the shortest duration on any rank, or for a message the time
    #: to the receiver's end. Its own duration where no peer is known, and NaN if it is untimed.
    transfer_us: dict[int, Times]
    problems: tuple[Problem, ...]
    #: Subtract these from each rank's times to bring them onto one clock.
    offsets_us: dict[int, float]
    #: Collectives found on several ranks, and those that a rank should have and lacks.
    matched: int
    unmatched: int

    calls: Calls
    #: The rest has one entry for each row of ``calls``. The calls of one collective share a label: the row of one.
    label: Numbers
    #: Calls in one channel share a link.
    channel: Numbers
    #: 0 where it is unknown.
    group_size: Numbers
    #: Whether it was timed on every rank of its group. Otherwise its transfer time may still hold waiting.
    whole: Flags
    transfer_start_us: Times
    transfer_end_us: Times


def match_collectives(run: Run) -> Matching:
    calls = tabulate_calls(run)
    count = len(calls.collectives)
    label, channel_number, group_size = np.arange(count), np.zeros(count, np.int64), np.zeros(count, np.int64)
    channels = {}
    for number, (channel, rows) in enumerate(sort_into_channels(run, calls).items()):
        channel_number[_joined(rows)], group_size[_joined(rows)] = number, channel.size or run.world_size or 0
        if rows := {rank: own for rank, own in rows.items() if run.traces[rank].complete}:
            channels[channel] = rows
        if len(rows) > 1 and channel.size != 1 and not _lacks_peers(channel):
            _, first, inverse = np.unique(
                np.concatenate(label_channel(run, calls, channel, rows)), return_index=True, return_inverse=True
            )
            label[_joined(rows)] = _joined(rows)[first][inverse]

    offsets_us = estimate_offsets(run, calls, label)
    offset_us = np.repeat([offsets_us[rank] for rank in calls.rows], [r.stop - r.start for r in calls.rows.values()])
    for channel, rows in channels.items():
        if _lacks_peers(channel):
            pair_without_peers(calls, _joined(rows), label, calls.end_us - offset_us)
        elif len(rows) > 1 and may_hold_subgroups(run, channel, rows):
            split_subgroups(run, calls, channel, _joined(rows), label, calls.end_us - offset_us)
            if channel.size is None:
                sizes = subgroup_sizes(run, calls, _joined(rows), label)
                group_size[_joined(rows)] = np.where(sizes > 0, sizes, group_size[_joined(rows)])

    timed = ~np.isnan(calls.end_us)
    shortest_us = np.full(count, np.inf)
    np.minimum.at(shortest_us, label[timed], calls.duration_us[timed])
    transfer_us, transfer_end_us = np.where(timed, shortest_us[label], np.nan), calls.end_us.copy()
    time_messages(calls, label, offset_us, transfer_us, transfer_end_us)
    members = np.bincount(label, minlength=count)
    short = members[label] < group_size
    lacking = [
        found for channel, rows in channels.items() for found in _lacking(run, calls, channel, rows, label, short)
    ]
    return Matching(
        transfer_us={rank: transfer_us[rows] for rank, rows in calls.rows.items()},
        problems=_problems(run, calls, lacking),
        offsets_us=offsets_us,
        matched=int((members > 1).sum()),
        unmatched=len({row for _, row in lacking}),
        calls=calls,
        label=label,
        channel=channel_number,
        group_size=group_size,
        whole=timed & (group_size > 0) & (np.bincount(label[timed], minlength=count)[label] >= group_size),
        transfer_start_us=transfer_end_us - transfer_us,
        transfer_end_us=transfer_end_us,
    )


def _joined(rows: dict[int, Numbers]) -> Numbers:
    return np.concatenate(list(rows.values()))


def _lacks_peers(channel: Channel) -> bool:
    return channel.point_to_point and channel.ranks is None


def _lacking(
    run: Run, calls: Calls, channel: Channel, rows: dict[int, Numbers], label: Numbers, short: Flags
) -> list[tuple[int, int]]:
    """Return (rank, label) for each collective that a rank took no part in, although it was being profiled."""
    everyone = _joined(rows)
    suspects = np.unique(label[everyone[short[everyone]]])
    if not len(suspects) or _lacks_peers(channel):
        return []
    # With a rank's trace missing, its subgroup cannot be recognised, and would look like calls that others lost.
    all_present = sum(trace.complete for trace in run.traces.values()) == run.world_size
    if may_hold_subgroups(run, channel, rows) and not all_present:
        return []
    found = []
    for rank, own in rows.items():
        absent = suspects[~np.isin(suspects, label[own])]
        if len(absent):
            found += [(rank, row) for row in absent[_within_window(run, calls, rank, label, absent)].tolist()]
    return found


def _within_window(run: Run, calls: Calls, rank: int, label: Numbers, rows: Numbers) -> Flags:
    """Whether the rank was being profiled when other ranks made the calls in ``rows``."""
    inside = np.zeros(len(rows), np.bool_)
    steps = [step.number for step in run.traces[rank].steps]
    for other in np.unique(calls.rank[rows]).tolist():
        theirs, own = calls.rows[other], calls.rank[rows] == other
        both = theirs.start + np.flatnonzero(np.isin(label[theirs], label[calls.rows[rank]]))
        if len(both):
            inside[own] = (rows[own] > both[0]) & (rows[own] < both[-1])
            if run.traces[rank].has_step_marks and run.traces[other].has_step_marks:
                inside[own] |= np.isin(calls.step[rows[own]], np.intersect1d(steps, calls.step[both]))
    return inside


def _problems(run: Run, calls: Calls, lacking: list[tuple[int, int]]) -> tuple[Problem, ...]:
    if not lacking:
        return ()
    rank, _ = Counter(rank for rank, _ in lacking).most_common(1)[0]
    row = next(row for lacks, row in lacking if lacks == rank)
    step = f" in step {calls.step[row]}" if calls.step[row] >= 0 else ""
    message = (
        f"{counted(len({row for _, row in lacking}), 'collective')} could not be found on every rank. For one, rank "
        f"{calls.rank[row]} calls `{calls.collectives[row].name}`{step} and the trace of rank {rank} has no such call. "
        "Either the profiler lost events or the ranks ran different code. The time of these calls may include "
        "waiting; all others are matched as usual."
    )
    return (Problem("unmatched-collectives", run.traces[rank].file, message),)
