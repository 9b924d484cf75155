"""The patches through which a keeper hears of the training loop. If the keeper fails, the job goes on without it."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.utils.data import dataloader

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import WATCHED_OPTIMIZERS, process_clock
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.history.keeper import Keeper
from ddp_buckets_plugin.recorder.patching import surround


class Taps:
    """Make it before the script runs, since that may import ``clip_grad_norm_`` by name."""

    def __init__(self) -> None:
        self._keeper: Keeper | None = None
        #: A forked child must neither use nor destroy its parent's CUDA events.
        self._inherited: list[Keeper | None] = []
        self._guard = Guard(self.fail)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        #: How many backward passes are under way, and our hook on the first node of the outermost.
        self._backward_depth = 0
        self._first_node_hook: Any = None
        surround(Optimizer, "__init__", after=self._note_optimizer)
        self._clipping = internals.Observed(clip_grad, "clip_grad_norm_", also_in=torch.nn.utils)

    def install(self) -> None:
        """Call once training begins, and before anything else listens to the clock."""
        clock, iterator = process_clock(), dataloader._BaseDataLoaderIter
        clock.on_step.append(lambda: self._tell(Keeper.step_ended))
        clock.on_forward.append(lambda args, kwargs: self._tell_if_training(Keeper.forward_begins, args, kwargs))
        clock.on_new_optimizer.append(self._note_optimizer)
        self._clipping.call(after=self._clipped)
        self._at_first_node = internals.outside_compiler(self._queue_at_end)
        self._at_last_node = internals.outside_compiler(lambda: self._tell(Keeper.gradients_are_ready))
        internals.Observed(dataloader.DataLoader, "__iter__").call(
            before=lambda *_: self._tell_if_training(Keeper.epoch_begins),
            after=lambda *_: self._tell_if_training(Keeper.loading_ended, None, None),
        )
        internals.Observed(iterator, "__next__").call(
            before=lambda *_: self._tell_if_training(Keeper.loading_begins),
            after=lambda args, _, batch: self._tell_if_training(Keeper.loading_ended, args[0], batch),
        )
        internals.Observed(iterator, "_next_index").call(
            after=lambda args, _, indices: self._tell_if_training(Keeper.drew, args[0], indices)
        )
        internals.Observed(torch.autograd, "_engine_run_backward").call(self._before_backward, self._after_backward)

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def follow(self, keeper: Keeper | None) -> None:
        """Close the history so far, and go on with another or with none."""
        self._tell(Keeper.close)
        self._keeper = keeper

    def forked(self) -> None:
        self._inherited.append(self._keeper)
        self._keeper = None

    def fail(self, error: Exception) -> None:
        self._keeper = None
        tell(f"the history ends here, and training goes on without it: {describe_error(error)}")

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        if keeper := self._keeper:
            with self._guard:
                method(keeper, *arguments)

    def _tell_if_training(self, method: Callable[..., None], *arguments: object) -> None:
        if (keeper := self._keeper) and keeper.is_on_its_thread and not self._backward_depth:
            with self._guard:
                method(keeper, *arguments)

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        alive = self.optimizers()
        if len(alive) < WATCHED_OPTIMIZERS and not any(each is optimizer for each in alive):
            self._optimizers = [weakref.ref(each) for each in (*alive, optimizer)]

    def _clipped(self, args: tuple[Any, ...], kwargs: dict[str, Any], norm: object) -> None:
        limit = kwargs.get("max_norm", args[1] if args[1:] else None)
        # A script that passes no finite limit only wants to log the norm.
        if isinstance(norm, torch.Tensor) and isinstance(limit, float | int) and math.isfinite(limit):
            self._tell(Keeper.clipped, norm)

    def _before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """``autograd.grad`` comes here too, and so does each pass that checkpointing nests in another."""
        self._backward_depth += 1
        loss = args[0][0] if args and args[0] and kwargs.get("accumulate_grad") else None
        if (keeper := self._keeper) and self._backward_depth == 1 and isinstance(loss, torch.Tensor):
            with self._guard:
                keeper.backward_begins(loss)
                if loss.grad_fn is not None and keeper.may_use_device and not internals.compiles_autograd():
                    self._first_node_hook = loss.grad_fn.register_prehook(self._at_first_node)

    def _after_backward(self, _args: object, kwargs: dict[str, Any], _result: object) -> None:
        self._backward_depth -= 1
        if not self._backward_depth and kwargs.get("accumulate_grad"):
            if hook := self._first_node_hook:
                self._first_node_hook = None
                hook.remove()
            self._tell(Keeper.backward_ended)

    def _queue_at_end(self, _gradients: object) -> None:
        """Callbacks run in the order of queueing, so this one runs before DDP's or FSDP's waits for the collectives."""
        internals.queue_after_backward(self._at_last_node)
