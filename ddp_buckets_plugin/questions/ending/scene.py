"""One state for each rank, out of the launcher's records, torch's dumps and the logs."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.ending import EndingRecord, Error, Exit, LoggedEnding, RankState


class Scene(Struct, frozen=True, kw_only=True):
    states: dict[int, RankState] = {}
    #: From the lines of a log that do not say whose they are.
    unlabelled: tuple[RankState, ...] = ()
    #: At least.
    world_size: int = 0
    #: What the launchers say: a command still runs, all gave status 0, one failed, one was asked to stop.
    is_running: bool = False
    has_succeeded: bool = False
    failure: Exit | None = None
    stop: Exit | None = None
    has_timed_out: bool = False
    #: When the launcher last saw the ranks.
    seen_s: float | None = None
    evidence: tuple[str, ...] = ()

    @property
    def everyone(self) -> tuple[RankState, ...]:
        return (*self.states.values(), *self.unlabelled)

    @property
    def stated_size(self) -> int | None:
        """A log shows only the ranks that printed something."""
        return self.world_size or None if {"launcher", "dumps"} & {*self.evidence} else None

    @property
    def errors(self) -> list[Error]:
        return [state.error for state in self.everyone if state.error]


def set_scene(
    records: Sequence[EndingRecord], dumps: Sequence[RankState], logs: Sequence[LoggedEnding], now_s: float | None
) -> Scene:
    """The launcher's word counts most, since logs and dumps may be left from an earlier job."""
    started_s = max((record.started_s for record in records), default=0)
    records = [record for record in records if record.written_s >= started_s]
    launched = _launched(records, now_s)
    if launched.is_running or (launched.has_succeeded and not launched.errors):
        dumps, logs = (), ()
    first_start_s = min((record.started_s for record in records), default=0)
    dumps = [one for one in dumps if all((call.time_s or math.inf) >= first_start_s for call in one.calls[-1:])]
    # Where every rank has its record, a log adds only what C++ printed as it took a process down.
    is_covered = bool(records) and len(launched.states) >= launched.world_size > 0
    logged = [state for log in logs for state in _without_aftermath(log.ranks, _first_timeout_s(log.ranks))]
    logged = [state for state in logged if not (is_covered and state.error and state.error.type)]
    states = dict(launched.states)
    for state in (*dumps, *logged):
        if state.rank is not None:
            states[state.rank] = _merged(states[state.rank], state) if state.rank in states else state
    sizes = [launched.world_size, max(states, default=-1) + 1, *(log.world_size or 0 for log in logs)]
    sizes += [stop for state in dumps for ranges in state.groups.values() for _, stop, _ in ranges[-1:]]
    told = [] if any(record.launch and record.launch.exit for record in records) else logs
    return replace(
        launched,
        states=dict(sorted(states.items())),
        unlabelled=tuple(state for state in logged if state.rank is None),
        world_size=launched.world_size or max(sizes),
        failure=launched.failure or _first(log.failure for log in told),
        stop=launched.stop or _first(log.stop for log in told),
        has_timed_out=launched.has_timed_out or (not is_covered and _first_timeout_s(logged) < math.inf),
        evidence=tuple(name for name, own in (("launcher", records), ("dumps", dumps), ("log", logs)) if own),
    )


def _launched(records: Sequence[EndingRecord], now_s: float | None) -> Scene:
    launches = [record.launch for record in records if record.launch]
    exits = [launch.exit for launch in launches if launch.exit]
    states = [state for record in sorted(records, key=lambda one: one.written_s) for state in record.ranks]
    has_status_0 = bool(exits) and not any(one.status for one in exits)
    states = [replace(state, error=None) if _was_caught(state, has_status_0) else state for state in states]
    seen_s = max((record.written_s for record in records), default=None)
    # NCCL's watchdog raises nothing. It takes the process down once a call has been open for its timeout.
    expiries_s = [
        call.time_s + call.timeout_s
        for state in states
        for call in state.calls
        if call.is_open and call.time_s and call.timeout_s and state.is_overdue
        if call.time_s + call.timeout_s < (state.exit.time_s if state.exit else seen_s or 0)
    ]
    timeout_s = min((_first_timeout_s(states), *expiries_s))
    world_size = max((record.world_size or 0 for record in records), default=0)
    # A killed rank on another host leaves a record that looks live. It is ignored once a launcher has ended.
    is_live = any(record.is_live(now_s) for record in records if record.launch or not exits)
    have_all_ended = len({state.rank for state in states if state.has_ended}) >= world_size > 0
    return Scene(
        states={state.rank: state for state in _without_aftermath(states, timeout_s) if state.rank is not None},
        world_size=world_size,
        is_running=is_live and (has_status_0 or not exits),
        has_succeeded=len(exits) == len(launches) and has_status_0 if exits else have_all_ended,
        failure=_first(one for one in exits if one.status),
        stop=_first(launch.stop for launch in launches),
        has_timed_out=timeout_s < math.inf,
        seen_s=seen_s,
    )


def _was_caught(state: RankState, command_has_status_0: bool) -> bool:
    """A script can catch a call of ``sys.exit``. A shell can hide a rank's status, so the rank's own counts first."""
    if state.exit and state.exit.status is not None:
        return state.exit.status == 0
    return command_has_status_0 and state.error is not None and state.error.kind == "exit"


def _first(exits: Iterable[Exit | None]) -> Exit | None:
    return min(filter(None, exits), key=lambda one: one.time_s, default=None)


def _first_timeout_s(states: Sequence[RankState]) -> float:
    errors = (state.error for state in states if state.error and state.error.kind == "timeout")
    return min((error.time_s for error in errors), default=math.inf)


def _without_aftermath(states: Sequence[RankState], timeout_s: float) -> list[RankState]:
    """A call that timed out leaves garbage behind, so any error or death after it is only its consequence."""

    def cleaned(state: RankState) -> RankState:
        if state.error and state.error.time_s > timeout_s and state.error.kind not in ("timeout", "peer_lost"):
            state = replace(state, error=replace(state.error, kind="peer_lost"))
        return replace(state, exit=None, has_ended=False) if state.exit and state.exit.time_s > timeout_s else state

    return [cleaned(state) for state in states]


def _merged(better: RankState, other: RankState) -> RankState:
    if other.calls and (better.source == "marks" or not (better.calls or better.reached)):
        source = other.source if better.source == "marks" and other.source == "dump" else better.source
        if source != "marks" or not better.calls:
            better = replace(better, source=source, calls=other.calls, reached=other.reached, groups=other.groups)
    exit = better.exit or (other.exit if better.source != "launcher" else None)
    if exit and exit.status is None and other.exit:
        exit = replace(exit, status=other.exit.status)
    return replace(better, error=better.error or other.error, exit=exit, reached=other.reached | better.reached)
