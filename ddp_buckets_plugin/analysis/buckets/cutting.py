"""Which calls of one backward pass were buckets, and what each of them held."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.copy_back_cut import cut_copy_backs
from ddp_buckets_plugin.analysis.buckets.patterns import Call, Pattern
from ddp_buckets_plugin.analysis.buckets.pieces import Piece, gradient_slots, sent_elements
from ddp_buckets_plugin.analysis.buckets.ready_cut import cut_at_launches, cut_ready_order
from ddp_buckets_plugin.analysis.buckets.wrappers import split_wrappers
from ddp_buckets_plugin.model.reduction import BucketContents, Slot, Wrapper
from ddp_buckets_plugin.model.tensor import size_in_bytes

#: "copy_back" and "ready" know the members, "launches" infers them, "calls" has only the calls themselves.
#: The last two found no buckets.
Method = Literal["copy_back", "ready", "launches", "calls", "unexplained", "nothing_sent"]


class Cut(Struct, frozen=True, kw_only=True):
    method: Method
    buckets: tuple[BucketContents, ...] = ()
    #: For each bucket, positions in ``Pattern.calls``.
    calls: tuple[tuple[int, ...], ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    used_maps: tuple[int, ...] = ()
    #: How many wrappers each gradient went through. The buckets are those of the innermost.
    nesting: int = 1


@lru_cache(maxsize=32)
def cut_pass(pattern: Pattern) -> Cut:
    used_maps = _used_maps(pattern)
    calls = [index for index in range(len(pattern.calls)) if index not in used_maps]
    nesting = min((copies for copies in pattern.copies if copies), default=1) if any(pattern.tensors) else 1
    method, pieces = _cut(pattern, calls, nesting)
    pieces.sort(key=lambda piece: piece.calls)
    keeps_definition_order = pattern.searched_unused or any(pattern.calls[index].in_hook for index in used_maps)
    numbers, wrappers = split_wrappers(
        pieces,
        most=max(1, pattern.forwards - nesting + 1),
        keeps_definition_order=keeps_definition_order,
        order_is_known=method == "copy_back",
    )
    return Cut(
        method=method,
        buckets=tuple(_contents(pattern, piece, number) for piece, number in zip(pieces, numbers, strict=True)),
        calls=tuple(piece.calls for piece in pieces),
        wrappers=wrappers,
        used_maps=used_maps,
        nesting=nesting,
    )


def _used_maps(pattern: Pattern) -> tuple[int, ...]:
    """Find the all-reduces of one flag for each parameter. No gradient is an int32."""
    in_hooks = [index for index, call in enumerate(pattern.calls) if call.in_hook]
    if pattern.searched_unused and in_hooks and pattern.calls[in_hooks[-1]].dtype is None:
        return (in_hooks[-1],)
    # A static graph sends its map and then its buckets after the first backward pass, outside any hook.
    return tuple(
        index
        for index, call in enumerate(pattern.calls)
        if call.dtype == "int32"
        and (call.in_hook or (not in_hooks and (call.elements or 0) > 1 and index + 1 < len(pattern.calls)))
    )


def _cut(pattern: Pattern, calls: list[int], nesting: int) -> tuple[Method, list[Piece]]:
    in_hooks = [index for index in calls if pattern.calls[index].in_hook]
    if not any(pattern.tensors):
        return ("calls", _bare_pieces(pattern, in_hooks)) if in_hooks else ("nothing_sent", [])
    # Some ways of filling a bucket leave no mark on a gradient, so every gradient is tried next.
    choices = [gradient_slots(pattern, only_copied=only) for only in (True, False)]
    choices = [gradients for gradients in choices if gradients]
    for gradients in choices:
        if found := _cut_by_size(pattern, calls, gradients, nesting):
            return found
    if not in_hooks:
        return "nothing_sent", []
    sent = [pattern.calls[index].elements for index in in_hooks]
    if None not in sent and sum(filter(None, sent)) * 2 > sum(sent_elements(slot.tensor) for slot in choices[0]):
        return "calls", _bare_pieces(pattern, in_hooks)
    pieces = None if pattern.searched_unused else cut_at_launches(pattern, in_hooks, choices[0])
    return ("launches", pieces) if pieces else ("unexplained", [])


def _cut_by_size(
    pattern: Pattern, calls: list[int], gradients: list[Slot], nesting: int
) -> tuple[Method, list[Piece]] | None:
    sparse, gradients = _take_sparse(pattern, calls, gradients)
    dense = [index for index in calls if not pattern.calls[index].sparse]
    tensors = [tensor for tensor in pattern.copied_back[: len(pattern.copied_back) // nesting] if tensor]
    if not tensors:
        pieces = cut_ready_order(pattern, dense, gradients) if gradients else []
        return ("ready", pieces + sparse) if pieces is not None else None
    if any(pattern.copies) and len(gradients) + len(pattern.unused) < len(tensors) <= len(pattern.tensors):
        gradients = _take_sparse(pattern, calls, gradient_slots(pattern, only_copied=False))[1]
    pieces = cut_copy_backs(pattern, dense, tensors, gradients)
    return ("copy_back", pieces + sparse) if pieces else None


def _take_sparse(pattern: Pattern, calls: list[int], gradients: list[Slot]) -> tuple[list[Piece], list[Slot]]:
    """A sparse gradient is sent alone and is never copied back. Its call gives no size."""
    pieces, rest = [], list(gradients)
    for index in calls:
        if pattern.calls[index].sparse:
            left_out = Counter(slot.tensor for slot in rest) - Counter(filter(None, pattern.copied_back))
            fitting = [s for s in rest if left_out[s.tensor] and (s.ready or 0) < pattern.calls[index].after]
            if fitting:
                rest.remove(fitting[-1])
            pieces.append(Piece(calls=(index,), slots=tuple(replace(slot, sparse=True) for slot in fitting[-1:])))
    return pieces, rest


def _bare_pieces(pattern: Pattern, calls: Sequence[int]) -> list[Piece]:
    """Count the gradients between launches, where those are sure to be the buckets' members."""
    launches = [0, *(pattern.calls[index].after for index in calls)]
    countable = (
        pattern.forwards == 1
        and not pattern.searched_unused
        and len(set(launches)) == len(launches)
        and len({pattern.calls[index].dtype for index in calls}) == 1
        and len(pattern.copied_back) in (0, sum(map(bool, pattern.copies)))
        and not any(pattern.tensors)
    )
    counts = [sum(map(bool, pattern.copies[start:end])) for start, end in pairwise(launches)]
    return [
        Piece(calls=(index,), parameter_count=count if countable and count else None)
        for index, count in zip(calls, counts, strict=True)
    ]


def _contents(pattern: Pattern, piece: Piece, wrapper: int) -> BucketContents:
    calls = [pattern.calls[index] for index in piece.calls]
    wire_bytes = _total([None if call.sparse else size_in_bytes(call.elements, call.dtype) for call in calls])
    if piece.slots:
        size_bytes, dtype = _total([slot.tensor.size_bytes for slot in piece.slots]), piece.slots[0].tensor.dtype
    else:
        dtype = _buffer_dtype(pattern, calls[0])
        size_bytes = size_in_bytes(calls[0].elements, dtype)
    return BucketContents(
        wrapper=wrapper,
        size_bytes=size_bytes,
        wire_bytes=wire_bytes,
        dtype=dtype,
        slots=piece.slots,
        parameter_count=len(piece.slots) or piece.parameter_count,
    )


def _buffer_dtype(pattern: Pattern, call: Call) -> str | None:
    """A 16-bit call may carry a compressed bucket of a wider type."""
    dtypes = {tensor.dtype for tensor in pattern.tensors if tensor}
    if call.dtype not in ("float16", "bfloat16") or call.dtype in dtypes:
        return call.dtype
    if dtypes:
        return dtypes.pop() if len(dtypes) == 1 else None
    # A comm hook scales the whole bucket itself, which is one more operation than the reducer's copy.
    return None if call.prepared > 1 else call.dtype


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))
