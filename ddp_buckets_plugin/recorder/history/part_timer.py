"""Times the parts of each step, by the GPU's clock where there is one.

There a mark is an event in the training stream, which is read only once the GPU has passed it. So a step is finished
some time after the host has left it. Marks are read many steps at a time: a step leaves the CPU's caches cold, and code
that runs once in each takes several times as long as it does in a loop.
"""

import contextlib
from collections import deque
from itertools import pairwise
from time import perf_counter_ns
from typing import Any

import torch

from ddp_buckets_plugin.model.history_format import Part, Trait, Value
from ddp_buckets_plugin.recorder.clock import process_clock
from ddp_buckets_plugin.recorder.internals import timing_event
from ddp_buckets_plugin.recorder.step_times import process_step_timer

#: A step with very many passes, or with an evaluation, has its marks read on the way, so that their events are reused.
_MOST_UNREAD_MARKS = 256
_PARTS = len(Part)
#: A mark's event is None if the host's clock times it, and this if no clock does, as inside a profiler's window.
_NO_TIME = False
_Mark = tuple[int, Part, int, Any]
#: An operation on an `IntFlag` takes microseconds.
_CUPTI_ATTACHED = int(Trait.CUPTI_ATTACHED)


class NotedStep:
    def __init__(self, number: int) -> None:
        self.number, self.traits, self.host_us = number, 0, 0.0
        self.values: list[tuple[Value, int]] = []
        self.parts_us = [0.0] * _PARTS

    def note(self, kind: Value, number: int) -> None:
        self.values.append((kind, number))


class _Steps(dict[int, NotedStep]):
    """Most steps have nothing noted while they run, so they are made only when their marks are read."""

    def __missing__(self, number: int) -> NotedStep:
        return self.setdefault(number, NotedStep(number))


class PartTimer:
    def __init__(self) -> None:
        self._clock, self._profilers = process_clock(), process_step_timer()
        self.number = 0
        #: The GPU whose clock is used, and the stream that training was last seen on.
        self.device: int | None = None
        self._stream: Any = None
        #: Each begins a part of a step: the step's number, the part, the host's nanoseconds, and the GPU's event.
        self._marks: list[_Mark] = [(0, Part.BETWEEN, perf_counter_ns(), _NO_TIME)]
        self._started_ns = self._marks[0][2]
        self._steps = _Steps()
        self._spare_events: list[Any] = []
        self._finished: list[NotedStep] = []
        #: The latest backward passes that were marked at their last gradient took this long up to there.
        self._own_backward_us: float | None = None
        #: It gives a mark its event, or is itself the event: None or ``_NO_TIME``.
        self._event: Any = None
        #: As CUPTI came and went: from which step on, and the traits that steps then have.
        self._lasting_traits = deque([(0, 0)])
        self.choose_clock()

    @property
    def step(self) -> NotedStep:
        return self._steps[self.number]

    @property
    def may_use_device(self) -> bool:
        """Our calls must get into no trace and no CUDA graph."""
        return self._clock.capturing is None and not self._profilers.is_profiler_engaged

    def use_gpu(self, device: int) -> None:
        self.device, self._stream = device, torch.cuda.current_stream(device)
        self.choose_clock()

    def choose_clock(self) -> None:
        """Call whenever ``may_use_device`` changes."""
        on_device = None if self.device is None else self._record_event
        self._event = on_device if self.may_use_device else _NO_TIME
        traits = _CUPTI_ATTACHED if self._profilers.is_cupti_attached else 0
        if traits != self._lasting_traits[-1][1]:
            self._lasting_traits.append((self.number, traits))

    @property
    def part(self) -> Part:
        return self._marks[-1][1]

    def begin(self, part: Part) -> None:
        self._marks.append((self.number, part, perf_counter_ns(), self._event and self._event()))
        if len(self._marks) % _MOST_UNREAD_MARKS == 0 and (self.device is None or self.may_use_device):
            self._read()

    def finished_steps(self) -> list[NotedStep]:
        self._read()
        finished, self._finished = self._finished, []
        return finished

    def unfinished_steps(self) -> list[NotedStep]:
        """Give up on the GPU's time for the steps that have ended on the host alone."""
        self._marks = [(number, part, time_ns, _NO_TIME) for number, part, time_ns, _ in self._marks]
        self.device = self._event = None
        return self.finished_steps()

    def _record_event(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else timing_event()
        event.record(self._stream)
        return event

    def _read(self) -> None:
        count, passed = 0, None
        # Or a call could leave a context on GPU 0, in a job that never calls `set_device`.
        with contextlib.nullcontext() if self.device is None else torch.cuda.device(self.device):
            for (number, part, start_ns, start), (following, _, end_ns, end) in pairwise(self._marks):
                step = self._steps[number]
                if start is _NO_TIME or type(start) is not type(end):
                    step.traits |= Trait.UNMEASURED
                elif start is None:
                    step.parts_us[part] += (end_ns - start_ns) / 1e3
                elif end.query() and (start is passed or start.query()):
                    step.parts_us[part] += max(start.elapsed_time(passed := end), 0.0) * 1e3
                    self._spare_events.append(start)
                else:
                    break
                count += 1
                if following != number:
                    step.host_us, self._started_ns = (end_ns - self._started_ns) / 1e3, end_ns
                    self._finish(self._steps.pop(number))
        del self._marks[:count]

    def _finish(self, step: NotedStep) -> None:
        lasting = self._lasting_traits
        while len(lasting) > 1 and lasting[1][0] <= step.number:
            lasting.popleft()
        step.traits |= lasting[0][1]
        self._split_backward(step.parts_us)
        self._finished.append(step)

    def _split_backward(self, parts_us: list[float]) -> None:
        """A step without a mark at its last gradient is taken to have computed as long as the latest one with it."""
        if parts_us[Part.REDUCTION]:
            self._own_backward_us = parts_us[Part.BACKWARD]
        elif self._own_backward_us is not None:
            parts_us[Part.REDUCTION] = max(parts_us[Part.BACKWARD] - self._own_backward_us, 0.0)
            parts_us[Part.BACKWARD] -= parts_us[Part.REDUCTION]
