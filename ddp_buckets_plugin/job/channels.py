"""Sort the calls into channels: a process group, or one direction between two ranks. Calls match within one.

Where calls do not name their group, as on gloo, the groups in one channel are told apart by when their calls end.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.alignment import BETTER_FIT, Lane, Tolerance, align
from ddp_buckets_plugin.job.calls import Calls, rows_by_label
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.collective import POINT_TO_POINT, SAME_SIZE, SEND_RECV
from ddp_buckets_plugin.model.limits import GLOO_LATENCY_US, NCCL_LATENCY_US
from ddp_buckets_plugin.model.trace import NO_INDEX, Numbers, RankList, Times
from ddp_buckets_plugin.rank.summary import CallKind


class Channel(Struct, frozen=True):
    backend: str
    group: str | None
    #: Who takes part, where that is known; for messages the sender and then the receiver.
    ranks: RankList | tuple[int, int] | None
    size: int | None
    point_to_point: bool = False

    @property
    def slack_us(self) -> float:
        """How far apart the ends of one collective lie on a healthy job."""
        return GLOO_LATENCY_US if self.backend == "gloo" else NCCL_LATENCY_US

    @property
    def lacks_peers(self) -> bool:
        return self.point_to_point and self.ranks is None


#: The rows of each channel, by rank.
Channels = dict[Channel, dict[int, Numbers]]


def joined(rows: dict[int, Numbers]) -> Numbers:
    return np.concatenate(list(rows.values()))


def sort_into_channels(run: Run, calls: Calls) -> Channels:
    found: Channels = defaultdict(dict)
    names = {call.group for call in calls.kinds if call.name.startswith("nccl")} - {None}
    # A call can lose its arguments. With a single group in use, it still has only one place to go.
    only_name = names.pop() if len(names) == 1 else None
    for rank, rows in calls.rows.items():
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for row, call in enumerate(calls.kinds[rows], rows.start):
            alike[call.name, call.group, call.group_size, call.peer].append(row)
        merged: dict[Channel, list[int]] = defaultdict(list)
        for own in alike.values():
            merged[_channel_of(run, rank, calls.kinds[own[0]], only_name)] += own
        for channel, own in merged.items():
            found[channel][rank] = np.sort(np.array(own, np.int64))
    return found


def label_channel(run: Run, calls: Calls, channel: Channel, rows: dict[int, Numbers]) -> list[Numbers]:
    """Label each rank's rows from 0 up, so that the calls of one collective share a label."""
    lanes = [[calls.kinds[row] for row in own.tolist()] for own in rows.values()]
    ambiguous = may_hold_subgroups(run, channel, rows)
    numbered = (calls.sequence[joined(rows)] != NO_INDEX).all()
    if numbered and not ambiguous and not channel.point_to_point:
        return _label_by_sequence(calls, rows.values())
    by_step = all(run.ranks[rank].has_step_marks for rank in rows)
    aligned = [_lane(calls, own, kind, by_step) for own, kind in zip(rows.values(), kinds_of(lanes), strict=True)]
    # On gloo, one call's end is too inexact to tell its group. `split_subgroups` does that later, from many calls.
    must_overlap = ambiguous and channel.backend != "gloo"
    has_joins = any(call.role == "join" for call in lanes[0])
    tolerance = Tolerance(
        slack_us=channel.slack_us, mixed=ambiguous, must_overlap=must_overlap, may_be_shifted=has_joins
    )
    return align(aligned, tolerance)


def may_hold_subgroups(run: Run, channel: Channel, rows: dict[int, Numbers]) -> bool:
    """Whether the calls of several groups could lie in this channel, because the trace does not tell them apart."""
    if channel.point_to_point or channel.ranks is not None:
        return False
    if channel.group is not None:
        return channel.size is not None and len(rows) > channel.size
    headers = [run.ranks[rank].header for rank in rows]
    only_world = all(header.groups and all(g.size == header.world_size for g in header.groups) for header in headers)
    return not only_world and (run.world_size or len(run.ranks)) > 2


def kinds_of(lanes: list[list[CallKind]]) -> list[Numbers]:
    """Number the calls by operation and size. Sizes count only where every rank must pass the same, and shows it."""
    sized = SAME_SIZE - {call.operation for lane in lanes for call in lane if call.elements is None}
    if not sized >= POINT_TO_POINT:
        sized -= POINT_TO_POINT
    codes: dict[tuple[str, int | None], int] = {}

    def code(call: CallKind) -> int:
        operation = SEND_RECV if call.operation in POINT_TO_POINT else call.operation
        return codes.setdefault((operation, call.elements if call.operation in sized else None), len(codes))

    return [np.array([code(call) for call in lane], np.int64) for lane in lanes]


def _channel_of(run: Run, rank: int, call: CallKind, only_name: str | None) -> Channel:
    backend = call.name.partition(":")[0]
    name = only_name if call.group is None and backend == "nccl" else call.group
    group = next((group for group in run.ranks[rank].header.groups if group.name == name), None)
    size = call.group_size or (group.size if group else None)
    # Groups made by splitting one parent can share a name, so their members are part of their identity.
    ranks = group.ranks if group and group.ranks and len(group.ranks) != run.world_size else None
    if call.operation not in POINT_TO_POINT:
        return Channel(backend, name, ranks, None if size == run.world_size else size)
    peer = 1 - rank if call.peer is None and run.world_size == 2 else call.peer
    ends = None if peer is None else (rank, peer) if call.operation == "send" else (peer, rank)
    return Channel(backend, name, ends, 2, point_to_point=True)


def _label_by_sequence(calls: Calls, lanes: Iterable[Numbers]) -> list[Numbers]:
    codes: dict[tuple[int, str, int], int] = {}
    labels = []
    for lane in lanes:
        # Coalesced calls share a number.
        seen: Counter[int] = Counter()
        own = []
        for row, sequence in zip(lane.tolist(), calls.sequence[lane].tolist(), strict=True):
            seen[sequence] += 1
            own.append(codes.setdefault((sequence, calls.kinds[row].operation, seen[sequence]), len(codes)))
        labels.append(np.array(own, np.int64))
    return labels


def _lane(calls: Calls, rows: Numbers, kind: Numbers, by_step: bool) -> Lane:
    launch_us, timed = calls.launch_us[rows], ~np.isnan(calls.end_us[rows])
    # An untimed call is placed where its kernel would have run: not before the calls ahead of it were done.
    guess_us = np.fmax(launch_us, np.fmax.accumulate(calls.end_us[rows]))
    offset_us = calls.wall_offsets_us[int(calls.rank[rows[0]])]
    return Lane(
        kind=kind,
        step=calls.step[rows] if by_step else np.zeros(len(rows), np.int64),
        start_us=np.where(timed, calls.start_us[rows], guess_us) - offset_us,
        end_us=np.where(timed, calls.end_us[rows], guess_us) - offset_us,
        anchor=timed & calls.symmetric[rows],
        order_us=guess_us - offset_us,
    )


def split_subgroups(run: Run, calls: Calls, channel: Channel, rows: Numbers, label: Numbers, end_us: Times) -> None:
    """Relabel the collectives in ``rows`` that are really several. ``end_us`` is on one clock for all ranks."""
    alike: dict[tuple[object, ...], list[Numbers]] = defaultdict(list)
    seen: Counter[tuple[object, ...]] = Counter()
    for own in rows_by_label(label[rows]):
        members = rows[own]
        if len(members) > 2 and not np.isnan(end_us[members]).any():
            call, step = calls.kinds[members[0]], int(calls.step[members[0]])
            kind = call.operation, call.elements, calls.rank[members].tobytes()
            # One line of the program makes the nth such call of every step, and so names the same group.
            seen[step, kind] += 1
            alike[kind, seen[step, kind]].append(members)
    for repeats in alike.values():
        table = np.array(repeats)
        for columns in _parts(run, calls, channel, table, end_us):
            label[table[:, columns]] = table[:, columns[:1]]


def subgroup_sizes(run: Run, calls: Calls, rows: Numbers, label: Numbers) -> Numbers:
    """Return the size of the group behind each of ``rows``: that of a subgroup, or 0 for the whole world."""
    ranks = {int(rank) for rank in np.unique(calls.rank[rows])}
    listed = {group.ranks for rank in ranks for group in run.ranks[rank].header.groups if group.ranks}
    parts = rows_by_label(label[rows])
    members = [tuple(calls.rank[rows[own]].tolist()) for own in parts]
    repeats = Counter(members)
    steps = {rank: {step.number for step in run.ranks[rank].steps} for rank in ranks}
    shared_steps = set.intersection(*steps.values())
    sizes = np.zeros(len(rows), np.int64)
    for own, present in zip(parts, members, strict=True):
        if listed:
            is_group = RankList.of(present) in listed
        else:
            # Old traces list no groups. There, ranks that keep calling together without the others form one.
            is_group = 1 < len(present) < len(ranks) and repeats[present] > 1
            is_group = is_group and calls.step[rows[own[0]]] in shared_steps
        sizes[own] = len(present) if is_group else 0
    return sizes


def _parts(run: Run, calls: Calls, channel: Channel, table: Numbers, end_us: Times) -> list[list[int]]:
    """Return the columns of each subgroup. ``table`` holds positions in ``calls``, by repeat and then by rank."""
    ends_us = end_us[table]
    ranks = calls.rank[table[0]].tolist()
    if channel.size is not None:
        by_end = np.argsort(np.median(ends_us - ends_us[:, :1], axis=0), kind="stable").tolist()
        return [sorted(by_end[first : first + channel.size]) for first in range(0, len(ranks), channel.size)]

    def spread_us(columns: list[int]) -> float:
        return float(np.median(np.ptp(ends_us[:, columns], axis=1)))

    whole_us = spread_us(list(range(len(ranks))))
    transfer_us = float(np.median((calls.end_us[table] - calls.start_us[table]).min(axis=1)))
    # A ring passes a message on in one piece for each rank, so even one group's ends lie up to a piece apart.
    if not calls.symmetric[table[0, 0]] or whole_us <= transfer_us / len(ranks) + channel.slack_us:
        return []
    column = {rank: position for position, rank in enumerate(ranks)}
    listed = {group.ranks for rank in ranks for group in run.ranks[rank].header.groups if group.ranks}
    inside = [[column[rank] for rank in group] for group in listed if len(group) > 1 and column.keys() > set(group)]
    parts: list[list[int]] = []
    left = set(range(len(ranks)))
    for columns in sorted(inside, key=lambda columns: (-len(columns), spread_us(columns))):
        if left.issuperset(columns) and spread_us(columns) * BETTER_FIT < whole_us:
            parts.append(columns)
            left.difference_update(columns)
    return [] if left else parts
