"""Where one training step ends and the next begins, in a script that does not say."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.recorder import internals


class StepBoundaries:
    """A step ends as the optimizer's ``step`` returns, so that loading the next batch belongs to the next step.

    With several optimizers it is the last of their round. With none, it is the next forward pass of the first wrapper.
    """

    def __init__(self, on_first_forward: Callable[[], None], on_boundary: Callable[[], None]) -> None:
        self._on_first_forward, self._on_boundary = on_first_forward, on_boundary
        self._has_optimizer = False
        self._depth = 0
        self._round: list[weakref.ref[Optimizer]] = []
        self._round_is_known = False
        self._first_wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._last_pass_synchronised = False
        internals.wrap_optimizer_steps(self._wrap_step)

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        if not torch.is_grad_enabled():
            return
        if self._first_wrapper is None:
            self._on_first_forward()
        if self._first_wrapper is None or self._first_wrapper() is None:
            self._first_wrapper = weakref.ref(ddp)
        if self._first_wrapper() is ddp:
            if self._last_pass_synchronised and not self._has_optimizer:
                self._on_boundary()
            self._last_pass_synchronised = ddp.require_backward_grad_sync

    def _wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        self._has_optimizer = True
        enter, leave = internals.outside_compiler(self._enter), internals.outside_compiler(self._leave)
        stepped = internals.outside_compiler(self._stepped)

        @functools.wraps(step)
        @internals.never_compiled
        def bounded_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            enter()
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                leave()
            stepped(optimizer)
            return result

        return bounded_step

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth -= 1

    def _stepped(self, optimizer: Optimizer) -> None:
        # An optimizer may step another inside its own step, as ZeRO does.
        if self._depth == 0 and self._ends_round(optimizer):
            self._on_boundary()

    def _ends_round(self, optimizer: Optimizer) -> bool:
        if not self._round or self._round[-1]() is None:
            self._round, self._round_is_known = [weakref.ref(optimizer)], False
            return True
        if not self._round_is_known and all(known() is not optimizer for known in self._round):
            self._round.append(weakref.ref(optimizer))
            return False
        self._round_is_known = True
        return self._round[-1]() is optimizer
