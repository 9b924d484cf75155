"""The launcher's one profiling window, and where each step ends in a script that does not say."""

import contextlib
import functools
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from msgspec.structs import replace
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.profiler import ProfilerAction, ProfilerActivity, profile, supported_activities

from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.gaps import tell
from ddp_buckets_plugin.recorder.gpus import is_cuda_in_use
from ddp_buckets_plugin.recorder.recording import Recorder


class StepBoundaries:
    """A step ends as the optimizer's ``step`` returns, so that loading the next batch belongs to the next step.

    With several optimizers it is the last of their round. With none, it is the next forward pass of the first wrapper.
    """

    def __init__(self, on_first_forward: Callable[[], None], on_boundary: Callable[[], None]) -> None:
        self._on_first_forward, self._on_boundary = on_first_forward, on_boundary
        self._has_optimizer = False
        self._depth = 0
        self._round: list[weakref.ref[Optimizer]] = []
        self._round_is_known = False
        self._first_wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._last_pass_synchronised = False
        internals.wrap_optimizer_steps(self._wrap_step)

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        if not torch.is_grad_enabled():
            return
        if self._first_wrapper is None:
            self._on_first_forward()
        if self._first_wrapper is None or self._first_wrapper() is None:
            self._first_wrapper = weakref.ref(ddp)
        if self._first_wrapper() is ddp:
            if self._last_pass_synchronised and not self._has_optimizer:
                self._on_boundary()
            self._last_pass_synchronised = ddp.require_backward_grad_sync

    def _wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        self._has_optimizer = True
        enter, leave = internals.outside_compiler(self._enter), internals.outside_compiler(self._leave)
        stepped = internals.outside_compiler(self._stepped)

        @functools.wraps(step)
        @internals.never_compiled
        def bounded_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            enter()
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                leave()
            stepped(optimizer)
            return result

        return bounded_step

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth -= 1

    def _stepped(self, optimizer: Optimizer) -> None:
        # An optimizer may step another inside its own step, as ZeRO does.
        if self._depth == 0 and self._ends_round(optimizer):
            self._on_boundary()

    def _ends_round(self, optimizer: Optimizer) -> bool:
        if not self._round or self._round[-1]() is None:
            self._round, self._round_is_known = [weakref.ref(optimizer)], False
            return True
        if not self._round_is_known and all(known() is not optimizer for known in self._round):
            self._round.append(weakref.ref(optimizer))
            return False
        self._round_is_known = True
        return self._round[-1]() is optimizer


class WindowOptions(Struct, frozen=True):
    logdir: Path
    skip: int
    steps: int
    with_stack: bool
    profile_memory: bool


class ProfilingSchedule:
    """Nothing here raises: if profiling fails, the script trains on without it."""

    def __init__(self, options: WindowOptions, recorder: Recorder) -> None:
        self._options, self._recorder = options, recorder
        self._profiler: profile | None = None
        self._steps_done = 0
        self._is_over = False
        self._is_in_own_call = False
        self._pid = os.getpid()
        self._worker = socket.gethostname()
        internals.before_profiler_starts(self._give_way)

    def begin(self) -> None:
        """Start only now: the profiler reads the rank from the process group, which the script has to make first."""
        if self._profiler is not None or self._is_over:
            return
        with self._own_call():
            # Profiling CUDA in a job on the CPU would give every rank a context on GPU 0.
            unused = set() if is_cuda_in_use() else {ProfilerActivity.CUDA}
            self._profiler = profile(
                activities=supported_activities() - unused,  # type: ignore[no-untyped-call]
                schedule=self._action,
                on_trace_ready=self._save,
                record_shapes=True,
                profile_memory=self._options.profile_memory,
                with_stack=self._options.with_stack,
            )
            self._profiler.start()

    def step(self) -> None:
        if self._is_over:
            return
        if self._profiler is None:
            # Without DDP there is no forward pass to begin at, so the first step has already gone by.
            self._options = replace(self._options, skip=max(self._options.skip, 1))
            self.begin()
        self._steps_done += 1
        if self._profiler is not None:
            with self._own_call():
                self._profiler.step()
        if self._steps_done >= self._options.skip + self._options.steps:
            self._close()

    def finish(self) -> None:
        """Save what there is of the window when the script ends, however it ends."""
        if self._is_over or os.getpid() != self._pid:
            return
        self._close()
        if not self._steps_done:
            tell("the script ended without completing a training step, so there is no trace.")
        elif self._steps_in_window() <= 0:
            tell(
                f"the script ended after {counted(self._steps_done, 'step')}, before the window, so there is no trace. "
                f"Pass --skip {self._steps_done - 1} or less."
            )

    def _give_way(self) -> None:
        """Only one profiler can run at a time."""
        if not self._is_in_own_call and not self._is_over:
            self._close()
            tell("the script starts a profiler of its own. The record goes into its traces, wherever it saves them.")

    def _close(self) -> None:
        self._is_over = True
        if self._profiler is not None:
            with self._own_call():
                self._profiler.stop()
            self._profiler = None

    def _action(self, step: int) -> ProfilerAction:
        position = step - self._options.skip
        if position == -1:
            return ProfilerAction.WARMUP
        if position == self._options.steps - 1:
            return ProfilerAction.RECORD_AND_SAVE
        return ProfilerAction.RECORD if 0 <= position < self._options.steps else ProfilerAction.NONE

    def _steps_in_window(self) -> int:
        return self._steps_done - self._options.skip

    def _save(self, profiler: profile) -> None:
        if self._steps_in_window() > 0:
            path = self._options.logdir / f"{self._worker}.{time.time_ns()}.pt.trace.json.gz"
            profiler.export_chrome_trace(str(path))
            tell(f"wrote {counted(self._steps_in_window(), 'step')} to {path}")

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[None]:
        # On stopping, the profiler synchronises the current device. In a script that never calls `set_device` that is
        # GPU 0, and the profiler would create the very context that people come here to look for.
        device = self._recorder.model_device
        # Noted early, because the script may have left the group by the time that the trace is saved.
        if dist.is_available() and dist.is_initialized():
            self._worker = f"rank{dist.get_rank()}"
        self._is_in_own_call = True
        try:
            with contextlib.nullcontext() if device is None else torch.cuda.device(device):
                yield
        except Exception as error:
            self._is_over = True
            tell(f"profiling failed, and training goes on without it: {type(error).__name__}: {error}")
        finally:
            self._is_in_own_call = False
