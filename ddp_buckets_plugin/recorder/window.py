"""The launcher's profiling window."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.profiler import ProfilerAction, ProfilerActivity, profile, supported_activities

from ddp_buckets_plugin.launch.options import STEADY_SKIP, LaunchOptions
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.recorder.gaps import tell
from ddp_buckets_plugin.recorder.gpus import is_cuda_in_use
from ddp_buckets_plugin.recorder.step_times import FIRST_STEPS

if TYPE_CHECKING:
    from ddp_buckets_plugin.recorder.recording import Recorder

#: The first steps after DDP has rebuilt its buckets.
_EARLY_SKIP = 2
#: A profiler holds every event in memory. It stops if a step lasts this long, and this many times any before it.
_STALL_S, _STALL_FACTOR = 120, 10


def planned_windows(options: LaunchOptions) -> list[range]:
    """Nothing tells how long a job will be. So by default an early window is kept until a steady one replaces it."""
    firsts = [options.skip]
    if options.skip is None:
        firsts = [_EARLY_SKIP, STEADY_SKIP + max(_EARLY_SKIP + options.steps + 1 - FIRST_STEPS, 0)]
    return [range(first, first + options.steps) for first in firsts if first is not None]


class ProfilingSchedule:
    """Nothing here raises: if profiling fails, the script trains on without it."""

    def __init__(self, options: LaunchOptions, recorder: "Recorder", on_change: Callable[[], object]) -> None:
        self._options, self._recorder, self._on_change = options, recorder, on_change
        self.steps_done = 0
        self.trace: Path | None = None
        self.trace_steps = range(0)
        #: Why a window was given up.
        self.obstacle: str | None = None
        #: Those still to come, the current one first.
        self._windows = planned_windows(options)
        self._profiler: profile | None = None
        self._replaced: Path | None = None
        self._announced: Path | None = None
        self._is_in_own_call = False
        self._step_started_s: float | None = None
        self._longest_step_s = 0.0
        self._worker = socket.gethostname()

    def begin(self) -> None:
        """Start no sooner: the profiler reads the rank from the process group, which the script has to make first."""
        self._step_started_s = self._step_started_s or time.monotonic()
        if self._profiler is not None or not self._windows or self._action() == ProfilerAction.NONE:
            return
        with self._own_call():
            # Profiling CUDA in a job on the CPU would give every rank a context on GPU 0.
            unused = set() if is_cuda_in_use() else {ProfilerActivity.CUDA}
            self._profiler = profile(
                activities=supported_activities() - unused,  # type: ignore[no-untyped-call]
                schedule=lambda _: self._action(),
                on_trace_ready=self._save,
                record_shapes=True,
                profile_memory=self._options.profile_memory,
                with_stack=self._options.with_stack,
            )
            self._profiler.step_num = self.steps_done
            self._profiler.start()

    def step(self) -> None:
        self.steps_done += 1
        self._remove_replaced()
        if not self._windows:
            return
        now_s = time.monotonic()
        self._longest_step_s = max(self._longest_step_s, now_s - (self._step_started_s or now_s))
        self._step_started_s = now_s
        if self._profiler is not None:
            with self._own_call():
                self._profiler.step()
        elif self._windows[0].start < self.steps_done:
            # Without DDP there is no forward pass to begin at, so the first step has already gone by.
            self._windows[0] = range(self.steps_done, self.steps_done + self._options.steps)
        if self._windows and self.steps_done >= self._windows[0].stop:
            self._stop_profiler()
            del self._windows[:1]
        self.begin()
        if self.steps_done == 1:
            self._on_change()

    def stop_if_stalled(self) -> None:
        """For a job that works on without steps that can be seen, as in a long evaluation after training."""
        if self._profiler is not None and self._step_started_s and self._longest_step_s:
            waited_s = time.monotonic() - self._step_started_s
            if waited_s > max(_STALL_S, _STALL_FACTOR * self._longest_step_s):
                self._give_up(f"no training step ended for {waited_s:,.0f} s, so profiling stopped.")

    def give_way(self) -> None:
        """Only one profiler can run at a time."""
        if not self._is_in_own_call and self._windows:
            self._give_up(
                "the script starts a profiler of its own. The record goes into its traces, wherever it saves them."
            )

    def finish(self) -> None:
        """Save what there is of the window when the script ends, however it ends."""
        self._stop_profiler()
        self._remove_replaced()

    def announce(self) -> None:
        if self.trace != self._announced:
            self._announced = self.trace
            tell(f"wrote {counted(len(self.trace_steps), 'step')} to {self.trace}")

    def discard(self) -> None:
        """Leave no trace, and start no further window."""
        self.finish()
        self._windows = []
        self._replaced, self.trace = self.trace, None
        self._remove_replaced()

    def _give_up(self, obstacle: str) -> None:
        self._stop_profiler()
        self._windows, self.obstacle = [], obstacle
        tell(obstacle)
        self._on_change()

    def _stop_profiler(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            with self._own_call():
                profiler.stop()

    def _action(self) -> ProfilerAction:
        window = self._windows[0]
        if self.steps_done == window.start - 1:
            return ProfilerAction.WARMUP
        if self.steps_done == window[-1]:
            return ProfilerAction.RECORD_AND_SAVE
        return ProfilerAction.RECORD if self.steps_done in window else ProfilerAction.NONE

    def _save(self, profiler: profile) -> None:
        steps = range(self._windows[0].start, self.steps_done) if self._windows else range(0)
        # Part of a window replaces no whole one: the ranks of a job that fails do not all get as far.
        if not steps or (self.trace and steps != self._windows[0]):
            return
        path = Path(self._options.logdir, f"{self._worker}.{time.time_ns()}.pt.trace.json.gz")
        path.parent.mkdir(parents=True, exist_ok=True)  # It was made on the launcher's host.
        profiler.export_chrome_trace(str(path))
        self._replaced, self.trace, self.trace_steps = self.trace, path, steps
        self._on_change()
        if self._windows == [steps]:
            self.announce()

    def _remove_replaced(self) -> None:
        """Called a step late, when every rank that is still alive has saved the steady window."""
        if self._replaced is not None:
            with contextlib.suppress(OSError):
                self._replaced.unlink()
            self._replaced = None

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[None]:
        self._is_in_own_call = True
        try:
            # Noted early, because the script may have left the group by the time that the trace is saved.
            if dist.is_available() and dist.is_initialized():
                self._worker = f"rank{dist.get_rank()}"
            # On stopping, the profiler synchronises the current device. In a script that never calls `set_device` that
            # is GPU 0, and the profiler would create the very context that people come here to look for.
            device = self._recorder.model_device
            with contextlib.nullcontext() if device is None else torch.cuda.device(device):
                yield
        except Exception as error:
            self._windows = []
            profiler, self._profiler = self._profiler, None
            if profiler is not None:
                with contextlib.suppress(Exception):
                    profiler.stop()
            self._give_up(f"profiling failed, and training goes on without it: {type(error).__name__}: {error}")
        finally:
            self._is_in_own_call = False
