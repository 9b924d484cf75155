"""Times the parts of each step, by the GPU's clock where there is one.

There a mark is an event in the training stream, which is read only once the GPU has passed it. So a step is finished
some time after the host has left it.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ddp_buckets_plugin.model.history_format import Part, Trait, Value

#: A step with very many passes, or with an evaluation, has its marks read on the way, so that their events are reused.
_MOST_UNREAD_MARKS = 64


class NotedStep:
    __slots__ = ("host_us", "number", "parts_us", "started_ns", "traits", "values")

    def __init__(self, number: int) -> None:
        self.number, self.traits = number, 0
        self.started_ns, self.host_us = time.perf_counter_ns(), 0.0
        self.parts_us = [0.0] * len(Part)
        self.values: list[tuple[Value, int]] = []


class PartTimer:
    def __init__(self) -> None:
        self.step, self.part = NotedStep(0), Part.BETWEEN
        #: The GPU whose clock is used, and the stream that training was last seen on.
        self.device: int | None = None
        self._stream: Any = None
        #: Each begins a part of a step. Its stamp is the host's nanoseconds, an event, or None if it has no time.
        self._marks: deque[tuple[NotedStep, Part, Any]] = deque([(self.step, self.part, None)])
        self._spare_events: list[Any] = []
        self._finished: list[NotedStep] = []

    def use_gpu(self, device: int) -> None:
        self.device, self._stream = device, torch.cuda.current_stream(device)

    def begin(self, part: Part, can_stamp: bool) -> None:
        if part == self.part:
            return
        self._mark(part, can_stamp)
        if can_stamp and len(self._marks) > _MOST_UNREAD_MARKS:
            self._read()

    def next_step(self, part: Part, can_stamp: bool) -> None:
        ended, self.step = self.step, NotedStep(self.step.number + 1)
        ended.host_us = (self.step.started_ns - ended.started_ns) / 1e3
        if can_stamp and self.device is not None:
            self.use_gpu(self.device)
        self._mark(part, can_stamp)

    def finished_steps(self) -> list[NotedStep]:
        self._read()
        finished, self._finished = self._finished, []
        return finished

    def unfinished_steps(self) -> Iterator[NotedStep]:
        """Give up on the steps that have ended on the host alone."""
        for step in dict.fromkeys(step for step, *_ in self._marks if step is not self.step):
            step.traits |= Trait.UNMEASURED
            yield step

    def on_its_gpu(self) -> contextlib.AbstractContextManager[object]:
        """Or a call could leave a context on GPU 0, in a job that never calls ``set_device``."""
        return contextlib.nullcontext() if self.device is None else torch.cuda.device(self.device)

    def _mark(self, part: Part, can_stamp: bool) -> None:
        stamp: Any = None
        if can_stamp and self.device is None:
            stamp = time.perf_counter_ns()
        elif can_stamp:
            stamp = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            stamp.record(self._stream)
        self.part = part
        self._marks.append((self.step, part, stamp))

    def _read(self) -> None:
        marks = self._marks
        with self.on_its_gpu():
            while len(marks) > 1:
                (step, part, start), (following, _, end) = marks[0], marks[1]
                if start is None or type(start) is not type(end):
                    step.traits |= Trait.UNMEASURED
                elif type(start) is int:
                    step.parts_us[part] += (end - start) / 1e3
                elif end.query() and start.query():
                    step.parts_us[part] += max(start.elapsed_time(end), 0.0) * 1e3
                    self._spare_events.append(start)
                else:
                    return
                marks.popleft()
                if following is not step:
                    self._finished.append(step)
