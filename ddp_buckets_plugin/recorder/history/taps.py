"""The patches through which a keeper hears of the training loop. If the keeper fails, the job goes on without it."""

import weakref
from collections.abc import Callable

import torch
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.utils.data import dataloader

from ddp_buckets_plugin.recorder.clock import WATCHED_OPTIMIZERS, process_clock
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.history.keeper import Keeper
from ddp_buckets_plugin.recorder.internals import Observed
from ddp_buckets_plugin.recorder.patching import surround


class Taps:
    """Make it before the script runs, since that may import ``clip_grad_norm_`` by name."""

    def __init__(self) -> None:
        self._keeper: Keeper | None = None
        #: A forked child must neither use nor destroy its parent's CUDA events.
        self._inherited: list[Keeper | None] = []
        self._guard = Guard(self.fail)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        surround(Optimizer, "__init__", after=self._note_optimizer)
        self._clipping = Observed(clip_grad, "clip_grad_norm_", also_in=torch.nn.utils)

    def install(self) -> None:
        """Call once training begins, and before anything else listens to the clock."""
        clock, iterator, tap = process_clock(), dataloader._BaseDataLoaderIter, self.tap
        clock.on_step.append(tap(Keeper.step_ended))
        clock.on_forward.append(tap(Keeper.forward_begins))
        clock.on_new_optimizer.append(self._note_optimizer)
        self._clipping.call(after=tap(Keeper.clipped))
        Observed(dataloader.DataLoader, "__iter__").call(tap(Keeper.epoch_begins), tap(Keeper.iterator_is_made))
        Observed(iterator, "__next__").call(tap(Keeper.loading_begins), tap(Keeper.loading_ended))
        Observed(iterator, "_next_index").call(after=tap(Keeper.drew))
        for name in ("allreduce", "allreduce_coalesced", "reduce", "send"):
            Observed(getattr(torch.distributed, "ProcessGroup", None), name).call(tap(Keeper.sends))
        Observed(torch.autograd, "_engine_run_backward").call(tap(Keeper.backward_begins), tap(Keeper.backward_ended))

    def tap(self, method: Callable[..., None]) -> Callable[..., None]:
        """Return a function that calls this method of the current keeper, if there is one."""

        def tapped(*arguments: object) -> None:
            if (keeper := self._keeper) is not None:
                try:
                    method(keeper, *arguments)
                except Exception:
                    with self._guard:  # Entering it in every call would take as long as most of the methods.
                        raise

        return tapped

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def follow(self, keeper: Keeper | None) -> None:
        """Close the history so far, and go on with another or with none."""
        self.tap(Keeper.close)()
        self._keeper = keeper

    def forked(self) -> None:
        self._inherited.append(self._keeper)
        self._keeper = None

    def fail(self, error: Exception) -> None:
        self._keeper = None
        tell(f"the history ends here, and training goes on without it: {describe_error(error)}")

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        alive = self.optimizers()
        if len(alive) < WATCHED_OPTIMIZERS and not any(each is optimizer for each in alive):
            self._optimizers = [weakref.ref(each) for each in (*alive, optimizer)]
