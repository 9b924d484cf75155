"""How much host memory a window will take, so that it can end in time.

The profiler keeps each event in a compact form, and expands them all when it stops. That moment is the peak.
"""

import _thread
import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable

import torch

from ddp_buckets_plugin.recorder import internals

#: Measured on torch 2.14 with transformers and stacks of small layers, on gloo and on a simulated GPU. The peak was 6.4
#: to 8.2 times the compact events, and 53 to 267 kB for each node of autograd's graph, or from 20 kB without shapes.
_EXPANSION = 8.5
_LEAST_BYTES_PER_NODE, _MOST_BYTES_PER_NODE = 20_000, 300_000
_SAMPLE_S = 0.025


class Budget:
    """Follows one window from its warm-up on.

    Torch does not count its events, so the growth of the process stands for them, and a thread watches that within each
    step. The job may grow too, and only Linux shows growth, so autograd's count of nodes bounds the estimate.
    """

    def __init__(self, limit_bytes: int, uses_gpu: bool, has_warm_up: bool, on_overrun: Callable[[], None]) -> None:
        self._limit_bytes, self._uses_gpu, self._has_warm_up = limit_bytes, uses_gpu, has_warm_up
        self._on_overrun = on_overrun
        self._first_node = self._nodes = internals.autograd_nodes()
        self._step_nodes = 0
        release_free_memory()  # Or events would fill it without the process growing.
        self._lowest_bytes = self._highest_bytes = resident_bytes()
        #: The most that the job itself is expected to hold. None during the first step, which shows that.
        self._own_bytes: float | None = None
        self._is_closed = False
        if self._lowest_bytes:
            _thread.start_new_thread(self._watch, ())

    @property
    def is_exceeded(self) -> bool:
        """Ask on the training thread, in the middle of a step."""
        # On the CPU, a larger batch also makes the process grow. Events come with many nodes, or without gradients.
        most_bytes = (internals.autograd_nodes() - self._first_node) * _MOST_BYTES_PER_NODE
        may_be_events = self._uses_gpu or not torch.is_grad_enabled() or most_bytes > self._limit_bytes
        return may_be_events and self._has_grown_too_much()

    def step_ended(self) -> None:
        nodes = internals.autograd_nodes()
        self._nodes, self._step_nodes = nodes, nodes - self._nodes
        if self._own_bytes is None:
            highest_bytes = max(self._highest_bytes, resident_bytes())
            # Fragmentation adds to what the job allocates and frees in each step.
            self._own_bytes = highest_bytes + (highest_bytes - self._lowest_bytes) / 4

    def bytes_per_step(self, recorded_steps: int) -> float:
        measured_bytes = self._measured_bytes() / recorded_steps if recorded_steps else 0
        least_bytes, most_bytes = self._step_nodes * _LEAST_BYTES_PER_NODE, self._step_nodes * _MOST_BYTES_PER_NODE
        return max(min(measured_bytes, most_bytes), least_bytes, 1)

    def close(self) -> None:
        self._is_closed = True

    def _measured_bytes(self) -> float:
        return (resident_bytes() - (self._own_bytes or 0)) * _EXPANSION

    def _has_grown_too_much(self) -> bool:
        if self._own_bytes is not None:
            return self._measured_bytes() > self._limit_bytes
        # During the warm-up only the GPU's events are kept.
        return self._uses_gpu and self._has_warm_up and resident_bytes() - self._lowest_bytes > self._limit_bytes / 2

    def _watch(self) -> None:
        trimmed_bytes = 0
        while not self._is_closed:
            now_bytes = resident_bytes()
            self._highest_bytes = max(self._highest_bytes, now_bytes)
            # Events that lie between the job's tensors keep the heap from reusing the gaps, which can add gigabytes.
            if self._own_bytes and now_bytes > max(self._own_bytes, trimmed_bytes) + self._limit_bytes / 4:
                release_free_memory()
                trimmed_bytes = resident_bytes()
            if self._has_grown_too_much():
                self._on_overrun()
            time.sleep(_SAMPLE_S)


def resident_bytes() -> int:
    """Leave out files and shared memory, which holds a DataLoader's batches. Return 0 outside Linux."""
    try:
        _, resident, shared, *_ = map(int, read_proc("/proc/self/statm").split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE


def read_proc(path: str) -> bytes:
    """``Path.read_bytes`` takes five times as long, which a short step would feel."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 256)
    finally:
        os.close(descriptor)


def release_free_memory() -> None:
    """glibc keeps freed memory in the process until it is told otherwise."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
