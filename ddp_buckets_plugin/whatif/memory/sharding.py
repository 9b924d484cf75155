"""A step's blocks under ZeroRedundancyOptimizer or FSDP2, and those of a sharded job on other ranks."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.trace import Amounts, Flags, Numbers, Times
from ddp_buckets_plugin.rank.memory.blocks import Category
from ddp_buckets_plugin.whatif.memory.step import (
    GATHERING_STREAM,
    REDUCING_STREAM,
    TICK_US,
    OptimizerStep,
    Pass,
    StepBlocks,
    born_between,
    joined,
    new_blocks,
    with_own_gradients,
)
from ddp_buckets_plugin.whatif.shards import Owner, Units

#: Holds all that FSDP does at one edge of a unit.
_TURN_US = 10 * TICK_US


class FsdpSetup(Struct, frozen=True, kw_only=True):
    """How FSDP2 is set up."""

    ranks: int
    #: The size of a gathered parameter and of a trained one's shard, as multiples of their size in the run.
    gathered_ratio: float
    kept_ratio: float
    #: Whether only a step's last pass reduces, as under Accelerate's ``no_sync``.
    reduces_once: bool
    on_gloo: bool
    on_gpu: bool


def _scratch(step: OptimizerStep) -> Flags:
    """Say which blocks are the optimizer's temporaries."""
    return np.asarray(born_between(step.blocks, *step.update_us) & (step.blocks["category"] == Category.TEMPORARIES))


def with_owner(step: OptimizerStep, owner: Owner, own: Owner, units: Units) -> OptimizerStep:
    """Give the optimizer the parameters of ``owner`` in place of those of ``own``."""
    blocks, is_scratch, ratio = step.blocks.copy(), _scratch(step), owner.share / own.share
    most_bytes, count = _fullest(blocks[is_scratch])
    largest_bytes = float((units.rows * units.row_bytes).max())
    if count >= len(units.rows):
        scratch_ratio = ratio  # With `foreach` it takes all parameters at once.
    elif owner.next_share is not None and most_bytes >= 2 * largest_bytes:
        # Adam's loop makes two temporaries for a parameter while it still holds one of the parameter before.
        scratch_ratio = (2 * owner.largest_share + owner.next_share) * largest_bytes / most_bytes
    else:
        scratch_ratio = owner.largest_share / own.largest_share
    blocks["size"][is_scratch] *= scratch_ratio
    return replace(step, blocks=blocks, state=replace(step.state, optimizer=step.state.optimizer * ratio))


def _fullest(blocks: StepBlocks) -> tuple[float, int]:
    """Return the most bytes that the blocks come to, and how many of them are alive then."""
    order = np.argsort(np.concatenate(([-np.inf], blocks["born"], blocks["freed"])), kind="stable")
    changes = np.concatenate(([0], blocks["size"], -blocks["size"]))[order]
    at = int(changes.cumsum().argmax())
    return float(changes[: at + 1].sum()), int(np.sign(changes[: at + 1]).sum())


def resharded(step: OptimizerStep, ratio: float, splits_parameters: bool, splits_gradients: bool) -> OptimizerStep:
    """For a job that is sharded already, with each shard at ``ratio`` times its size."""
    blocks, state = step.blocks.copy(), step.state
    is_shard = (blocks["category"] == Category.GRADIENTS) & (blocks["freed"] > step.update_us[0]) & splits_gradients
    blocks["size"][is_shard | _scratch(step) | (blocks["stream"] == REDUCING_STREAM)] *= ratio
    state = replace(
        state,
        parameters=state.parameters * (ratio if splits_parameters else 1),
        gradients=state.gradients * (ratio if splits_gradients else 1),
        optimizer=state.optimizer * ratio,
    )
    return replace(step, blocks=blocks, state=state)


def with_fsdp(step: OptimizerStep, units: Units, own: Owner, sharding: FsdpSetup) -> OptimizerStep:
    """The step's gradients have the gathered parameters' type already."""
    step, share = with_own_gradients(step), units.share(sharding.ranks)
    step = with_owner(step, Owner(*[share * sharding.kept_ratio] * 2), own, units)
    is_dropped = (step.blocks["category"] == Category.COMMUNICATION) | _are_copied_outputs(step)
    blocks, state, added = step.blocks.compress(~is_dropped), step.state, []
    passes = [_ShardedPass(blocks, one, units, sharding, step.has_outer_loss) for one in step.passes]
    for sharded in passes:
        added += sharded.gathering()
    # A gradient stays whole until its unit is reduced.
    for maker, reducer in [(passes[0], passes[-1])] if sharding.reduces_once else zip(passes, passes, strict=True):
        added += reducer.reducing(step.cleared_us if maker is passes[0] else None)
        gradients, unit = maker.gradients()
        blocks["freed"][gradients] = reducer.ended_us[unit] + 3 * TICK_US
    trained_bytes, frozen_bytes = units.total_bytes, max(state.parameters.sum() - units.total_bytes, 0)
    kept = (trained_bytes * sharding.kept_ratio + frozen_bytes) / max(trained_bytes + frozen_bytes, 1)
    state = replace(state, parameters=state.parameters * share * kept, unsharded=state.parameters, buckets=np.empty(0))
    return replace(step, blocks=joined(blocks, *added), state=state)


def _are_copied_outputs(step: OptimizerStep) -> Flags:
    """DDP and Accelerate's autocast each copy what a model returns beside its own loss. FSDP2 does not."""
    found = np.zeros(len(step.blocks), bool)
    if operators := step.operators:
        is_loss = np.array([one.family == "cross_entropy" for one in operators.signatures], bool)
        losses_us = np.append(-np.inf, operators.calls.end_us[is_loss[operators.calls.signature]])
        for one in step.passes:
            if (loss_us := losses_us[losses_us.searchsorted(one.backward_us) - 1]) > one.start_us:
                found |= born_between(step.blocks, loss_us, one.backward_us) & (step.blocks["freed"] < one.backward_us)
    return found


class _ShardedPass:
    """What FSDP2 makes in one pass. Arrays have an entry for each unit in the backward pass's order, and the root."""

    def __init__(self, blocks: StepBlocks, one: Pass, units: Units, sharding: FsdpSetup, has_outer_loss: bool) -> None:
        self._blocks, self._pass, self._units, self._sharding = blocks, one, units, sharding
        self._root = len(units.first)
        is_gradient = (blocks["category"] == Category.GRADIENTS) & born_between(blocks, one.backward_us, one.end_us)
        #: When the loss is done with, and the weights' gradients begin.
        self._first_us = blocks["born"][is_gradient].min(initial=one.hooks_us.min(initial=one.end_us)) - 2 * _TURN_US
        #: When the backward pass enters the model.
        self._entered_us = self._first_us if has_outer_loss and not units.has_head else one.backward_us
        self._gradients = np.flatnonzero(is_gradient)
        hooks_us = np.append(one.backward_us if units.has_head else self._first_us, one.hooks_us)
        #: Each unit's backward pass begins with the last gradient of the one before.
        self._edges_us = hooks_us[np.minimum(np.append(units.first[:1], units.end), len(hooks_us) - 1)]
        self.ended_us = np.append(self._edges_us[1:], max(one.end_us, hooks_us[-1] + _TURN_US)) + TICK_US
        self._trained = np.append(*units.gathered_bytes(sharding.ranks)) * sharding.gathered_ratio

    def gradients(self) -> tuple[Numbers, Numbers]:
        """Return the blocks that are this pass's gradients, and the unit of each."""
        unit = self._edges_us.searchsorted(self._blocks["born"][self._gradients]) - 1
        return self._gradients, unit % (self._root + 1)

    def gathering(self) -> list[StepBlocks]:
        one, ratio = self._pass, self._sharding.gathered_ratio
        gathered, edges_us = self._trained + self._units.frozen_bytes * ratio, self._forward_edges_us()
        entered_us, left_us = edges_us[1:], np.append(edges_us[:-2] - TICK_US, self.ended_us[-1])
        # In the forward pass a message is kept until the next has been copied out.
        dropped_us = np.append(one.backward_us - TICK_US, entered_us[:-1] + 4 * TICK_US)
        # In the backward pass it is sent a unit early: the first as the pass enters the model.
        begun_us = self._edges_us[:-1] + _TURN_US
        sent_us = np.append(self._entered_us, np.maximum(begun_us + 2 * TICK_US, self._first_us))[:-1]
        # Each parameter is copied out into a block of its own.
        sizes = np.append(self._units.padded_bytes(self._sharding.ranks), self._units.frozen_bytes) * ratio
        unit = np.append(self._units.unit % (self._root + 1), np.arange(self._root + 1))
        inner = unit[unit < self._root]
        return [
            *self._messages(gathered, entered_us, dropped_us),
            *self._messages(gathered[:-1], sent_us, begun_us + TICK_US),
            new_blocks(sizes, entered_us[unit] + 3 * TICK_US, left_us[unit], Category.PARAMETERS),
            new_blocks(sizes[unit < self._root], begun_us[inner], self.ended_us[inner], Category.PARAMETERS),
        ]

    def _forward_edges_us(self) -> Times:
        """Return when the last unit is left, and when each is entered: with the first block that it saves."""
        blocks, one = self._blocks, self._pass
        saved = blocks[born_between(blocks, one.start_us, one.backward_us) & (blocks["batch_power"] > 0)]
        saved = saved[(saved["freed"] > one.backward_us) & (saved["freed"] <= self._edges_us[-1:].sum())]
        edges_us = np.full(self._root + 2, one.backward_us)
        np.minimum.at(edges_us, self._edges_us.searchsorted(saved["freed"]), saved["born"])
        is_computed = born_between(blocks, one.start_us, one.backward_us) & (blocks["category"] == Category.ACTIVATIONS)
        edges_us[-1] = blocks["born"][is_computed].min(initial=one.backward_us)
        return np.asarray(np.minimum.accumulate(edges_us) - _TURN_US * np.arange(1, len(edges_us) + 1))

    def _messages(self, sizes: Amounts, born_us: Times, freed_us: Times) -> list[StepBlocks]:
        sharding, kind = self._sharding, (Category.COMMUNICATION, GATHERING_STREAM)
        if sharding.ranks == 1:
            return []
        blocks = [new_blocks(sizes, born_us + TICK_US, freed_us, *kind)]
        if sharding.gathered_ratio != sharding.kept_ratio:
            blocks.append(new_blocks(sizes / sharding.ranks, born_us, born_us + 2 * TICK_US, *kind))
        if sharding.on_gloo:  # It works on a copy of each message.
            blocks.append(new_blocks(sizes, born_us + TICK_US, born_us + 2 * TICK_US, *kind))
        return blocks

    def reducing(self, cleared_us: float | None) -> list[StepBlocks]:
        """A unit joins its gradients into one message, which is kept until the next unit's is made.

        Its shard of them is kept until ``cleared_us``, or else added to an earlier pass's.
        """
        sharding, ended_us, sizes = self._sharding, self.ended_us, self._trained
        next_us = np.append(ended_us[1:] + TICK_US, ended_us[-1] + 8 * TICK_US)
        blocks = [new_blocks(sizes, ended_us + 2 * TICK_US, next_us, Category.COMMUNICATION)]
        if not sharding.on_gpu:
            # Only the GPU has a kernel that joins gradients without first making padded copies of them.
            uneven = np.append(*self._units.uneven_bytes(sharding.ranks))
            blocks.append(new_blocks(uneven, ended_us + 2 * TICK_US, ended_us + 2.5 * TICK_US, Category.COMMUNICATION))
        if sharding.on_gloo:
            blocks.append(new_blocks(sizes, ended_us + 5 * TICK_US, ended_us + 6 * TICK_US, Category.COMMUNICATION))
        shards, kept_us = sizes / sharding.ranks, cleared_us or ended_us + 7 * TICK_US
        if sharding.gathered_ratio != sharding.kept_ratio:
            reduced_us = ended_us + 4 * TICK_US, ended_us + 6 * TICK_US
            blocks.append(new_blocks(shards, *reduced_us, Category.COMMUNICATION, REDUCING_STREAM))
        shards = shards * sharding.kept_ratio / sharding.gathered_ratio
        return [*blocks, new_blocks(shards, ended_us + 4.5 * TICK_US, kept_us, Category.GRADIENTS, REDUCING_STREAM)]
