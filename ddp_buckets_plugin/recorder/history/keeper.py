"""Keeps one rank's history: it is told what the training loop does, and notes what each step is due."""

import itertools
import math
import struct
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.history_format import SUBJECT_SHIFT, Part, Trait, Value
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.budget import resident_bytes
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS, process_clock
from ddp_buckets_plugin.recorder.history.epochs import Epochs
from ddp_buckets_plugin.recorder.history.file import HistoryFile
from ddp_buckets_plugin.recorder.history.fingerprints import Fingerprints, Replica
from ddp_buckets_plugin.recorder.history.part_timer import NotedStep, PartTimer
from ddp_buckets_plugin.recorder.history.schedule import check_interval, sample_interval
from ddp_buckets_plugin.recorder.step_times import process_step_timer, queued_ns
from ddp_buckets_plugin.recorder.tensors import tensors_in

_MOST_INPUTS = 8
_CHECKED = (Value.BATCH, Value.WEIGHTS, Value.CLIPPED_NORM, Value.BUFFER)


class Keeper:
    def __init__(
        self, file: HistoryFile, optimizers: Callable[[], Sequence[Optimizer]], is_writing: Callable[[], bool]
    ) -> None:
        """``is_writing`` tells whether a trace is being written in the background."""
        self._file, self._optimizers, self._is_writing = file, optimizers, is_writing
        self._clock, self._timer = process_clock(), process_step_timer()
        self._timer.install()
        self._parts, self._fingerprints, self._epochs = PartTimer(), Fingerprints(), Epochs()
        #: The thread that runs the backward passes. A loader that another one reads holds no step up.
        self._thread = threading.get_native_id()
        #: The first wrapper that ran. Without one, a forward pass is taken to begin when its batch has arrived.
        self._ddp: weakref.ref[DistributedDataParallel] | None = None
        self._has_loaded = self._was_writing = False
        self._replica: Replica | None = None
        #: The fingerprints that this step still has to take.
        self._due = set(_CHECKED)
        self._elements = 0
        self._rates: list[float] = []
        self._rates_changed_in = -2
        #: Finished steps whose fingerprints are still on their way.
        self._waiting: deque[NotedStep] = deque()

    @property
    def is_on_its_thread(self) -> bool:
        return threading.get_native_id() == self._thread

    @property
    def may_use_device(self) -> bool:
        """Our calls must get into no trace, no CUDA graph and no compiled graph."""
        return self._clock.capturing is None and not (self._timer.is_profiler_engaged or internals.is_being_traced())

    def epoch_begins(self) -> None:
        if torch.is_grad_enabled():
            self._parts.step.traits |= Trait.STARTS_EPOCH
        self.loading_begins()

    def loading_begins(self) -> None:
        if not self._evaluates():
            self._parts.begin(Part.LOADER, self.may_use_device)

    def drew(self, iterator: Any, indices: object) -> None:
        self._epochs.drew(iterator, indices)

    def loading_ended(self, iterator: Any, batch: object) -> None:
        if torch.is_grad_enabled():
            self._parts.begin(Part.BETWEEN if self._ddp else Part.FORWARD, self.may_use_device)
            if batch is not None:
                self._has_loaded = True
                self._epochs.yielded(iterator)
                if self._ddp is None:
                    self._note_batch(batch)

    def forward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._evaluates():
            return
        if self._ddp is None or self._ddp() is None:
            self._ddp, self._replica = weakref.ref(args[0]), None
        self._parts.begin(Part.FORWARD, self.may_use_device)
        if self._ddp() is args[0]:
            self._note_batch((args[1:], kwargs))

    def backward_begins(self, loss: torch.Tensor) -> None:
        self._thread = threading.get_native_id()
        if loss.is_cuda and self._parts.device is None and self.may_use_device:
            self._parts.use_gpu(loss.get_device())
            self._file.describe({"on_gpu": True})
        self._parts.begin(Part.BACKWARD, self.may_use_device)

    def gradients_are_ready(self) -> None:
        self._parts.begin(Part.REDUCTION, self.may_use_device)

    def backward_ended(self) -> None:
        self._parts.begin(Part.OPTIMIZER, self.may_use_device)
        self._check_weights()

    def clipped(self, norm: torch.Tensor) -> None:
        if self._takes(Value.CLIPPED_NORM):
            self._fingerprints.take(self._parts.step, Value.CLIPPED_NORM, [norm])

    def step_ended(self) -> None:
        step, may_use_device = self._parts.step, self.may_use_device
        # The writer may have finished during this step.
        was_writing, self._was_writing = self._was_writing, self._is_writing()
        if was_writing or self._was_writing:
            step.traits |= Trait.WRITES_TRACE
        if self._timer.is_cupti_attached:
            step.traits |= Trait.CUPTI_ATTACHED
        if step.number < FIRST_STEPS:
            step.traits |= Trait.UNMEASURED
        if (order := self._epochs.step_ended()) is not None:
            step.values.append((Value.ORDER, order))
        is_sampled = step.number % sample_interval(step.number) == 0
        self._note_rates(step, is_sampled)
        if is_sampled and not self._timer.is_profiler_engaged:
            self._sample(step)
        if self._due:
            self._finish_check(step)
        self._parts.next_step(Part.BETWEEN if self._ddp or self._has_loaded else Part.FORWARD, may_use_device)
        self._has_loaded = False
        if (step.number + 1) % check_interval(step.number + 1) == 0:
            self._due = set(_CHECKED)
        if may_use_device:
            self._hand_over()
        # The job may want to make the logdir itself, which it has done by now.
        if step.number == FIRST_STEPS:
            self._file.start()

    def close(self) -> None:
        if self._clock.capturing is None:
            self._hand_over()
        self._file.add([*self._waiting, *self._parts.unfinished_steps()])
        if self._parts.step.number:
            self._file.close()

    def _hand_over(self) -> None:
        self._waiting += self._parts.finished_steps()
        first_incomplete = self._fingerprints.collect()
        while self._waiting and self._waiting[0].number < first_incomplete:
            self._file.add([self._waiting.popleft()])

    def _evaluates(self) -> bool:
        if torch.is_grad_enabled():
            return False
        self._parts.step.traits |= Trait.EVALUATES
        self._parts.begin(Part.BETWEEN, self.may_use_device)
        return True

    def _takes(self, kind: Value) -> bool:
        """Whether this fingerprint is due and can be taken. It is then no longer due."""
        if kind not in self._due:
            return False
        self._due.remove(kind)
        return self.may_use_device

    def _note_batch(self, batch: object) -> None:
        if self._due:
            tensors = list(itertools.islice(tensors_in(batch), _MOST_INPUTS))
            self._elements += sum(tensor.numel() for tensor in tensors)
            if self._takes(Value.BATCH):
                self._fingerprints.take(self._parts.step, Value.BATCH, tensors)

    def _check_weights(self) -> None:
        if not self._takes(Value.WEIGHTS):
            return
        step, optimizers = self._parts.step, self._optimizers()
        subject, weights = self._current_replica(step.number).weights(step.number)
        self._fingerprints.take(step, Value.WEIGHTS, weights, subject)
        states = (
            optimizer.state[weight] for weight in weights for optimizer in optimizers if weight in optimizer.state
        )
        if state := next(states, None):
            self._fingerprints.take(step, Value.OPTIMIZER_STATE, tensors_in(state), subject)
        else:
            # That differs from a rank that has loaded one.
            step.values.append((Value.OPTIMIZER_STATE, subject << SUBJECT_SHIFT))

    def _current_replica(self, step: int) -> Replica:
        """Walking the model takes long, so it is done again only as the count of steps doubles."""
        if self._replica is None or (step > FIRST_STEPS and step.bit_count() == 1):
            self._replica = Replica(self._ddp() if self._ddp else None, self._optimizers())
            self._file.describe(self._replica.description)
        return self._replica

    def _finish_check(self, step: NotedStep) -> None:
        self._check_weights()  # The replay of a CUDA graph has no backward pass.
        if self._takes(Value.BUFFER) and self._replica:
            for subject, buffer in self._replica.buffers(step.number):
                self._fingerprints.take(step, Value.BUFFER, [buffer], subject)
        if self._elements:
            step.values.append((Value.ELEMENTS, self._elements))
        self._due, self._elements = set(), 0

    def _note_rates(self, step: NotedStep, is_sampled: bool) -> None:
        """A change is noted at once, unless the rates change in every step."""
        groups = (group for optimizer in self._optimizers() for group in optimizer.param_groups)
        rates = [rate for group in groups if isinstance(rate := group.get("lr"), float | int) and math.isfinite(rate)]
        is_sudden = rates != self._rates and self._rates_changed_in < step.number - sample_interval(step.number)
        if rates != self._rates:
            self._rates, self._rates_changed_in = rates, step.number
        if rates and (is_sampled or is_sudden):
            checksum = zlib.crc32(struct.pack(f"<{len(rates)}d", *rates)) >> 8
            first = int.from_bytes(struct.pack("<f", rates[0]), "little")
            step.values.append((Value.RATES, checksum << SUBJECT_SHIFT | first))

    def _sample(self, step: NotedStep) -> None:
        if host_bytes := resident_bytes():
            step.values.append((Value.HOST, host_bytes))
        if (waited_ns := queued_ns(self._thread)) is not None:
            step.values.append((Value.CORE_WAIT, waited_ns // 1000))
        if self._parts.device is not None:
            # The peak is never reset, since the job may read it too.
            stats = torch.cuda.memory_stats_as_nested_dict(self._parts.device)
            allocated = stats["allocated_bytes"]["all"]
            step.values += [(Value.ALLOCATED, allocated["current"]), (Value.PEAK, allocated["peak"])]
            if retries := stats.get("num_alloc_retries"):
                step.values.append((Value.RETRIES, retries))
