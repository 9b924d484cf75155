"""One optimizer step as blocks with sizes and lifetimes. A setting changes them, and the allocator replays them."""

from bisect import bisect_left
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from ddp_buckets_plugin.model.limits import LEAST_GROWTH_BYTES
from ddp_buckets_plugin.model.operators import Operators
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Times
from ddp_buckets_plugin.rank.memory.blocks import ROUNDING_BYTES, Category

BLOCK = np.dtype(
    [
        ("size", np.float64),
        # On the trace's clock. A block may be freed in the next step.
        ("born", np.float64),
        ("freed", np.float64),
        ("category", np.int8),
        ("stream", np.int8),
        # The powers of the batch and of the sequence's length that its size follows.
        ("batch_power", np.int8),
        ("length_power", np.int8),
        # For a reduction's partial sums, the size below which it needs none, and that at which they stop growing.
        ("least", np.float64),
        ("most", np.float64),
        # Into ``Operators.calls``: what made it. For a copy in another type, the signature of that copy.
        ("call", np.int32),
        ("cast", np.int32),
        # For a gradient, when its hook had copied it into a bucket.
        ("copied", np.float64),
    ],
    align=True,
)
#: An array of ``BLOCK``.
StepBlocks = NDArray[Any]
#: Sets the order of events that are added at one moment.
TICK_US = 1e-4
#: FSDP gathers and reduces on streams of its own, each of which has its own pools.
GATHERING_STREAM, REDUCING_STREAM = 1, 2
#: The allocator's rounding makes equal passes differ by less than this factor.
_ALIKE = 1.005


class Pass(Struct, frozen=True, kw_only=True):
    """A forward pass, with whatever came after the backward pass before it, and its own backward pass."""

    start_us: float
    backward_us: float
    end_us: float
    #: When each gradient was ready.
    hooks_us: Times


class State(Struct, frozen=True, kw_only=True):
    """What lasts from step to step. Each array has the size of each tensor, in the order of their making."""

    parameters: Amounts
    #: The weights of layers that are not trained, where no record lists them among the parameters.
    frozen: Amounts
    buckets: Amounts
    optimizer: Amounts
    #: Those that ``zero_grad`` keeps.
    gradients: Amounts
    #: Tensors that follow the batch, each of cuBLAS's two workspaces, and those of which nothing is known.
    input_bytes: float
    workspace_bytes: float
    other_bytes: float
    #: The size of each parameter before it was sharded. Empty if it was never on the GPU whole.
    unsharded: Amounts
    #: Whether DDP begins with one bucket for everything, and replaces it in the second step.
    rebuilds: bool


class OptimizerStep(Struct, frozen=True, kw_only=True):
    start_us: float
    end_us: float
    blocks: StepBlocks
    state: State
    passes: tuple[Pass, ...]
    #: When the optimizer begins and ends, and when the gradients are cleared.
    update_us: tuple[float, float]
    cleared_us: float
    #: Whether the loss is computed from what the model returns, and not by the model itself.
    has_outer_loss: bool = False
    #: Those of the whole trace.
    operators: Operators | None

    @property
    def period_us(self) -> float:
        return self.end_us - self.start_us

    def calls_between(self, start_us: float, end_us: float) -> range:
        assert self.operators
        return range(*self.operators.calls.start_us.searchsorted([start_us, end_us]).tolist())

    def blocks_by_call(self) -> dict[int, list[int]]:
        """Each list is in the order of birth."""
        found: dict[int, list[int]] = {}
        order = np.argsort(self.blocks["born"], kind="stable")
        for block, call in zip(order.tolist(), self.blocks["call"][order].tolist(), strict=True):
            found.setdefault(call, []).append(block)
        return found


def new_blocks(size: ArrayLike, born: ArrayLike, freed: ArrayLike, category: Category, stream: int = 0) -> StepBlocks:
    """They keep their size whatever the batch. None is freed before it is born, even in a unit that takes no time."""
    blocks = np.zeros(np.broadcast(np.atleast_1d(size), born, freed).size, BLOCK)
    blocks["size"], blocks["born"], blocks["freed"] = size, born, np.maximum(freed, born)
    blocks["category"], blocks["stream"], blocks["copied"] = category, stream, np.nan
    blocks["call"], blocks["cast"], blocks["most"] = NO_INDEX, NO_INDEX, np.inf
    return blocks


def joined(*parts: StepBlocks) -> StepBlocks:
    # As bytes, since numpy would copy them field by field.
    return np.concatenate([np.ascontiguousarray(part, BLOCK).view(np.uint8) for part in parts]).view(BLOCK)


def by_birth(blocks: StepBlocks) -> StepBlocks:
    # `take` and `compress` copy whole rows. An index goes field by field, which is twenty times as slow.
    return blocks.take(np.argsort(blocks["born"], kind="stable"))


def born_between(blocks: StepBlocks, start_us: float, end_us: float) -> NDArray[np.bool_]:
    return np.asarray((start_us <= blocks["born"]) & (blocks["born"] < end_us))


def are_kept_gradients(step: OptimizerStep) -> NDArray[np.bool_]:
    """Say which blocks are gradients that wait for the optimizer."""
    return np.asarray((step.blocks["category"] == Category.GRADIENTS) & (step.blocks["freed"] > step.update_us[0]))


def with_views(step: OptimizerStep, keeps_gradients: bool) -> OptimizerStep:
    """A gradient then lives only until its hook. Under ``no_sync`` that takes gradients that ``zero_grad`` keeps."""
    blocks, first = step.blocks.copy(), step.passes[0]
    sent_us = _next_hooks_us(blocks, first) if keeps_gradients or len(step.passes) == 1 else step.passes[-1].end_us
    blocks["freed"] = np.where(are_kept_gradients(step) & (blocks["born"] < first.end_us), sent_us, blocks["freed"])
    return replace(step, blocks=blocks, state=replace(step.state, gradients=np.empty(0)))


def _next_hooks_us(gradients: StepBlocks, one: Pass) -> Times:
    """Return when each has been handed over."""
    hooks_us = np.append(one.hooks_us, np.inf)[one.hooks_us.searchsorted(gradients["born"])]
    return np.where(np.isnan(gradients["copied"]), np.minimum(hooks_us, one.end_us), gradients["copied"])


def with_own_gradients(step: OptimizerStep) -> OptimizerStep:
    """Undo bucket views and ``zero_grad(set_to_none=False)``: the first pass's gradients stay until cleared."""
    blocks, first = step.blocks.copy(), step.passes[0]
    blocks["freed"][(blocks["category"] == Category.GRADIENTS) & (blocks["born"] < first.end_us)] = step.cleared_us
    return replace(step, blocks=blocks, state=replace(step.state, gradients=np.empty(0)))


def with_one_pass(step: OptimizerStep) -> OptimizerStep:
    first, last = step.passes[0], step.passes[-1]
    return replace(step, blocks=_without_span(step.blocks, first.end_us, last.end_us)[0], passes=(first,))


def without_middle_passes(step: OptimizerStep) -> OptimizerStep:
    """Passes that only repeat the last one need no more memory, and would make every replay longer."""
    first, *middle, last = step.passes
    edges_us = np.array([first.start_us, *(one.end_us for one in step.passes)])
    sizes = np.bincount(edges_us.searchsorted(step.blocks["born"], "right"), step.blocks["size"], len(edges_us))
    sizes = sizes[1 : len(edges_us)]
    blocks, piled_bytes = _without_span(step.blocks, first.end_us, last.start_us)
    is_alike = all(len(one.hooks_us) == len(last.hooks_us) for one in middle) and max(sizes[1:]) <= _ALIKE * sizes[-1]
    return replace(step, blocks=blocks, passes=(first, last)) if is_alike and piled_bytes < LEAST_GROWTH_BYTES else step


def _without_span(blocks: StepBlocks, start_us: float, end_us: float) -> tuple[StepBlocks, float]:
    """Drop what is born in it. A block that it replaced, such as the model's output, now stays as its successor did.

    Also return the bytes of the blocks that it left behind beyond those.
    """
    is_dropped = born_between(blocks, start_us, end_us)
    left = sorted(blocks[is_dropped & (blocks["freed"] >= end_us)][["size", "born", "freed"]].tolist())
    blocks = by_birth(blocks.compress(~is_dropped))
    is_replaced = (blocks["born"] < start_us) & (start_us <= blocks["freed"]) & (blocks["freed"] < end_us)
    for block in np.flatnonzero(is_replaced).tolist():
        size = blocks["size"][block]
        slack = ROUNDING_BYTES * (size > ROUNDING_BYTES)
        if (at := bisect_left(left, (size - slack,))) < len(left) and left[at][0] <= size + slack:
            blocks["freed"][block] = left.pop(at)[2]
    return blocks, sum(size for size, _, _ in left)


def with_second_pass(step: OptimizerStep) -> OptimizerStep:
    """Put a copy of the only pass after it. Further passes would need no more memory than the second."""
    [only], blocks = step.passes, step.blocks
    is_made = born_between(blocks, only.start_us, only.end_us)
    shift_us, copies = only.end_us - only.start_us, blocks[is_made]
    # Its gradients are added to the first pass's, each at the next hook.
    is_gradient = are_kept_gradients(step)
    copies["freed"] = np.where(is_gradient[is_made], _next_hooks_us(copies, only), copies["freed"])
    for time_us in ("born", "freed", "copied"):
        copies[time_us] += shift_us
    blocks = blocks.copy()
    is_later = blocks["born"] >= only.end_us
    # What the pass leaves for the next one to replace now goes in the second.
    is_replaced = is_made & ~is_gradient & (blocks["freed"] > step.end_us)
    blocks["born"] += shift_us * is_later
    blocks["freed"] += shift_us * (is_later | is_gradient | is_replaced) - step.period_us * is_replaced
    second = Pass(
        start_us=only.end_us,
        backward_us=only.backward_us + shift_us,
        end_us=only.end_us + shift_us,
        hooks_us=only.hooks_us + shift_us,
    )
    return replace(
        step,
        blocks=joined(blocks, copies),
        passes=(only, second),
        end_us=step.end_us + shift_us,
        update_us=(step.update_us[0] + shift_us, step.update_us[1] + shift_us),
        cleared_us=step.cleared_us + shift_us,
    )
