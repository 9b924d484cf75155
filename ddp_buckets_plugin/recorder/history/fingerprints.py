"""Fingerprints of a few tensors at a time, which the viewer compares across ranks.

A fingerprint is a 32-bit sum of a tensor's bits. Integer sums do not depend on the order of adding, so equal tensors
give equal sums on any device. No value can be recovered from one.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.history_format import SUBJECT_SHIFT, Value
from ddp_buckets_plugin.recorder.history.part_timer import NotedStep
from ddp_buckets_plugin.recorder.history.schedule import check_interval
from ddp_buckets_plugin.recorder.optimizers import holds_flat_shards, parameters_of
from ddp_buckets_plugin.recorder.tensors import integer_sums

T = TypeVar("T")
#: Of a larger tensor, evenly spaced elements are taken.
_MOST_ELEMENTS = 1 << 16
_MOST_BUFFERS = 8
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: BatchNorm's statistics are each rank's own by design.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Fingerprints:
    """Sums on a GPU are copied to the host in the background, and reach their step once they have arrived."""

    def __init__(self) -> None:
        self._pending: deque[tuple[NotedStep, Value, int, torch.Tensor, Any]] = deque()

    def take(self, step: NotedStep, kind: Value, tensors: Iterable[torch.Tensor], subject: int = 0) -> None:
        readable = [tensor for tensor in tensors if _is_readable(tensor)]
        if not readable:
            return
        # Beside a GPU, what lies on the host is only a counter or a length.
        device = next((tensor.device for tensor in readable if tensor.is_cuda), readable[0].device)
        readable = [tensor for tensor in readable if tensor.device == device]
        sums = integer_sums(map(_sampled_bits, readable), len(readable), device)
        arrived = None
        if sums.is_cuda:
            with torch.cuda.device(device):
                sums, arrived = sums.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
        self._pending.append((step, kind, subject, sums, arrived))

    def collect(self) -> float:
        """Return the number of the first step that still lacks one."""
        while self._pending:
            step, kind, subject, sums, arrived = self._pending[0]
            if arrived is not None and not arrived.query():
                return step.number
            # Weights whose sums are all 0 would prove nothing.
            if any(totals := sums.tolist()) or kind not in (Value.WEIGHTS, Value.OTHER_WEIGHTS):
                step.note(kind, subject << SUBJECT_SHIFT | zlib.crc32(repr(totals).encode()))
            self._pending.popleft()
        return float("inf")


class Replica:
    """What should be the same on all ranks of a data-parallel group. It holds nothing of the job alive."""

    def __init__(self, ddp: DistributedDataParallel | None, optimizers: Sequence[Optimizer]) -> None:
        self._buffers: list[tuple[str, weakref.ref[nn.Module], str]] = []
        #: What the viewer needs to know of it.
        self.description: dict[str, object] = {}
        #: By subject, what each optimizer holds outside the wrapper.
        self._others: dict[int, list[weakref.ref[torch.Tensor]]] = {}
        whole = (optimizer for optimizer in optimizers if not holds_flat_shards(optimizer))
        if ddp is None:
            distinct = {id(tensor): tensor for optimizer in whole for tensor in parameters_of(optimizer)}
            self._weights = list(map(weakref.ref, distinct.values()))
            return
        ignored = {name.removeprefix(".") for name in getattr(ddp, "parameters_to_ignore", ())}
        trained = (each for name, each in ddp.module.named_parameters() if each.requires_grad and name not in ignored)
        self._weights = list(map(weakref.ref, trained))
        taken = set(map(id, ddp.module.parameters()))
        for position, optimizer in enumerate(whole):
            if own := [tensor for tensor in parameters_of(optimizer) if id(tensor) not in taken]:
                taken.update(map(id, own))
                subject = subject_of(repr([position, *map(torch.Tensor.numel, own)]))
                self._others[subject] = list(map(weakref.ref, own))
        for path, module in ddp.module.named_modules():
            # A buffer that no checkpoint keeps is a cache, and quantisation's observers keep statistics.
            if module._buffers and not type(module).__module__.startswith("torch.ao."):
                names = module._buffers.keys() - module._non_persistent_buffers_set - set(_STATISTICS)
                named = ((f"{path}.{name}".removeprefix("."), weakref.ref(module), name) for name in sorted(names))
                self._buffers += [buffer for buffer in named if buffer[0] not in ignored]
        self.description = {
            "replica_group": min(dist.get_process_group_ranks(ddp.process_group)),
            "broadcasts_buffers": bool(ddp.broadcast_buffers),
            "buffers": {subject_of(name): name for name, *_ in self._buffers},
        }

    def weights(self, step: int) -> tuple[int, list[torch.Tensor]]:
        """Return a subject, by which ranks that chose other tensors are not compared, and the tensors."""
        tensors = _weights_in_turn(self._weights, step)
        return subject_of(repr([len(self._weights), *map(torch.Tensor.numel, tensors)])), tensors

    def other_weights(self, step: int) -> Iterable[tuple[int, list[torch.Tensor]]]:
        for subject, weights in self._others.items():
            yield subject, _weights_in_turn(weights, step, len(self._others))

    def buffers(self, step: int) -> Iterable[tuple[int, torch.Tensor]]:
        for name, owner, attribute in _in_turn(self._buffers, step, min(check_interval(step) // 2, _MOST_BUFFERS)):
            if (module := owner()) is not None and (tensor := module._buffers.get(attribute)) is not None:
                yield subject_of(name), tensor


def subject_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) >> 8


def _weights_in_turn(weights: Sequence[weakref.ref[torch.Tensor]], step: int, shares: int = 1) -> list[torch.Tensor]:
    """Checks that are further apart take more of them, so the cost for each step stays the same."""
    chosen = _in_turn(weights, step, max(check_interval(step) // 8, 4) // shares or 1)
    return [tensor for reference in chosen if (tensor := reference()) is not None]


def _in_turn(items: Sequence[T], step: int, count: int) -> Sequence[T]:
    """Return up to ``count`` items from all over the list, and at the next check their neighbours."""
    stride = -(-len(items) // count) or 1
    # Each doubling of the interval begins somewhere else, or it would take the same few items again.
    interval = check_interval(step)
    return items[(step // interval + 4 * interval.bit_length()) % stride :: stride]


def _is_readable(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of tensors that keep their shapes."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    is_real = is_plain and (tensor.is_cuda or tensor.is_cpu) and not (tensor.is_quantized or tensor.is_complex())
    return is_real and tensor.untyped_storage().nbytes() > 0


def _sampled_bits(tensor: torch.Tensor) -> torch.Tensor:
    bits = tensor.view(_INTEGERS[tensor.element_size()]) if tensor.is_floating_point() else tensor
    while (count := bits.numel()) > _MOST_ELEMENTS:
        longest = bits.shape.index(max(bits.shape))
        bits = bits[(slice(None),) * longest + (slice(None, None, -(-count // _MOST_ELEMENTS)),)]
    return bits
