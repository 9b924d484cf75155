"""Counts a rank's passes and steps on its training thread, and notes what tells later where it strayed."""

import statistics
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise
from sys import exc_info
from threading import get_ident
from typing import Any

from torch import is_grad_enabled
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.readers.ending.frames import Frame, Plain
from ddp_buckets_plugin.recorder import flight_recorder, internals
from ddp_buckets_plugin.recorder.clock import StepClock
from ddp_buckets_plugin.recorder.flight_recorder import latest_number
from ddp_buckets_plugin.recorder.gaps import SILENT
from ddp_buckets_plugin.recorder.launch.marks import (
    BACKEND_SLOT,
    CALL_SLOTS,
    EVALUATION,
    EVALUATION_SLOT,
    KEPT_COUNTS,
    LOCAL_PASS,
    PASS,
    STACKS_SLOT,
    STEP,
    MarkFile,
    standing,
)
from ddp_buckets_plugin.recorder.threads import frames_from

#: Of the script's different calls.
_MOST_CALL_KINDS = 1 << 14
_SYS = vars(sys)


class PassCounter:
    def __init__(self, on_unreduced: Callable[[Exception], None]) -> None:
        """``on_unreduced`` gets DDP's error, once, if a backward pass leaves a bucket waiting for a gradient."""
        self._on_unreduced: Callable[[Exception], None] | None = on_unreduced
        self._clock: StepClock | None = None
        self._follows_gloo = False
        self.restart(MarkFile())

    def restart(self, marks: MarkFile) -> None:
        """Count from 0, as a process becomes a rank or is forked."""
        self.marks, self.passes = marks, 0
        #: Of the first forward pass and the first step.
        self.stacks: tuple[list[Frame], list[Frame]] = [], []
        self.thread = threading.main_thread().ident
        #: The exceptions that training went on in spite of, by ``id``. Holding one would keep its tensors alive.
        self.survived: tuple[int, ...] = ()
        #: The default group's latest number as the last step ended, and how many calls that step made.
        self._number = 0
        self._calls_of_step: int | None = None
        self._seen_calls: set[object] = set()
        self._last_call: tuple[int, tuple[object, int]] = 0, (None, 0)
        self._call_count = 0

    def follow(self, clock: StepClock) -> None:
        if self._clock is None:
            self._clock = clock
            clock.on_forward.append(self._before_forward)
            clock.on_step.append(self._step_ended)
        if not self._follows_gloo and flight_recorder.uses_gloo():
            self._follows_gloo = True
            flight_recorder.before_gloo_calls(self._before_call)
        if self._follows_gloo:
            self.marks.write(BACKEND_SLOT, "gloo")

    @property
    def steps(self) -> int:
        return self._clock.steps if self._clock else 0

    @property
    def wrapper(self) -> DistributedDataParallel | None:
        return self._clock.wrapper() if self._clock else None

    def step_of_pass(self, back: int) -> int:
        """Return the step of the latest forward pass, or of one that many before it."""
        steps = [counts.step for counts in self.marks.counts if counts.event != STEP]
        return steps[-1 - back] if len(steps) > back else 0

    def usual_step_s(self) -> float | None:
        ends_s = [counts.time_ns / 1e9 for counts in self.marks.counts[-KEPT_COUNTS:] if counts.event == STEP]
        return statistics.median(b - a for a, b in pairwise(ends_s)) if len(ends_s) > 1 else None

    def date(self, calls: list[Plain]) -> None:
        """Add to each call where training stood as it was made."""
        counts = self.marks.counts
        times_s = [one.time_ns / 1e9 for one in counts]
        for call in calls:
            if at := bisect_right(times_s, call["time_s"] or 0):
                call.update(standing(counts[at - 1]))
            elif len(counts) < KEPT_COUNTS:
                call.update(step=0, passes=0)

    # These two run in every step, so they only write down what they see.
    def _before_forward(self, step: int, args: tuple[Any, ...], _: object) -> None:
        try:
            self.thread = get_ident()
            if not is_grad_enabled():
                self._note_evaluation(step)
                return
            if not self.stacks[0]:
                self._note_stack(0)
            self.passes += 1
            event = PASS if args[0].require_backward_grad_sync else LOCAL_PASS
            self.marks.count(event, step, self.passes, latest_number())
        except Exception:
            with SILENT:
                raise

    def _step_ended(self, steps: int) -> None:
        try:
            self.survived = id(exc_info()[1]), id(_SYS.get("last_value"))
            before, self._number = self._number, latest_number()
            self.marks.count(STEP, steps, self.passes, self._number)
            if self._number - before != self._calls_of_step:
                self._calls_of_step = self._number - before
                self._after_unusual_step()
        except Exception:
            with SILENT:
                raise

    def _after_unusual_step(self) -> None:
        if not self.stacks[1]:
            self._note_stack(1)
            self.thread = self.thread if self.passes else get_ident()
        self._check_reduction()

    def _note_evaluation(self, step: int) -> None:
        """Only the first of its passes is marked."""
        if (latest := self.marks.latest) is None or latest.event != EVALUATION:
            self.marks.write(EVALUATION_SLOT, frames_from(sys._getframe()))
            self.marks.count(EVALUATION, step, self.passes, latest_number())

    def _check_reduction(self) -> None:
        wrapper = self.wrapper
        # The reducer's lock is free only on the training thread, outside the backward pass.
        if wrapper is None or get_ident() != self.thread or internals.is_inside_backward():
            return
        if self._on_unreduced and (error := flight_recorder.unfinished_reduction(wrapper)):
            tell, self._on_unreduced = self._on_unreduced, None
            tell(error)

    def _before_call(self, entry: Plain) -> None:
        frames, number = frames_from(sys._getframe()), (entry["process_group"], entry["collective_seq_id"])
        previous, previous_number = self._last_call
        if number == previous_number:  # One of torch's functions has called another.
            return
        call = hash((entry["profiling_name"], *entry["input_sizes"], *frames))
        # DDP's own calls are not seen, so what came before is the script's last call, and how many lay between.
        pair = previous, call, number[0] == previous_number[0] and number[1] - previous_number[1]
        habit = "usual" if pair in self._seen_calls else "out_of_order" if call in self._seen_calls else "new"
        if len(self._seen_calls) < _MOST_CALL_KINDS:
            self._seen_calls.update((call, pair))
        if habit != "usual":
            self._check_reduction()
        self._last_call, self._call_count = (call, number), self._call_count + 1
        extras = {"habit": habit, **(standing(latest) if (latest := self.marks.latest) else {})}
        self.marks.write(CALL_SLOTS[self._call_count % len(CALL_SLOTS)], (self._call_count, entry, frames, extras))

    def _note_stack(self, which: int) -> None:
        self.stacks[which].extend(frames_from(sys._getframe()))
        self.marks.write(STACKS_SLOT, self.stacks)
