"""How long steps take while no profiler slows them, and how busy the machine is. Nothing here waits for a device."""

import statistics
import threading
import time
import weakref
from collections import deque
from pathlib import Path

from torch.optim import Optimizer

from ddp_buckets_plugin.recorder import internals

#: Caches fill in these, and DDP's own logging waits for the GPU in each of its first ten iterations.
FIRST_STEPS = 10
_FEWEST_STEPS = 5
_RECENT_STEPS = 50


def _queued_ns(thread: int) -> int | None:
    """For how long the thread has been ready to run without a core, which only Linux tells."""
    try:
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1])
    except (OSError, IndexError, ValueError):
        return None


class StepTimer:
    def __init__(self) -> None:
        self._recent_ns: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._steps = 0
        #: None if a profiler has touched the current step.
        self._started_ns: int | None = None
        self._is_profiler_engaged = internals.may_be_profiling()
        #: The thread that opened the window, when it did, and its ``_queued_ns`` then.
        self._window: tuple[int, int, int] | None = None

    def install(self) -> None:
        internals.follow_profilers(self._on_warm_up, self._on_start, self._on_stop)

    @property
    def count(self) -> int:
        return len(self._recent_ns)

    @property
    def median_us(self) -> float | None:
        return statistics.median(self._recent_ns) / 1e3 if self.count >= _FEWEST_STEPS else None

    @property
    def cpu_wait_pct(self) -> float | None:
        if self._window is None:
            return None
        thread, opened_ns, before_ns = self._window
        now_ns = _queued_ns(thread)
        return None if now_ns is None else 100 * (now_ns - before_ns) / max(time.monotonic_ns() - opened_ns, 1)

    def step_ended(self) -> None:
        now_ns = time.perf_counter_ns()
        if self._started_ns is not None and self._steps >= FIRST_STEPS:
            self._recent_ns.append(now_ns - self._started_ns)
        self._steps += 1
        self._started_ns = None if self._is_profiler_engaged else now_ns

    def _on_warm_up(self) -> None:
        self._is_profiler_engaged, self._started_ns = True, None

    def _on_start(self) -> None:
        if not self._is_profiler_engaged:
            self._recent_ns.clear()  # Its warm-up began before the recorder did.
        self._on_warm_up()
        queued_ns = _queued_ns(thread := threading.get_native_id())
        self._window = None if queued_ns is None else (thread, time.monotonic_ns(), queued_ns)

    def _on_stop(self) -> None:
        self._is_profiler_engaged, self._started_ns = False, None


class LeadingOptimizer:
    """Picks one call of ``step`` in each training step, however many optimizers there are and however they nest."""

    def __init__(self) -> None:
        self._leader: weakref.ref[Optimizer] | None = None
        self._operations: int | None = None
        #: The optimizers that have stepped since the leader did, each with the count of operations at that time.
        self._others: dict[int, int | None] = {}

    def is_new_step(self, optimizer: Optimizer) -> bool:
        # DeepSpeed steps once for each group of parameters, with no forward pass in between.
        operations = internals.autograd_operations()
        if self._leader is not None and self._leader() is optimizer:
            if operations is not None and operations == self._operations:
                return False
        elif self._leader is None or self._others.setdefault(id(optimizer), operations) != operations:
            self._leader = weakref.ref(optimizer)  # The first, or one that went round while the leader stood still.
        else:
            return False
        self._operations = operations
        self._others.clear()
        return True
