"""The ending's status and its one cause. The first fault counts, and all that follows from it is folded away."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.job.roster import Roster
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.ending import Call, EndingRecord, LoggedEnding, RankBucket, RankState
from ddp_buckets_plugin.questions.ending.differences import (
    explain_difference,
    explain_leaving,
    find_skipped_pass,
    with_presumed_calls,
)
from ddp_buckets_plugin.questions.ending.faults import ABORTED, KILLED, STOP_STATUSES, at_place, first_fault
from ddp_buckets_plugin.questions.ending.picture import Picture
from ddp_buckets_plugin.questions.ending.scene import Scene, set_scene
from ddp_buckets_plugin.questions.ending.waits import Waits, find_waits
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.ending import Ending, EndingStatus
from ddp_buckets_plugin.schema.memory import OutOfMemory

#: A dump of a healthy job has calls that have been open for up to about this long.
_IN_FLIGHT_S = 1.0
#: Torch has written its dump by this long after a timeout.
_DUMPING_S = 120.0


def scene_of(run: Run, roster: Roster) -> Scene:
    logs = [log for log in run.all_of(LoggedEnding) if not roster.is_of_another_start(log.file)]
    scene = set_scene(run.all_of(EndingRecord), run.all_of(RankState), logs, run.read_s)
    known_size = 0 if "launcher" in scene.evidence else run.world_size or roster.world_size or 0
    return replace(scene, world_size=max(scene.world_size, known_size))


def judge_ending(scene: Scene, buckets: Sequence[Bucket] = (), failures: Sequence[OutOfMemory] = ()) -> Ending:
    """``buckets`` are those that the traces show, and ``failures`` the allocations that failed."""
    scene = with_presumed_calls(scene)
    picture, waits = Picture(scene, [_as_layout(bucket) for bucket in buckets]), find_waits(scene)
    is_overdue = any(scene.states[rank].is_overdue for rank in waits.calls) if waits else False
    fault = first_fault(scene, is_overdue or scene.has_timed_out or bool(scene.failure and not scene.stop))
    if fault and fault.cause == "killed" and _only_follows(fault, waits, is_overdue, scene):
        fault = None
    status = _status(scene, fault, waits, is_overdue)
    # A failed allocation explains a death that left no other reason.
    fatal = [failure for failure in failures if not failure.survived]
    is_open = not fault or fault.cause in ("out_of_memory", "exited") or fault.exit_status == KILLED
    if fatal and (status == "unknown" or (status == "crashed" and is_open)):
        ranks = tuple(sorted({failure.rank for failure in fatal if failure.rank is not None}))
        fault = replace(fault or Ending(), cause="out_of_memory", ranks=fault.ranks if fault and fault.ranks else ranks)
        status = "crashed"
    steps = [state.step for state in scene.states.values() if state.step is not None]
    is_waiting = status == "running" and (is_overdue or scene.has_timed_out)
    if status == "unknown" and waits and "dumps" in scene.evidence:
        is_waiting = max(_waited_s(scene, rank, call) for rank, call in waits.calls.items()) > _IN_FLIGHT_S
    if status == "finished" and (uneven := _uneven_counts(scene)):
        return uneven
    if status not in ("hung", "crashed") and not is_waiting:
        stop_status = scene.stop.status if scene.stop and status == "stopped" else None
        return Ending(status=status, step=min(steps, default=None), exit_status=stop_status, evidence=scene.evidence)
    ending, calls = _explain(scene, fault, waits, picture, status)
    groups, ungrouped = picture.groups(calls, ending) if calls else ((), 0)
    since_s = max((scene.states[rank].quiet_since_s or 0 for rank in ending.waiting if rank in scene.states), default=0)
    hit = {*calls, *(rank for rank, state in scene.states.items() if state.error)}
    return replace(
        ending,
        status=status,
        step=min(steps, default=None) if ending.step is None else ending.step,
        followers=len(hit.difference(ending.ranks, ending.call_ranks, ending.waiting)) if ending.ranks else 0,
        quiet_s=max(scene.seen_s - since_s, 0) if since_s and scene.seen_s else None,
        timeout_s=_timeout_s(scene, calls) if scene.has_timed_out else None,
        is_presumed=status == "hung" and not (scene.has_timed_out or is_overdue) and _are_undated(scene, waits),
        evidence=scene.evidence,
        groups=groups,
        ungrouped=ungrouped,
    )


def _uneven_counts(scene: Scene) -> Ending | None:
    """NCCL can let a stray call pass, such as a small broadcast. The counts of the default group still show it."""
    counts = {rank: state.reached.get("nccl:0") for rank, state in scene.states.items() if state.has_ended}
    tally = Counter(count for count in counts.values() if count).most_common()
    if len(tally) < 2:
        return None
    (usual, most), (_, next_most) = tally[:2]
    odd = tuple(rank for rank, count in counts.items() if count not in (None, usual)) if most > next_most else ()
    furthest = tuple(rank for rank, count in counts.items() if count == max(tally)[0])
    return Ending(status="finished", cause="calls_differ", ranks=odd, call_ranks=furthest, evidence=scene.evidence)


def _as_layout(bucket: Bucket) -> RankBucket:
    elements = sum(math.prod(parameter.shape) for parameter in bucket.parameters)
    return RankBucket(elements, bucket.bytes, tuple(one.name for one in bucket.parameters if one.name))


def _timeout_s(scene: Scene, calls: dict[int, Call]) -> float | None:
    known = (*calls.values(), *(call for state in scene.unlabelled for call in state.calls))
    return min((call.timeout_s for call in known if call.timeout_s), default=None)


def _only_follows(death: Ending, waits: Waits | None, is_overdue: bool, scene: Scene) -> bool:
    """Whether a death is only an effect: an abort over calls that differ, or a kill that ended a job which hung."""
    if death.exit_status == ABORTED and any(error.kind == "sizes_differ" for error in scene.errors):
        return True
    if waits is None:
        return False
    if death.exit_status in (ABORTED, None) and waits.kind == "differ":
        return True
    return is_overdue and death.exit_status in (KILLED, ABORTED, None) and not set(death.ranks) <= set(waits.ends)


def _status(scene: Scene, fault: Ending | None, waits: Waits | None, is_overdue: bool) -> EndingStatus:
    kinds = {error.kind for error in scene.errors if error.is_uncaught}
    has_lost_a_rank = bool(kinds & {"peer_lost", "sizes_differ"})
    if scene.is_running:
        return "running"
    # Frameworks kill their workers once the work is done.
    is_tidying = fault is None or (fault.cause == "killed" and fault.exit_status in (KILLED, None))
    if scene.has_succeeded and is_tidying and not (kinds or scene.has_timed_out or scene.stop):
        return "finished"
    # A rank with unused parameters may keep the others waiting without ever raising DDP's error.
    if (scene.has_timed_out or is_overdue) and (not fault or (fault.cause == "unused" and not fault.error)):
        return "hung"
    if fault:
        return "crashed"
    has_parted = waits is not None and waits.kind == "differ"
    if scene.stop or "interrupt" in kinds or (_were_all_told_to_stop(scene) and not has_parted):
        return "stopped"
    if scene.failure or has_lost_a_rank:
        return "crashed"
    if waits is None or "dumps" not in scene.evidence:
        return "unknown"
    # Torch dumps at a timeout. A dump that someone took sooner may show a wait that ended well.
    is_early = all(_is_before_timeout(scene, rank, call) for rank, call in waits.calls.items())
    return "unknown" if is_early and not has_parted else "hung"


def _waited_s(scene: Scene, rank: int, call: Call) -> float:
    """Return the longest that the rank can have waited in a call when its dump was taken."""
    dumped_by_s = scene.states[rank].dumped_by_s
    return dumped_by_s - call.time_s if dumped_by_s and call.time_s else math.inf


def _are_undated(scene: Scene, waits: Waits | None) -> bool:
    """Whether no dump's time shows a timeout, as after a copy. A hang over calls that differ needs no such proof."""
    if waits is None or waits.kind == "differ":
        return False
    return all(_waited_s(scene, rank, call) > (call.timeout_s or 0) + _DUMPING_S for rank, call in waits.calls.items())


def _is_before_timeout(scene: Scene, rank: int, call: Call) -> bool:
    """On gloo an open call has not timed out. Otherwise the dump's time tells, but a file server's clock may be off."""
    is_open_on_gloo = call.backend == "gloo" and call in scene.states[rank].calls
    return is_open_on_gloo or _waited_s(scene, rank, call) < (call.timeout_s or 0) / 2


def _were_all_told_to_stop(scene: Scene) -> bool:
    """The signal went to the job's own launcher or to a rank, and not to ours."""
    statuses = [state.exit.status for state in scene.states.values() if state.exit]
    if scene.failure and scene.failure.status in STOP_STATUSES:
        return True
    is_whole = len(statuses) >= scene.world_size > 0 and not any(state.has_ended for state in scene.states.values())
    return is_whole and any(status in STOP_STATUSES for status in statuses) and ABORTED not in statuses


def _explain(
    scene: Scene, fault: Ending | None, waits: Waits | None, picture: Picture, status: EndingStatus
) -> tuple[Ending, dict[int, Call]]:
    """Also return the call in which each rank waits or differs."""
    if waits is None:
        return fault or _without_waits(scene, picture, status), {}
    calls, waiting = waits.calls, waits.sides[0]
    if fault:
        calls = {rank: call for rank, call in calls.items() if rank not in fault.ranks}
        ending, waiting = fault, tuple(calls) if fault.ranks and fault.cause != "model_differs" else ()
    elif waits.kind == "differ":
        found = explain_difference(scene, waits)
        calls, waiting, odd = found.calls, found.others, found.odd[0]
        ending = Ending(cause=found.cause, ranks=found.odd if found.is_blamed else (), step=found.step)
        ending = at_place(ending, calls[odd].stack)
        ending = replace(ending, call=picture.show(scene.states[odd], calls[odd]), call_ranks=found.odd)
    else:
        ending = _without_differences(scene, waits, picture, status)
        waiting = tuple(rank for rank in waiting if rank not in ending.ranks)
    if not waiting:
        return ending, calls
    # Report the call in which the most ranks wait. The other waiting ranks count as followers.
    places = {rank: (calls[rank].channel, calls[rank].number) for rank in waiting}
    commonest = Counter(places.values()).most_common(1)[0][0]
    waiting = tuple(rank for rank in waiting if places[rank] == commonest)
    state = max((scene.states[rank] for rank in waiting), key=lambda one: len(one.calls))
    call = calls[state.rank or 0]
    step = call.step if ending.step is None else ending.step
    shown, bucket = picture.show(state, call), picture.first_bucket(state, call)
    return replace(ending, step=step, waiting=waiting, waiting_call=shown, bucket=bucket), calls


def _without_waits(scene: Scene, picture: Picture, status: EndingStatus) -> Ending:
    if any(error.kind == "sizes_differ" for error in scene.errors):
        return _after_abort(scene)
    state = next((state for state in scene.everyone if state.error and state.error.kind == "timeout"), None)
    if status != "hung" or state is None or state.error is None:
        return Ending(cause="timeout" if status == "hung" else "unknown", exit_status=_job_status(scene))
    shown = picture.show(state, state.calls[0]) if state.calls else None
    return replace(at_place(Ending(cause="timeout"), state.error.stack), waiting_call=shown)


def _after_abort(scene: Scene) -> Ending:
    """Calls of different sizes can end a job before all ranks have saved theirs. Their counts of passes remain."""
    ranks, step = find_skipped_pass(scene)
    return Ending(cause="skipped_backward" if ranks else "calls_differ", ranks=ranks, step=step)


def _job_status(scene: Scene) -> int | None:
    return scene.failure.status if scene.failure else None


def _without_differences(scene: Scene, waits: Waits, picture: Picture, status: EndingStatus) -> Ending:
    if any(error.kind == "sizes_differ" for error in scene.errors):
        return _after_abort(scene)
    if waits.kind == "behind":
        state = scene.states[waits.ends[0]]
        shown = picture.show(state, waits.calls[waits.ends[0]])
        return Ending(cause="behind", ranks=waits.ends, call=shown, call_ranks=waits.ends, silent=waits.silent)
    waiter = scene.states[waits.sides[0][0]]
    call = waits.calls[waits.sides[0][0]]
    if waits.ends:
        state = scene.states[waits.ends[0]]
        ending = Ending(ranks=waits.ends, step=state.step, silent=waits.silent)
        if state.has_ended or (state.stack and state.stack.via == "teardown"):
            cause, step = explain_leaving(state, waiter, call) or ("exited", state.step)
            return replace(ending, cause=cause, step=step, exit_status=0)
        if status != "crashed":
            return replace(at_place(ending, state.stack), cause="silent" if state.source == "marks" else "stuck")
    if status == "crashed":
        return Ending(cause="unknown", silent=waits.silent, exit_status=_job_status(scene))
    if call.stack.via == "rendezvous":
        return Ending(cause="timeout", via="rendezvous", silent=waits.silent)
    if waits.kind == "link":
        return Ending(cause="first_collective" if call.number == 1 else "link")
    # Where most dumps are missing, they were more likely not copied than not written.
    dumps = sum(state.source == "dump" for state in scene.states.values())
    if waits.kind == "absent" and (len(waits.silent) < dumps or (dumps, scene.world_size) == (1, 2)):
        return Ending(cause="silent", ranks=waits.silent, silent=waits.silent)
    return Ending(cause="timeout", silent=waits.silent)
