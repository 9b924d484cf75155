"""What a contrastive loss adds to a step: every rank's features, and a score for each pair of samples."""

import math
from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.model.operators import Signature
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import Flags, Trace
from ddp_buckets_plugin.rank.memory.blocks import CAST_WIDTHS, ROUNDING_BYTES, SMALLEST_BLOCK_BYTES, Category
from ddp_buckets_plugin.whatif.memory.step import Pass, StepBlocks, born_between

#: A sample may have several views, or come with a positive and some negatives.
_MOST_VIEWS = 8
_PAIRING = ("aten::matmul", "aten::mm", "aten::einsum", "aten::cdist", "aten::cosine_similarity")


def find_pairs(blocks: StepBlocks, passes: Sequence[Pass], trace: Trace, reduction: Reduction) -> None:
    """Let the gathered features grow with the batch, and the scores with its square. Changes ``blocks``."""
    operators, batch_size, ranks = trace.operators, trace.batch_size, trace.header.world_size or 1
    if not (operators and batch_size):
        return
    rows = {batch_size * views * copies for views in range(1, _MOST_VIEWS + 1) for copies in (1, ranks)}
    weights = {shape for slot in reduction.parameters for shape in (slot.tensor.shape, slot.tensor.shape[::-1])}
    calls = (call for call, role in zip(trace.collectives, reduction.roles, strict=True) if role == "other")
    of_samples = (call for call in calls if call.shape and call.shape[0] in rows and call.shape not in weights)
    for size_bytes in {(call.size_bytes or 0) * copies for call in of_samples for copies in (1, ranks)}:
        blocks["batch_power"][(blocks["category"] == Category.COMMUNICATION) & _holds(blocks, size_bytes)] = 1

    counts = [_score_counts(one, rows, weights) for one in operators.signatures]
    for call in np.flatnonzero(np.array(list(map(bool, counts)))[operators.calls.signature]).tolist():
        start_us = operators.calls.start_us[call]
        own = next((one for one in passes if one.start_us <= start_us < one.backward_us), None)
        if own is None:
            continue
        # Features can be as wide as there are samples, so only what the loss makes counts.
        in_loss = born_between(blocks, start_us, np.fmin(operators.backward_end_us[call], own.end_us))
        in_loss &= blocks["category"] != Category.GRADIENTS
        sizes = (count * width for count in counts[operators.calls.signature[call]] for width in (1, *CAST_WIDTHS))
        # A small block fits several of these, and the largest is the safe choice.
        for size_bytes in sorted(sizes, reverse=True):
            chosen = in_loss & _holds(blocks, size_bytes) & (blocks["batch_power"] < 2)
            blocks["size"][chosen], blocks["batch_power"][chosen], blocks["length_power"][chosen] = size_bytes, 2, 0


def gathers_samples(blocks: StepBlocks) -> bool:
    return bool(blocks["batch_power"][blocks["category"] == Category.COMMUNICATION].any())


def _holds(blocks: StepBlocks, size_bytes: int) -> Flags:
    spare_bytes = ROUNDING_BYTES if size_bytes > ROUNDING_BYTES else SMALLEST_BLOCK_BYTES - 1
    return np.asarray((size_bytes <= blocks["size"]) & (blocks["size"] <= size_bytes + spare_bytes))


def _score_counts(signature: Signature, rows: set[int], weights: set[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the sizes, in elements, of what an operator makes for all pairs of two sets of samples, if it does so."""
    shapes = [one.shape for one in signature.inputs if one.shape]
    if signature.name not in _PAIRING or len(shapes) != 2 or weights.intersection(shapes):
        return ()
    first, second = shapes
    if len(first) == len(second) == 2:
        pair = first[0], second[1] if first[1] == second[0] else second[0]
        return (math.prod(pair),) if rows.issuperset(pair) else ()
    # Two sets that are broadcast against each other also make each pair's features.
    is_broadcast = len(first) == len(second) == 3 and (1, 1) in ((first[0], second[1]), (first[1], second[0]))
    pair = math.prod(first[:2]), math.prod(second[:2])
    return (math.prod(pair), math.prod(pair) * first[-1]) if is_broadcast and rows.issuperset(pair) else ()
