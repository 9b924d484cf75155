"""Saves a rank's state when its steps stop, when it fails and as it ends. It makes no collective, and ends nothing.

A Python signal handler does not run while the training thread is blocked in a call, so a thread does the watching.
"""

import _thread
import atexit
import contextlib
import json
import math
import os
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.readers.ending.frames import Plain, describe_stack
from ddp_buckets_plugin.recorder import flight_recorder, rank_state, threads
from ddp_buckets_plugin.recorder.clock import StepClock
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.launch.ending import process_file, write_record
from ddp_buckets_plugin.recorder.launch.files import WAITING, results_folder
from ddp_buckets_plugin.recorder.launch.marks import MarkFile, training_loop
from ddp_buckets_plugin.recorder.patching import surround
from ddp_buckets_plugin.recorder.progress import PassCounter
from ddp_buckets_plugin.recorder.threads import frames_from

if TYPE_CHECKING:
    from ddp_buckets_plugin.model.record import RecordedWrapper

_LOOK_S = 0.25
#: A state is saved after this many usual steps without one, within these bounds, and then again at that interval.
_SAVE_STEPS, _SOONEST_SAVE_S, _LATEST_SAVE_S = 3, 1.0, 30.0
#: A wait is overdue after this many usual steps, but no sooner than this, and at the latest at half its timeout.
_OVERDUE_STEPS, _SOONEST_OVERDUE_S, _OVERDUE_AT_START_S = 10, 10.0, 60.0
#: Saving holds Python's lock for some tens of milliseconds. It may take this share of the job, beyond a first second.
_SAVING_SHARE = 0.003
#: How long the end of the process waits for a save that is under way.
_PATIENCE_S = 5
#: A minute after a timeout, NCCL's watchdog aborts the call and then the process. In between, training goes on with
#: garbage, so the state from the timeout is kept for this long.
_ABORTING_S = 120


class EndingWatch:
    def __init__(self, logdir: Path, scratch: Path, wrappers: Callable[[], Sequence["RecordedWrapper"]]) -> None:
        self._logdir, self._scratch, self._wrappers = logdir, scratch, wrappers
        self._progress = PassCounter(self._note_unreduced)
        self._guard = Guard(self._fail)
        self._has_failed = self._is_capturing = False
        self._begin_process()

    def _begin_process(self) -> None:
        """Set all that a forked child does not share with its parent."""
        self._progress.restart(MarkFile())
        self._rank: int | None = None
        self._world_size, self._started_s = 1, time.time()
        self._is_watching = self._has_ended = False
        self._lock = threading.Lock()
        #: The wrapper whose constructor has not returned.
        self._building: weakref.ref[DistributedDataParallel] | None = None
        #: The exception that was last described, by ``id``.
        self._error: tuple[int, Plain | None] = 0, None
        #: An error that the training thread told of, with the steps that had ended. It lapses with the next step.
        self._told: tuple[int, Plain] | None = None
        #: The groups' latest numbers when the calls were last read, and those calls.
        self._calls: tuple[object, Plain] = None, {}
        self._saved: Path | None = None
        self._saving_s = self._timed_out_s = 0.0

    def install(self, may_be_rank: bool) -> None:
        surround(DistributedDataParallel, "__init__", before=self._before_wrapping, after=self._after_wrapping)
        # Hydra and `mp.spawn` catch a rank's exception, and exit.
        surround(sys, "exit", before=self._before_exit)
        surround(torch.cuda.CUDAGraph, "capture_begin", before=lambda *_: self._note_capture(True))
        surround(torch.cuda.CUDAGraph, "capture_end", after=lambda *_: self._note_capture(False))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_process)
        if may_be_rank and (rank := os.environ.get("RANK", "")).isdecimal():
            atexit.register(self._finish_unjoined, os.getpid(), int(rank))

    def choose_place_for_dumps(self) -> None:
        is_near = self._logdir.parent.exists() or not self._scratch.is_dir()
        flight_recorder.dump_into(self._logdir if is_near else self._scratch / WAITING)

    def follow(self, rank: int | None, world_size: int, clock: StepClock | None) -> None:
        """Call once the process is known to be a rank or to train alone, and again as it joins a group or trains."""
        with self._guard:
            if self._rank is None or (rank or 0, world_size) != (self._rank, self._world_size):
                self._rank, self._world_size = rank or 0, world_size
                with contextlib.suppress(OSError):  # The scratch folder is on another host.
                    self._progress.restart(MarkFile(self._file("marks")))
            if clock:
                self._progress.follow(clock)
            if world_size > 1 and not self._is_watching:
                self._is_watching = True
                # Not a `threading.Thread`, which the job could list, and wait for.
                _thread.start_new_thread(self._watch, ())

    def finish(self) -> None:
        """Call as the process ends, before anything slow: once one rank is gone, a launcher soon ends the others."""
        if self._has_ended or self._rank is None or not self._lock.acquire(timeout=_PATIENCE_S):
            return
        self._has_ended = True
        try:
            with self._guard:
                error = self._describe_error(self._uncaught() or sys.exc_info()[1], is_uncaught=True)
                if error and self._awaits_abort:
                    return
                told = self._told_error
                self._read_calls(has_failed=bool(error))
                self._save({"has_ended": True, "error": told if told and told["is_uncaught"] else error or told})
        finally:
            self._lock.release()

    def _finish_unjoined(self, pid: int, rank: int) -> None:
        if self._rank is None and pid == os.getpid() and (self._told_error or self._uncaught()):
            self._rank = rank
            self.finish()

    def _watch(self) -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pause = _Pause(self._progress.steps)
        while not self._has_ended:
            time.sleep(_LOOK_S)
            with self._lock, self._guard:
                if self._has_ended or self._has_failed:
                    return
                if self._awaits_abort:
                    continue
                if (steps := self._progress.steps) != pause.steps:
                    pause = _Pause(steps)
                    self._withdraw()
                elif not self._is_capturing:  # Asking the GPU anything would ruin the capture of a CUDA graph.
                    self._look(pause)

    def _look(self, pause: "_Pause") -> None:
        now_s, usual_s = time.time(), self._progress.usual_step_s()
        pause.note("numbers", flight_recorder.latest_numbers())
        interval_s = min(max(_SAVE_STEPS * (usual_s or 0), _SOONEST_SAVE_S), _LATEST_SAVE_S)
        overdue_s = max(_OVERDUE_STEPS * usual_s, _SOONEST_OVERDUE_S) if usual_s else _OVERDUE_AT_START_S
        overdue_s = min([overdue_s, *(call["timeout_s"] / 2 for call in self._open_calls if call["timeout_s"])])
        can_afford = self._saving_s < 1 + _SAVING_SHARE * (now_s - self._started_s)
        is_due = (now_s - pause.saved_s >= interval_s and can_afford) or pause.saved_s <= self._expiry_s < now_s
        if not (is_due or pause.is_overdue != (now_s - pause.quiet_since_s >= overdue_s)):
            return
        began_s = time.thread_time()
        flight_recorder.avoid_a_new_context()
        if not threads.are_clear_of_collectives():
            return
        self._read_calls(has_failed=hasattr(sys, "last_value"))
        # Sends and receives have no numbers, and on NCCL a call ends long after it got its own.
        pause.note("open", [call["time_s"] for call in self._open_calls[:1]])
        pause.saved_s, pause.is_overdue = now_s, now_s - pause.quiet_since_s >= overdue_s
        frames, exception = threads.stack_and_exception(self._progress.thread)
        error = self._told_error or self._describe_error(self._uncaught() or exception, bool(self._uncaught()))
        quiet = {"quiet_since_s": pause.quiet_since_s, "is_overdue": pause.is_overdue}
        self._save({"stack": describe_stack(frames), "error": error, **quiet})
        self._saving_s += time.thread_time() - began_s
        if self._expiry_s < now_s and flight_recorder.aborts_on_timeout():
            self._timed_out_s = now_s

    @property
    def _expiry_s(self) -> float:
        """When the first of the calls that were open on NCCL times out."""
        timed = (call for call in self._open_calls if call["backend"] == "nccl" and call["timeout_s"])
        return min((call["time_s"] + call["timeout_s"] for call in timed), default=math.inf)

    @property
    def _awaits_abort(self) -> bool:
        return time.time() < self._timed_out_s + _ABORTING_S

    @property
    def _open_calls(self) -> list[Plain]:
        return [call for call in self._calls[1].get("calls", ()) if call["is_open"]]

    def _uncaught(self) -> BaseException | None:
        exception = getattr(sys, "last_value", None)
        return None if id(exception) in self._progress.survived else exception

    def _describe_error(self, exception: BaseException | None, is_uncaught: bool) -> Plain | None:
        if exception is None or id(exception) in self._progress.survived:
            return None
        error, (known_id, known) = rank_state.describe_exception(exception, self._progress.wrapper), self._error
        if error and known and known_id == id(exception):
            error["time_s"] = known["time_s"]
        self._error = id(exception), error
        if error and error["kind"] == "unused":
            error["step"] = self._progress.step_of_pass(back=1)  # DDP raises it in the pass after.
        return error and error | {"is_uncaught": is_uncaught}

    @property
    def _told_error(self) -> Plain | None:
        return self._told[1] if self._told and self._told[0] == self._progress.steps else None

    def _before_exit(self, code: object = None, *_: object) -> None:
        if code and threading.current_thread() is threading.main_thread():
            with self._guard:
                exit = rank_state.describe_exception(SystemExit(code), None) or {}
                exit |= {"stack": describe_stack(frames_from(sys._getframe())), "is_uncaught": True}
                self._told = self._progress.steps, self._describe_error(sys.exc_info()[1], is_uncaught=True) or exit

    def _note_unreduced(self, exception: Exception) -> None:
        """DDP raises this only in the next forward pass, and the job may hang or be aborted before that."""
        with self._lock, self._guard:
            if error := self._describe_error(exception, is_uncaught=False):
                progress = self._progress
                error |= {"type": None, "step": progress.step_of_pass(0), "stack": describe_stack(progress.stacks[0])}
                self._told = progress.steps, error
                self._read_calls(has_failed=False)
                self._save({"error": self._told_error})

    def _save(self, state: Plain) -> None:
        progress = self._progress
        building = self._building and self._building()
        state = {
            **{"rank": self._rank, "source": "launcher", "step": progress.steps, "passes": progress.passes},
            **self._calls[1],
            "pass_counts": progress.marks.tally.describe(),
            "buckets": rank_state.describe_buckets(self._wrappers()),
            "parameters": rank_state.describe_parameters(building) if building else [],
            **state,
        }
        with contextlib.suppress(OSError):  # The launcher says so if it cannot write either.
            if self._scratch.is_dir():
                with replacing(path := self._file("state")) as partial:
                    partial.write_text(json.dumps(state))
                self._saved = path
            elif state.get("has_ended") or state.get("is_overdue") or self._saved:
                self._saved = results_folder(self._logdir, self._scratch) / f"ending.rank{self._rank}.json"
                state["loop"] = training_loop(*progress.stacks)
                write_record(self._saved, self._started_s, self._world_size, None, [state])

    def _read_calls(self, has_failed: bool) -> None:
        numbers = flight_recorder.latest_numbers()
        is_known = numbers == self._calls[0] and self._calls[1]
        # Gloo closes the calls that time out, so only the earlier look shows which was the first.
        if self._world_size > 1 and not (is_known and has_failed):
            calls = rank_state.own_calls()
            self._progress.date(calls["calls"])
            self._calls = numbers, calls

    def _withdraw(self) -> None:
        """The steps have resumed."""
        if self._told_error:
            return
        saved, self._saved, self._calls = self._saved, None, (None, {})
        if saved:
            with contextlib.suppress(OSError):
                saved.unlink()

    def _file(self, kind: str) -> Path:
        return process_file(self._scratch, socket.gethostname(), os.getpid(), kind)

    def _before_wrapping(self, ddp: DistributedDataParallel, *_: object) -> None:
        self._building = weakref.ref(ddp)

    def _after_wrapping(self, *_: object) -> None:
        self._building = None

    def _note_capture(self, is_capturing: bool) -> None:
        self._is_capturing = is_capturing
        if is_capturing and self._lock.acquire(timeout=_PATIENCE_S):
            self._lock.release()  # Any look that was under way has ended.

    def _fail(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            tell(f"cannot watch for a hang, and training goes on without that: {describe_error(error)}")


class _Pause:
    """The time since the latest step."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.quiet_since_s = self.saved_s = time.time()
        self.is_overdue = False
        self._signs: dict[str, object] = {}

    def note(self, name: str, sign: object) -> None:
        """Any change in a sign of progress ends the quiet."""
        if self._signs.setdefault(name, sign) != sign:
            self._signs[name], self.quiet_since_s = sign, time.time()
