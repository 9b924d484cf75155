"""How much host memory a window will take, so that it can end in time.

The profiler keeps each event in a compact form, and expands them all when it stops. That moment is the peak.
"""

import _thread
import ctypes
import mmap
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ddp_buckets_plugin.recorder import internals

#: Measured on torch 2.14 with transformers and stacks of small layers, on gloo and on a simulated GPU: the peak was
#: 6.4 to 8.2 times the compact events, and 53 to 267 kB for each node of autograd's graph.
_EXPANSION, _LEAST_BYTES_PER_NODE = 8.5, 50_000
_SAMPLE_S = 0.025


class Budget:
    """Follows one window from its warm-up on.

    The growth of the process gives the cost, and a thread watches it within each step. Only Linux shows that, so
    autograd's count of nodes gives a lower bound, which is also known before a step is recorded.
    """

    def __init__(self, limit_bytes: int, is_cupti_warming_up: bool, on_overrun: Callable[[], None]) -> None:
        self._limit_bytes, self._is_cupti_warming_up, self._on_overrun = limit_bytes, is_cupti_warming_up, on_overrun
        self._nodes, self._step_nodes = internals.autograd_nodes(), 0
        release_free_memory()  # Or events would fill it without the process growing.
        self._lowest_bytes = self._highest_bytes = _resident_bytes()
        #: The most that the job itself is expected to hold. None during the first step, which shows that.
        self._own_bytes: float | None = None
        self._is_closed = False
        if self._lowest_bytes:
            _thread.start_new_thread(self._watch, ())

    @property
    def is_exceeded(self) -> bool:
        if self._own_bytes is None:
            return self._is_cupti_warming_up and _resident_bytes() - self._lowest_bytes > self._limit_bytes / 2
        return self._measured_bytes() > self._limit_bytes

    def step_ended(self) -> None:
        nodes = internals.autograd_nodes()
        self._nodes, self._step_nodes = nodes, nodes - self._nodes
        if self._own_bytes is None:
            highest_bytes = max(self._highest_bytes, _resident_bytes())
            # On the CPU activations are host memory too, and fragmentation adds to them from step to step.
            self._own_bytes = highest_bytes + (highest_bytes - self._lowest_bytes) / 4

    def bytes_per_step(self, recorded_steps: int) -> float:
        measured_bytes = self._measured_bytes() / recorded_steps if recorded_steps else 0
        return max(measured_bytes, self._step_nodes * _LEAST_BYTES_PER_NODE, 1)

    def close(self) -> None:
        self._is_closed = True

    def _measured_bytes(self) -> float:
        return (_resident_bytes() - (self._own_bytes or 0)) * _EXPANSION

    def _watch(self) -> None:
        while not self._is_closed:
            self._highest_bytes = max(self._highest_bytes, _resident_bytes())
            if self.is_exceeded:
                self._on_overrun()
            time.sleep(_SAMPLE_S)


def _resident_bytes() -> int:
    """Leave out files and shared memory, which holds a DataLoader's batches. Return 0 outside Linux."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE


def release_free_memory() -> None:
    """glibc keeps freed memory in the process until it is told otherwise."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
