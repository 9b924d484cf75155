"""The size of optimizer state, which exists only after the first step."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.tensors import tensors_in


class OptimizerWatch:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.name = type(optimizer).__name__
        self.device = device
        self._steps = 0
        self._state_bytes = self.state_bytes()

    def after_step(self) -> None:
        self._steps += 1
        # The optimizer may be gone by the time that a window closes, so measure at steps 1, 2, 4, 8 and so on.
        if self._steps.bit_count() == 1:
            self._state_bytes = self.state_bytes()

    def state_bytes(self) -> int:
        """Count what lies on the model's kind of device: beside a GPU, Adam keeps its step counters on the host."""
        optimizer = self.optimizer()
        if optimizer is None:
            return self._state_bytes
        tensors = {id(tensor): tensor for tensor in tensors_in(optimizer.state)}.values()
        parts = [part for tensor in tensors for part in internals.local_tensors(tensor)]
        return sum(part.numel() * part.element_size() for part in parts if part.device.type == self.device.type)


def inner_optimizer(optimizer: Any) -> Optimizer:
    """See through the wrappers of Accelerate and Lightning (``optimizer``) and of ZeRO (``optim``)."""
    for attribute in ("optimizer", "optim"):
        inner = getattr(optimizer, attribute, None)
        if isinstance(inner, Optimizer) and inner is not optimizer:
            return inner_optimizer(inner)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    return optimizer
