"""Keeps one rank's history. The methods that hear of the training loop run in every step, so they do very little."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch
from torch import is_grad_enabled
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.history_format import Part, Trait, Value
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS, process_clock
from ddp_buckets_plugin.recorder.gaps import Guard
from ddp_buckets_plugin.recorder.history.checks import Checks
from ddp_buckets_plugin.recorder.history.epochs import Epochs
from ddp_buckets_plugin.recorder.history.file import PAUSE_S, HistoryFile
from ddp_buckets_plugin.recorder.history.part_timer import NotedStep, PartTimer
from ddp_buckets_plugin.recorder.history.schedule import check_interval, next_due, sample_interval
from ddp_buckets_plugin.recorder.step_times import process_step_timer
from ddp_buckets_plugin.recorder.tensors import tensors_in

_BETWEEN, _LOADER, _FORWARD, _BACKWARD, _REDUCTION, _OPTIMIZER = Part
#: Marks are read as often as the file is written.
_PAUSE_NS = round(PAUSE_S * 1e9)
#: Marking the end of a pass's gradients takes a thousandth of this, so each such pass puts the next off by as much.
_MARKING_NS = 300_000_000
#: Like a weak reference that has died, it returns None.
_NO_OPTIMIZER = type(None)
Arguments = tuple[Any, ...]


class Keeper:
    def __init__(
        self,
        file: HistoryFile,
        optimizers: Callable[[], Sequence[Optimizer]],
        is_writing: Callable[[], bool],
        guard: Guard,
    ) -> None:
        """``is_writing`` tells of a trace that is written in the background. ``guard`` takes our errors."""
        self._file, self._optimizers, self._is_writing, self._guard = file, optimizers, is_writing, guard
        self._profilers = process_step_timer()
        self._profilers.install()
        self._timer, self._epochs = PartTimer(), Epochs()
        self._checks = Checks(self._timer, optimizers, file.describe)
        #: The thread of the backward passes, or None inside one. A loader that is read elsewhere holds nothing up.
        self._thread: int | None = get_ident()
        self._backward_depth = 0
        #: Without DDP, a forward pass is taken to begin when its batch has arrived.
        self._after_loading = self._after_update = _FORWARD
        self._was_writing = False
        self._next_due = self._next_read_ns = self._next_marking_ns = 0
        #: Whether this step has more to note than its times. Most have not.
        self._is_busy = True
        #: An optimizer and its first rate, which is all that is looked at in every step.
        self._optimizer: Callable[[], Optimizer | None] = _NO_OPTIMIZER
        self._first_rate: object = None
        self._marks_gradients = True
        self._first_node_hook: Any = None
        # Callbacks run in the order of queueing, so ours runs before DDP's or FSDP's waits for the collectives.
        at_last_gradient = internals.outside_compiler(self._gradients_are_ready)
        self._at_first_node = internals.outside_compiler(lambda _: internals.queue_after_backward(at_last_gradient))
        #: Finished steps whose fingerprints are still on their way.
        self._waiting: deque[NotedStep] = deque()

    def epoch_begins(self, args: Arguments, kwargs: object) -> None:
        if get_ident() == self._thread and is_grad_enabled():
            self._timer.step.traits |= Trait.STARTS_EPOCH
        self.loading_begins(args, kwargs)

    def loading_begins(self, _args: Arguments, _kwargs: object) -> None:
        if get_ident() != self._thread:
            return
        if is_grad_enabled():
            self._timer.begin(_LOADER)
        else:
            self._evaluates()

    def iterator_is_made(self, args: Arguments, kwargs: object, _: object) -> None:
        self.loading_ended(args, kwargs, None)

    def drew(self, args: Arguments, _: object, indices: object) -> None:
        if not args[0]._num_yielded:
            self._epochs.began(args[0], indices)
            self._is_busy = True

    def loading_ended(self, args: Arguments, _: object, batch: object) -> None:
        if get_ident() == self._thread and is_grad_enabled():
            self._timer.begin(self._after_loading)
            if self._is_busy:
                self._note_batch(args[0], batch)

    def forward_begins(self, _: int, args: Arguments, kwargs: dict[str, Any]) -> None:
        try:
            if get_ident() != self._thread:
                return
            if not is_grad_enabled():
                self._evaluates()
                return
            self._timer.begin(_FORWARD)
            if self._is_busy and self._checks.due:
                self._check_inputs(args[0], (args[1:], kwargs))
        except Exception:
            with self._guard:
                raise

    def backward_begins(self, args: Arguments, kwargs: dict[str, Any]) -> None:
        """``autograd.grad`` comes here too, and so does each pass that checkpointing nests in another."""
        self._backward_depth += 1
        if self._backward_depth == 1 and kwargs.get("accumulate_grad"):
            self._thread = None
            if self._marks_gradients and args[0] and isinstance(loss := args[0][0], torch.Tensor):
                self._follow_loss(loss)
            self._timer.begin(_BACKWARD)

    def backward_ended(self, _args: Arguments, _kwargs: object, _result: object) -> None:
        self._backward_depth -= self._backward_depth > 0
        if not self._backward_depth and self._thread is None:
            self._thread = get_ident()
            self._timer.begin(_OPTIMIZER)
            if self._is_busy:
                self._after_backward()

    def clipped(self, args: Arguments, kwargs: dict[str, Any], norm: object) -> None:
        if self._checks.due and isinstance(norm, torch.Tensor):
            limit = kwargs.get("max_norm", args[1] if args[1:] else None)
            # A script that passes no finite limit only wants to log the norm.
            if isinstance(limit, float | int) and math.isfinite(limit):
                self._checks.check_norm(norm)

    def sends(self, args: Arguments, _: object) -> None:
        if get_ident() == self._thread:
            self._checks.check_sending(args[1:2])

    def pickled(self, _args: Arguments, _kwargs: object, result: object) -> None:
        """A collective of Python objects has made a tensor of this rank's."""
        if get_ident() == self._thread and (pickle := next(tensors_in(result), None)) is not None:
            self._checks.check_pickle(pickle.numel())

    def step_ended(self, steps: int) -> None:
        try:
            timer, optimizer = self._timer, self._optimizer()
            has_new_rate = optimizer is not None and optimizer.param_groups[0].get("lr") is not self._first_rate
            if self._is_busy or has_new_rate or steps > self._next_due:
                self._note_step(timer.step, has_new_rate)
            timer.number = steps
            timer.begin(self._after_update)
            if self._marks_gradients or perf_counter_ns() > self._next_read_ns:
                self._read_in_turn()
        except Exception:
            with self._guard:
                raise

    def recording_changes(self) -> None:
        self._timer.choose_clock()
        self._is_busy = True  # A trace is written once its profiler has stopped.

    def close(self) -> None:
        if process_clock().capturing is None:
            self._hand_over()
        self._file.add([*self._waiting, *self._timer.unfinished_steps()])
        if self._timer.number:
            self._file.close()

    def _note_batch(self, iterator: object, batch: object) -> None:
        self._after_update = _BETWEEN
        if batch is not None:
            self._epochs.latest = id(iterator)
            if self._checks.due and self._checks.ddp is None:
                self._checks.check_batch(batch)

    def _check_inputs(self, ddp: DistributedDataParallel, inputs: object) -> None:
        checks = self._checks
        if checks.ddp is None or checks.ddp() is None:
            checks.use_wrapper(ddp)
            self._after_loading = self._after_update = _BETWEEN
        if checks.ddp and checks.ddp() is ddp:
            checks.check_batch(inputs)
            checks.check_buffers()

    def _follow_loss(self, loss: torch.Tensor) -> None:
        if not self._timer.may_use_device or internals.is_being_traced():
            return
        if loss.is_cuda:
            self._timer.use_gpu(loss.get_device())
            self._file.describe({"on_gpu": True})
        if loss.grad_fn is not None and not internals.compiles_autograd():
            self._first_node_hook = loss.grad_fn.register_prehook(self._at_first_node)
            self._next_marking_ns += _MARKING_NS

    def _gradients_are_ready(self) -> None:
        with self._guard:
            self._timer.begin(_REDUCTION)

    def _after_backward(self) -> None:
        if hook := self._first_node_hook:
            self._first_node_hook = None
            hook.remove()
        if self._checks.due:
            self._checks.check_weights()

    def _note_step(self, step: NotedStep, has_new_rate: bool) -> None:
        # The writer may have finished during this step.
        was_writing, self._was_writing = self._was_writing, self._is_writing()
        if was_writing or self._was_writing:
            step.traits |= Trait.WRITES_TRACE
        if (order := self._epochs.step_ended()) is not None:
            step.note(Value.ORDER, order)
        if step.number >= self._next_due:
            self._do_what_is_due(step)
        elif has_new_rate and self._checks.note_rates(step, is_sampled=False):
            self._optimizer = _NO_OPTIMIZER  # No other change would be noted before the next sample.
        if optimizer := self._optimizer():
            self._first_rate = optimizer.param_groups[0].get("lr")
        self._is_busy = bool(self._was_writing or self._epochs.orders or self._checks.due)

    def _read_in_turn(self) -> None:
        """Only a step that follows a reading may have the end of its gradients marked."""
        now_ns, is_starting = perf_counter_ns(), self._timer.number <= FIRST_STEPS + 1
        reads = is_starting or now_ns > self._next_read_ns
        self._marks_gradients = is_starting or (reads and now_ns > self._next_marking_ns)
        if self._marks_gradients:
            self._is_busy, self._next_marking_ns = True, now_ns
        if reads and self._timer.may_use_device:
            self._next_read_ns = now_ns + _PAUSE_NS
            self._hand_over()

    def _do_what_is_due(self, step: NotedStep) -> None:
        number, checks = step.number, self._checks
        self._next_due = next_due(number)
        if number < FIRST_STEPS:
            step.traits |= Trait.UNMEASURED
        elif number == FIRST_STEPS:
            self._file.start()  # The job may want to make the logdir itself, which it has done by now.
        is_sampled = number % sample_interval(number) == 0
        checks.note_rates(step, is_sampled)
        self._optimizer = next((weakref.ref(each) for each in self._optimizers() if each.param_groups), _NO_OPTIMIZER)
        if is_sampled and not self._profilers.is_profiler_engaged:
            checks.note_memory(step)
        if checks.due:
            checks.finish(step)
        if (number + 1) % check_interval(number + 1) == 0:
            checks.begin()

    def _hand_over(self) -> None:
        if self._timer.device is not None:
            self._timer.use_gpu(self._timer.device)  # Graphs are replayed on another stream than they warmed up on.
        self._waiting += self._timer.finished_steps()
        first_incomplete = self._checks.fingerprints.collect()
        count = sum(step.number < first_incomplete for step in self._waiting)
        self._file.add([self._waiting.popleft() for _ in range(count)])

    def _evaluates(self) -> None:
        self._timer.step.traits |= Trait.EVALUATES
        if self._timer.part is not _BETWEEN:
            self._timer.begin(_BETWEEN)
