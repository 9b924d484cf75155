"""Follows one process of a launched job from its import of torch on, and profiles it if it turns out to be a rank.

A rank is a process that joins a process group. One that trains outside any group is profiled too, unless it is a
helper: a fork, a child of ``multiprocessing`` or a descendant of a rank. A fork inherits our patches, but no window, no
profiler and no file. The clock starts only with the first optimizer or DDP wrapper, because it imports the compiler.

Traces need only torch and the standard library. The record needs this package's dependencies, which the job may lack.
"""

import atexit
import functools
import math
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.model.history_format import SUFFIX
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS, process_clock
from ddp_buckets_plugin.recorder.ending_watch import EndingWatch
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, speak_as_rank, tell
from ddp_buckets_plugin.recorder.history.file import HistoryFile, describe_process
from ddp_buckets_plugin.recorder.history.keeper import Keeper
from ddp_buckets_plugin.recorder.history.taps import Taps
from ddp_buckets_plugin.recorder.launch.files import file_stem, results_folder, snapshot_name
from ddp_buckets_plugin.recorder.launch.notes import Note
from ddp_buckets_plugin.recorder.launch.options import RANK_VARIABLE, LaunchOptions, inherited_options
from ddp_buckets_plugin.recorder.out_of_memory import OutOfMemoryWatch
from ddp_buckets_plugin.recorder.patching import surround
from ddp_buckets_plugin.recorder.safe_points import SafePoints
from ddp_buckets_plugin.recorder.window import Windows
from ddp_buckets_plugin.recorder.writing import TraceWriter

if TYPE_CHECKING:
    from ddp_buckets_plugin.recorder.recording import Recorder
    from ddp_buckets_plugin.recorder.startup import StartupWatch


class Follower:
    def __init__(self, options: LaunchOptions, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        self._descends_from_rank = bool(os.environ.get(RANK_VARIABLE))
        # A spawned child imports its parent's script, and so torch, before it is told who its parent is.
        self._is_child = multiprocessing.parent_process() is not None or "--multiprocessing-fork" in sys.orig_argv
        self._memory = OutOfMemoryWatch(self._snapshot_path, self._wake_clock)
        self._history = Taps() if options.keeps_history else None
        self._ending = EndingWatch(
            Path(options.logdir), scratch, lambda: self._recorder.known_wrappers if self._recorder else ()
        )
        self._safe_points: SafePoints | None = None
        self._recorder: Recorder | None = None
        self._startup: StartupWatch | None = None
        #: Why the traces will have no record.
        self._recorder_error: Exception | None = None
        self._has_own_profiler = False
        self._begin_process(trains=False)

    def _begin_process(self, trains: bool) -> None:
        """Set all that a forked child does not share with its parent."""
        self._note = Note(trains=trains)
        #: Whether it has been found to be a rank, or to train alone.
        self._is_followed = False
        self._windows: Windows | None = None
        self._writer = TraceWriter(Path(self._options.logdir), self._scratch, self._note, self._send_note)

    def install(self) -> None:
        with Guard(self._lose_recorder):
            from ddp_buckets_plugin.recorder.startup import StartupWatch

            self._startup = StartupWatch(self._options.watch_startup)
        internals.wrap_optimizer_steps(self._wrap_step)
        internals.before_making_group(self._prepare_environment)
        internals.after_joining_group(self._joined)
        internals.before_profiler_starts(self._give_way)
        surround(DistributedDataParallel, "__init__", before=self._before_wrapping)
        self._memory.notice_scripts_history()
        self._ending.install(may_be_rank=not (self._is_child or self._descends_from_rank))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        if not (self._is_child or self._descends_from_rank):
            self._send_note()
        if self._startup and self._options.watch_startup:
            surround(BaseProcess, "_bootstrap", before=self._before_childs_work)
            if not self._descends_from_rank and multiprocessing.parent_process() is None:
                self._startup.start()
        if dist.is_available() and dist.is_initialized():
            self._joined(dist.get_rank(), dist.get_world_size())

    def finish(self) -> None:
        """Called at least once as the process ends, unless a signal or ``os._exit`` ends it."""
        if self._note.has_ended or not self._is_followed:
            return
        self._ending.finish()
        self._stop_startup_watch()
        self._memory.close()
        if self._history:
            self._history.follow(None)
        if self._windows:
            self._windows.finish()
        self._note.has_ended, self._note.has_raised = True, hasattr(sys, "last_value")
        if not self._send_note():
            if self._memory.saved:
                tell(f"a GPU ran out of memory. The allocator's snapshot of that moment is {self._memory.saved}")
            if self._note.rank is not None and not self._note.traces and not self._note.obstacle:
                tell(self._note.why_no_trace())

    def _prepare_environment(self) -> None:
        """Changing a variable later is safe. Adding one moves them all, under the feet of the group's threads."""
        if self._note.rank is None:
            with Guard(self._fail):
                os.putenv(RANK_VARIABLE, os.environ.get(RANK_VARIABLE, ""))
                self._ending.choose_place_for_dumps()

    def _joined(self, rank: int, world_size: int) -> None:
        with Guard(self._fail):
            if self._note.rank is None and self._windows:
                # What it trained alone was preparation.
                self._windows.finish()
                self._writer.remove_all()
                self._windows = None
            self._note.rank, self._note.world_size = rank, world_size
            speak_as_rank(rank)
            self._follow_if_rank()

    def _before_wrapping(self, ddp: DistributedDataParallel, *_: object) -> None:
        is_first = self._safe_points is None
        self._starts_training()
        if is_first and self._safe_points:
            process_clock().counts_passes = True
            if self._recorder:
                self._recorder.note_built(ddp)  # Its own watch on the constructor came too late for this call.

    def _wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        # Even in a helper: it may yet join a group, and a scheduler keeps hold of the step that it was built with.
        self._starts_training()
        return process_clock().wrap_step(step) if self._safe_points else step

    def _starts_training(self) -> None:
        with Guard(self._fail):
            if not self._note.trains:
                self._note.trains = True
                if self._history:
                    self._history.install()
                with Guard(self._lose_recorder):
                    from ddp_buckets_plugin.recorder.recording import process_recorder

                    self._recorder = process_recorder()
                process_clock().on_due_step.append(self._memory.step_ended)
                # Last, so that the recorder has counted a step before a window closes on it.
                self._safe_points = SafePoints(process_clock(), self._at_safe_point)
            self._follow_if_rank()

    def _follow_if_rank(self) -> None:
        # An inference server or a checkpoint writer that a rank starts may form a group too, but does not train.
        has_joined = self._note.rank is not None and (self._note.trains or not self._descends_from_rank)
        if not has_joined and (self._is_child or self._descends_from_rank or not self._note.trains):
            return
        if not self._is_followed:
            self._is_followed = True
            os.environ[RANK_VARIABLE] = "1"
            self._memory.install()
            atexit.register(self.finish)
            # A forked child of multiprocessing runs these, and not the handlers of atexit.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
            if self._startup:
                self._startup.start()
        if self._safe_points and self._windows is None:
            self._plan_windows(self._safe_points)
        self._ending.follow(self._note.rank, self._note.world_size, process_clock() if self._safe_points else None)
        self._send_note()

    def _plan_windows(self, safe_points: SafePoints) -> None:
        process_clock().restart()
        safe_points.due_step = 0
        self._windows = Windows(
            self._options, self._scratch, self._note, self._writer, safe_points.interrupt, self._before_stop
        )
        if self._history:
            self._history.follow(self._new_keeper(self._history))
        if self._has_own_profiler:
            self._windows.give_way(is_safe_here=True)
        if self._recorder_error and not self._note.rank:
            tell(
                f"the traces will have no record: {describe_error(self._recorder_error)}. "
                "Install `ddp-buckets-plugin` in the job's environment."
            )

    def _new_keeper(self, taps: Taps) -> Keeper:
        folder = functools.partial(results_folder, Path(self._options.logdir), self._scratch)
        file = HistoryFile(f"{file_stem(self._note)}{SUFFIX}", folder, taps.fail)
        file.describe(describe_process(self._note))
        return Keeper(file, taps.optimizers, self._writer.is_busy, taps.guard)

    def _forked(self) -> None:
        if self._history:
            self._history.forked()
        if self._windows and self._windows.abandon():
            internals.mark_profiler_stopped()
        self._descends_from_rank |= self._note.rank is not None
        self._is_child = True
        self._begin_process(self._note.trains)
        self._memory.saved = None
        if self._startup:
            self._startup.pause()

    def _before_childs_work(self, process: BaseProcess, *_: object) -> None:
        """DataLoader workers and pools must run at full speed. Any that joins a group is watched from then on."""
        target = getattr(process, "_target", None)
        is_rank = getattr(target, "__module__", None) == "torch.multiprocessing.spawn" and not self._descends_from_rank
        if self._startup:
            (self._startup.start if is_rank else self._startup.pause)()

    def _at_safe_point(self) -> float:
        if self._windows is None:
            return math.inf
        steps, obstacle = process_clock().steps, self._note.obstacle
        self._stop_startup_watch()
        is_starting = steps < FIRST_STEPS or self._memory.awaits_capture(steps)
        if not is_starting:
            self._memory.stop_noting_lines()
        due_step = self._windows.advance()
        if (steps and not self._note.steps) or obstacle != self._note.obstacle:
            self._send_note()
        return min(due_step, steps + 1) if is_starting else due_step

    def _stop_startup_watch(self) -> None:
        if self._startup and self._startup.is_running:
            self._startup.stop(own_device=self._recorder.model_device if self._recorder else None)

    def _give_way(self) -> None:
        if self._windows and self._safe_points:
            self._windows.give_way(self._safe_points.is_here())
        else:
            self._has_own_profiler = True

    def _before_stop(self, can_read_weights: bool, cut_reason: str | None) -> None:
        if self._recorder:
            self._recorder.first_blocks = self._memory.first_blocks()
            self._recorder.prepare_for_stop(can_read_weights, cut_reason)

    def _wake_clock(self) -> None:
        if self._safe_points:
            process_clock().wake_at(0)

    def _snapshot_path(self) -> Path:
        return results_folder(Path(self._options.logdir), self._scratch) / snapshot_name(self._note.rank)

    def _send_note(self) -> bool:
        self._note.steps = process_clock().steps if self._windows else 0
        return self._note.write(self._scratch)

    def _lose_recorder(self, error: Exception) -> None:
        self._recorder_error = error

    def _fail(self, error: Exception) -> None:
        self._note.obstacle = f"profiling failed to start, and the job goes on without it: {describe_error(error)}"
        self._send_note()
        tell(self._note.obstacle)


@functools.cache
def process_follower() -> Follower:
    follower = Follower(*inherited_options())
    follower.install()
    return follower
