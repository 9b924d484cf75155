"""Follows one process of a launched job from its import of torch on, and profiles it if it turns out to be a rank.

A rank is a process that joins a process group. One that trains outside any group is profiled too, unless it is a
helper: a fork, a child of ``multiprocessing`` or a descendant of a rank. The recorder itself is loaded only with the
first optimizer or DDP wrapper, as the compiler that it needs would fix the visible GPUs before the script does.
"""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.launch.notes import Note
from ddp_buckets_plugin.launch.options import NOTES_VARIABLE, RANK_VARIABLE, LaunchOptions, inherited_options
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.boundaries import StepBoundaries
from ddp_buckets_plugin.recorder.gaps import speak_as_rank, tell
from ddp_buckets_plugin.recorder.gpus import process_contexts
from ddp_buckets_plugin.recorder.hook import failure_to_load
from ddp_buckets_plugin.recorder.out_of_memory import OutOfMemoryWatch
from ddp_buckets_plugin.recorder.patching import surround
from ddp_buckets_plugin.recorder.startup import StartupWatch
from ddp_buckets_plugin.recorder.window import ProfilingSchedule

if TYPE_CHECKING:
    from ddp_buckets_plugin.recorder.recording import Recorder


class Follower:
    def __init__(self, options: LaunchOptions, notes_folder: str | None) -> None:
        self._options, self._notes_folder = options, notes_folder
        self.note = Note()
        self._descends_from_rank = RANK_VARIABLE in os.environ
        # A spawned child imports its parent's script, and so torch, before it is told who its parent is.
        self._is_child = multiprocessing.parent_process() is not None or "--multiprocessing-fork" in sys.orig_argv
        #: Whether it has been found to be a rank, or to train alone.
        self.is_followed = False
        self._startup = StartupWatch(process_contexts())
        self._memory = OutOfMemoryWatch(self._snapshot_path, self._update_note)
        self._boundaries = StepBoundaries(self._begin, self._step_ended, self._stop_if_stalled)
        self._recorder: Recorder | None = None
        self._window: ProfilingSchedule | None = None

    def install(self) -> None:
        process_contexts().poll("start")
        internals.wrap_optimizer_steps(self._wrap_step)
        surround(DistributedDataParallel, "__init__", before=self._before_wrapping)
        internals.after_joining_group(self._joined)
        self._memory.notice_scripts_history()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        if not self._is_helper:
            self.note.write(self._notes_folder)
        if self._options.watch_startup:
            surround(BaseProcess, "_bootstrap", before=self._before_childs_work)
            if not self._descends_from_rank and multiprocessing.parent_process() is None:
                self._startup.start()
        if dist.is_available() and dist.is_initialized():
            self._joined(dist.get_rank(), dist.get_world_size())

    def finish(self) -> None:
        """Called at least once as the process ends, unless a signal ends it."""
        if self.note.has_ended:
            return
        self._startup.stop(own_device=self._recorder.model_device if self._recorder else None)
        self._memory.close()
        if self._window:
            self._window.finish()
        self.note.has_ended = True
        if not self.is_followed or (self._update_note() and self._options.is_summarised):
            return
        if self._window:
            self._window.announce()
        if self.note.snapshot:
            tell(f"a GPU ran out of memory. The allocator's snapshot of that moment is {self.note.snapshot}")
        if self.note.rank is not None and not self.note.trace and not self.note.obstacle:
            tell(self.note.why_no_trace())

    @property
    def _is_helper(self) -> bool:
        return self._is_child or self._descends_from_rank

    def _joined(self, rank: int, world_size: int) -> None:
        with self._attempt():
            if self.note.rank is None and self._window:
                self._window.discard()  # What it trained alone was preparation.
                self._window = None
            self.note.rank, self.note.world_size = rank, world_size
            speak_as_rank(rank)
            self._follow_if_rank()

    def _before_wrapping(self, ddp: DistributedDataParallel, *_: object) -> None:
        is_first = self._recorder is None
        self._starts_training()
        if is_first and self._recorder:
            self._recorder.note_built(ddp)  # Its own watch on the constructor came too late for this call.

    def _wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        # Even in a helper: it may yet join a group, and a scheduler keeps hold of the step that it was built with.
        self._starts_training()
        return self._boundaries.wrap_step(step) if self._recorder else step

    def _starts_training(self) -> None:
        with self._attempt():
            self.note.trains = True
            if self._recorder is None and self.note.obstacle is None:
                self._load_recorder()
            self._follow_if_rank()

    def _load_recorder(self) -> None:
        from ddp_buckets_plugin.recorder.recording import process_recorder

        recorder = process_recorder()
        self._boundaries.install()
        internals.before_profiler_starts(self._give_way)
        recorder.on_forward, recorder.leading_optimizer = self._before_forward, None
        self._recorder = recorder

    def _follow_if_rank(self) -> None:
        # An inference server or a checkpoint writer that a rank starts may form a group too, but does not train.
        has_joined = self.note.rank is not None and (self.note.trains or not self._descends_from_rank)
        if not has_joined and (self._is_helper or not self.note.trains):
            return
        if not self.is_followed:
            self.is_followed = True
            os.environ[RANK_VARIABLE] = "1"
            self._memory.install()
            atexit.register(self.finish)
            # A forked child of multiprocessing runs these, and not the handlers of atexit.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
            if self._options.watch_startup:
                self._startup.start()
        if self._recorder and self._window is None:
            self._window = ProfilingSchedule(self._options, self._recorder, self._update_note)
        self._update_note()

    def _forked(self) -> None:
        self._descends_from_rank |= self.note.rank is not None
        self.note, self._window = Note(trains=self.note.trains), None
        self._is_child, self.is_followed = True, False
        self._startup.pause()
        self._memory.forget()

    def _before_childs_work(self, process: BaseProcess, *_: object) -> None:
        """DataLoader workers and pools must run at full speed. Any that joins a group is watched from then on."""
        target = getattr(process, "_target", None)
        is_rank = getattr(target, "__module__", None) == "torch.multiprocessing.spawn" and not self._descends_from_rank
        (self._startup.start if is_rank else self._startup.pause)()

    def _before_forward(self, ddp: DistributedDataParallel) -> None:
        if self._recorder and self._window:
            self._startup.stop(own_device=self._recorder.model_device)
            self._boundaries.before_forward(ddp)

    def _step_ended(self) -> None:
        if self._recorder and self._window:
            self._startup.stop(own_device=self._recorder.model_device)
            self._memory.step_ended()
            self._recorder.step_times.step_ended()
            self._window.step()

    def _begin(self) -> None:
        if self._window:
            self._window.begin()

    def _stop_if_stalled(self) -> None:
        if self._window:
            self._window.stop_if_stalled()

    def _give_way(self) -> None:
        if self._window:
            self._window.give_way()

    def _snapshot_path(self) -> Path:
        return Path(self._options.logdir, f"oom-rank{self.note.rank or 0}.pickle")

    def _update_note(self) -> bool:
        note, window = self.note, self._window
        note.snapshot = str(self._memory.saved) if self._memory.saved else None
        if window:
            note.steps, note.obstacle = window.steps_done, window.obstacle
            note.trace = str(window.trace) if window.trace else None
            note.trace_first_step, note.trace_steps = window.trace_steps.start, len(window.trace_steps)
        return note.write(self._notes_folder)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note.obstacle = failure_to_load(error)
            self._startup.pause()
            self.note.write(self._notes_folder)
            tell(self.note.obstacle)


@functools.cache
def process_follower() -> Follower:
    follower = Follower(inherited_options(), os.environ.get(NOTES_VARIABLE))
    follower.install()
    return follower
