"""Find the calls that make up each collective on all ranks, and with them tell transfer from waiting."""

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.calls import Calls, Flags, Numbers, tabulate_calls
from ddp_buckets_plugin.analysis.communication.channels import (
    Channels,
    joined,
    label_channel,
    may_hold_subgroups,
    sort_into_channels,
)
from ddp_buckets_plugin.analysis.communication.clocks import estimate_offsets
from ddp_buckets_plugin.analysis.communication.messages import pair_without_peers, time_messages
from ddp_buckets_plugin.analysis.communication.subgroups import split_subgroups, subgroup_sizes
from ddp_buckets_plugin.analysis.communication.unmatched import all_ranks_timed, describe_gaps, find_gaps
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Run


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
    channel_number, group_size = np.zeros(count, np.int64), np.zeros(count, np.int64)
    channels: Channels = {}
    for number, (channel, rows) in enumerate(sort_into_channels(run, calls).items()):
        channel_number[joined(rows)], group_size[joined(rows)] = number, channel.size or run.world_size or 0
        if whole_rows := {rank: own for rank, own in rows.items() if run.traces[rank].complete}:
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
    time_messages(calls, label, offset_us, transfer_us, transfer_end_us)
    members = np.bincount(label, minlength=count)
    gaps = find_gaps(run, calls, channels, label, members[label] < group_size, offsets_us)
    return Matching(
        transfer_us={rank: transfer_us[rows] for rank, rows in calls.rows.items()},
        problems=describe_gaps(run, calls, gaps),
        offsets_us=offsets_us,
        matched=int((members > 1).sum()),
        unmatched=len({gap.row for gap in gaps}),
        calls=calls,
        label=label,
        channel=channel_number,
        group_size=group_size,
        whole=timed & (group_size > 0) & (np.bincount(label[timed], minlength=count)[label] >= group_size),
        transfer_start_us=transfer_end_us - transfer_us,
        transfer_end_us=transfer_end_us,
    )


def _label_calls(run: Run, calls: Calls, channels: Channels) -> Numbers:
    label = np.arange(len(calls.collectives))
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
        pair_without_peers(calls, np.concatenate(loose_messages), label, end_us)
