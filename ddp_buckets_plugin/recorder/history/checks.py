"""All that the history notes besides time, each in the steps in which it is due."""

import itertools
import math
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.history_format import SUBJECT_SHIFT, Value
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.budget import resident_bytes
from ddp_buckets_plugin.recorder.clock import FIRST_STEPS
from ddp_buckets_plugin.recorder.history.fingerprints import Fingerprints, Replica
from ddp_buckets_plugin.recorder.history.part_timer import NotedStep, PartTimer
from ddp_buckets_plugin.recorder.history.schedule import sample_interval
from ddp_buckets_plugin.recorder.optimizers import parameters_of
from ddp_buckets_plugin.recorder.step_times import queued_ns
from ddp_buckets_plugin.recorder.tensors import tensors_in

_MOST_INPUTS = 8
#: The share of the trained elements that an average sends: as whole weights, which may take turns, and in any other
#: pieces. DiLoCo's second optimizer has a copy of each.
_LEAST_FRAGMENT, _LEAST_OF_MODEL = 0.02, 0.4
#: What a pickled ``state_dict`` may add to the trained weights: a share for the buffers, and headers for each weight.
_MOST_BUFFER_SHARE, _MOST_HEADER_BYTES = 0.05, 1024
_CHECKED = (Value.BATCH, Value.WEIGHTS, Value.CLIPPED_NORM, Value.BUFFER)


class Checks:
    def __init__(
        self,
        timer: PartTimer,
        optimizers: Callable[[], Sequence[Optimizer]],
        describe: Callable[[dict[str, object]], None],
    ) -> None:
        self._timer, self._optimizers, self._describe = timer, optimizers, describe
        self.fingerprints = Fingerprints()
        #: The first wrapper that ran.
        self.ddp: weakref.ref[DistributedDataParallel] | None = None
        self._replica: Replica | None = None
        #: The fingerprints that this step still has to take. Empty between checks.
        self.due = set(_CHECKED)
        self._elements = 0
        self._rates: list[float] = []
        self._rates_changed_in = -2
        #: Where each trained weight would begin and end in one flat tensor, and what each size of call counts for.
        self._edges: set[int] = set()
        self._shares: dict[int, float] = {}
        #: The latest step that sent anything, what its calls count for, and the latest step in which that came to 1.
        self._sent_in, self._sent, self._exchanged_in = -1, 0.0, -1
        #: The sizes that a pickle of the weights may have, and the latest step that sent one.
        self._pickle_bytes = range(0)
        self._pickled_in, self._has_pickled = -1, False

    def use_wrapper(self, ddp: DistributedDataParallel) -> None:
        self.ddp, self._replica = weakref.ref(ddp), None

    def begin(self) -> None:
        self.due = set(_CHECKED)

    def check_batch(self, batch: object) -> None:
        tensors = list(itertools.islice(tensors_in(batch), _MOST_INPUTS))
        self._elements += sum(tensor.numel() for tensor in tensors)
        if self._takes(Value.BATCH):
            self.fingerprints.take(self._timer.step, Value.BATCH, tensors)

    def check_norm(self, norm: torch.Tensor) -> None:
        if self._takes(Value.CLIPPED_NORM):
            self.fingerprints.take(self._timer.step, Value.CLIPPED_NORM, [norm])

    def check_sending(self, tensors: object) -> None:
        """Gradients are sent in every step, so what is sized like them and comes after a pause is taken for weights."""
        step = self._timer.number
        if step == self._exchanged_in:
            return
        if len(self._edges) < 2:
            self._edges, self._shares = {0, *itertools.accumulate(map(_local_elements, self._trained()))}, {}
        elements = sum(map(_local_elements, tensors_in(tensors)))
        if elements not in self._shares:
            fits = any(edge + elements in self._edges for edge in self._edges)
            least = (_LEAST_FRAGMENT if fits else _LEAST_OF_MODEL) * (max(self._edges) or math.inf)
            self._shares[elements] = elements / least
        self._sent, self._sent_in = self._sent * (step == self._sent_in) + self._shares[elements], step
        if self._sent >= 1:
            if step > self._exchanged_in + 1:
                self._describe({"averages_weights": True})
            self._exchanged_in = step

    def check_pickle(self, size_bytes: int) -> None:
        """Predictions are gathered like this too, so only the size of the whole model counts."""
        step = self._timer.number
        if not self._pickle_bytes:
            sizes = [_local_elements(weight) * weight.element_size() for weight in self._trained()]
            most_bytes = int(sum(sizes) * (1 + _MOST_BUFFER_SHARE)) + _MOST_HEADER_BYTES * len(sizes)
            self._pickle_bytes = range(sum(sizes), most_bytes)
        if size_bytes in self._pickle_bytes:
            if step > self._pickled_in + 1 and not self._has_pickled:
                self._has_pickled = True
                self._describe({"pickles_weights_in": step})
            self._pickled_in = step

    def check_weights(self) -> None:
        if not self._takes(Value.WEIGHTS):
            return
        step, optimizers = self._timer.step, self._optimizers()
        # Walking the model takes long, so it is done again only as the count of steps doubles.
        if self._replica is None or (step.number > FIRST_STEPS and step.number.bit_count() == 1):
            self._replica = Replica(self.ddp() if self.ddp else None, optimizers)
            self._describe(self._replica.description)
        subject, weights = self._replica.weights(step.number)
        self.fingerprints.take(step, Value.WEIGHTS, weights, subject)
        states = (each.state[weight] for weight in weights for each in optimizers if weight in each.state)
        if state := next(states, None):
            self.fingerprints.take(step, Value.OPTIMIZER_STATE, tensors_in(state), subject)
        else:
            # That differs from a rank that has loaded one.
            step.note(Value.OPTIMIZER_STATE, subject << SUBJECT_SHIFT)
        for subject, weights in self._replica.other_weights(step.number):
            self.fingerprints.take(step, Value.OTHER_WEIGHTS, weights, subject)

    def check_buffers(self) -> None:
        """Call before DDP's broadcast. Until then, the script may still bring the ranks' buffers together itself."""
        if self._takes(Value.BUFFER) and self._replica:
            step = self._timer.step
            for subject, buffer in self._replica.buffers(step.number):
                self.fingerprints.take(step, Value.BUFFER, [buffer], subject)

    def finish(self, step: NotedStep) -> None:
        # The replay of a CUDA graph has neither pass.
        self.check_weights()
        self.check_buffers()
        if self._elements:
            step.note(Value.ELEMENTS, self._elements)
        self.due, self._elements = set(), 0

    def note_rates(self, step: NotedStep, is_sampled: bool) -> bool:
        """Return whether they changed. A change is noted at once, unless the rates change in every step."""
        groups = (group for optimizer in self._optimizers() for group in optimizer.param_groups)
        rates = [rate for group in groups if isinstance(rate := group.get("lr"), float | int) and math.isfinite(rate)]
        is_sudden = rates != self._rates and self._rates_changed_in < step.number - sample_interval(step.number)
        if rates != self._rates:
            self._rates, self._rates_changed_in = rates, step.number
        if rates and (is_sampled or is_sudden):
            checksum = zlib.crc32(struct.pack(f"<{len(rates)}d", *rates)) >> 8
            step.note(Value.RATES, checksum << SUBJECT_SHIFT | int.from_bytes(struct.pack("<f", rates[0]), "little"))
        return self._rates_changed_in == step.number

    def note_memory(self, step: NotedStep) -> None:
        if host_bytes := resident_bytes():
            step.note(Value.HOST, host_bytes)
        if (waited_ns := queued_ns(threading.get_native_id())) is not None:
            step.note(Value.CORE_WAIT, waited_ns // 1000)
        if self._timer.device is None:
            return
        # The peak is never reset, since the job may read it too.
        stats = torch.cuda.memory_stats_as_nested_dict(self._timer.device)
        step.note(Value.ALLOCATED, stats["allocated_bytes"]["all"]["current"])
        step.note(Value.PEAK, stats["allocated_bytes"]["all"]["peak"])
        if retries := stats.get("num_alloc_retries"):
            step.note(Value.RETRIES, retries)

    def _trained(self) -> Iterable[torch.Tensor]:
        weights = (one for each in self._optimizers() for one in parameters_of(each) if one.requires_grad)
        return {id(one): one for one in weights}.values()

    def _takes(self, kind: Value) -> bool:
        """Whether this fingerprint is due and can be taken. It is then no longer due."""
        if kind not in self.due:
            return False
        self.due.remove(kind)
        return self._timer.may_use_device and not internals.is_being_traced()


def _local_elements(tensor: torch.Tensor) -> int:
    return sum(part.numel() for part in internals.local_tensors(tensor))
