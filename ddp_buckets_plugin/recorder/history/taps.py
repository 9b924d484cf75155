"""The patches through which a keeper hears of the training loop. If the keeper fails, the job goes on without it."""

import weakref

import torch
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.utils.data import dataloader

from ddp_buckets_plugin.recorder.clock import WATCHED_OPTIMIZERS, process_clock
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.history.keeper import Keeper
from ddp_buckets_plugin.recorder.internals import Observed
from ddp_buckets_plugin.recorder.patching import surround

_SENDING = ("allreduce", "allreduce_coalesced", "reduce", "send")


class Taps:
    """Make it before the script runs, since that may import ``clip_grad_norm_`` by name."""

    def __init__(self) -> None:
        self._keeper: Keeper | None = None
        #: A forked child must neither use nor destroy its parent's CUDA events.
        self._inherited: list[Keeper | None] = []
        self.guard = Guard(self.fail)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        surround(Optimizer, "__init__", after=self._note_optimizer)
        self._patches = {"clip_grad_norm_": Observed(clip_grad, "clip_grad_norm_", torch.nn.utils, self.guard)}

    def install(self) -> None:
        """Call once training begins."""
        process_clock().on_new_optimizer.append(self._note_optimizer)
        for owner, names in (
            (dataloader.DataLoader, ("__iter__",)),
            (dataloader._BaseDataLoaderIter, ("__next__", "_next_index")),
            (getattr(torch.distributed, "ProcessGroup", None), _SENDING),
            (getattr(torch.distributed, "distributed_c10d", None), ("_object_to_tensor",)),
            (torch.autograd, ("_engine_run_backward",)),
        ):
            self._patches |= {name: Observed(owner, name, guard=self.guard) for name in names}

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def follow(self, keeper: Keeper | None) -> None:
        """Close the history so far, and go on with another or with none."""
        if previous := self._disconnect():
            with self.guard:
                previous.close()
        if keeper:
            self._connect(keeper)

    def forked(self) -> None:
        self._inherited.append(self._disconnect())

    def fail(self, error: Exception) -> None:
        self._disconnect()
        tell(f"the history ends here, and training goes on without it: {describe_error(error)}")

    def _connect(self, keeper: Keeper) -> None:
        self._keeper, patches = keeper, self._patches
        patches["clip_grad_norm_"].call(after=keeper.clipped)
        patches["__iter__"].call(keeper.epoch_begins, keeper.iterator_is_made)
        patches["__next__"].call(keeper.loading_begins, keeper.loading_ended)
        patches["_next_index"].call(after=keeper.drew)
        patches["_engine_run_backward"].call(keeper.backward_begins, keeper.backward_ended)
        for name in _SENDING:
            patches[name].call(keeper.sends)
        patches["_object_to_tensor"].call(after=keeper.pickled)
        # Before the clock's other listeners, whose time then counts as lying between steps.
        clock = process_clock()
        clock.on_step = [keeper.step_ended, *clock.on_step]
        clock.on_forward = [keeper.forward_begins, *clock.on_forward]
        clock.on_recording = [keeper.recording_changes, *clock.on_recording]

    def _disconnect(self) -> Keeper | None:
        """The clock gets new lists, since it may be going through the old ones."""
        keeper, self._keeper = self._keeper, None
        if keeper:
            for patch in self._patches.values():
                patch.stop_calling()
            clock = process_clock()
            clock.on_step = [one for one in clock.on_step if one != keeper.step_ended]
            clock.on_forward = [one for one in clock.on_forward if one != keeper.forward_begins]
            clock.on_recording = [one for one in clock.on_recording if one != keeper.recording_changes]
        return keeper

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        alive = self.optimizers()
        if len(alive) < WATCHED_OPTIMIZERS and not any(each is optimizer for each in alive):
            self._optimizers = [weakref.ref(each) for each in (*alive, optimizer)]
