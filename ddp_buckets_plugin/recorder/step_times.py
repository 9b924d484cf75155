"""How long steps take while no profiler slows them, by the host's clock. Nothing here waits for a device."""

import statistics
import time
import weakref
from collections import deque

from torch.optim import Optimizer

from ddp_buckets_plugin.recorder import internals

#: Caches fill in these, and DDP's own logging waits for the GPU in each of its first ten iterations.
FIRST_STEPS = 10
_FEWEST_STEPS = 5
_RECENT_STEPS = 50


class StepTimer:
    def __init__(self) -> None:
        self._recent_ns: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._steps = 0
        #: None if a profiler has touched the current step.
        self._started_ns: int | None = None
        self._is_profiler_engaged = internals.may_be_profiling()

    def install(self) -> None:
        internals.follow_profilers(self._on_warm_up, self._on_start, self._on_stop)

    @property
    def count(self) -> int:
        return len(self._recent_ns)

    @property
    def median_us(self) -> float | None:
        return statistics.median(self._recent_ns) / 1e3 if self.count >= _FEWEST_STEPS else None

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
