"""PyTorch's caching allocator for CUDA, as far as its rules decide what is reserved and which request fails.

It takes memory from the driver in segments, and serves each request from the smallest free piece of its pool that is
large enough. Each stream has a pool. Small requests have pools of their own, which are not replayed. When the driver
refuses a segment, the allocator gives back all that it can, and tries once more. The pools of CUDA graphs give nothing
back, and nothing is given back for them.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.trace import Amounts
from ddp_buckets_plugin.model.units import MIB

LARGEST_SMALL_BYTES = MIB
_SMALL_SEGMENT_BYTES, _LARGE_SEGMENT_BYTES = 2 * MIB, 20 * MIB
#: From here on a request gets a segment of its own size, rounded up to that of a small segment.
_OWN_SEGMENT_BYTES = 10 * MIB
#: A free piece is kept as one number, with its size above its address, so that numbers sort as pieces are preferred.
_ADDRESS_BITS = 64
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1


class AllocatorOptions(Struct, frozen=True):
    """Those of ``PYTORCH_CUDA_ALLOC_CONF`` that are replayed, and the size of the card."""

    expandable_segments: bool = False
    max_split_bytes: float = math.inf
    #: An expandable segment has addresses for 9/8 of the card. 0 takes the allocator's limit for its size.
    card_bytes: float = 0


class _Pool:
    """Segments lie in the order of their making with a gap between them, so pieces of two never join."""

    def __init__(self, is_private: bool = False) -> None:
        self.is_private = is_private
        self.pieces: list[int] = []
        #: The end of each free piece by its start, and the other way round.
        self.ends: dict[int, int] = {}
        self.starts: dict[int, int] = {}
        #: The size of each segment, by its address.
        self.segments: dict[int, int] = {}
        self.next_address = 0
        #: The end of each stretch of an expandable segment that has no memory behind it, by its start.
        self.unmapped: dict[int, int] = {}

    def add(self, start: int, end: int) -> int:
        """Make a stretch free, joined with its free neighbours. Return where the joined piece starts."""
        starts, ends, pieces = self.starts, self.ends, self.pieces
        if start in starts:
            joint, start = start, starts.pop(start)
            del pieces[bisect_left(pieces, (joint - start) << _ADDRESS_BITS | start)]
        if end in ends:
            joint, end = end, ends.pop(end)
            del pieces[bisect_left(pieces, (end - joint) << _ADDRESS_BITS | joint)]
        ends[start], starts[end] = end, start
        insort(pieces, (end - start) << _ADDRESS_BITS | start)
        return start

    def remove(self, start: int) -> int:
        """Return where the piece ended."""
        end = self.ends.pop(start)
        del self.starts[end], self.pieces[bisect_left(self.pieces, (end - start) << _ADDRESS_BITS | start)]
        return end


#: A block's pool, start and end.
Block = tuple[_Pool, int, int]


class CachingAllocator:
    def __init__(self, limit_bytes: float, options: AllocatorOptions, private: Collection[int] = ()) -> None:
        """The ``private`` streams stand for the pools of CUDA graphs."""
        #: What the driver can give.
        self.limit_bytes = limit_bytes
        self.reserved_bytes = 0
        #: How often it had to give back its cache, or a part of it.
        self.retries = 0
        self._expands = options.expandable_segments
        self._span_bytes = _rounded_up(int(options.card_bytes or limit_bytes) * 9 // 8, _LARGE_SEGMENT_BYTES)
        self._max_split_bytes = int(min(options.max_split_bytes, _ADDRESS_MASK))
        self._pools = defaultdict(_Pool, {stream: _Pool(is_private=True) for stream in private})

    def allocate(self, size_bytes: int, stream: int = 0) -> Block | None:
        """The request is a large one, and a multiple of the smallest block. None stands for torch's error."""
        pool, may_split = self._pools[stream], size_bytes < self._max_split_bytes
        pieces = pool.pieces
        at = bisect_left(pieces, size_bytes << _ADDRESS_BITS)
        # A piece that could grow counts as the size that it could grow to.
        while self._expands and at + 1 < len(pieces) and _reach(pool, pieces[at + 1]) < _reach(pool, pieces[at]):
            at += 1
        most_bytes = self._max_split_bytes if may_split else size_bytes + _LARGE_SEGMENT_BYTES
        if at < len(pieces) and pieces[at] >> _ADDRESS_BITS < most_bytes:
            start = pieces.pop(at) & _ADDRESS_MASK
            end = pool.ends.pop(start)
        elif (made := self._make_piece(pool, size_bytes)) is not None:
            start, end = made, pool.remove(made)
        else:
            return None
        cut = start + size_bytes
        rest_bytes = end - cut
        if (may_split and rest_bytes > LARGEST_SMALL_BYTES) or (rest_bytes and self._expands):
            pool.ends[cut], pool.starts[end] = end, cut
            insort(pieces, rest_bytes << _ADDRESS_BITS | cut)
            return pool, start, cut
        pool.starts.pop(end, None)
        return pool, start, end

    def free(self, block: Block) -> None:
        pool, start, end = block
        pool.add(start, end)

    def has_piece(self, size_bytes: int, stream: int) -> bool:
        """Whether the cache is sure to serve the request."""
        pieces = self._pools[stream].pieces
        return bool(pieces) and size_bytes <= pieces[-1] >> _ADDRESS_BITS < self._max_split_bytes

    def shrink(self) -> bool:
        """Come down to a limit that was lowered for requests that are not replayed. Return whether that can be done."""
        if self.reserved_bytes > self.limit_bytes:
            self.retries += 1
            self.empty_cache()
        return self.reserved_bytes <= self.limit_bytes

    def _make_piece(self, pool: _Pool, size_bytes: int) -> int | None:
        start = self._reserve(pool, size_bytes)
        if start is not None or pool.is_private:
            return start
        self.retries += 1
        if self._release_oversized(pool, size_bytes):
            start = self._reserve(pool, size_bytes)
        if start is None:
            self.empty_cache()
            start = self._reserve(pool, size_bytes)
        return start

    def _reserve(self, pool: _Pool, size_bytes: int) -> int | None:
        """Return the start of a free piece that is large enough, made with memory from the driver."""
        if self._expands:
            return self._expand(pool, size_bytes)
        segment_bytes = _LARGE_SEGMENT_BYTES
        if size_bytes >= _OWN_SEGMENT_BYTES:
            segment_bytes = _rounded_up(size_bytes, _SMALL_SEGMENT_BYTES)
        if self.reserved_bytes + segment_bytes > self.limit_bytes:
            return None
        self.reserved_bytes += segment_bytes
        start = pool.next_address
        pool.segments[start], pool.next_address = segment_bytes, start + segment_bytes + 1
        return pool.add(start, start + segment_bytes)

    def _expand(self, pool: _Pool, size_bytes: int) -> int | None:
        """Map pages into the lowest stretch that has no block in it and is long enough, or into a new segment.

        torch goes by the real addresses here, and Linux hands those out from the top down.
        """
        stride_bytes = self._span_bytes + _LARGE_SEGMENT_BYTES
        for hole in sorted(pool.unmapped, key=lambda hole: (-(hole // stride_bytes), hole)):
            start = end = pool.starts.get(hole, hole)
            while end - start < size_bytes and (further := pool.ends.get(end) or pool.unmapped.get(end)):
                end = further
            if end - start >= size_bytes:
                break
        else:
            if size_bytes > self._span_bytes:
                return None
            start = pool.next_address
            pool.unmapped[start], pool.next_address = start + self._span_bytes, start + stride_bytes
        while (end := pool.ends.get(start, start)) - start < size_bytes:
            mapped_end = min(_rounded_up(start + size_bytes, _LARGE_SEGMENT_BYTES), pool.unmapped[end])
            if self.reserved_bytes + mapped_end - end > self.limit_bytes:
                return None
            self.reserved_bytes += mapped_end - end
            if (hole_end := pool.unmapped.pop(end)) > mapped_end:
                pool.unmapped[mapped_end] = hole_end
            pool.add(end, mapped_end)
        return start

    def _release_oversized(self, pool: _Pool, size_bytes: int) -> bool:
        """Give back segments that are too large to split, as few as make room. Return whether they did."""
        pieces = ((piece >> _ADDRESS_BITS, piece & _ADDRESS_MASK) for piece in pool.pieces)
        oversized = [(size, start) for size, start in pieces if size >= self._max_split_bytes and not self._expands]
        missing_bytes = max(size_bytes, self._max_split_bytes)
        enough = [(size, start) for size, start in oversized if size >= missing_bytes]
        for size, start in enough[:1] or reversed(oversized):
            pool.remove(start)
            self.reserved_bytes -= pool.segments.pop(start)
            if (missing_bytes := missing_bytes - size) <= 0:
                return True
        return False

    def empty_cache(self) -> None:
        """Give back each segment that is wholly free, or of an expandable one each such page."""
        for pool in self._pools.values():
            for start, end in () if pool.is_private else list(pool.ends.items()):
                if self._expands:
                    self._unmap(pool, start, end)
                elif pool.segments.get(start) == end - start:
                    pool.remove(start)
                    self.reserved_bytes -= pool.segments.pop(start)

    def _unmap(self, pool: _Pool, start: int, end: int) -> None:
        first, last = _rounded_up(start, _LARGE_SEGMENT_BYTES), end - end % _LARGE_SEGMENT_BYTES
        if first >= last:
            return
        self.reserved_bytes -= last - first
        pool.remove(start)
        for rest in ((start, first), (last, end)):
            if rest[0] < rest[1]:
                pool.add(*rest)
        joined = next((hole for hole, hole_end in pool.unmapped.items() if hole_end == first), first)
        pool.unmapped[joined] = pool.unmapped.pop(last, last)
        if pool.unmapped[joined] - joined == self._span_bytes:
            del pool.unmapped[joined]


def packed_bytes(size_bytes: Amounts) -> Amounts:
    """Return each request's share of a segment that holds as many of its size as fit."""
    segment_bytes = np.where(size_bytes <= LARGEST_SMALL_BYTES, _SMALL_SEGMENT_BYTES, _LARGE_SEGMENT_BYTES)
    own_bytes = np.ceil(size_bytes / _SMALL_SEGMENT_BYTES) * _SMALL_SEGMENT_BYTES
    segment_bytes = np.where(size_bytes < _OWN_SEGMENT_BYTES, segment_bytes, own_bytes)
    return np.asarray(segment_bytes / np.floor(segment_bytes / size_bytes))


def _reach(pool: _Pool, piece: int) -> int:
    start = piece & _ADDRESS_MASK
    end = start + (piece >> _ADDRESS_BITS)
    return pool.unmapped.get(end, end) - start


def _rounded_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
