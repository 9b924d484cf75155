"""Which calls of one backward pass were buckets, and what each of them held.

A trace gives each all-reduce's size, but not its members. So a list of the gradients is cut into stretches that add up
to those sizes. The best list is that of the reducer's copies from the buckets back into the gradients, which come in
bucket order. Under ``gradient_as_bucket_view`` there are none, and the ready order is cut instead.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby, pairwise
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import BucketContents, Slot, Wrapper
from ddp_buckets_plugin.model.tensor import Tensor, size_in_bytes, total_if_known
from ddp_buckets_plugin.strategies.ddp.wrappers import Piece, split_wrappers
from ddp_buckets_plugin.strategies.passes import AllReduce, PassEvents, Pattern, gradient_slots

#: What showed the buckets' members: the copies back, the sums of the gradients in ready order, or only the moments
#: of the launches. "calls" has the buckets without their members. "unexplained" means that calls were made from the
#: hooks but fit no buckets, and "nothing_sent" that none were, as under ``no_sync``.
Method = Literal["copy_back", "ready", "launches", "calls", "unexplained", "nothing_sent"]
#: Dead ends to try before giving up. Real traces need a handful at most.
_MOST_RETREATS = 200
#: How far a gradient may be from its place in definition order: a layer's weight and bias often swap.
_SWAP_REACH = 3
#: With more unused parameters than this, only runs from either end of their list are tried.
_MOST_UNUSED_TO_COMBINE = 10


class Cut(Struct, frozen=True, kw_only=True):
    method: Method
    buckets: tuple[BucketContents, ...] = ()
    #: For each bucket, positions in ``Pattern.calls``.
    calls: tuple[tuple[int, ...], ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    #: The positions in ``Pattern.calls`` of the reducer's maps of used parameters, which are no buckets.
    used_maps: tuple[int, ...] = ()
    #: How many wrappers each gradient went through. The buckets are those of the innermost.
    nesting: int = 1


CutPasses = Sequence[tuple[PassEvents, Cut]]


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
    dtypes = {tensor.dtype for tensor in pattern.tensors if tensor}
    return Cut(
        method=method,
        buckets=tuple(_contents(pattern, piece, number, dtypes) for piece, number in zip(pieces, numbers, strict=True)),
        calls=tuple(piece.calls for piece in pieces),
        wrappers=wrappers,
        used_maps=used_maps,
        nesting=nesting,
    )


def _used_maps(pattern: Pattern) -> tuple[int, ...]:
    """Find the all-reduces in which the ranks agree on the used parameters. They send int32, which no gradient is."""
    in_hooks = [index for index, call in enumerate(pattern.calls) if call.in_hook]
    # Without types, go by the order: the map follows the last bucket.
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
    """Try each method, from the one that shows the most to the one that shows the least."""
    in_hooks = [index for index in calls if pattern.calls[index].in_hook]
    if not any(pattern.tensors):
        return ("calls", _bare_pieces(pattern, in_hooks)) if in_hooks else ("nothing_sent", [])
    # First try the gradients that the reducer was seen to copy. Bucket views can leave no such mark, so then try all.
    choices = [gradient_slots(pattern, only_copied=only) for only in (True, False)]
    choices = [gradients for gradients in choices if gradients]
    for gradients in choices:
        if found := _cut_by_size(pattern, calls, gradients, nesting):
            return found
    if not in_hooks:
        return "nothing_sent", []
    # Calls that hold most of the gradients' elements are whole buckets. Far smaller ones come from a hook such as
    # PowerSGD, whose sizes say nothing about the members.
    sent = [pattern.calls[index].elements for index in in_hooks]
    if None not in sent and sum(filter(None, sent)) * 2 > sum(sent_elements(slot.tensor) for slot in choices[0]):
        return "calls", _bare_pieces(pattern, in_hooks)
    pieces = None if pattern.searched_unused else _cut_at_launches(pattern, in_hooks, choices[0])
    return ("launches", pieces) if pieces else ("unexplained", [])


def _cut_by_size(
    pattern: Pattern, calls: list[int], gradients: list[Slot], nesting: int
) -> tuple[Method, list[Piece]] | None:
    sparse, gradients = _take_sparse(pattern, calls, gradients)
    dense = [index for index in calls if not pattern.calls[index].sparse]
    if nesting > 1:
        # Each wrapper sends its own copy of a bucket from the same hook, the innermost first.
        dense = sorted({(pattern.calls[i].elements, pattern.calls[i].after): i for i in reversed(dense)}.values())
    tensors = [tensor for tensor in pattern.copied_back[: len(pattern.copied_back) // nesting] if tensor]
    if not tensors:
        pieces = _cut_ready_order(pattern, dense, gradients) if gradients else []
        return ("ready", pieces + sparse) if pieces is not None else None
    if any(pattern.copies) and len(gradients) + len(pattern.unused) < len(tensors) <= len(pattern.tensors):
        gradients = _take_sparse(pattern, calls, gradient_slots(pattern, only_copied=False))[1]
    pieces = _cut_copy_backs(pattern, dense, tensors, gradients)
    return ("copy_back", pieces + sparse) if pieces else None


def _take_sparse(pattern: Pattern, calls: list[int], gradients: list[Slot]) -> tuple[list[Piece], list[Slot]]:
    """A sparse gradient is sent alone and is never copied back. Its call gives no size."""
    left_out = Counter(slot.tensor for slot in gradients) - Counter(filter(None, pattern.copied_back))
    coming, pieces, taken = deque(gradients), [], set()
    fitting: list[Slot] = []
    for index in calls:
        if pattern.calls[index].sparse:
            fitting += _ready_by(pattern.calls[index].after, coming)
            while fitting and not left_out[fitting[-1].tensor]:
                fitting.pop()
            slots = [fitting.pop()] if fitting else []
            left_out.subtract(slot.tensor for slot in slots)
            taken.update(slots)
            pieces.append(Piece(calls=(index,), slots=tuple(replace(slot, sparse=True) for slot in slots)))
    return pieces, [slot for slot in gradients if slot not in taken]


def _ready_by(after: int, coming: deque[Slot]) -> Iterator[Slot]:
    """Take from ``coming`` those that are among the first ``after`` gradients of the pass."""
    while coming and (coming[0].ready or 0) < after:
        yield coming.popleft()


def _bare_pieces(pattern: Pattern, calls: Sequence[int]) -> list[Piece]:
    """Return buckets without members. Where it is safe, count the gradients since the launch before as theirs."""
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


def _contents(pattern: Pattern, piece: Piece, wrapper: int, dtypes: set[str | None]) -> BucketContents:
    calls = [pattern.calls[index] for index in piece.calls]
    wire_bytes = total_if_known([None if call.sparse else size_in_bytes(call.elements, call.dtype) for call in calls])
    if piece.slots:
        dtype = piece.slots[0].tensor.dtype
        size_bytes = total_if_known(slot.tensor.size_bytes for slot in piece.slots)
    else:
        dtype = _buffer_dtype(calls[0], dtypes)
        size_bytes = size_in_bytes(calls[0].elements, dtype)
    return BucketContents(
        wrapper=wrapper,
        size_bytes=size_bytes,
        wire_bytes=wire_bytes,
        dtype=dtype,
        slots=piece.slots,
        parameter_count=len(piece.slots) or piece.parameter_count,
    )


def _buffer_dtype(call: AllReduce, dtypes: set[str | None]) -> str | None:
    """A 16-bit call may carry a compressed bucket of a wider type. ``dtypes`` are those of the gradients."""
    if call.dtype not in ("float16", "bfloat16") or call.dtype in dtypes:
        return call.dtype
    if dtypes:
        return next(iter(dtypes)) if len(dtypes) == 1 else None
    # A comm hook scales the whole bucket itself, which is one more operation than the reducer's copy.
    return None if call.prepared > 1 else call.dtype


def _cut_copy_backs(
    pattern: Pattern, calls: Sequence[int], tensors: Sequence[Tensor], gradients: Sequence[Slot]
) -> list[Piece] | None:
    """Cut ``tensors`` at the element counts of ``calls``, passing over calls that fit nowhere."""
    cuts = _find_cuts(tensors, [pattern.calls[call].elements for call in calls])
    if cuts is None:
        return None
    runs, start, chain_number = [], 0, 0
    for position, (call, end) in enumerate(cuts):
        # Each wrapper copies back all of its buckets at once, so a step back in launch order is the next wrapper.
        chain_number += position > 0 and call < cuts[position - 1][0]
        runs.append((calls[call], tensors[start:end], chain_number))
        start = end
    waiting: defaultdict[Tensor, deque[Slot]] = defaultdict(deque)
    for slot in gradients:
        waiting[slot.tensor].append(slot)
    pieces = []
    for call, members, chain_number in sorted(runs, key=lambda run: run[0]):
        slots, reversal = _match_gradients(members, waiting, pattern.calls[call].after)
        pieces.append(Piece(calls=(call,), slots=slots, chain=chain_number, reversal=reversal))
    return pieces


def _find_cuts(tensors: Sequence[Tensor], counts: Sequence[int | None]) -> list[tuple[int, int]] | None:
    """Return, bucket by bucket, the call that sent it and where its tensors end.

    ``counts`` has each call's elements. The search is depth first, and prefers the next call in launch order.
    """
    totals = [0, *accumulate(map(sent_elements, tensors))]
    end_at = {total: position for position, total in enumerate(totals)}
    cuts: list[tuple[int, int]] = []
    taken: set[int] = set()

    def choices() -> Iterator[tuple[int, int]]:
        last, start = cuts[-1] if cuts else (-1, 0)
        for call in chain(range(last + 1, len(counts)), range(last)):
            end = end_at.get(totals[start] + (counts[call] or 0), start)
            if call not in taken and end > start and len({tensor.dtype for tensor in tensors[start:end]}) == 1:
                yield call, end

    untried, retreats = [choices()], 0
    while not cuts or cuts[-1][1] < len(tensors):
        if choice := next(untried[-1], None):
            cuts.append(choice)
            taken.add(choice[0])
            untried.append(choices())
        elif cuts and retreats < _MOST_RETREATS:
            taken.remove(cuts.pop()[0])
            untried.pop()
            retreats += 1
        else:
            return None
    return cuts


def _match_gradients(
    members: Sequence[Tensor], waiting: defaultdict[Tensor, deque[Slot]], after: int
) -> tuple[tuple[Slot, ...], int]:
    """Give each member of a bucket the earliest gradient of its shape that was ready in time. One without is unused.

    Members of equal shape can take theirs from either end. The end that keeps closer to the ready order wins, and by
    how much is returned too, as ``Piece.reversal``.
    """
    found: dict[Tensor, list[Slot]] = {}
    for tensor, count in Counter(members).items():
        queue, found[tensor] = waiting[tensor], []
        while queue and len(found[tensor]) < count and (queue[0].ready or 0) < after:
            found[tensor].append(queue.popleft())

    def deal(order: Sequence[Tensor]) -> list[Slot]:
        supply = {tensor: iter(slots) for tensor, slots in found.items()}
        return [next(supply[tensor], None) or Slot(tensor=tensor) for tensor in order]

    forwards, backwards = deal(members), deal(members[::-1])
    reversal = _disorder(forwards) - _disorder(backwards)
    return tuple(backwards[::-1] if reversal > 0 else forwards), reversal


def _disorder(slots: Sequence[Slot]) -> int:
    """Return how far the slots are, in all, from their places in the ready order."""
    ready = [slot.ready for slot in slots if slot.ready is not None]
    return sum(abs(actual - expected) for actual, expected in zip(ready, sorted(ready), strict=True))


class _Choice(NamedTuple):
    """A stretch of the waiting gradients, which may skip one of them. The likeliest choice sorts first."""

    order: tuple[int, ...]
    start: int
    end: int
    skipped: int | None = None


class _Waiting:
    """The gradients of one dtype that are in no bucket yet. Running totals spare each call a walk through them."""

    def __init__(self, unused: list[Slot]) -> None:
        self._slots: list[Slot] = []
        self._totals = [0]
        #: The slots before this one have been taken.
        self._first = 0
        self._unused = unused
        self._dead_ends = 0

    def __len__(self) -> int:
        return len(self._slots) - self._first

    def add(self, slot: Slot) -> None:
        self._slots.append(slot)
        self._totals.append(self._totals[-1] + sent_elements(slot.tensor))

    def take(self, elements: int) -> list[Slot]:
        """Remove the gradients that add up to ``elements``, with unused parameters if need be."""
        if choice := min(self._choices(elements), default=None):
            return self._remove(choice)
        if not self._unused or self._dead_ends >= _MOST_RETREATS:
            return []
        fillers = _sums_of(self._unused)
        found = min(((one, total) for total in fillers for one in self._choices(elements - total)), default=None)
        if found is None:
            self._dead_ends += 1
            return []
        choice, positions = found[0], fillers[found[1]]
        filler = [self._unused[position] for position in positions]
        self._unused = [slot for position, slot in enumerate(self._unused) if position not in positions]
        return self._remove(choice) + filler

    def _choices(self, elements: int) -> Iterator[_Choice]:
        """Try the oldest gradients, then the newest, and then the oldest without one near their end."""
        totals, first, count = self._totals, self._first, len(self._slots)
        goal = totals[first] + elements
        if not 0 <= elements <= totals[count] - totals[first]:
            return
        reached = bisect_right(totals, goal, first) - 1
        if totals[reached] == goal:
            yield _Choice((0, -reached), first, reached)
        # The oldest may be another wrapper's.
        start = bisect_left(totals, totals[count] - elements, first + 1)
        if start < count and totals[count] - totals[start] == elements:
            yield _Choice((1, start), start, count)
        for end in range(reached + 1, min(reached + 1 + _SWAP_REACH, count) + 1):
            for skipped in range(max(end - 1 - _SWAP_REACH, first), end - 1):
                if totals[end] - totals[skipped + 1] + totals[skipped] == goal:
                    yield _Choice((2, -end, skipped), first, end, skipped)

    def _remove(self, choice: _Choice) -> list[Slot]:
        _, start, end, skipped = choice
        members = [self._slots[position] for position in range(start, end) if position != skipped]
        if start > self._first:
            del self._slots[start:], self._totals[start + 1 :]
        elif skipped is None:
            self._first = end
        else:
            self._first = end - 1
            self._slots[end - 1] = self._slots[skipped]
            self._totals[end - 1] = self._totals[end] - sent_elements(self._slots[skipped].tensor)
        return members


def _cut_ready_order(pattern: Pattern, calls: Sequence[int], gradients: Sequence[Slot]) -> list[Piece] | None:
    """Find for each call the waiting gradients that add up to it. Return None unless every gradient is placed."""
    waiting = {
        dtype: _Waiting([Slot(tensor=tensor) for tensor in pattern.unused if tensor.dtype == dtype])
        for dtype in dict.fromkeys(tensor.dtype for tensor in (*pattern.unused, *(slot.tensor for slot in gradients)))
    }
    coming, pieces = deque(gradients), []
    for index in calls:
        call = pattern.calls[index]
        for slot in _ready_by(call.after, coming):
            waiting[slot.tensor.dtype].add(slot)
        for dtype in sorted(waiting, key=lambda dtype: dtype != call.dtype):
            if call.elements and (members := waiting[dtype].take(call.elements)):
                pieces.append(Piece(calls=(index,), slots=tuple(members)))
                break
    return pieces if pieces and not coming and not any(waiting.values()) else None


def _cut_at_launches(pattern: Pattern, calls: Sequence[int], gradients: Sequence[Slot]) -> list[Piece] | None:
    """Give each hook that launched calls the gradients since the last one, whatever size was sent."""
    groups = [(after, tuple(group)) for after, group in groupby(calls, key=lambda call: pattern.calls[call].after)]
    # Uneven groups mean that follow-up calls came from another thread, at moments that say nothing.
    if len({len(group) for _, group in groups}) != 1:
        return None
    coming, pieces = deque(gradients), []
    for after, group in groups:
        slots = tuple(_ready_by(after, coming))
        if len({slot.tensor.dtype for slot in slots}) != 1:
            return None
        pieces.append(Piece(calls=group, slots=slots))
    return None if coming else pieces


def _sums_of(unused: list[Slot]) -> dict[int, Sequence[int]]:
    """Return the positions of the parameters that make up each total."""
    sizes = [sent_elements(slot.tensor) for slot in unused]
    sums: dict[int, Sequence[int]] = {0: ()}
    if len(sizes) <= _MOST_UNUSED_TO_COMBINE:
        for position, size in enumerate(sizes):
            sums = {total + size: (*chosen, position) for total, chosen in sums.items()} | sums
        return sums
    totals = [0, *accumulate(sizes)]
    for position, total in enumerate(totals):
        sums.setdefault(total, range(position))
        sums.setdefault(totals[-1] - total, range(position, len(sizes)))
    return sums


def sent_elements(tensor: Tensor) -> int:
    """Complex numbers travel as pairs of reals."""
    return tensor.elements * (2 if (tensor.dtype or "").startswith("complex") else 1)
