"""The launcher's profiling windows: when each opens, and when it closes."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ddp_buckets_plugin.model.labels import UNFINISHED_LABEL
from ddp_buckets_plugin.model.units import MIB, name_numbers
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.budget import Budget, resident_bytes
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS, process_clock
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.launch.notes import Note, agree_to_go_on, propose_length, shortest_length
from ddp_buckets_plugin.recorder.launch.options import STEADY_SKIP, LaunchOptions
from ddp_buckets_plugin.recorder.profiling import Session
from ddp_buckets_plugin.recorder.writing import TraceWriter

#: The first steps after DDP has rebuilt its buckets.
_EARLY_SKIP = 2
#: Of the budget: what the early window may take, as it is only a reserve, and what the profiler's stop may add in
#: the steady one. The rest is for the compact events, and for error.
_EARLY_SHARE, _PLANNED_SHARE = 0.5, 0.75
#: How long to wait for the GPU to finish a window's work. A job that is ending may have a collective that never will.
_PATIENCE_S, _PATIENCE_AT_EXIT_S = 60, 5


def first_steps(options: LaunchOptions) -> list[int]:
    """Nothing tells how long a job will be. So by default an early window is kept until a steady one replaces it."""
    if options.skip is not None:
        return [options.skip]
    return [_EARLY_SKIP, STEADY_SKIP + max(_EARLY_SKIP + options.steps + 1 - FIRST_STEPS, 0)]


class Windows:
    """Nothing here raises: if profiling fails, the script trains on without it."""

    def __init__(
        self,
        options: LaunchOptions,
        scratch: Path,
        note: Note,
        writer: TraceWriter,
        on_overrun: Callable[[], None],
        before_stop: Callable[[bool, str | None], None],
    ) -> None:
        """``before_stop`` is told whether the weights can be read, and why the window was cut short if it was."""
        self._options, self._scratch, self._note, self._writer = options, scratch, note, writer
        self._clock = process_clock()
        self._on_overrun, self._before_stop = on_overrun, before_stop
        #: Where those still to come begin, the open one first.
        self._firsts = first_steps(options)
        #: How many steady steps fit, going by the early window. With 0, one step is tried without shapes.
        self._planned_steps: int | None = None
        self._open: tuple[Session, Budget] | None = None
        #: The clock at the open window's latest safe point, and the steps that it has whole.
        self._step, self._whole = 0, range(0)
        #: Why the open window must close as soon as its own thread reaches a safe point.
        self._interruption: str | None = None
        self._is_superseded = False
        self._lock = threading.Lock()

    def advance(self) -> float:
        """Call at a safe point. Return the count of steps at which to call again."""
        with self._own_call() as has_lock:
            if not has_lock:
                return 0
            if self._open and not self._open[0].is_on_this_thread:
                if self._clock.steps > self._step and not self._interruption:
                    self._interruption = "training moved to another thread"
                    self._open[0].stop_gpu_events()
                return 0
            if self._open:
                self._follow(*self._open)
            if not self._open and self._firsts and self._clock.steps >= self._firsts[0] - 1:
                self._warm_up()
        if self._open:
            return self._step + 1
        return self._firsts[0] - 1 if self._firsts else math.inf

    def give_way(self, is_safe_here: bool) -> None:
        """Call before another profiler starts. Only one can run at a time."""
        with self._own_call() as has_lock:
            if has_lock and self._firsts:
                if self._open and self._open[0].is_on_this_thread and is_safe_here:
                    self._close(is_ending=True)
                self._firsts, self._is_superseded = [], True
                self._writer.wait()  # A new profiler changes the clock by which Kineto writes the old one's events.
                self._give_up(
                    "the script starts a profiler of its own. The record goes into its traces, wherever it saves them."
                )

    def finish(self, is_for_good: bool = True) -> None:
        """Save the whole steps of a window whose thread is ending."""
        with self._own_call() as has_lock:
            if has_lock and self._open and self._open[0].is_on_this_thread:
                self._close(is_ending=True)
        if is_for_good:
            self._firsts = []
            self._writer.wait()

    def abandon(self) -> bool:
        """Drop the open window without a trace, as a forked child must. Return whether there was one."""
        if self._open is None:
            return False
        (session, budget), self._open = self._open, None
        budget.close()
        session.abandon()
        return True

    def _warm_up(self) -> None:
        self._writer.wait()  # It holds the previous window's memory.
        if len(self._firsts) == 1:
            self._planned_steps = shortest_length(self._scratch, self._planned_steps, self._options.steps)
        if not (has_shapes := self._planned_steps != 0):
            self._say("one step is profiled without the tensors' shapes, which takes half the memory.")
        session = Session(self._options, has_shapes, on_thread_end=lambda: self.finish(is_for_good=False))
        self._step, self._whole, self._interruption = self._clock.steps, range(0), None
        has_warm_up = self._step < self._firsts[0]
        self._open = session, Budget(self._options.budget_bytes, session.uses_gpu, has_warm_up, self._on_overrun)
        if not has_warm_up:
            self._begin_step(session)

    def _follow(self, session: Session, budget: Budget) -> None:
        if self._interruption or self._is_superseded:
            self._close(self._interruption)
        elif self._clock.steps == self._step:
            if budget.is_exceeded:
                self._close_over_budget()
        elif session.has_lost_kernels:
            self._close(f"the profiler's buffer for GPU events filled in step {self._step}")
        else:
            self._step = self._clock.steps
            budget.step_ended()
            if session.is_recording:
                self._whole = range(self._whole.start, self._step)
            self._go_on_if_it_fits(session, budget)

    def _go_on_if_it_fits(self, session: Session, budget: Budget) -> None:
        count, limit_bytes = len(self._whole), self._options.budget_bytes
        step_bytes = budget.bytes_per_step(count)
        if self._planned_steps is not None:
            fits = count < self._planned_steps
        else:
            needed_bytes, share = (count + 1) * step_bytes, _EARLY_SHARE if len(self._firsts) > 1 else 1
            # Weights can be compared only between ranks whose windows end at the same step.
            fits = agree_to_go_on(self._scratch, self._step, needed_bytes <= share * limit_bytes)
            fits &= needed_bytes <= limit_bytes
        if not count and step_bytes > limit_bytes:
            self._close_over_budget()
        elif not count or (fits and count < self._options.steps):
            self._begin_step(session)
        else:
            if count < self._options.steps:
                steps, limit = name_numbers("step", self._whole), f"--budget-mib {limit_bytes // MIB}"
                self._say(f"the window is shortened to {steps}, to keep the host memory that it takes within {limit}.")
            self._close()

    def _begin_step(self, session: Session) -> None:
        if not session.is_recording:
            self._whole = range(self._step, self._step)
        session.begin_range(f"ProfilerStep#{self._step}")

    def _close_over_budget(self) -> None:
        if not self._whole:
            self._plan(0)
        limit = f"--budget-mib {self._options.budget_bytes // MIB}"
        self._close(f"step {self._step} needs more host memory to profile than {limit} allows")

    def _plan(self, steps: int) -> None:
        self._planned_steps = min(steps, self._options.steps)
        propose_length(self._scratch, self._planned_steps)

    def _close(self, cut_reason: str | None = None, is_ending: bool = False) -> None:
        if self._open is None or self._is_superseded:
            self.abandon()
            return
        (session, budget), self._open = self._open, None
        budget.close()
        first, self._firsts = self._firsts[:1], self._firsts[1:]
        # The ranks of a job that is ending do not all get as far, so their steps replace no earlier window.
        steps = range(0) if is_ending and self._note.traces else self._whole
        if cut_reason:
            kept = f"The window holds only {name_numbers('step', steps)}" if steps else "The window is given up"
            self._give_up(f"{cut_reason}. {kept}.")
        elif steps:
            self._note.obstacle = None
        if steps and not is_ending:
            self._say(f"training pauses while the profiler collects {name_numbers('step', steps)}.")
        try:
            session.begin_range(UNFINISHED_LABEL)
            is_idle = session.wait_for_gpus(_PATIENCE_AT_EXIT_S if is_ending else _PATIENCE_S)
            self._before_stop(bool(steps) and is_idle and not cut_reason, cut_reason if steps else None)
            before_bytes = resident_bytes()
            result = session.stop()
        except BaseException:
            session.abandon()
            internals.mark_profiler_stopped()
            raise
        if steps and self._firsts and (added_bytes := resident_bytes() - before_bytes) > 0:
            self._plan(max(int(self._options.budget_bytes * _PLANNED_SHARE / added_bytes * len(steps)), 1))
        if steps:
            self._writer.write(result, steps, is_early=bool(self._firsts))
        if first and not self._firsts and self._options.every and not is_ending:
            self._firsts = [first[0] + self._options.every]

    def _give_up(self, obstacle: str) -> None:
        self._note.obstacle = obstacle
        tell(obstacle)

    def _say(self, message: str) -> None:
        """For what happens on all ranks alike."""
        if not self._note.rank:
            tell(message)

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[bool]:
        """Yield False if another thread is at work here, or if this one is and has come back through a patch."""
        if not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            with Guard(self._fail):
                yield True
        finally:
            self._lock.release()

    def _fail(self, error: Exception) -> None:
        self._give_up(f"profiling failed, and training goes on without it: {describe_error(error)}")
        with contextlib.suppress(Exception):
            self._whole = range(0)
            self._close(is_ending=True)
        self._firsts = []
