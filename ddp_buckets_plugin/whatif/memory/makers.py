"""What a block's operator tells of it: the size that was asked for, and how that follows the batch and the length."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np

from ddp_buckets_plugin.model.columns import take
from ddp_buckets_plugin.model.operators import Operators, Signature
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Device, Flags, Numbers
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.memory.blocks import CAST_WIDTHS, ROUNDING_BYTES, SMALLEST_BLOCK_BYTES, Category
from ddp_buckets_plugin.whatif.memory.step import TICK_US, StepBlocks, new_blocks

#: The bytes of a mask's values, and of those in half and single precision.
_WIDTHS = (1, *CAST_WIDTHS)
#: A reduction over many rows stages its partial sums, in about this much for each of the GPU's processors.
_STAGING_BYTES, _MOST_PROCESSORS = MIB, 160
STAGING_BYTES_PER_VALUE, _FEWEST_STAGED_ROWS = 8, 1024
#: Each thread of a reduction sums from 16 to 256 values. Its partial sums grow again once it is at the most.
SUMMING_RANGE = 16


class Makers:
    """Its methods change ``blocks`` in place."""

    def __init__(self, blocks: StepBlocks, operators: Operators, trained: Collection[Tensor]) -> None:
        self._blocks, self._operators = blocks, operators
        blocks["call"] = operators.calls.around(blocks["born"])
        self._signature = take(operators.calls.signature, blocks["call"], NO_INDEX)
        self._weights = {shape for tensor in trained for shape in (tensor.shape, tensor.shape[::-1])}
        self._weight_sizes = list({tensor.elements * width for tensor in trained for width in CAST_WIDTHS})

    def _by_block(self, values: list[int] | list[bool]) -> Numbers:
        """``values`` has one for each signature."""
        return np.asarray(np.array([*values, 0], np.int64)[self._signature])

    def find_requests(self) -> None:
        """A block is up to a megabyte larger than its tensor, which another batch must not multiply."""
        blocks, operators = self._blocks, self._operators
        self._match_twins()
        given = (one for each in operators.signatures for one in _data_and_weights(each)[0])
        known = {one.size_bytes or 0 for one in given if one.shape not in self._weights}
        forward = take(operators.calls.signature, take(operators.maker, blocks["call"], NO_INDEX), NO_INDEX)
        is_weight = np.isin(blocks["category"], (Category.PARAMETERS, Category.GRADIENTS))
        large = np.flatnonzero((blocks["size"] > ROUNDING_BYTES) & (blocks["category"] != Category.COMMUNICATION))

        @cache
        def request(size: float, is_weight: bool, *own: int) -> float:
            related = [each for at in own if at != NO_INDEX for each in _likely_sizes(operators.signatures[at])]
            least = max(size - ROUNDING_BYTES, ROUNDING_BYTES + 1)
            sources = (self._weight_sizes,) if is_weight else ({size} & known, related, known)
            return next(
                (max(fit) for sizes in sources if (fit := [one for one in sizes if least <= one <= size])), size
            )

        columns = (blocks["size"], is_weight, self._signature, forward)
        blocks["size"][large] = list(map(request, *(column[large].tolist() for column in columns)))

    def _match_twins(self) -> None:
        """Equal calls ask for equal blocks, so the smallest of those is the nearest to the request."""
        blocks, rows = self._blocks, np.flatnonzero(self._signature != NO_INDEX)
        rows = rows[np.argsort(blocks["born"][rows], kind="stable")]
        call, sizes = blocks["call"][rows], blocks["size"][rows]
        first, end = call.searchsorted(call), call.searchsorted(call, "right")
        places = np.stack((self._signature[rows], np.arange(len(rows)) - first, end - first))
        kind = np.unique(np.ravel_multi_index(places, places.max(axis=1, initial=0) + 1), return_inverse=True)[1]
        least = np.full(len(rows), np.inf)
        np.minimum.at(least, kind, np.where(sizes > ROUNDING_BYTES, sizes, np.inf))
        blocks["size"][rows] = np.where(sizes - least[kind] <= ROUNDING_BYTES, np.minimum(sizes, least[kind]), sizes)

    def find_casts(self) -> None:
        """A cast fills the block that was made last."""
        blocks, operators, casts = self._blocks, self._operators, self._operators.casts
        order = np.argsort(blocks["born"], kind="stable")
        filled = order[blocks["born"][order].searchsorted(casts.start_us) - 1]
        sizes = [(one.inputs[0].size_bytes or 0) if one.inputs else 0 for one in operators.signatures]
        target_bytes, call = np.array(sizes, np.int64)[casts.signature], blocks["call"][filled]
        is_cast = (call == operators.calls.around(casts.start_us)) & (call != NO_INDEX)
        is_cast &= np.abs(blocks["size"][filled] - target_bytes) <= ROUNDING_BYTES
        blocks["cast"][filled[is_cast]], blocks["size"][filled[is_cast]] = (
            casts.signature[is_cast],
            target_bytes[is_cast],
        )

    def settle_growth(self, sample_rows: Collection[int], in_forward: Flags) -> None:
        """Sizes and shapes alone mix up activations and weights, as when a batch has as many tokens as a layer is wide.

        ``sample_rows`` are the first dimensions that the samples give a tensor.
        """
        blocks, operators = self._blocks, self._operators
        is_open = np.isin(blocks["category"], (Category.ACTIVATIONS, Category.TEMPORARIES))
        is_open &= blocks["size"] > SMALLEST_BLOCK_BYTES
        # Each block of a pass belongs to a call of the forward pass.
        maker, again = (take(each, blocks["call"], NO_INDEX) for each in (operators.maker, operators.recomputation))
        owner = np.where(in_forward | (again != NO_INDEX), blocks["call"], maker)
        signature = take(operators.calls.signature, owner, NO_INDEX)
        has_data, is_layer = np.zeros((2, len(operators.signatures) + 1), bool)
        for at, one in enumerate(operators.signatures):
            data, weights = _data_and_weights(one)
            has_data[at] = any(len(tensor.shape) > 1 and tensor.shape[0] in sample_rows for tensor in data)
            is_layer[at] = bool(weights)
        # Only a layer copies a weight or makes its gradient. For a frozen one, the copy's shape has told already.
        copies_samples = [
            any(
                len(each.shape) > 2 and each.shape[0] in sample_rows and each.shape not in self._weights
                for each in one.inputs
            )
            for one in operators.signatures
        ]
        is_weight_sized = np.isin(blocks["size"], self._weight_sizes) | (blocks["cast"] != NO_INDEX)
        may_be_weight = is_layer[signature] & is_weight_sized & ~np.array([*copies_samples, False])[blocks["cast"]]
        grows = (blocks["batch_power"] > 0) | (is_open & has_data[signature] & ~may_be_weight)
        # A weight's gradient goes right after the call that casts it, or adds it to another.
        user = operators.calls.signature[operators.calls.start_us.searchsorted(blocks["freed"]) - 1]
        elements = np.array([self._weight_elements(one, sample_rows) for one in operators.signatures])[user]
        width = blocks["size"] // np.maximum(elements, 1)
        is_fixed = is_open & is_layer[signature] & (maker != NO_INDEX) & np.isin(width, CAST_WIDTHS)
        is_fixed &= blocks["size"] - width * elements <= ROUNDING_BYTES
        blocks["size"][is_fixed] = (width * elements)[is_fixed]
        is_fixed |= self._by_block([_sums_over(one, sample_rows) for one in operators.signatures]) > 0
        is_fixed |= is_open & (blocks["size"] <= self._most_of_weights_bytes(sample_rows)[signature])
        blocks["length_power"] = grows & ~is_fixed
        shared = np.array([*(_shared_bytes(one, sample_rows) for one in operators.signatures), 0], np.int64)
        shared_bytes = np.maximum(shared[self._signature], shared[blocks["cast"]])
        blocks["batch_power"] = grows & ~is_fixed & (blocks["size"] > shared_bytes)

    def _most_of_weights_bytes(self, sample_rows: Collection[int]) -> Numbers:
        """Return for each signature the largest block that it makes of weights alone, as weight norm does, or 0.

        A shape that any layer takes as its data is no sure sign of a weight.
        """
        signatures = self._operators.signatures
        data = {one.shape for data, weights in map(_data_and_weights, signatures) if weights for one in data}
        sure = {shape for shape in self._weights - data if shape and shape[0] not in sample_rows}
        given = ({one.shape for one in each.inputs if one.shape} for each in signatures)
        counts = [max(map(math.prod, shapes), default=0) if shapes <= sure else 0 for shapes in given]
        return np.array([*counts, 0], np.int64) * _WIDTHS[-1]

    def _weight_elements(self, signature: Signature, sample_rows: Collection[int]) -> int:
        """Return those of the weight that is all that a cast or an addition works on, or 0."""
        given = [tensor for tensor in signature.inputs if tensor.shape]
        may_be_data = signature.family != "cast" and any(tensor.shape[0] in sample_rows for tensor in given)
        is_sure = all(tensor.shape in self._weights for tensor in given) and not may_be_data
        return given[0].elements if given and is_sure and signature.family in ("cast", "add") else 0

    def find_staging(self, device: Device | None) -> StepBlocks:
        """Return the partial sums that the run's batch was too small to need."""
        blocks = self._blocks
        is_sum = self._by_block([one.name == "aten::sum" for one in self._operators.signatures]) > 0
        is_staging = is_sum & (blocks["freed"] <= self._operators.calls.end_us[blocks["call"]])
        is_staging &= blocks["size"] > ROUNDING_BYTES
        most_bytes = most_staged_bytes(device)
        blocks["most"][is_staging] = np.maximum(blocks["size"], most_bytes)[is_staging]
        # One that has reached the limit gets the size that it would have without.
        values = self._by_block([one.inputs[0].elements if one.inputs else 0 for one in self._operators.signatures])
        is_full = is_staging & (blocks["size"] >= most_bytes)
        blocks["size"][is_full] = np.maximum(blocks["size"], STAGING_BYTES_PER_VALUE * values)[is_full]
        blocks["batch_power"][is_staging] = blocks["length_power"][is_staging] = 1
        shapes = (one.inputs[0].shape if one.inputs else () for one in self._operators.signatures)
        columns = self._by_block([shape[-1] if shape else 0 for shape in shapes])
        # The result of a sum over the rows has a value for each column.
        spare_bytes = blocks["size"][:, None] - np.outer(columns, CAST_WIDTHS)
        is_result = is_sum & ((spare_bytes >= 0) & (spare_bytes < SMALLEST_BLOCK_BYTES)).any(axis=1)
        is_result &= (columns < values) & (values < _FEWEST_STAGED_ROWS * columns)
        is_result &= ~np.isin(blocks["call"], blocks["call"][is_staging])
        size, made_us = STAGING_BYTES_PER_VALUE * values[is_result], blocks["born"][is_result]
        latent = new_blocks(size, made_us + TICK_US, made_us + 2 * TICK_US, Category.TEMPORARIES)
        latent["least"] = STAGING_BYTES_PER_VALUE * _FEWEST_STAGED_ROWS * columns[is_result]
        latent["most"], latent["batch_power"], latent["length_power"] = most_bytes, 1, 1
        return latent

    def find_scores(self, length: int) -> None:
        """Attention that is not fused makes a value for each pair of tokens."""
        signatures, square = self._operators.signatures, (length, length)
        softmaxes = (one.inputs[0] for one in signatures if one.family == "softmax" and one.inputs)
        counts = {tensor.elements for tensor in softmaxes if tensor.shape[-2:] == square}

        def is_scores(tensor: Tensor) -> bool:
            return tensor.shape[-2:] == square and (len(tensor.shape) > 3 or tensor.elements in counts)

        def score_count(signature: Signature) -> int:
            inputs = [tensor for tensor in signature.inputs if len(tensor.shape) > 2 and tensor.elements]
            if signature.family == "attention" and inputs:
                # With a short sequence, its result has a size that scores could have.
                return inputs[0].elements // inputs[0].shape[-1] * length * (length > _WIDTHS[-1] * inputs[0].shape[-1])
            if (
                signature.family == "product"
                and len(inputs) > 1
                and (inputs[-2].shape[-2], inputs[-1].shape[-1]) == square
            ):
                return inputs[-2].elements // inputs[-2].shape[-1] * length
            return max((tensor.elements for tensor in inputs if is_scores(tensor)), default=0)

        count = self._by_block([score_count(signature) for signature in signatures])
        are_scores: Flags = (count > 0) & np.isin(self._blocks["size"] / np.maximum(count, 1), _WIDTHS)
        self._blocks["length_power"][are_scores] = 2


def frozen_weights(operators: Operators, calls: range, trained: Collection[Tensor]) -> list[int]:
    """Return the size of each weight that the layers among some calls are given, apart from the trained ones."""
    unseen, sizes = Counter(trained), []
    by_signature = [_data_and_weights(one)[1] for one in operators.signatures]
    for signature in operators.calls.signature[calls.start : calls.stop].tolist():
        for weight in by_signature[signature]:
            unseen[weight] -= 1
            sizes += [weight.size_bytes] if weight.size_bytes and unseen[weight] < 0 else []
    return sizes


def most_staged_bytes(device: Device | None) -> int:
    return _STAGING_BYTES * ((device and device.processors) or _MOST_PROCESSORS)


def staged_bytes(unlimited_bytes: Amounts, most_bytes: Amounts) -> Amounts:
    return np.asarray(np.maximum(np.minimum(unlimited_bytes, most_bytes), unlimited_bytes / SUMMING_RANGE))


def _data_and_weights(signature: Signature) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """A product of two batches of matrices has no weight."""
    inputs = signature.inputs
    if signature.name in ("aten::embedding", "aten::addmm"):
        return inputs[1:2], (*inputs[:1], *inputs[2:])
    is_layer = (
        signature.family == "product" and len(inputs) > 1 and ("conv" in signature.name or len(inputs[1].shape) < 3)
    )
    return (inputs[:1], inputs[1:]) if is_layer else (inputs, ())


def _shared_bytes(signature: Signature, sample_rows: Collection[int]) -> int:
    """Return the most that it makes of tensors that all samples share, as they do a table of positions, or 0."""
    given = [one for one in signature.inputs if one.shape]
    # A bias for each head and pair of tokens is shared, even if there are as many heads as samples.
    others = (one.shape for one in given if len(one.shape) != 4 or one.shape[2] != one.shape[3])
    if not given or any(one.shape[0] != 1 for one in given) or not set(sample_rows).isdisjoint(chain(*others)):
        return 0
    is_product = signature.family == "product"
    return _WIDTHS[-1] * (math.prod if is_product else sum)([one.elements for one in given])


def _sums_over(signature: Signature, sample_rows: Collection[int]) -> bool:
    """Whether a product of two matrices leaves no dimension of the samples, as that for a weight's gradient does."""
    if signature.name != "aten::mm" or [len(one.shape) for one in signature.inputs] != [2, 2]:
        return False
    rows, inner = signature.inputs[0].shape
    return inner in sample_rows and rows not in sample_rows and signature.inputs[1].shape[1] not in sample_rows


def _likely_sizes(signature: Signature) -> Iterator[int]:
    """Yield the sizes of its data in any precision, and those of their join or their product."""
    counts = [tensor.elements for tensor in _data_and_weights(signature)[0]]
    if signature.name in ("aten::cat", "aten::stack"):
        counts.append(sum(counts))
    matrices = [tensor for tensor in signature.inputs if len(tensor.shape) > 1 and tensor.elements]
    if signature.family == "product" and "conv" not in signature.name and len(matrices) > 1:
        rows = matrices[0].elements // matrices[0].shape[-1]
        counts += [rows * columns for columns in matrices[1].shape[-2:]]
    return (count * width for count in counts for width in _WIDTHS)
