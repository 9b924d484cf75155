"""A step's blocks in another precision.

A trace gives each operator's input types, but not which block an input is. So the forward pass is followed with the
youngest live block of an input's size as its source. The run's own implicit casts are taken out, each operator's
type is worked out anew by autocast's rules, and the casts that those rules need are put in.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from ddp_buckets_plugin.model.operators import Family, Signature
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES, Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX
from ddp_buckets_plugin.rank.memory.blocks import Category
from ddp_buckets_plugin.whatif.memory.step import BLOCK, TICK_US, OptimizerStep

HALF, SINGLE = 2, 4
_AUTOCAST_WIDTHS: dict[Family, int] = {"product": HALF, "attention": HALF, "precise": SINGLE, "softmax": SINGLE}
#: A cast to a type that a tensor has already is one to float32 if one of these follows, and else to the weights' type.
_NEED_SINGLE: tuple[Family, ...] = ("precise", "softmax", "cross_entropy")
#: A split makes at most so many parts of one block that are told apart, as of queries, keys and values.
_MOST_PARTS = 4


class Precision(Struct, frozen=True):
    autocast: bool
    #: The bytes of each value of the weights, where FSDP hands them to the model in another type than the run's.
    weight_width: int | None = None


class _Block(Struct, eq=False, gc=False):
    """The fields of ``BLOCK``, and the bytes of each value as it was and as it will be."""

    size: float
    born: float
    freed: float
    category: int
    stream: int
    batch_power: int
    length_power: int
    least: float
    most: float
    call: int
    cast: int
    copied: float
    old_width: int = 0
    width: int = 0
    #: When it was freed, for a block that only its casts need to outlive the forward pass.
    saved_until: float | None = None
    #: The block that stands for it, once it is dropped.
    stand_in: "_Block | None" = None


class _Input(Struct, frozen=True, gc=False):
    tensor: Tensor
    source: _Block | None
    width: int


def uses_autocast(step: OptimizerStep) -> bool:
    """Whether a matrix product or a convolution cast its own input."""
    assert step.operators
    operators, casts = step.operators, step.blocks[step.blocks["cast"] != NO_INDEX]
    signatures = np.unique(operators.calls.signature[casts["call"]]).tolist()
    return any(operators.signatures[signature].family == "product" for signature in signatures)


def mixes_in_buffers(step: OptimizerStep, trained: Iterable[Tensor], buffer_bytes: int) -> bool:
    """Whether a float32 table that could be a buffer, as of positions, is added to the data or multiplied with it.

    FSDP2 does not cast buffers, so without autocast the next product would get two types.
    """
    assert step.operators
    shapes = {tensor.shape for tensor in trained}
    # BEiT joins its biases with a buffer of zeros. A trace gives no types for a list of tensors.
    joined = (one.inputs[0].shape for one in step.operators.signatures if one.name == "aten::cat" and one.inputs)
    if any(len(shape) == 1 and shape in shapes and SINGLE * shape[0] <= buffer_bytes for shape in joined):
        return True
    return any(
        one.dtype == "float32" and one.shape not in shapes and SINGLE * one.elements <= buffer_bytes
        for one in filter(None, map(_table_of, step.operators.signatures))
    )


def _table_of(signature: Signature) -> Tensor | None:
    """Return what a sum or an elementwise product repeats over its data, if that has rows as positions do."""
    if signature.name not in ("aten::add", "aten::mul") or len({one.shape for one in signature.inputs}) < 2:
        return None
    table = min(signature.inputs, key=lambda one: one.elements)
    return table if len(table.shape) > 1 and table.shape[-1] > 1 else None


def with_precision(step: OptimizerStep, old: Precision, new: Precision, trained: Iterable[Tensor]) -> OptimizerStep:
    """The step has no checkpointing."""
    recasting = _Recasting(step, old, new, {tensor.shape for tensor in trained})
    for one in step.passes:
        recasting.follow_forward(step.calls_between(one.start_us, one.backward_us))
        recasting.follow_backward(step.calls_between(one.backward_us, one.end_us))
    rows = [astuple(block)[: len(BLOCK.names or ())] for block in recasting.blocks if block.size]
    return replace(step, blocks=np.array(rows, BLOCK))


def _width(tensor: Tensor) -> int:
    return ELEMENT_BYTES[tensor.dtype or ""]


def _result_width(family: Family, widths: list[int], autocast: bool) -> int:
    if autocast and family in _AUTOCAST_WIDTHS:
        return _AUTOCAST_WIDTHS[family]
    return widths[0] if family in ("batch_norm", "cast", "cross_entropy") else max(widths)


class _Recasting:
    def __init__(self, step: OptimizerStep, old: Precision, new: Precision, trained: set[tuple[int, ...]]) -> None:
        assert step.operators
        self._operators, self._old, self._new, self._trained = step.operators, old, new, trained
        #: A model that runs on 16-bit weights without autocast keeps its data and its tables in that type.
        self._casts_by_itself = new.weight_width == HALF and not new.autocast
        self._floats = [
            [one for one in signature.inputs if one.is_float and one.shape] for signature in step.operators.signatures
        ]
        self.blocks = [_Block(*row) for row in step.blocks.tolist()]
        self._made = {call: [self.blocks[at] for at in own] for call, own in step.blocks_by_call().items()}
        #: The forward pass's results by their old size and width, the youngest last.
        self._results: defaultdict[tuple[float, int], list[_Block]] = defaultdict(list)
        self._youngest: _Block | None = None
        #: The data of the latest matrix product, until something else makes a block of its size.
        self._shared: _Input | None = None
        #: For each forward call, its inputs and the width in which it computes.
        self._followed: dict[int, tuple[list[_Input], int]] = {}

    def _signature(self, call: int) -> Signature:
        return self._operators.signatures[self._operators.calls.signature.item(call)]

    def _floats_of(self, call: int) -> list[Tensor]:
        return self._floats[self._operators.calls.signature.item(call)]

    def _next_family(self, call: int) -> Family:
        """That of the next call that is given floating-point values."""
        later = filter(self._floats_of, range(call + 1, len(self._operators.maker)))
        return next((self._signature(one).family for one in later), "other")

    def follow_forward(self, calls: range) -> None:
        for call in calls:
            signature = self._signature(call)
            if not (tensors := self._floats_of(call)):
                if signature.name in ("aten::cat", "aten::stack"):
                    self._join(call)
                continue
            if signature.family == "split":
                self._split()
                continue
            inputs = self._inputs(call, signature, tensors)
            if signature.family == "cast":
                self._explicit_cast(call, inputs[0])
            else:
                self._compute(call, signature, inputs)

    def _join(self, call: int) -> None:
        """A trace gives no types for a list of tensors, so they are taken to be like the latest result."""
        if (part := self._youngest) and part.width:
            for block in self._made.get(call, []):
                self._resize(block, part.old_width, self._new.weight_width or part.width)
                self._publish(block)

    def _split(self) -> None:
        if (whole := self._youngest) and whole.width:
            for parts in range(2, _MOST_PARTS + 1):
                self._results[whole.size / whole.width * whole.old_width / parts, whole.old_width] += [whole] * parts

    def _inputs(self, call: int, signature: Signature, tensors: list[Tensor]) -> list[_Input]:
        now_us, inputs, taken = self._operators.calls.start_us[call], [], Counter[Tensor]()
        is_layer = (signature.family == "product" and len(tensors[-1].shape) < 3) or "conv" in signature.name
        table = _table_of(signature)
        for at, tensor in enumerate(tensors):
            is_weight = (tensor == table and self._casts_by_itself) or tensor.shape in self._trained
            is_weight |= is_layer and len(tensors) > 1 and self._is_weight(signature, at)
            source = None if is_weight else self._source(tensor, taken[tensor], now_us, signature.family)
            taken[tensor] += 1
            if source and source.saved_until:
                source.freed = max(source.freed, self._operators.calls.end_us[call])
            is_buffer = tensor == table and not is_weight  # FSDP casts none.
            new_width = None if is_buffer else self._new.weight_width
            width = source.width if source else new_width or _width(tensor)
            inputs.append(_Input(tensor, source, width))
        return inputs

    @staticmethod
    def _is_weight(signature: Signature, position: int) -> bool:
        return position != (signature.name == "aten::addmm")

    def _source(self, tensor: Tensor, earlier: int, now_us: float, family: Family) -> _Block | None:
        """``earlier`` inputs of the same call had this size too."""
        if family == "product" and self._shared and self._shared.tensor == tensor and not earlier:
            return self._shared.source  # Queries, keys and values are made from one tensor.
        results = self._results[tensor.size_bytes or 0, _width(tensor)]
        alive: list[_Block] = []
        # A residual stream is older than the branch that joins it, and no narrower.
        wanted = _MOST_PARTS * 2 if earlier and family == "add" else earlier + 1
        while results and len(alive) < wanted:
            block = results.pop()
            kept = block.stand_in or block
            if (kept.saved_until or kept.freed) > now_us:
                alive.append(block)
        results += reversed(alive)
        found = [block.stand_in or block for block in alive[earlier:] or alive[-1:]]
        # A copy that a norm made to compute in is no residual stream.
        streams = [block for block in found if self._signature(block.call).family != "cast"]
        return max(streams if wanted > earlier + 1 and streams else found, key=lambda block: block.width, default=None)

    def _compute(self, call: int, signature: Signature, inputs: list[_Input]) -> None:
        family, made = signature.family, self._made.get(call, [])
        old_width = _result_width(family, [_width(one.tensor) for one in inputs], self._old.autocast)
        width = _result_width(family, [one.width for one in inputs], self._new.autocast)
        if family == "product" and self._new.weight_width and not all(one.source for one in inputs):
            width = self._new.weight_width  # A model that runs with such weights casts its data for them.
        joins_half = family == "add" and any(one.width == HALF and one.source for one in inputs)
        if self._casts_by_itself and (family == "attention" or joins_half or self._next_family(call) == "product"):
            width = HALF
        if family == "softmax" and self._next_family(call) == "cast":
            old_width = width = SINGLE  # It was told its type, and the result is cast back.
        self._followed[call] = inputs, width
        for block in made:
            if block.cast != NO_INDEX:
                self._drop_cast(block, inputs if family != "cross_entropy" else [])
            elif _holds_values(block, family, made):
                self._resize(block, old_width, width)
                self._publish(block)
        if family == "product":
            self._shared = next((one for one in inputs if one.source), None)
        if self._new.autocast and family in _AUTOCAST_WIDTHS:
            is_trained = any(one.tensor.shape in self._trained for one in inputs) or all(one.source for one in inputs)
            for one in inputs:
                if one.width != width:
                    self._add_cast(call, one, width, is_trained or family != "product")
        elif self._new.autocast and family == "cross_entropy" and width == HALF and inputs[0].source:
            self._widen_loss(call, inputs[0].source)

    def _resize(self, block: _Block, old_width: int, width: int) -> None:
        block.size, block.old_width, block.width = block.size / old_width * width, old_width, width

    def _publish(self, block: _Block) -> None:
        old_bytes = block.size / block.width * block.old_width
        self._results[old_bytes, block.old_width].append(block)
        self._youngest = block
        if self._shared and self._shared.tensor.size_bytes == old_bytes:
            self._shared = None

    def _drop_cast(self, cast: _Block, inputs: list[_Input]) -> None:
        """Its source is then saved in its place."""
        made = self._operators.signatures[cast.cast].inputs[0]
        if self._new.weight_width and cast.batch_power and inputs and not any(one.source for one in inputs):
            return  # FSDP casts the model's input in the same way.
        # A weight may have as many values as the data, so an input of the cast's own shape comes first.
        for one in [one for one in inputs if one.tensor.shape == made.shape] or inputs:
            if (source := one.source) and one.tensor.elements == made.elements:
                # Of two blocks that it could have been given, take the one that nothing saves yet.
                if self._signature(cast.call).family == "precise" and source.category == Category.ACTIVATIONS:
                    source = self._source(one.tensor, 1, cast.born, "precise") or source
                source.freed = max(source.freed, cast.freed)
        cast.size = 0

    def _add(self, like: _Block | None, size: float, born: float, freed: float, call: int) -> _Block:
        powers = (like.batch_power, like.length_power) if like else (0, 0)
        block = _Block(size, born, freed, Category.ACTIVATIONS, 0, *powers, 0, np.inf, call, NO_INDEX, np.nan)
        self.blocks.append(block)
        return block

    def _add_cast(self, call: int, one: _Input, width: int, saves_data: bool) -> None:
        """The cast is saved in the place of its source."""
        operators, source = self._operators, one.source
        start_us, end_us = operators.calls.start_us[call], operators.calls.end_us[call]
        backward_us, done_us = operators.backward_start_us[call], operators.backward_end_us[call]
        saved_until = (source.saved_until or source.freed) if source else np.inf
        is_saved = saved_until >= backward_us and (saves_data or not source)
        cast = self._add(source, one.tensor.elements * width, start_us, done_us if is_saved else end_us, call)
        cast.cast = operators.calls.signature[call]
        if source and backward_us <= saved_until <= done_us:
            source.saved_until, source.freed = saved_until, end_us

    def _widen_loss(self, call: int, logits: _Block) -> None:
        """The logarithms are saved in 32 bits too, and their gradient is made in 32 bits and cast back."""
        size, backward_us = logits.size / logits.width * SINGLE, self._operators.backward_start_us[call]
        if not np.isnan(backward_us):
            self._add(logits, size, self._operators.calls.end_us[call] - TICK_US, backward_us + TICK_US, call)
            self._add(logits, size, backward_us, backward_us + 2 * TICK_US, NO_INDEX)

    def _explicit_cast(self, call: int, given: _Input) -> None:
        cast, source = next((one for one in self._made.get(call, []) if one.cast != NO_INDEX), None), given.source
        old_width = _width(self._operators.signatures[cast.cast].inputs[0] if cast else given.tensor)
        weight_width = self._new.weight_width or (HALF if self._new.autocast else SINGLE)
        if cast:
            # A cast down is to the type in which the model computes, and without autocast that is the weights'.
            width = weight_width if old_width == HALF and self._old.autocast else old_width
        elif old_width == SINGLE and self._next_family(call) in _NEED_SINGLE:
            width = SINGLE
        else:
            width = min(given.width, self._new.weight_width or SINGLE)
        if self._casts_by_itself and self._next_family(call) == "product":
            width = HALF
        self._followed[call] = [given], given.width
        if source is None or (cast is None and width == source.width):
            return
        if cast is None:
            end_us = self._operators.calls.end_us[call]
            cast = self._add(source, given.tensor.size_bytes or 0, end_us - TICK_US, source.freed, call)
            # It is saved in the place of its source, but a softmax needs its own result.
            if source.category == Category.ACTIVATIONS and self._signature(source.call).family != "softmax":
                source.freed = end_us
        self._resize(cast, old_width, width)
        self._publish(cast)
        if width == source.width:
            source.freed, cast.size, cast.stand_in = max(source.freed, cast.freed), 0, source
            self._youngest = source

    def follow_backward(self, calls: range) -> None:
        by_maker: defaultdict[int, list[_Block]] = defaultdict(list)
        for call, maker in zip(calls, self._operators.maker[calls.start : calls.stop].tolist(), strict=True):
            if maker in self._followed and call in self._made and (tensors := self._floats_of(call)):
                for block in self._made[call]:
                    given = tensors if block.cast == NO_INDEX else self._operators.signatures[block.cast].inputs[:1]
                    block.old_width = max(map(_width, given))
                by_maker[maker] += self._made[call]
            elif maker in self._followed and self._old.autocast and not self._new.autocast:
                self._add_tied_sum(call)
        for maker, made in by_maker.items():
            if self._signature(maker).family != "cast":
                made = _without_casts(made)
            self._gradients_of(maker, made)

    def _add_tied_sum(self, call: int) -> None:
        """Without its cast, one gradient of a tied weight is a transposed view, so the other is not added in place."""
        signature, calls = self._signature(call), self._operators.calls
        if signature.name == "aten::add_" and signature.inputs and signature.inputs[0].shape in self._trained:
            size = signature.inputs[0].elements * (self._new.weight_width or SINGLE)
            self._add(None, size, calls.start_us[call], calls.end_us[call], NO_INDEX)

    def _gradients_of(self, maker: int, made: list[_Block]) -> None:
        """They are computed in the call's type, and those of inputs of another type are then cast to that."""
        (inputs, width), done_us = self._followed[maker], self._operators.backward_end_us[maker]
        unmatched = list(inputs)
        for block in made:
            elements = block.size / block.old_width
            given = next((one for one in unmatched if one.tensor.elements == elements), None)
            if block.most < np.inf:
                continue  # Partial sums are in 32 bits whatever is summed.
            self._resize(block, block.old_width, width)
            if given is None or block.freed <= done_us:
                continue
            unmatched.remove(given)
            if given.width != width:
                self.blocks.append(replace(block, freed=done_us, category=Category.TEMPORARIES, copied=np.nan))
                block.size, block.born = elements * given.width, done_us - TICK_US


def _holds_values(block: _Block, family: Family, made: list[_Block]) -> bool:
    """Dropout's mask is the smaller of its blocks, and pooling's indices are the larger."""
    sizes = [each.size / each.width * each.old_width if each.width else each.size for each in made]
    return not (family == "dropout" and block.size < max(sizes)) and not (
        family == "max_pool" and block.size > min(sizes)
    )


def _without_casts(made: list[_Block]) -> list[_Block]:
    """Let each gradient that was cast live on in the place of its cast."""
    kept: list[_Block] = []
    for block in made:
        if block.cast == NO_INDEX:
            kept.append(block)
            continue
        elements = block.size / block.old_width
        sources = (one for one in kept if one.size / one.old_width == elements and one.freed > block.born)
        if source := min(sources, key=lambda one: one.freed, default=None):
            source.freed, source.category, source.copied = block.freed, block.category, block.copied
            source.batch_power, source.length_power = block.batch_power, block.length_power
        block.size = 0
    return kept
