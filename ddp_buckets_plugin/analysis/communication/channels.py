"""Sort the calls into channels: a process group, or one direction between two ranks. Calls match within one."""

from collections import Counter, defaultdict

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.alignment import Lane, Leeway, align
from ddp_buckets_plugin.analysis.communication.calls import Calls, Numbers
from ddp_buckets_plugin.analysis.communication.operations import SAME_SIZE, SEND_RECV
from ddp_buckets_plugin.model.collective import POINT_TO_POINT, Collective
from ddp_buckets_plugin.model.run import Run

#: How far apart the ends of one collective lie on a healthy job: kernels, and gloo's threads, which must be scheduled.
_KERNEL_SLACK_US = 100.0
_THREAD_SLACK_US = 3000.0


class Channel(Struct, frozen=True):
    backend: str
    group: str | None
    #: Who takes part, where that is known; for messages the sender and then the receiver.
    ranks: tuple[int, ...] | None
    size: int | None
    point_to_point: bool = False

    @property
    def slack_us(self) -> float:
        return _THREAD_SLACK_US if self.backend == "gloo" else _KERNEL_SLACK_US

    @property
    def lacks_peers(self) -> bool:
        return self.point_to_point and self.ranks is None


#: The rows of each channel, by rank.
Channels = dict[Channel, dict[int, Numbers]]


def joined(rows: dict[int, Numbers]) -> Numbers:
    return np.concatenate(list(rows.values()))


def sort_into_channels(run: Run, calls: Calls) -> Channels:
    found: Channels = defaultdict(dict)
    names = {call.group for call in calls.collectives if call.name.startswith("nccl")} - {None}
    # A call can lose its arguments. With a single group in use, it still has only one place to go.
    only_name = names.pop() if len(names) == 1 else None
    for rank, rows in calls.rows.items():
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for row, call in enumerate(calls.collectives[rows], rows.start):
            alike[call.name, call.group, call.group_size, call.peer].append(row)
        merged: dict[Channel, list[int]] = defaultdict(list)
        for own in alike.values():
            merged[_channel_of(run, rank, calls.collectives[own[0]], only_name)] += own
        for channel, own in merged.items():
            found[channel][rank] = np.sort(np.array(own, np.int64))
    return found


def label_channel(run: Run, calls: Calls, channel: Channel, rows: dict[int, Numbers]) -> list[Numbers]:
    """Label each rank's rows from 0 up, so that the calls of one collective share a label."""
    lanes = [[calls.collectives[row] for row in own.tolist()] for own in rows.values()]
    ambiguous = may_hold_subgroups(run, channel, rows)
    numbered = all(call.sequence is not None for lane in lanes for call in lane)
    if numbered and not ambiguous and not channel.point_to_point:
        return _label_by_sequence(lanes)
    by_step = all(run.traces[rank].has_step_marks for rank in rows)
    aligned = [_lane(calls, own, kind, by_step) for own, kind in zip(rows.values(), kinds_of(lanes), strict=True)]
    # Gloo's ends are too loose to part calls one by one. Its traces list the groups, and are split by those later.
    must_meet = ambiguous and channel.backend != "gloo"
    return align(aligned, Leeway(slack_us=channel.slack_us, mixed=ambiguous, must_meet=must_meet))


def may_hold_subgroups(run: Run, channel: Channel, rows: dict[int, Numbers]) -> bool:
    """Whether the calls of several groups could lie in this channel, because the trace does not tell them apart."""
    if channel.point_to_point or channel.ranks is not None:
        return False
    if channel.group is not None:
        return channel.size is not None and len(rows) > channel.size
    headers = [run.traces[rank].header for rank in rows]
    only_world = all(header.groups and all(g.size == header.world_size for g in header.groups) for header in headers)
    return not only_world and (run.world_size or len(run.traces)) > 2


def kinds_of(lanes: list[list[Collective]]) -> list[Numbers]:
    """Number the calls by operation and size. Sizes count only where every rank must pass the same, and shows it."""
    sized = SAME_SIZE - {call.operation for lane in lanes for call in lane if call.elements is None}
    if not sized >= POINT_TO_POINT:
        sized -= POINT_TO_POINT
    codes: dict[tuple[str, int | None], int] = {}

    def code(call: Collective) -> int:
        operation = SEND_RECV if call.operation in POINT_TO_POINT else call.operation
        return codes.setdefault((operation, call.elements if call.operation in sized else None), len(codes))

    return [np.array([code(call) for call in lane], np.int64) for lane in lanes]


def _channel_of(run: Run, rank: int, call: Collective, only_name: str | None) -> Channel:
    backend = call.name.partition(":")[0]
    name = only_name if call.group is None and backend == "nccl" else call.group
    group = next((group for group in run.traces[rank].header.groups if group.name == name), None)
    size = call.group_size or (group.size if group else None)
    # Groups made by splitting one parent can share a name, so their members are part of their identity.
    ranks = group.ranks if group and group.ranks and len(group.ranks) != run.world_size else None
    if call.operation not in POINT_TO_POINT:
        return Channel(backend, name, ranks, None if size == run.world_size else size)
    peer = 1 - rank if call.peer is None and run.world_size == 2 else call.peer
    ends = None if peer is None else (rank, peer) if call.operation == "send" else (peer, rank)
    return Channel(backend, name, ends, 2, point_to_point=True)


def _label_by_sequence(lanes: list[list[Collective]]) -> list[Numbers]:
    codes: dict[tuple[int | None, str, int], int] = {}
    labels = []
    for lane in lanes:
        # Coalesced calls share a number.
        seen: Counter[int | None] = Counter()
        own = []
        for call in lane:
            seen[call.sequence] += 1
            own.append(codes.setdefault((call.sequence, call.operation, seen[call.sequence]), len(codes)))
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
