"""Counts a rank's passes and steps on its training thread, and notes what tells later where it strayed."""

import statistics
import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from threading import get_ident
from time import time
from typing import Any

from torch import is_grad_enabled
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.readers.ending.frames import Frame, Plain
from ddp_buckets_plugin.recorder import flight_recorder, internals
from ddp_buckets_plugin.recorder.clock import StepClock
from ddp_buckets_plugin.recorder.flight_recorder import latest_number
from ddp_buckets_plugin.recorder.gaps import Guard
from ddp_buckets_plugin.recorder.launch.marks import (
    CALL_SLOTS,
    COUNTS_SLOT,
    EVALUATION,
    PASS,
    STACKS_SLOT,
    STEP,
    Counts,
    MarkFile,
)
from ddp_buckets_plugin.recorder.threads import frames_from

#: On NCCL the host runs ahead of its first open call, but by fewer passes than this.
_KEPT_COUNTS = 512
#: Of the counts of calls that follow a pass, and of the script's different calls.
_MOST_PASS_KINDS, _MOST_CALL_KINDS = 64, 1 << 14


class PassCounter:
    def __init__(self, on_unreduced: Callable[[Exception], None]) -> None:
        """``on_unreduced`` gets DDP's error, once, if a backward pass leaves a bucket waiting for a gradient."""
        self._on_unreduced: Callable[[Exception], None] | None = on_unreduced
        self._clock: StepClock | None = None
        self._guard = Guard(self._stop_marking)
        self._marks: MarkFile | None = None
        self._follows_gloo = False
        self.restart(None)

    def restart(self, marks: MarkFile | None) -> None:
        """Count from 0, as a process becomes a rank or is forked."""
        if self._marks:
            self._marks.close()
        self._marks = marks
        #: The fields of ``Counts``, which would take microseconds to make.
        self._counts: deque[tuple[int, float, int, int, int]] = deque(maxlen=_KEPT_COUNTS)
        self.passes = 0
        #: By how many calls followed a synchronised pass: how often, and last in which step.
        self.pass_counts: dict[int, tuple[int, int]] = {}
        #: Of the first forward pass and the first step.
        self.stacks: tuple[list[Frame], list[Frame]] = [], []
        self.thread = threading.main_thread().ident
        #: The exceptions that training went on in spite of, by ``id``. Holding one would keep its tensors alive.
        self.survived: tuple[int, ...] = ()
        #: The default group's latest number as the last pass began, if that was synchronised.
        self._synchronised: int | None = None
        #: The step of the last training pass that has returned, and the calls from the last one to its step's end.
        self.last_pass_step = self._current_pass_step = 0
        self._calls_to_step: int | None = None
        #: The calls that followed the latest synchronised pass, and the same as of the last time that all were marked.
        self._calls = 0
        self._marked_calls: int | None = None
        #: The entry of ``pass_counts`` for the first.
        self._times = 0, 0
        self._evaluation: list[Frame] = []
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

    @property
    def steps(self) -> int:
        return self._clock.steps if self._clock else 0

    @property
    def wrapper(self) -> DistributedDataParallel | None:
        return self._clock.wrapper() if self._clock else None

    @property
    def counts(self) -> list[Counts]:
        return [Counts(*fields) for fields in list(self._counts)]

    def usual_step_s(self) -> float | None:
        ends_s = [counts.time_s for counts in self.counts if counts.event == STEP]
        return statistics.median(b - a for a, b in pairwise(ends_s)) if len(ends_s) > 1 else None

    def date(self, calls: list[Plain]) -> None:
        """Add to each call where training stood as it was made."""
        counts = self.counts
        times_s = [one.time_s for one in counts]
        for call in calls:
            if at := bisect_right(times_s, call["time_s"] or 0):
                call.update(_standing(counts[at - 1]))
            elif len(counts) < _KEPT_COUNTS:
                call.update(step=0, passes=0)

    # These two run in every step, with cold caches. There each call costs microseconds, so they make few.
    def _before_forward(self, args: tuple[Any, ...], _: object) -> None:
        try:
            self.thread, is_training = get_ident(), is_grad_enabled()
            if not is_training:
                if self._counts and self._counts[-1][0] == EVALUATION:
                    return
                self._evaluation, self._marked_calls = frames_from(sys._getframe()), None
            elif not self.stacks[0]:
                self._note_stack(0)
            self.passes += is_training
            number, pass_counts = latest_number(), self.pass_counts
            if self._synchronised is not None:
                calls = self._calls = number - self._synchronised
                if calls in pass_counts or len(pass_counts) < _MOST_PASS_KINDS:
                    pass_counts[calls] = self._times = pass_counts.get(calls, (0, 0))[0] + 1, self._current_pass_step
                else:
                    self._times = 0, 0
            step = self._mark(PASS if is_training else EVALUATION, number)
            self.last_pass_step, self._current_pass_step = self._current_pass_step, step
            self._synchronised = number if is_training and args[0].require_backward_grad_sync else None
        except Exception:
            with self._guard:
                raise

    def _step_ended(self) -> None:
        try:
            if not self.stacks[1]:
                self._note_stack(1)
                self.thread = self.thread if self.passes else get_ident()
            self.survived = id(sys.exc_info()[1]), id(sys.__dict__.get("last_value"))
            self._mark(STEP, number := latest_number())
            if self._synchronised is not None and (calls := number - self._synchronised) != self._calls_to_step:
                self._calls_to_step = calls
                self._check_reduction()
        except Exception:
            with self._guard:
                raise

    def _check_reduction(self) -> None:
        wrapper = self.wrapper
        # The reducer's lock is free only on the training thread, outside the backward pass.
        if wrapper is None or get_ident() != self.thread or internals.is_inside_backward():
            return
        if self._on_unreduced and (error := flight_recorder.unfinished_reduction(wrapper)):
            tell, self._on_unreduced = self._on_unreduced, None
            self.last_pass_step = self._current_pass_step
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
        extras = {"habit": habit, **(_standing(Counts(*self._counts[-1])) if self._counts else {})}
        self._write(CALL_SLOTS[self._call_count % len(CALL_SLOTS)], (self._call_count, entry, frames, extras))

    def _mark(self, event: int, number: int) -> int:
        """Mark where training stands, and return the step."""
        steps = self._clock.steps if self._clock else 0
        self._counts.append(counts := (event, time(), steps, self.passes, number))
        if marks := self._marks:
            marks.write_counts(*counts, self._calls, *self._times)
            if self._calls != self._marked_calls:
                self._marked_calls = self._calls
                marks.write(COUNTS_SLOT, (self.pass_counts, self._evaluation, self._follows_gloo))
        return steps

    def _note_stack(self, which: int) -> None:
        self.stacks[which].extend(frames_from(sys._getframe()))
        self._write(STACKS_SLOT, self.stacks)

    def _write(self, slot: int, value: tuple[Any, ...]) -> None:
        if self._marks:
            self._marks.write(slot, value)

    def _stop_marking(self, _: Exception) -> None:
        """Marks only add to a rank's state, so a full disk is not worth a message."""
        self._marks = None


def _standing(counts: Counts) -> Plain:
    return {"step": counts.step, "passes": counts.passes, "in_evaluation": counts.event == EVALUATION}
