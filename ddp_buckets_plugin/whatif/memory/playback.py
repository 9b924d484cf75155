"""A job's first steps played through the allocator.

Where the lasting tensors come to lie decides what fits. The optimizer's state and DDP's buckets are made after the
first pass, in the segments that it left free, and no such segment can be given back. So the job is played from its
start, until a step repeats the one before.
"""

import math
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.columns import take
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Flags, Numbers
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.memory.blocks import SMALLEST_BLOCK_BYTES, Category
from ddp_buckets_plugin.schema.memory import PeakPhase
from ddp_buckets_plugin.whatif.memory.allocator import (
    LARGEST_SMALL_BYTES,
    AllocatorOptions,
    Block,
    CachingAllocator,
    packed_bytes,
)
from ddp_buckets_plugin.whatif.memory.makers import staged_bytes
from ddp_buckets_plugin.whatif.memory.step import TICK_US, OptimizerStep, StepBlocks, joined, new_blocks

#: The buckets are rebuilt in the second step, and the third is the first to follow a steady one.
STEADY_STEP = 3
_STEPS = STEADY_STEP + 1
#: For each rival of a playback: ``lingering``, the size of a tensor that shifts the others, and ``keeps_workspaces``.
_RIVALS = ((0.0, 0, True), (0.25, 4 * MIB, False), (0.5, 8 * MIB, True), (2.0, 0, False))
#: The key of a block that is freed before anything else happens, and so has no event for that.
_BRIEF = -1
#: A key for the block, its size or 0 for a free, its stream, and the bytes of the blocks that are not played.
_Event = tuple[int, int, int, int]
#: So little of what lasts is small tensors and the rounding of others, rather than a block.
_MOST_ODDMENT_BYTES = 20 * MIB
#: DDP's constructor broadcasts the parameters in flat copies of this size, two at a time.
_BROADCAST_BYTES = 250 * MIB


class Scaling(Struct, frozen=True):
    """The batch and the sequence's length, as multiples of the run's."""

    batch: float = 1.0
    length: float = 1.0


class Peak(Struct, frozen=True):
    size_bytes: int
    #: None for the warm-up and capture of CUDA graphs.
    phase: PeakPhase | None
    #: How many of the step's large blocks are alive then. A GPU's allocator may have rounded each of them up.
    large_blocks: int = 0


class Reservation(Struct, frozen=True):
    """What the allocator took from the driver, in a job that ran to its end."""

    size_bytes: int
    #: Whether it still gives its cache back in a steady step, which stalls the GPU each time.
    keeps_retrying: bool
    has_retried: bool = False


class Playback:
    def __init__(self, step: OptimizerStep) -> None:
        self.step, self._count = step, len(step.blocks)
        # One steady step's events, in which what is freed in the next step stands for that of the step before.
        self._wraps = step.blocks["freed"] >= step.end_us
        time_us = np.append(step.blocks["born"], step.blocks["freed"] - step.period_us * self._wraps)
        order = np.argsort(time_us, kind="stable")
        self._time_us, self._block = time_us[order], order % self._count
        self._sign = np.where(order < self._count, 1.0, -1.0)
        self._lasting = _lasting_blocks(step)
        self._add_lasting_blocks(1.0, 0, False)

    def _add_lasting_blocks(self, lingering: float, filler_bytes: int, keeps_workspaces: bool) -> "Playback":
        """NCCL's watchdog holds DDP's first bucket until it next looks, up to 100 ms after the rebuild. It goes with
        the next collective, usually as the second step's last pass ends. ``lingering`` is a multiple of that time.

        A convolution's workspace may follow the batch or keep its size, depending on the algorithm that cuDNN picks.
        """
        filler = new_blocks([filler_bytes] * bool(filler_bytes), -math.inf, math.inf, Category.BEFORE_WINDOW)
        once = joined(filler, self._lasting, *_buckets(self.step, lingering))
        self._blocks = blocks = joined(self.step.blocks, once)
        self._at_start = np.append(self._wraps, np.isinf(once["freed"]))
        self._powers = blocks["batch_power"] * 3 + blocks["length_power"]
        if keeps_workspaces and (operators := self.step.operators):
            convolves = np.array([*("conv" in one.name for one in operators.signatures), False])
            is_brief = blocks["freed"] <= take(operators.calls.end_us, blocks["call"], -np.inf)
            is_own = convolves[take(operators.calls.signature, blocks["call"], NO_INDEX)] & (blocks["cast"] == NO_INDEX)
            self._powers[is_own & is_brief] = 0
        self._sizes, self._least, self._most = (blocks[field].copy() for field in ("size", "least", "most"))
        return self

    @cached_property
    def rivals(self) -> list["Playback"]:
        """The same job, as it may differ in what no trace shows: when the watchdog looks, and where other tensors lie.

        Those decide whether a lasting block finds a gap among them, or pins a large segment.
        """
        return [copy(self)._add_lasting_blocks(*rival) for rival in _RIVALS]

    def peak(self, scaling: Scaling) -> Peak:
        levels = self._levels(sizes := self._sized(scaling))
        at = int(levels.argmax())
        is_large = sizes[: self._count] > LARGEST_SMALL_BYTES
        count = (
            self._sign[: at + 1] @ is_large[self._block[: at + 1]] + (is_large & self._at_start[: self._count]).sum()
        )
        return Peak(round(levels[at]), self._phase_at(float(self._time_us[at])), int(count))

    def reserve(
        self, scaling: Scaling, limit_bytes: float, options: AllocatorOptions, most_blocks: int
    ) -> Reservation | None:
        """Return None if the job runs out of memory. Beyond the largest ``most_blocks``, blocks count as packed."""
        sizes = np.ceil(np.maximum(self._sized(scaling), 1) / SMALLEST_BLOCK_BYTES) * SMALLEST_BLOCK_BYTES
        if self._levels(sizes).max() > limit_bytes:
            return None
        least_bytes, steps = self._steps(sizes, _are_played(sizes, most_blocks))
        if least_bytes > limit_bytes:
            return None
        allocator, held = CachingAllocator(limit_bytes, options), dict[int, Block]()
        most_bytes = retries = 0
        for events in steps:
            before_bytes, retries = allocator.reserved_bytes, allocator.retries
            for key, size_bytes, stream, rest_bytes in events:
                if not size_bytes:
                    allocator.free(held.pop(key))
                    continue
                is_within = allocator.reserved_bytes + rest_bytes <= most_bytes
                if key == _BRIEF and is_within and allocator.has_piece(size_bytes, stream):
                    continue  # It leaves the cache as it found it.
                allocator.limit_bytes = limit_bytes - rest_bytes
                if (block := allocator.allocate(size_bytes, stream)) is None:
                    return None
                held[key] = block
                if allocator.reserved_bytes + rest_bytes > most_bytes:
                    if not allocator.shrink():
                        return None
                    most_bytes = max(most_bytes, allocator.reserved_bytes + rest_bytes)
                if key == _BRIEF:
                    allocator.free(block)
            if before_bytes == allocator.reserved_bytes and retries == allocator.retries:
                break
        return Reservation(most_bytes, allocator.retries > retries, allocator.retries > 0)

    def _sized(self, scaling: Scaling) -> Amounts:
        factors = np.outer(*(factor ** np.arange(3) for factor in (scaling.batch, scaling.length))).ravel()
        sizes = self._sizes * factors[self._powers]
        return np.asarray(staged_bytes(sizes, self._most) * (sizes >= self._least))

    def _levels(self, sizes: Amounts) -> Amounts:
        return np.asarray(sizes[self._at_start].sum() + np.cumsum(sizes.take(self._block) * self._sign))

    def _phase_at(self, time_us: float) -> PeakPhase:
        step = self.step
        if (current := next((one for one in step.passes if time_us <= one.end_us), None)) is not None:
            return "forward" if time_us < current.backward_us else "backward"
        return "optimizer" if step.update_us[0] <= time_us <= step.update_us[1] else "other"

    def _steps(self, sizes: Amounts, is_played: Flags) -> tuple[float, Iterator[Iterable[_Event]]]:
        """Return the least that any allocator would need, and each step's events."""
        step, repeating, once = (
            self.step,
            *np.split(np.flatnonzero(is_played), [np.count_nonzero(is_played[: self._count])]),
        )
        rows = np.concatenate([once, *[repeating] * _STEPS])
        shift_us = np.append(np.zeros(len(once)), np.repeat(np.arange(_STEPS) * step.period_us, len(repeating)))
        time_us = np.append(self._blocks["born"][rows] + shift_us, self._blocks["freed"][rows] + shift_us)
        order = np.argsort(time_us, kind="stable")
        key = order % max(len(rows), 1)
        is_brief = np.diff(key, append=_BRIEF) == 0
        kept = np.flatnonzero(~np.roll(is_brief, 1))
        order, key, is_brief = order[kept], key[kept], is_brief[kept]
        time_us, row = time_us[order], rows[key]
        packed = self._levels(np.where(is_played, 0, packed_bytes(sizes)))
        within_us = np.clip(time_us - step.start_us, 0, _STEPS * step.period_us) % step.period_us
        rest = packed[self._time_us.searchsorted(step.start_us + within_us, "right") - 1]
        is_birth, size = order < len(rows), sizes[row]
        alive = np.cumsum(np.where(is_birth, size, -size) * ~is_brief) + size * is_brief
        columns = np.where(is_brief, _BRIEF, key), size * is_birth, self._blocks["stream"][row], rest
        ends = time_us.searchsorted(step.start_us + step.period_us * np.arange(2, _STEPS + 1))
        steps = (
            zip(*(column[first:end].astype(np.int64).tolist() for column in columns), strict=True)
            for first, end in pairwise([0, *ends])
        )
        return (alive + rest)[is_birth].max(initial=0), steps


def _are_played(sizes: Amounts, most_blocks: int) -> Flags:
    is_played = sizes > LARGEST_SMALL_BYTES
    if np.count_nonzero(is_played) > most_blocks:
        least_bytes = np.partition(sizes, -most_blocks)[-most_blocks]
        is_played = sizes > least_bytes
        is_played[np.flatnonzero(sizes == least_bytes)[: most_blocks - np.count_nonzero(is_played)]] = True
    return is_played


def _lasting_blocks(step: OptimizerStep) -> StepBlocks:
    """The blocks that are made once, apart from DDP's buckets, at their times before the first step or in it."""
    state, first = step.state, step.passes[0]
    setup_us = step.start_us - np.arange(4, 1, -1)
    whole = _in_turn(state.unsharded, setup_us[0], Category.PARAMETERS)
    parameters = _in_turn(state.parameters, setup_us[1], Category.PARAMETERS)
    if len(whole):
        # FSDP makes all of a unit's shards before it lets go of the whole tensors.
        turn = _sharding_turns(state.unsharded)
        turn_us = 0.5 / (turn.max() + 1)
        parameters["born"] += turn * turn_us
        whole["freed"] = setup_us[1] + (turn + 0.5) * turn_us
    inputs = new_blocks(state.input_bytes, setup_us[2], math.inf, Category.INPUTS)
    inputs["batch_power"] = inputs["length_power"] = 1
    # Each is made by its thread's first matrix product.
    workspaces = new_blocks(state.workspace_bytes, _first_products_us(step), math.inf, Category.BEFORE_WINDOW)
    is_model = state.other_bytes >= _MOST_ODDMENT_BYTES
    count = 1 if is_model else math.ceil(state.other_bytes / LARGEST_SMALL_BYTES)
    others = new_blocks([state.other_bytes / max(count, 1)] * count, setup_us[0], math.inf, Category.BEFORE_WINDOW)
    hooks_us = np.resize(first.hooks_us if len(first.hooks_us) else first.end_us, len(state.gradients))
    parts = [whole, parameters, inputs, workspaces, others, _in_turn(state.frozen, setup_us[0], Category.BEFORE_WINDOW)]
    parts.append(new_blocks(state.gradients[::-1], hooks_us, math.inf, Category.GRADIENTS))
    parts.append(_in_turn(state.optimizer, step.update_us[0], Category.OPTIMIZER))
    if len(state.buckets):
        # DDP broadcasts the frozen parameters too, even those that a compiled model hides.
        pieces = math.ceil(state.other_bytes / _MOST_ODDMENT_BYTES) * is_model
        copies = _flat_copies(np.r_[[state.other_bytes / max(pieces, 1)] * pieces, state.frozen, state.parameters])
        turns = np.arange(len(copies)) * TICK_US
        parts.append(
            new_blocks(copies, setup_us[2] + turns, setup_us[2] + turns + 1.5 * TICK_US, Category.COMMUNICATION)
        )
    return joined(*parts)


def _sharding_turns(sizes: Amounts) -> Numbers:
    """The large tensors whose sizes recur are those of the layers. The others are the root's, which is sharded last."""
    _, kind, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    recurs = (counts[kind] > 2) & (sizes > LARGEST_SMALL_BYTES)
    layers = np.gcd.reduce(counts[kind][recurs])
    return np.asarray(np.where(recurs, (recurs.cumsum() - 1) * layers // max(recurs.sum(), 1), layers))


def _buckets(step: OptimizerStep, lingering: float) -> list[StepBlocks]:
    sizes, first, made_us = step.state.buckets, step.passes[0], step.start_us - 1
    if not (len(sizes) and step.state.rebuilds):
        return [_in_turn(sizes, made_us, Category.BUCKETS)]
    # The second step's forward pass begins with the rebuild, after any call of `zero_grad`.
    computed_us = step.blocks["born"][step.blocks["category"] == Category.ACTIVATIONS].min(initial=first.backward_us)
    rebuilt_us = max(step.end_us, min(step.cleared_us, computed_us + step.period_us - 3 * TICK_US)) + TICK_US
    freed_us = rebuilt_us + lingering * (step.passes[-1].end_us + step.period_us - rebuilt_us)
    old = new_blocks(sizes.sum(), made_us, freed_us, Category.BUCKETS)
    return [old, _in_turn(sizes, rebuilt_us, Category.BUCKETS)]


def _in_turn(sizes: Amounts, from_us: float, category: Category) -> StepBlocks:
    return new_blocks(sizes, from_us + np.linspace(0, TICK_US, len(sizes)), math.inf, category)


def _first_products_us(step: OptimizerStep) -> list[float]:
    """Return when the first matrix product of each pass has made its result, or else when the pass begins."""
    first, operators, born_us = step.passes[0], step.operators, step.blocks["born"]
    if operators is None:
        return [first.start_us, first.backward_us]
    # Convolutions are cuDNN's.
    is_product = [one.family == "product" and "conv" not in one.name for one in operators.signatures]
    call = np.array([*is_product, False])[take(operators.calls.signature, step.blocks["call"], NO_INDEX)]
    call = np.where(call, step.blocks["call"], len(operators.maker))
    firsts = (
        call[born_us >= start_us].min(initial=len(operators.maker)) for start_us in (first.start_us, first.backward_us)
    )
    return [min(float(born_us[call == one].max(initial=first.start_us)) + TICK_US, first.end_us) for one in firsts]


def _flat_copies(sizes: Amounts) -> Amounts:
    """A copy is closed by the tensor that fills it. A tensor that is alone needs none."""
    copies, open_bytes, count = [], 0.0, 0
    for at, size in enumerate(sizes.tolist(), 1):
        open_bytes, count = open_bytes + size, count + 1
        if open_bytes >= _BROADCAST_BYTES or at == len(sizes):
            copies += [open_bytes] * (count > 1)
            open_bytes, count = 0.0, 0
    return np.array(copies)
