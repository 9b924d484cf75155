"""What could fit, going only by the snapshot of a job that may never have finished a step."""

from itertools import count, takewhile
from typing import get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.crash import Snapshot
from ddp_buckets_plugin.model.ending import MOST_RANKS
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.units import GIB
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.memory.state import ModelState, state_of
from ddp_buckets_plugin.schema.plan import PlannedStrategy, WhatIf
from ddp_buckets_plugin.whatif.memory.fitter import ON_ACCELERATE
from ddp_buckets_plugin.whatif.memory.precision import HALF, SINGLE
from ddp_buckets_plugin.whatif.memory.room import assumed_context_bytes
from ddp_buckets_plugin.whatif.settings import with_changes
from ddp_buckets_plugin.whatif.shards import find_units, zero_owners

#: The backward pass and the pieces of free memory may need as much again as the forward pass was seen to hold.
_HEADROOM = 2
#: A forward pass that failed does not show how much more it needed. It gets checkpointing, and this part of its batch.
_UNFINISHED_BATCH_SHARE = 0.25
_FOUND_SETTINGS = ("bucket_views", "batch_size", "accumulation", "checkpointing", "autocast")


class Attempt(Struct, frozen=True):
    settings: WhatIf
    state_bytes: int
    #: What that leaves to the passes.
    spare_bytes: int
    #: Whether that is less than even one sample may need.
    is_tight: bool
    #: Whether Accelerate must be told not to accumulate whole gradients.
    reduces_each_pass: bool


class Crash:
    def __init__(self, facts: Facts, snapshot: Snapshot, state: ModelState) -> None:
        self.snapshot, self.job = snapshot, snapshot.job
        ranks = state.ranks or facts.world_size or (len(facts.ranks) if len(facts.ranks) > 1 else None)
        self.state, job = replace(state, ranks=ranks), self.job
        parameters = job.parameters if job else ()
        self._trained = [one.tensor for one in reversed(parameters) if one.trainable]
        slots = [Slot(tensor=tensor, ready=at) for at, tensor in enumerate(self._trained)]
        self.units = find_units(slots, [one for one in parameters if not one.trainable])
        self.on_accelerate = bool(job and job.framework in ON_ACCELERATE)
        self.current = WhatIf(
            strategy=next((name for name in get_args(PlannedStrategy) if name == state.strategy), None),
            ranks=ranks,
            **({name: getattr(job, name) for name in _FOUND_SETTINGS} if job else {}),
        )
        self._failure = next((one for one in facts.account.failures if one.report.rank == snapshot.rank), None)
        self._failure = self._failure or next(iter(facts.account.failures), None)

    @classmethod
    def of(cls, facts: Facts) -> "Crash | None":
        """Take the fullest snapshot that shows the state, of a failure if there is one."""
        snapshots = facts.evidence.run.all_of(Snapshot)
        ranked = sorted(snapshots, key=lambda one: (one.out_of_memory is None, -one.peak_allocated_bytes))
        return next((cls(facts, snapshot, state) for snapshot in ranked if (state := state_of(snapshot))), None)

    @property
    def has_half_weights(self) -> bool:
        return bool(self._trained) and self.state.trained_bytes <= HALF * sum(one.elements for one in self._trained)

    @property
    def can_shard(self) -> bool:
        """Whether every rank holds the whole model."""
        return not (self.state.is_sharded or (self.job and self.job.is_split))

    @property
    def is_starting(self) -> bool:
        """Whether no step has run with all of the state, since an optimizer makes its own in the first."""
        return self.job is not None and self.job.steps <= 1

    def room_bytes(self, settings: WhatIf) -> int | None:
        message = self._failure.message if self._failure else None
        if not message or message.free_bytes is None or message.reserved_bytes is None:
            capacity_bytes = (settings.memory_gib or 0) * GIB
            return round(max(capacity_bytes - assumed_context_bytes(capacity_bytes), 0)) if capacity_bytes else None
        room_bytes = message.free_bytes + message.reserved_bytes
        if settings.memory_gib:
            return max(round(settings.memory_gib * GIB) - ((message.total_bytes or room_bytes) - room_bytes), 0)
        return room_bytes

    @property
    def pass_bytes(self) -> int:
        """The least that a pass of the run's batch needs."""
        asked_bytes = self._failure.message.requested_bytes if self._failure else None
        is_in_pass = self.snapshot.failed_in in ("forward", "backward")
        return self.snapshot.forward_bytes + (asked_bytes if asked_bytes and is_in_pass else 0)

    @property
    def _sample_bytes(self) -> int:
        return self.pass_bytes // self.current.batch_size if self.current.batch_size else 0

    def _state_under(self, settings: WhatIf) -> ModelState:
        own, strategy, ranks = self.state, settings.strategy or self.state.strategy, settings.ranks or 1
        state = replace(own, strategy=strategy, ranks=ranks, bucket_views=bool(settings.bucket_views))
        if own.shard_bytes and (strategy, ranks) != (own.strategy, own.ranks):
            state = replace(state, shard_bytes=None)
        if strategy == "zero_redundancy" and self._trained and state.optimizer_bytes:
            # It gives out whole parameters.
            share = zero_owners(self._trained, ranks)[0].share
            state = replace(state, optimizer_bytes=round(state.optimizer_bytes * share * ranks))
        if strategy == "fsdp2" != own.strategy and self.has_half_weights and self.on_accelerate and settings.autocast:
            # Accelerate keeps the trained parameters' shards in float32.
            state = replace(
                state,
                parameter_bytes=state.parameter_bytes + state.trained_bytes,
                trained_bytes=2 * state.trained_bytes,
                optimizer_bytes=state.optimizer_bytes and 2 * state.optimizer_bytes,
            )
        return state

    def _with_optimizer(self, settings: WhatIf) -> ModelState:
        """One that has not been made yet is taken to be Adam."""
        state = self._state_under(settings)
        return replace(state, optimizer_bytes=2 * state.trained_bytes) if state.optimizer_bytes is None else state

    def state_bytes(self, settings: WhatIf) -> int:
        """Return what the fullest rank would hold."""
        return self._state_under(settings).total_bytes

    def spare_bytes(self, settings: WhatIf) -> int:
        """Return the room for the passes.

        During them FSDP also holds the parameters that are in no unit, those of two units, and their whole gradients.
        """
        state, passing_bytes = self._with_optimizer(settings), 0.0
        if state.strategy in ("fsdp", "fsdp2"):
            whole_bytes = 2 * np.append(*self.units.gathered_bytes(1)) + self.units.frozen_bytes
            narrowing = HALF / SINGLE if settings.autocast and not self.has_half_weights else 1
            passing_bytes = narrowing * max(whole_bytes[-1], 2 * whole_bytes[:-1].max(initial=0))
        return (self.room_bytes(settings) or 0) - state.total_bytes - round(passing_bytes)

    def ranks_that_make_room(self, asked: WhatIf) -> int | None:
        """Return on how many ranks FSDP2 would leave half of each GPU to the passes, in doublings of the job's."""
        if not (self.can_shard or (self.state.strategy == "fsdp2" and not (self.job and self.job.is_split))):
            return None
        counts = takewhile(lambda ranks: ranks <= MOST_RANKS, ((asked.ranks or 1) << times for times in count(1)))
        sharded = (replace(asked, strategy="fsdp2", ranks=ranks) for ranks in counts)
        room_bytes = self.room_bytes(asked) or 0
        roomy = (one for one in sharded if _HEADROOM * self._with_optimizer(one).total_bytes < room_bytes)
        return next((one.ranks for one in roomy if self.spare_bytes(one) > 0), None)

    def could_fit_a_sample(self, settings: WhatIf) -> bool:
        """Without accumulation, the gradients take the room that the activations leave."""
        state_bytes, room_bytes = self.state_bytes(settings), self.room_bytes(settings) or 0
        gradient_bytes = 0 if (settings.accumulation or 1) > 1 else self.state.held_bytes()[1]
        return max(state_bytes, state_bytes - gradient_bytes + self._sample_bytes) < room_bytes

    def attempts(self, what_if: WhatIf) -> list[Attempt]:
        """Return, for each strategy whose state fits, settings that leave much to spare. The one to try is first."""
        asked = with_changes(self.current, what_if)
        can_move = (asked.ranks or 1) > 1 and self.can_shard and not what_if.strategy
        strategies = get_args(PlannedStrategy) if can_move else (asked.strategy,)
        moved = (replace(asked, strategy=strategy) for strategy in strategies)
        found = [self._attempt(one) for one in moved if self._is_worth_trying(one, asked)]

        def is_cramped(attempt: Attempt) -> bool:
            return _HEADROOM * attempt.state_bytes > (self.room_bytes(asked) or 0) or attempt.is_tight

        # A batch of unknown size is cut too.
        new = (one for one in found if one.settings != self.current or one.reduces_each_pass or not asked.batch_size)
        # The simplest that leaves half of the GPU to the passes, or else the one that leaves the most.
        return sorted(new, key=lambda attempt: (True, -attempt.spare_bytes) if is_cramped(attempt) else (False, 0))

    def _is_worth_trying(self, settings: WhatIf, own: WhatIf) -> bool:
        left_bytes = (self.room_bytes(settings) or 0) - self._with_optimizer(settings).total_bytes
        if left_bytes <= 0 or (own.strategy and self.state_bytes(settings) > self.state_bytes(own)):
            return False
        # Checkpointing can shrink all that the pass held, but not the request that failed.
        least_bytes = (self.pass_bytes - self.snapshot.forward_bytes) // (self.current.batch_size or 1)
        may_shrink = not self.current.checkpointing and least_bytes < left_bytes
        return may_shrink or self.could_fit_a_sample(settings)

    def _attempt(self, settings: WhatIf) -> Attempt:
        settings, state = self._with_smaller_passes(settings), self._state_under(settings)
        spare_bytes = self.spare_bytes(settings)
        # Until a step's last pass, Accelerate's FSDP keeps whole gradients in place of shards.
        is_whole = self.on_accelerate and state.strategy in ("fsdp", "fsdp2") and (settings.accumulation or 1) > 1
        kept_bytes = state.trained_bytes - state.held_bytes()[1] if is_whole else 0
        is_told = self.job is not None and self.job.reduces_each_pass
        return Attempt(
            settings,
            state.total_bytes,
            spare_bytes,
            is_tight=spare_bytes < _HEADROOM * self._sample_bytes,
            reduces_each_pass=not is_told and _HEADROOM * kept_bytes > max(spare_bytes, 0),
        )

    def _with_smaller_passes(self, settings: WhatIf) -> WhatIf:
        share = self.spare_bytes(settings) / max(_HEADROOM * self.pass_bytes, 1)
        is_unfinished = self.snapshot.failed_in == "forward" and not (self.job and self.job.steps)
        share = min(share, _UNFINISHED_BATCH_SHARE) if is_unfinished else share
        if not (own := self.current.batch_size):
            return replace(settings, checkpointing=settings.checkpointing or share < 1)
        most = max(min(int(own * share), settings.batch_size or own), 1)
        samples = (settings.batch_size or own) * (settings.accumulation or 1)
        batch_size = next(size for size in range(most, 0, -1) if samples % size == 0)
        return replace(
            settings,
            batch_size=batch_size,
            accumulation=settings.accumulation if batch_size == settings.batch_size else samples // batch_size,
            checkpointing=True if is_unfinished or own * share < 1 else settings.checkpointing,
        )
