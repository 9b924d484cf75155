"""The start of a job with CUDA graphs, as the launcher recorded it, played through the allocator at another batch.

A graph keeps every segment that its capture took, so what fits is decided by the warm-up and the capture. No shapes are
recorded there, and a block is taken to follow the batch unless its maker or its size shows that it does not.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from ddp_buckets_plugin.model.record import FirstBlocks
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import Amounts
from ddp_buckets_plugin.rank.memory.blocks import CAST_WIDTHS, SMALLEST_BLOCK_BYTES, Category
from ddp_buckets_plugin.rank.summary import RankDetail
from ddp_buckets_plugin.whatif.memory.allocator import (
    LARGEST_SMALL_BYTES,
    AllocatorOptions,
    Block,
    CachingAllocator,
)
from ddp_buckets_plugin.whatif.memory.makers import (
    STAGING_BYTES_PER_VALUE,
    SUMMING_RANGE,
    most_staged_bytes,
    staged_bytes,
)
from ddp_buckets_plugin.whatif.memory.playback import Peak, Reservation, Scaling
from ddp_buckets_plugin.whatif.memory.step import StepBlocks, new_blocks
from ddp_buckets_plugin.whatif.memory.traced import WORKSPACE_BYTES

#: The compiler pads the dimensions of a matrix to multiples of these.
_PADDINGS = (1, 4, 8)
_HEAD_WIDTHS = (64, 128)
#: How often a network may halve the sides of an image.
_HALVINGS = 7
_MOST_LOCK_BYTES = 16 * 1024


class GraphedStart:
    def __init__(self, recorded: FirstBlocks, blocks: StepBlocks) -> None:
        """``blocks`` are the recorded ones, with the number of births for a clock."""
        self._recorded, self._blocks = recorded, blocks
        born = np.arange(len(blocks))
        freed = born[np.isfinite(blocks["freed"])]
        order = np.argsort(np.append(born, blocks["freed"][freed]), kind="stable")
        self._block, self._sign = np.append(born, freed)[order], np.where(order < len(born), 1, -1)
        self._pool = np.array(recorded.pools)[self._block]
        self._emptyings = np.searchsorted(recorded.emptied, np.cumsum(self._sign > 0) - 1, "right")

    @cached_property
    def rivals(self) -> list["GraphedStart"]:
        """DDP's first bucket goes when NCCL's watchdog next looks, from just after the rebuild to two steps later."""
        is_bucket, lasts = self._blocks["category"] == Category.BUCKETS, np.isinf(self._blocks["freed"])
        old, new = np.flatnonzero(is_bucket & ~lasts), np.flatnonzero(is_bucket & lasts)
        if not (len(old) and len(new) and old[-1] < new[-1]):
            return []
        early, late = self._blocks.copy(), self._blocks.copy()
        early["freed"][old[-1]] = rebuilt = new[-1] + 0.5
        late["freed"][old[-1]] = rebuilt + 2 * (new[-1] - old[-1])
        return [GraphedStart(self._recorded, each) for each in (early, late)]

    def peak(self, scaling: Scaling) -> Peak:
        return Peak(round(np.cumsum(self._sized(scaling) * self._sign).max()), None)

    def reserve(self, scaling: Scaling, limit_bytes: float, options: AllocatorOptions) -> Reservation | None:
        """Return None if the job runs out of memory. Small blocks count as tightly packed in each pool."""
        sizes = self._sized(scaling)
        if np.cumsum(sizes * self._sign).max() > limit_bytes:
            return None
        is_played = sizes > LARGEST_SMALL_BYTES
        small = np.where(is_played, 0, sizes * self._sign)
        small_bytes = sum(small[self._pool == pool].cumsum().max() for pool in np.unique(self._pool))
        allocator = CachingAllocator(limit_bytes - small_bytes, options, self._recorded.private_pools)
        held, most_bytes, emptied = dict[int, Block](), 0, 0
        columns = (self._block, sizes * (self._sign > 0), self._pool, self._emptyings)
        for key, size_bytes, pool, emptyings in zip(
            *(one[is_played].astype(int).tolist() for one in columns), strict=True
        ):
            if not size_bytes:
                allocator.free(held.pop(key))
                continue
            if emptyings > emptied:
                emptied = emptyings
                allocator.empty_cache()
            if (block := allocator.allocate(size_bytes, pool)) is None:
                return None
            held[key], most_bytes = block, max(most_bytes, allocator.reserved_bytes)
        return Reservation(round(most_bytes + small_bytes), False, allocator.retries > 0)

    def _sized(self, scaling: Scaling) -> Amounts:
        """Return the size of each event's block."""
        sizes = staged_bytes(self._blocks["size"] * scaling.batch ** self._blocks["batch_power"], self._blocks["most"])
        return np.asarray(np.ceil(sizes / SMALLEST_BLOCK_BYTES) * SMALLEST_BLOCK_BYTES)[self._block]


def graphed_start(detail: RankDetail, batch_size: int) -> GraphedStart | None:
    record, data = detail.trace.record, detail.trace.first_input
    if record is None or (recorded := record.first_blocks) is None:
        return None
    weights = {one.tensor for wrapper in record.wrappers for one in wrapper.parameters}
    weights |= {one.tensor for one in record.trained}
    buckets = [
        sum(wrapper.parameters[at].tensor.size_bytes or 0 for at in bucket)
        for wrapper in record.wrappers
        for bucket in (*(wrapper.buckets or ()), [at for at, one in enumerate(wrapper.parameters) if one.in_reducer])
    ]
    sizes, lives = np.array(recorded.size_bytes, np.int64), np.array(recorded.lives)
    born, sample = np.arange(len(lives)), record.sample_shape or (data.shape[1:] if data else ())
    of_weights = [count * width for count in _weight_counts(weights) for width in CAST_WIDTHS]
    is_fixed = np.isin(sizes, [*of_weights, *buckets, *WORKSPACE_BYTES]) | ((lives == 0) & (sizes % batch_size > 0))
    of_samples = [
        batch_size * count * width for count in _sample_counts(sample, weights) for width in (1, *CAST_WIDTHS)
    ]
    trained = [one.tensor for wrapper in record.wrappers for one in wrapper.parameters if one.trainable]
    made = Counter(sizes[~np.array(recorded.of_state)].tolist())
    of_copies = _sizes_of_copies(trained or [one.tensor for one in record.trained], made, of_samples)
    is_fixed &= ~np.isin(sizes, of_samples) | np.isin(sizes, of_copies)
    blocks = new_blocks(sizes, born, np.where(lives, born + lives - 0.5, np.inf), Category.TEMPORARIES)
    blocks["batch_power"] = ~(is_fixed | np.array(recorded.of_state) | (sizes <= SMALLEST_BLOCK_BYTES))
    blocks["category"][np.isin(sizes, buckets) & ~np.isin(sizes, of_weights)] = Category.BUCKETS
    # A reduction makes its partial sums and then their locks, and frees both at once.
    is_staging = np.append((lives[:-1] == 2) & (lives[1:] == 1) & (sizes[1:] <= _MOST_LOCK_BYTES), False)
    most_bytes = most_staged_bytes(next(iter(detail.trace.header.devices), None))
    blocks["most"][is_staging] = np.maximum(sizes, most_bytes)[is_staging]
    # One that has reached the limit gets the size that it would have without, at most that for the longest bias.
    biases = [one for one in weights if len(one.shape) == 1]
    whole_bytes = STAGING_BYTES_PER_VALUE * batch_size * max(_sample_counts(sample, biases, ()), default=math.inf)
    is_full = is_staging & (sizes >= most_bytes)
    blocks["size"][is_full] = np.clip(whole_bytes, sizes, SUMMING_RANGE * sizes)[is_full]
    return GraphedStart(recorded, blocks)


def _weight_counts(weights: Collection[Tensor]) -> Iterator[int]:
    for weight in weights:
        yield weight.elements
        if len(weight.shape) == 2:
            rows, columns = ([-(-side // unit) * unit for unit in _PADDINGS] for side in weight.shape)
            yield from np.outer(rows, columns).ravel().tolist()


def _sizes_of_copies(trained: Collection[Tensor], made: Counter[int], of_samples: Collection[int]) -> list[int]:
    """Return the sizes of which the layers' casts and gradients account for every block that was ``made``.

    Each matrix of the repeated layers gets equally many. Those of a size that nothing else can have tell how many.
    """
    matrices = Counter(one.elements for one in trained if len(one.shape) > 1)
    layers = {elements: count for elements, count in matrices.most_common() if count > 2}
    sizes, expected = Counter(elements * width for elements in matrices for width in CAST_WIDTHS), Counter[int]()
    for width in CAST_WIDTHS:
        clear = next((one for one in layers if sizes[one * width] == 1 and one * width not in of_samples), None)
        if clear is None:
            return []
        for elements, count in layers.items():
            expected[elements * width] += count * made[clear * width] // layers[clear]
    return [size for size, count in expected.items() if made[size] == count]


def _sample_counts(
    sample: tuple[int, ...], weights: Collection[Tensor], head_widths: Collection[int] = _HEAD_WIDTHS
) -> Iterator[int]:
    """Yield the numbers of values that one sample can have between two layers."""
    features = {side for one in weights for side in one.shape[:2]}
    if len(sample) > 2:
        places = [math.prod(-(-side // 2**halvings) for side in sample[1:]) for halvings in range(_HALVINGS)]
    else:
        places = [*sample[:1], 1]
        features |= {places[0] * side // width for side in features for width in head_widths}
    return (count * side for count in places for side in features)
