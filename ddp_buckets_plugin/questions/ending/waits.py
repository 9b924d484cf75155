"""Who waits for whom. Each rank waits in its first open call, for the members of that group that have not come to it.

The waits are followed across groups to the ranks at their end.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.ending import MOST_RANKS, Call, RankState
from ddp_buckets_plugin.questions.ending.scene import Scene

Channel = tuple[str, str]
#: A log may not name a call's group.
_UNNAMED = "?"
#: In these, each rank may bring a tensor of another size.
_ANY_SIZE = ("all_to_all", "gather", "scatter", "coalesced", "collective")
#: A rank that is blocked has made calls from at most this many lines since: DDP's broadcast and its all-reduces.
_LINES_WHILE_BLOCKED = 2


class Waits(Struct, frozen=True, kw_only=True):
    """``differ``: at one point of a group, ranks made different calls. ``absent``: some ranks never came.
    ``behind``: all came, and the call ended on all but these. ``link``: all came, and it ended on none.
    """

    kind: Literal["differ", "absent", "behind", "link", "unclear"]
    #: The ranks at the end of the waits. For ``differ``, see ``sides``.
    ends: tuple[int, ...] = ()
    #: The ranks that made each of the differing calls, the most first. Otherwise, those that wait directly.
    sides: tuple[tuple[int, ...], ...] = ()
    #: The call in which each rank waits or differs.
    calls: dict[int, Call] = {}
    #: Ranks that are waited for, and left nothing to tell where they are.
    silent: tuple[int, ...] = ()


def find_waits(scene: Scene) -> Waits | None:
    """Return None if no rank waits."""
    states = scene.states
    made = _calls_by_number(states.values())
    members = _Members(scene)
    heads = {rank: head for rank, state in states.items() if (head := _head(state, members))}
    differing = _first_difference(states, made, heads)
    # A broadcast can end on some ranks while one is absent. So tracebacks at two lines differ only if none is missing.
    if differing and (len(differing) == scene.world_size or all(call.number for call in differing.values())):
        return Waits(kind="differ", sides=_sides(differing), calls=heads | differing)
    return _follow(scene, heads, members) if heads else None


class _Members:
    def __init__(self, scene: Scene) -> None:
        self._world = range(scene.world_size)
        self._listed = {name: ranges for state in scene.states.values() for name, ranges in state.groups.items()}
        self._seen: dict[Channel, set[int]] = defaultdict(set)
        self._known: dict[Channel, Sequence[int]] = {}
        #: By channel, the least that any rank is known to have reached.
        self.least_reached: dict[Channel, int] = {}
        for rank, state in scene.states.items():
            for channel in {call.channel for call in state.calls}:
                self._seen[channel].add(rank)
            for name, number in state.reached.items():
                backend, _, group = name.partition(":")
                self._seen[backend, group].add(rank)
                self.least_reached[backend, group] = min(number, self.least_reached.get((backend, group), number))

    def of(self, channel: Channel) -> Sequence[int]:
        if channel not in self._known:
            ranges = [range(start, stop, step or 1) for start, stop, step in self._listed.get(channel[1], ())]
            listed = [rank for one in ranges for rank in one] if sum(map(len, ranges)) <= MOST_RANKS else []
            is_world = channel[1] in ("0", _UNNAMED)
            self._known[channel] = self._world if is_world else listed or sorted(self._seen[channel])
        return self._known[channel]


def _calls_by_number(states: Iterable[RankState]) -> dict[tuple[Channel, int], dict[int, Call]]:
    made: dict[tuple[Channel, int], dict[int, Call]] = defaultdict(dict)
    for state in states:
        for call in state.calls:
            if state.rank is not None and not call.is_point_to_point:
                made[call.channel, call.number].setdefault(state.rank, call)
    return made


def _head(state: RankState, members: _Members) -> Call | None:
    """Return the call in which a rank waits. Gloo closes a call that has failed, and lists no send or receive."""
    if first_open := next((call for call in state.calls if call.is_open), None):
        return first_open
    has_failed = state.error is not None and state.error.kind in ("timeout", "peer_lost")
    stack = state.error.stack if state.error and has_failed else state.stack
    if stack and (unlisted := Call(number=0, operation=stack.operation, is_open=True, stack=stack)).is_point_to_point:
        return unlisted
    ahead = [call for call in state.calls if call.number > members.least_reached.get(call.channel, call.number)]
    ahead = [call for call in ahead if call.backend == "gloo"]
    # Dumps of a healthy job that were taken at different moments have whole steps between them.
    is_blocked = state.source == "dump" and len({call.stack for call in ahead}) <= _LINES_WHILE_BLOCKED
    if ahead and (has_failed or is_blocked):
        return replace(ahead[0], is_open=True)
    return replace(state.calls[-1], is_open=True) if has_failed and state.calls else None


def signature(call: Call) -> tuple[object, ...]:
    """What must be equal for two ranks' calls to match. NCCL's barrier is an all-reduce of one element."""
    if call.operation == "barrier":
        return ("all_reduce", 1, "Float") if call.backend == "nccl" else ("barrier",)
    if call.number == 0:
        return call.operation, call.stack.via  # Only its traceback is known.
    return (call.operation,) if call.operation in _ANY_SIZE else (call.operation, call.elements, call.dtype or "Float")


def _sides(calls: Mapping[int, Call]) -> tuple[tuple[int, ...], ...]:
    alike: dict[object, list[int]] = defaultdict(list)
    has_dtypes = all(call.dtype for call in calls.values() if call.operation != "barrier")
    # A mark without an operation stands for a call of DDP's, so it sides with a rank that is seen to reduce gradients.
    reducing = next((call for call in calls.values() if call.operation and call.stack.via == "backward"), None)
    for rank, call in calls.items():
        known = reducing if reducing and call.operation is None else call
        alike[signature(known)[: None if has_dtypes else 2]].append(rank)
    return tuple(sorted(map(tuple, alike.values()), key=len, reverse=True))


def _first_difference(
    states: Mapping[int, RankState], made: Mapping[tuple[Channel, int], dict[int, Call]], heads: Mapping[int, Call]
) -> dict[int, Call] | None:
    """Return each rank's call at the first point where the ranks of a group made different calls and got stuck.

    Calls that every rank got past did no harm, and those queued behind an open call have not run yet. But NCCL can
    finish calls that do not match, so on NCCL the group's earliest difference is returned instead.
    """
    earliest: dict[tuple[Channel, frozenset[int]], dict[int, Call]] = {}
    first_open: dict[Channel, int] = {}
    for head in heads.values():
        first_open[head.channel] = min(head.number, first_open.get(head.channel, head.number))
    for (channel, number), all_calls in sorted(made.items(), key=lambda pair: pair[0][1]):
        # A log may tell that a rank began a call, and not which.
        calls = {rank: call for rank, call in all_calls.items() if call.operation or states[rank].source != "log"}
        is_live = (call.is_open or call is states[rank].calls[-1] for rank, call in calls.items())
        is_nccl = channel[0] == "nccl"
        has_ended_somewhere = is_nccl and not all(call.is_open for call in calls.values())
        if (has_ended_somewhere or number <= first_open.get(channel, number)) and len(_sides(calls)) > 1:
            first = earliest.setdefault((channel, frozenset(calls)), calls) if is_nccl else calls
            if any(is_live):
                return first
    return None


def _follow(scene: Scene, heads: dict[int, Call], members: _Members) -> Waits | None:
    states = scene.states
    # The ranks that wait in each call. A send or a receive is one rank's own.
    by_call: dict[tuple[Channel, int, int | None], list[int]] = defaultdict(list)
    for rank, head in heads.items():
        by_call[head.channel, head.number, rank if head.is_point_to_point else None].append(rank)
    waiters: dict[int, list[list[int]]] = defaultdict(list)
    behind: list[int] = []
    complete: list[list[int]] = []
    idle = [rank for rank in range(scene.world_size) if rank not in heads]
    for present in by_call.values():
        head = heads[present[0]]
        awaited = list(_awaited(head, present, members.of(head.channel), heads, idle))
        absent = [rank for rank in awaited if not _has_passed(states.get(rank), head)]
        for rank in absent:
            waiters[rank].append(present)
        if awaited and not absent and all(states[rank].source != "log" for rank in present):
            behind += present
        elif not awaited and not head.is_point_to_point:
            complete.append(present)
    # A dump can be taken in the moment before a rank notices that its call has ended.
    if behind and not (waiters or scene.has_timed_out):
        return None
    if found := _at_the_ends(states, heads, waiters, behind):
        return found
    if complete and (len(by_call) == 1 or all(head.group != _UNNAMED for head in heads.values())):
        # A log does not list a group's members, nor number a call of gloo's.
        is_sure = all(states[one[0]].source != "log" or len(one) == scene.world_size for one in complete)
        is_sure &= all(heads[present[0]].number for present in complete)
        return Waits(kind="link" if is_sure else "unclear", sides=(tuple(complete[0]),), calls=heads)
    return _deadlock(states, heads, by_call.values())


def _at_the_ends(
    states: Mapping[int, RankState], heads: dict[int, Call], waiters: Mapping[int, list[list[int]]], behind: list[int]
) -> Waits | None:
    """``waiters`` has, for each rank that is waited for, the ranks of each call that it keeps open."""
    ends = [rank for rank in waiters if rank not in heads]
    known = sorted(rank for rank in ends if _tells_where(states.get(rank)))
    silent = tuple(sorted(set(ends) - set(known)))

    def waiting_for(ranks: Iterable[int]) -> tuple[tuple[int, ...], ...]:
        groups = {id(present): present for rank in ranks for present in waiters.get(rank, ())}
        return (tuple(sorted(rank for present in groups.values() for rank in present)),)

    # Gloo closes a call that has failed, so in a late dump a rank that waited for a silent one looks absent too.
    if silent and any(states[rank].source == "dump" and heads[waiters[rank][0][0]].backend == "gloo" for rank in known):
        return Waits(kind="unclear", sides=waiting_for(known), calls=heads, silent=silent)
    if known:
        return Waits(kind="absent", ends=tuple(known), sides=waiting_for(known), calls=heads, silent=silent)
    if behind:
        return Waits(kind="behind", ends=tuple(sorted(behind)), sides=waiting_for(behind), calls=heads, silent=silent)
    if silent:
        return Waits(kind="absent", sides=waiting_for(silent), calls=heads, silent=silent)
    return None


def _awaited(
    head: Call, present: Sequence[int], members: Sequence[int], heads: Mapping[int, Call], idle: Sequence[int]
) -> Iterator[int]:
    if not head.is_point_to_point:
        there = set(present)
        yield from (rank for rank in members if rank not in there)
    elif head.peer is None:
        yield from idle
    elif head.peer < len(members):
        other = heads.get(peer := members[head.peer])
        answers = other and other.channel == head.channel and other.peer is not None and other.peer < len(members)
        if not (other and answers and members[other.peer or 0] == present[0] and other.operation != head.operation):
            yield peer


def _has_passed(state: RankState | None, head: Call) -> bool:
    if state is None or head.is_point_to_point or not head.number:
        return False
    own = [call for call in state.calls if call.channel == head.channel and not call.is_point_to_point]
    if any(call.is_open and call.number <= head.number for call in own):
        return False
    latest = max((call.number for call in own), default=0)
    return max(latest, state.reached.get(":".join(head.channel), 0)) >= head.number


def _tells_where(state: RankState | None) -> bool:
    """A rank that is silent in a log may only have been ended before its own watchdog fired."""
    return state is not None and (state.source != "log" or bool(state.reached))


def _deadlock(states: Mapping[int, RankState], heads: dict[int, Call], by_call: Iterable[list[int]]) -> Waits:
    """Every rank waits for another that waits too: they made their calls in different orders."""
    sides = tuple(sorted(map(tuple, by_call), key=len, reverse=True))
    channels = {heads[side[0]].channel for side in sides}
    has_own_lines = all(states[rank].source != "log" and not heads[rank].is_point_to_point for rank in heads)
    if len(sides) == len(channels) == 2 and has_own_lines:
        return Waits(kind="differ", sides=sides, calls=heads)
    return Waits(kind="unclear", sides=sides[:1], calls=heads)
