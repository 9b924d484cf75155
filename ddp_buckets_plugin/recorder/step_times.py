"""How long steps take while no profiler slows them, and how busy the machine is. Nothing here waits for a device."""

import functools
import os
import statistics
import threading
import time
from collections import deque

import torch
from torch.profiler import ProfilerActivity

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.budget import read_proc
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS, TIMED_STEPS, process_clock

_FEWEST_STEPS = 5


def queued_ns(thread: int) -> int | None:
    """For how long the thread has been ready to run without a core, which only Linux tells."""
    try:
        return int(read_proc(f"/proc/self/task/{thread}/schedstat").split()[1])
    except (OSError, IndexError, ValueError):
        return None


class StepTimer:
    def __init__(self) -> None:
        self._is_installed = False
        self._clock = process_clock()
        self._recent_ns: deque[int] = deque(maxlen=TIMED_STEPS)
        #: None if a profiler has touched the current step.
        self._started_ns: int | None = None
        self.is_profiler_engaged = internals.may_be_profiling()
        #: CUPTI slows every launch even after its profiler has stopped, unless Kineto is told to detach it.
        self.is_cupti_attached = False
        #: The thread that opened the window, when it did, and its ``queued_ns`` then.
        self._window: tuple[int, int, int] | None = None

    def install(self) -> None:
        if not self._is_installed:
            internals.follow_profilers(self._on_warm_up, self._on_start, self._on_stop)
            self._is_installed = True

    @property
    def may_be_engaged(self) -> bool:
        return self.is_profiler_engaged or not self._is_installed

    @property
    def count(self) -> int:
        self._catch_up()
        return len(self._recent_ns)

    @property
    def median_us(self) -> float | None:
        return statistics.median(self._recent_ns) / 1e3 if self.count >= _FEWEST_STEPS else None

    @property
    def cpu_wait_pct(self) -> float | None:
        if self._window is None:
            return None
        thread, opened_ns, before_ns = self._window
        now_ns = queued_ns(thread)
        return None if now_ns is None else 100 * (now_ns - before_ns) / max(time.monotonic_ns() - opened_ns, 1)

    def _catch_up(self) -> None:
        """Time the steps since the last call. The clock keeps one more than are needed, to begin the first."""
        while self._clock.ends:
            steps, ended_ns = self._clock.ends.popleft()
            if self._started_ns is not None and steps > FIRST_STEPS:
                self._recent_ns.append(ended_ns - self._started_ns)
            self._started_ns = None if self.is_profiler_engaged or self.is_cupti_attached else ended_ns

    def _engage(self, is_engaged: bool, is_cupti_attached: bool) -> None:
        self._catch_up()
        self.is_profiler_engaged, self.is_cupti_attached, self._started_ns = is_engaged, is_cupti_attached, None
        self._clock.wake_at(0)
        self._clock.recording_changes()

    def _on_warm_up(self, activities: set[object]) -> None:
        self._engage(True, self.is_cupti_attached or (ProfilerActivity.CUDA in activities and not torch.version.hip))

    def _on_start(self) -> None:
        if not self.is_profiler_engaged:
            # Its warm-up began before the recorder did.
            self._clock.ends.clear()
            self._recent_ns.clear()
        self._engage(True, self.is_cupti_attached)
        waited_ns = queued_ns(thread := threading.get_native_id())
        self._window = None if waited_ns is None else (thread, time.monotonic_ns(), waited_ns)

    def _on_stop(self) -> None:
        self._engage(False, self.is_cupti_attached and os.environ.get("TEARDOWN_CUPTI") != "1")


@functools.cache
def process_step_timer() -> StepTimer:
    return StepTimer()
