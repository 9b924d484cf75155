"""What is learnt about one optimizer. It is held weakly, and nothing is stored on it."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.tensors import tensors_in


class OptimizerWatch:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        #: The optimizer that holds the state.
        self.optimizer = weakref.ref(optimizer)
        #: The optimizer that holds all parameters. The one inside ZeroRedundancyOptimizer has only this rank's.
        self.outermost = self.optimizer
        self.name = type(optimizer).__name__
        self.device = device
        #: How many parameters had a state when it was last measured, and its size.
        self._measured = self._state_bytes = 0
        self.measure()

    def measure(self) -> None:
        """Keep the figure, since the optimizer may be gone by the time that a window closes."""
        if (optimizer := self.optimizer()) is not None and len(optimizer.state) != self._measured:
            self._measured, self._state_bytes = len(optimizer.state), self.state_bytes()

    def state_bytes(self) -> int:
        """Count what lies on the model's kind of device: beside a GPU, Adam keeps its step counters on the host."""
        optimizer = self.optimizer()
        if optimizer is None:
            return self._state_bytes
        tensors = {id(tensor): tensor for tensor in tensors_in(optimizer.state)}.values()
        parts = [part for tensor in tensors for part in internals.local_tensors(tensor)]
        return sum(part.numel() * part.element_size() for part in parts if part.device.type == self.device.type)


def inner_optimizer(optimizer: Any) -> Optimizer:
    """See through the wrappers of Accelerate, Lightning and DeepSpeed (``optimizer``) and of ZeRO (``optim``)."""
    for attribute in ("optimizer", "optim"):
        inner = getattr(optimizer, attribute, None)
        if inner is not optimizer and hasattr(inner, "param_groups"):
            return inner_optimizer(inner)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    return optimizer


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def holds_flat_shards(optimizer: Optimizer) -> bool:
    """FSDP1 and DeepSpeed give the optimizer a flat slice of the weights, which differs from rank to rank."""
    return any(
        internals.is_flattened(tensor) or (tensor.dim() == 1 and not isinstance(tensor, torch.nn.Parameter))
        for tensor in parameters_of(optimizer)
    )
