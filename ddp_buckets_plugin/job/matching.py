"""Find the calls that make up each collective on all ranks, and with them tell transfer from waiting.

A call that a rank lacks although it was being profiled is a problem. Missing ranks and window edges are not.
"""

from collections import Counter

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.alignment import estimate_offsets, pair_nearest
from ddp_buckets_plugin.job.calls import Calls, tabulate_calls
from ddp_buckets_plugin.job.channels import (
    Channels,
    joined,
    kinds_of,
    label_channel,
    may_hold_subgroups,
    sort_into_channels,
    split_subgroups,
    subgroup_sizes,
)
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.collective import PACKET_BYTES, ROOTED, bus_factor, is_gathering
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Flags, Numbers, Times
from ddp_buckets_plugin.model.units import counted

#: A call below this share of the mean size of those in flight only queues behind them, so it keeps its own time.
_MINOR_SHARE = 0.02
_ANY_CAUSE = (
    "Either the profiler lost events or the ranks ran different code. The time of these calls may include waiting; "
    "all others are matched as usual."
)
_FROM_CALLBACKS = (
    "The job is likely fine: on gloo, the profiler misses most calls that a comm hook such as PowerSGD makes after "
    "its first. Calls and sizes are then too low, and the first call's time may include the rest."
)


class Matching(Struct, frozen=True, kw_only=True):
    problems: tuple[Problem, ...]
    #: Subtract these from each rank's times to bring them onto one clock.
    offsets_us: dict[int, float]
    #: Collectives found on several ranks, and those that a rank should have and lacks.
    matched: int
    unmatched: int
    calls: Calls
    #: The rest has one entry for each row of ``calls``. The calls of one collective share a label: the row of one.
    label: Numbers
    #: 0 where it is unknown.
    group_size: Numbers
    #: Whether its ranks are known to be on several hosts, and whether they are known to be on one.
    across_hosts: Flags
    within_host: Flags
    #: Whether it was timed on every rank of its group. Otherwise its transfer time may still hold waiting.
    whole: Flags
    #: The shortest duration on any rank or, where some ranks only send, the time to the last receiver's end. Its own
    #: duration where no other rank's is known, and NaN if it is untimed.
    transfer_us: Times
    transfer_start_us: Times
    transfer_end_us: Times
    #: ``transfer_us`` or, where transfers overlap, its share by bytes of the time that they take together.
    link_us: Times
    #: What algorithm and bus bandwidth count.
    message_bytes: Amounts
    bus_bytes: Amounts


class MissingCall(Struct, frozen=True):
    """A collective that ``rank`` lacks, by the row of another rank's call."""

    rank: int
    row: int


def match_collectives(run: Run) -> Matching:
    calls = tabulate_calls(run)
    count = len(calls.kinds)
    channel_number, group_size = np.zeros(count, np.int64), np.zeros(count, np.int64)
    channels: Channels = {}
    for number, (channel, rows) in enumerate(sort_into_channels(run, calls).items()):
        channel_number[joined(rows)], group_size[joined(rows)] = number, channel.size or run.world_size or 0
        if whole_rows := {rank: own for rank, own in rows.items() if run.ranks[rank].complete}:
            channels[channel] = whole_rows
    label = _label_calls(run, calls, channels)
    mixed = (channel.slack_us for channel, rows in channels.items() if may_hold_subgroups(run, channel, rows))
    offsets_us = estimate_offsets(calls, label, max(mixed, default=None))
    offset_us = np.repeat([offsets_us[rank] for rank in calls.rows], [r.stop - r.start for r in calls.rows.values()])
    _refine_by_time(run, calls, channels, calls.end_us - offset_us, label, group_size)

    timed = ~np.isnan(calls.end_us)
    shortest_us = np.full(count, np.inf)
    np.minimum.at(shortest_us, label[timed], calls.duration_us[timed])
    transfer_us, transfer_end_us = np.where(timed, shortest_us[label], np.nan), calls.end_us.copy()
    _time_messages(calls, label, offset_us, transfer_us, transfer_end_us)
    _time_rooted(calls, label, offset_us, transfer_us, transfer_end_us)
    whole = timed & (group_size > 0) & (np.bincount(label[timed], minlength=count)[label] >= group_size)
    members = np.bincount(label, minlength=count)
    missing = find_missing_calls(run, calls, channels, label, members[label] < group_size, offsets_us)
    kinds = list(zip((call.operation for call in calls.kinds), group_size.tolist(), strict=True))
    scales = {kind: _scales(*kind) for kind in set(kinds)}
    message_scale, bus_scale = np.array([scales[kind] for kind in kinds], np.float64).reshape(-1, 2).T
    # gloo buffers megabytes, so the time of a rank that may only have sent bounds nothing.
    may_only_send = np.array([k.name.startswith("gloo") and k.operation != "recv" for k in calls.kinds], np.bool_)
    message_scale[may_only_send & ~calls.symmetric & ~whole] = np.nan
    message_bytes, transfer_start_us = calls.size_bytes * message_scale, transfer_end_us - transfer_us
    across_hosts, is_named = _spans_hosts(run, calls, label)
    return Matching(
        problems=describe_missing_calls(run, calls, missing),
        offsets_us=offsets_us,
        matched=int((members > 1).sum()),
        unmatched=len({one.row for one in missing}),
        calls=calls,
        label=label,
        group_size=group_size,
        across_hosts=across_hosts,
        within_host=is_named & whole & ~across_hosts,
        whole=whole,
        transfer_us=transfer_us,
        transfer_start_us=transfer_start_us,
        transfer_end_us=transfer_end_us,
        link_us=_share_link(calls.rank, channel_number, transfer_start_us, transfer_us, message_bytes),
        message_bytes=message_bytes,
        bus_bytes=message_bytes * bus_scale,
    )


def _spans_hosts(run: Run, calls: Calls, label: Numbers) -> tuple[Flags, Flags]:
    """Mark the collectives whose traces name several hosts, and those whose traces all name one."""
    numbers: dict[str | None, int] = {None: NO_INDEX}
    by_rank = [numbers.setdefault(own.usage.host or None, len(numbers)) for own in run.ranks.values()]
    host = np.repeat(by_rank, [rows.stop - rows.start for rows in calls.rows.values()]).astype(np.int64)
    lowest, highest = np.full(len(label), len(numbers)), np.full(len(label), NO_INDEX)
    np.minimum.at(lowest, label, host)
    np.maximum.at(highest, label, host)
    is_named = lowest[label] != NO_INDEX
    return is_named & (lowest != highest)[label], is_named


def _label_calls(run: Run, calls: Calls, channels: Channels) -> Numbers:
    label = np.arange(len(calls.kinds))
    for channel, rows in channels.items():
        if len(rows) > 1 and channel.size != 1 and not channel.lacks_peers:
            own_labels = np.concatenate(label_channel(run, calls, channel, rows))
            _, first, inverse = np.unique(own_labels, return_index=True, return_inverse=True)
            label[joined(rows)] = joined(rows)[first][inverse]
    return label


def _refine_by_time(
    run: Run, calls: Calls, channels: Channels, end_us: Times, label: Numbers, group_size: Numbers
) -> None:
    """Settle what the calls do not say, from their ends on one clock: their subgroup, and the peer of a message."""
    loose_messages = []
    for channel, rows in channels.items():
        # Within a subgroup, gloo numbers a peer by its place in that group, so the two ends land in different channels.
        if channel.lacks_peers or (channel.point_to_point and len(rows) == 1 and all_ranks_timed(run)):
            loose_messages.append(joined(rows))
        elif len(rows) > 1 and may_hold_subgroups(run, channel, rows):
            split_subgroups(run, calls, channel, joined(rows), label, end_us)
            if channel.size is None:
                sizes = subgroup_sizes(run, calls, joined(rows), label)
                group_size[joined(rows)] = np.where(sizes > 0, sizes, group_size[joined(rows)])
    if loose_messages:
        _pair_without_peers(calls, np.concatenate(loose_messages), label, end_us)


def _pair_without_peers(calls: Calls, rows: Numbers, label: Numbers, end_us: Times) -> None:
    """Pair sends and receives that do not name the other rank, by size and by ends, which are on one clock."""
    rows = rows[~np.isnan(end_us[rows])]
    collectives = [calls.kinds[row] for row in rows.tolist()]
    (kind,) = kinds_of([collectives])
    is_send = np.array([call.operation == "send" for call in collectives], np.bool_)
    sends, receives = np.flatnonzero(is_send), np.flatnonzero(~is_send)
    sent, received = pair_nearest(kind[sends], end_us[rows[sends]], kind[receives], end_us[rows[receives]])
    send_rows, receive_rows = rows[sends[sent]], rows[receives[received]]
    apart = calls.rank[send_rows] != calls.rank[receive_rows]
    label[receive_rows[apart]] = label[send_rows[apart]]


def _time_messages(calls: Calls, label: Numbers, offset_us: Times, transfer_us: Times, transfer_end_us: Times) -> None:
    """Set both ends of each message to the time from when both ranks were ready until the receiver had the data."""
    rows = np.flatnonzero(calls.point_to_point & ~np.isnan(calls.end_us))
    is_send = np.array([calls.kinds[row].operation == "send" for row in rows.tolist()], np.bool_)
    sends, receives = rows[is_send], rows[~is_send]
    _, sent, received = np.intersect1d(label[sends], label[receives], return_indices=True)
    sends, receives = sends[sent], receives[received]
    send_us, receive_us = calls.duration_us[sends], calls.duration_us[receives]
    arrival_us = calls.end_us[receives] - offset_us[receives] + offset_us[sends]
    # The bounds hold on any clock, and so limit the harm of an error in the offset.
    timed_us = np.clip(arrival_us - calls.start_us[sends], np.minimum(send_us, receive_us), receive_us)
    # A message that lay in a buffer until the receiver came was moved during the two calls.
    buffered = arrival_us - receive_us > calls.end_us[sends]
    transfer_us[sends] = transfer_us[receives] = np.where(buffered, np.maximum(send_us, receive_us), timed_us)
    transfer_end_us[sends] = np.where(buffered, calls.end_us[sends], arrival_us)


def _time_rooted(calls: Calls, label: Numbers, offset_us: Times, transfer_us: Times, transfer_end_us: Times) -> None:
    """Time a broadcast and its like from the last rank's arrival to the last end, since a sender can leave early."""
    rooted = np.array([kind.operation in ROOTED for kind in calls.kinds], np.bool_)
    rows = np.flatnonzero(rooted & ~np.isnan(calls.end_us) & ~(calls.size_bytes <= PACKET_BYTES))
    last_start_us, last_end_us, longest_us = np.full((3, len(label)), -np.inf)
    np.maximum.at(last_start_us, label[rows], (calls.start_us - offset_us)[rows])
    np.maximum.at(last_end_us, label[rows], (calls.end_us - offset_us)[rows])
    np.maximum.at(longest_us, label[rows], calls.duration_us[rows])
    own = label[rows]
    # The bounds hold on any clock, and so limit the harm of an error in the offsets.
    timed_us = np.clip(last_end_us[own] - last_start_us[own], transfer_us[rows], longest_us[own])
    transfer_us[rows] = timed_us
    transfer_end_us[rows] = np.maximum(calls.end_us[rows], calls.start_us[rows] + timed_us)


def _scales(operation: str, group_size: int) -> tuple[float, float]:
    """Return message bytes over input bytes, and bus bytes over message bytes."""
    if group_size == 1:
        return np.nan, np.nan
    if group_size == 0:
        return np.nan if is_gathering(operation) else 1.0, np.nan
    return group_size if is_gathering(operation) else 1.0, bus_factor(operation, group_size)


def _share_link(
    rank: Numbers, channel: Numbers, transfer_start_us: Times, transfer_us: Times, message_bytes: Amounts
) -> Times:
    """Divide the time of transfers that overlap by their bytes. Gloo runs two at once, each at about half the rate."""
    link_us = transfer_us.copy()
    rows = np.flatnonzero(transfer_us > 0)
    if not len(rows):
        return link_us
    rank, channel = rank[rows], channel[rows]
    order = np.lexsort((transfer_start_us[rows], channel, rank))
    rows, new_lane = rows[order], (np.diff(rank[order], prepend=-1) != 0) | (np.diff(channel[order], prepend=-1) != 0)
    lane = np.cumsum(new_lane) - 1
    start_us = transfer_start_us[rows] - transfer_start_us[rows][new_lane][lane]
    # A lane is one rank's calls in one channel. Lanes are laid end to end, so that one running maximum serves all.
    start_us += lane * (float((start_us + transfer_us[rows]).max()) + 1)
    reach_us = np.maximum.accumulate(start_us + transfer_us[rows])
    # A burst is a run of transfers that overlap. Less than half a microsecond is only the rounding of old traces.
    begins = np.concatenate(([True], start_us[1:] > reach_us[:-1] - 0.5))
    burst = np.cumsum(begins) - 1
    burst_us = reach_us[np.roll(begins, -1)] - start_us[begins]
    sized = np.bincount(burst, message_bytes[rows]) > 0
    weight = np.where(sized[burst], message_bytes[rows], transfer_us[rows])
    share = weight / np.bincount(burst, weight)[burst]
    shared = (np.bincount(burst)[burst] > 1) & (share * np.bincount(burst)[burst] >= _MINOR_SHARE)
    link_us[rows[shared]] = (share * burst_us[burst])[shared]
    return link_us


def find_missing_calls(
    run: Run, calls: Calls, channels: Channels, label: Numbers, short: Flags, offsets_us: dict[int, float]
) -> list[MissingCall]:
    """``short`` marks the calls of collectives that have fewer members than their group."""
    missing = []
    for channel, rows in channels.items():
        everyone = joined(rows)
        suspects = np.unique(label[everyone[short[everyone]]])
        # With a rank's trace missing, its subgroup cannot be recognised, and would look like calls that others lost.
        unsure = channel.lacks_peers or (may_hold_subgroups(run, channel, rows) and not all_ranks_timed(run))
        if unsure or not len(suspects):
            continue
        for rank, own in rows.items():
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
