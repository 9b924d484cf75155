"""Times the parts of each step, by the GPU's clock where there is one.

There a mark is an event in the training stream, which is read only once the GPU has passed it. So a step is finished
some time after the host has left it. Marks are read many steps at a time: a step leaves the CPU's caches cold, and code
that runs once in each takes several times as long as it does in a loop.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddp_buckets_plugin.model.history_format import Part, Trait, Value
from ddp_buckets_plugin.recorder.clock import process_clock
from ddp_buckets_plugin.recorder.step_times import process_step_timer

#: A step with very many passes, or with an evaluation, has its marks read on the way, so that their events are reused.
_MOST_UNREAD_MARKS = 256


class NotedStep:
    #: Most steps keep these, so they are set only where they differ.
    traits = 0
    values: tuple[tuple[Value, int], ...] = ()
    parts_us: list[float] | None = None
    ended_ns = 0

    def __init__(self, number: int, started_ns: int) -> None:
        self.number, self.started_ns = number, started_ns

    def note(self, kind: Value, number: int) -> None:
        self.values += ((kind, number),)


class PartTimer:
    def __init__(self) -> None:
        self._clock, self._profilers = process_clock(), process_step_timer()
        self.step, self._part = NotedStep(0, time.perf_counter_ns()), Part.BETWEEN
        #: The GPU whose clock is used, and the stream that training was last seen on.
        self.device: int | None = None
        self._stream: Any = None
        self._stamp: Callable[[], Any] = time.perf_counter_ns
        #: Each begins a part of a step. Its stamp is the host's nanoseconds, an event, or None if it has no time.
        self._marks: deque[tuple[NotedStep, Part, Any]] = deque([(self.step, self._part, None)])
        self._spare_events: list[Any] = []
        self._finished: list[NotedStep] = []
        #: The latest backward passes that were marked at their last gradient took this long up to there.
        self._own_backward_us: float | None = None

    @property
    def may_use_device(self) -> bool:
        """Our calls must get into no trace and no CUDA graph."""
        return self._clock.capturing is None and not self._profilers.is_profiler_engaged

    def use_gpu(self, device: int) -> None:
        self.device, self._stream, self._stamp = device, torch.cuda.current_stream(device), self._record_event

    def begin(self, part: Part) -> None:
        if part is self._part:
            return
        self._part = part
        if self._profilers.is_profiler_engaged or self._clock.capturing is not None:
            self._marks.append((self.step, part, None))
        else:
            self._marks.append((self.step, part, self._stamp()))
            if len(self._marks) % _MOST_UNREAD_MARKS == 0:
                self._read()

    def next_step(self, part: Part) -> None:
        self.step.ended_ns = now_ns = time.perf_counter_ns()
        self.step, self._part = NotedStep(self.step.number + 1, now_ns), part
        self._marks.append((self.step, part, self._stamp() if self.may_use_device else None))

    def finished_steps(self) -> list[NotedStep]:
        self._read()
        finished, self._finished = self._finished, []
        return finished

    def unfinished_steps(self) -> Iterator[NotedStep]:
        """Give up on the steps that have ended on the host alone."""
        for step in dict.fromkeys(step for step, *_ in self._marks if step is not self.step):
            step.traits |= Trait.UNMEASURED
            yield step

    def _record_event(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event

    def _read(self) -> None:
        marks = self._marks
        # Or a call could leave a context on GPU 0, in a job that never calls `set_device`.
        with contextlib.nullcontext() if self.device is None else torch.cuda.device(self.device):
            while len(marks) > 1:
                (step, part, start), (following, _, end) = marks[0], marks[1]
                parts_us = step.parts_us = step.parts_us or [0.0] * len(Part)
                if start is None or type(start) is not type(end):
                    step.traits |= Trait.UNMEASURED
                elif type(start) is int:
                    parts_us[part] += (end - start) / 1e3
                elif end.query() and start.query():
                    parts_us[part] += max(start.elapsed_time(end), 0.0) * 1e3
                    self._spare_events.append(start)
                else:
                    return
                marks.popleft()
                if following is not step:
                    self._split_backward(parts_us)
                    self._finished.append(step)

    def _split_backward(self, parts_us: list[float]) -> None:
        """A step without a mark at its last gradient is taken to have computed as long as the latest one with it."""
        if parts_us[Part.REDUCTION]:
            self._own_backward_us = parts_us[Part.BACKWARD]
        elif self._own_backward_us is not None:
            parts_us[Part.REDUCTION] = max(parts_us[Part.BACKWARD] - self._own_backward_us, 0.0)
            parts_us[Part.BACKWARD] -= parts_us[Part.REDUCTION]
