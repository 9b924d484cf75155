"""How long steps take while no profiler slows them, and how busy the machine is. Nothing here waits for a device."""

import os
import statistics
import threading
import time
from collections import deque
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS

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
        #: None if a profiler has touched the current step.
        self._started_ns: int | None = None
        self._is_profiler_engaged = internals.may_be_profiling()
        #: CUPTI slows every launch even after its profiler has stopped, unless Kineto is told to detach it.
        self._is_cupti_attached = False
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

    def step_ended(self, steps: int) -> None:
        now_ns = time.perf_counter_ns()
        if self._started_ns is not None and steps > FIRST_STEPS:
            self._recent_ns.append(now_ns - self._started_ns)
        self._started_ns = None if self._is_profiler_engaged or self._is_cupti_attached else now_ns

    def _on_warm_up(self, activities: set[object]) -> None:
        self._is_profiler_engaged, self._started_ns = True, None
        self._is_cupti_attached |= ProfilerActivity.CUDA in activities and not torch.version.hip

    def _on_start(self) -> None:
        if not self._is_profiler_engaged:
            self._recent_ns.clear()  # Its warm-up began before the recorder did.
        self._is_profiler_engaged, self._started_ns = True, None
        queued_ns = _queued_ns(thread := threading.get_native_id())
        self._window = None if queued_ns is None else (thread, time.monotonic_ns(), queued_ns)

    def _on_stop(self) -> None:
        self._is_profiler_engaged, self._started_ns = False, None
        self._is_cupti_attached &= os.environ.get("TEARDOWN_CUPTI") != "1"
