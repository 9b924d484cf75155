"""Buckets from the order in which gradients became ready, for traces that show no copies back."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from ddp_buckets_plugin.analysis.buckets.patterns import Call, Pattern
from ddp_buckets_plugin.analysis.buckets.pieces import Piece, sent_elements
from ddp_buckets_plugin.model.reduction import Slot

#: How far a gradient may be from its place in definition order: a layer's weight and bias often swap.
_SWAP_REACH = 3
#: With more unused parameters than this, only runs from either end of their list are tried.
_MOST_UNUSED_TO_COMBINE = 10


def cut_ready_order(pattern: Pattern, calls: Sequence[int], gradients: Sequence[Slot]) -> list[Piece] | None:
    """Find for each call the waiting gradients that add up to it. Return None unless every gradient is placed."""
    unused = [Slot(tensor=tensor) for tensor in pattern.unused]
    waiting: dict[str | None, list[Slot]] = {tensor.dtype: [] for tensor in pattern.unused}
    arrived, pieces = 0, []
    for index in calls:
        call = pattern.calls[index]
        while arrived < len(gradients) and (gradients[arrived].ready or 0) < call.after:
            waiting.setdefault(gradients[arrived].tensor.dtype, []).append(gradients[arrived])
            arrived += 1
        dtypes = sorted(waiting, key=lambda dtype: dtype != call.dtype)
        for dtype in dtypes:
            spare = [slot for slot in unused if slot.tensor.dtype == dtype]
            if members := _members(call, waiting[dtype], spare):
                placed = set(map(id, members))
                waiting[dtype] = [slot for slot in waiting[dtype] if id(slot) not in placed]
                unused = [slot for slot in unused if id(slot) not in placed]
                pieces.append(Piece(calls=(index,), slots=tuple(members)))
                break
    return pieces if pieces and arrived == len(gradients) and not any(waiting.values()) else None


def cut_at_launches(pattern: Pattern, calls: Sequence[int], gradients: Sequence[Slot]) -> list[Piece] | None:
    """Give each hook that launched calls the gradients since the last one, whatever size was sent."""
    groups = [(after, tuple(group)) for after, group in groupby(calls, key=lambda call: pattern.calls[call].after)]
    # Uneven groups mean that follow-up calls came from another thread, at moments that say nothing.
    if len({len(group) for _, group in groups}) != 1:
        return None
    pieces, start = [], 0
    for after, group in groups:
        slots = tuple(slot for slot in gradients if start <= (slot.ready or 0) < after)
        if len({slot.tensor.dtype for slot in slots}) != 1:
            return None
        pieces.append(Piece(calls=group, slots=slots))
        start = after
    return pieces if sum(len(piece.slots) for piece in pieces) == len(gradients) else None


def _members(call: Call, waiting: list[Slot], unused: list[Slot]) -> list[Slot] | None:
    if not call.elements:
        return None
    totals = [0, *accumulate(sent_elements(slot.tensor) for slot in waiting)]
    if totals[-1] == call.elements:
        return waiting
    for fillers in (_sums_of([]), _sums_of(unused)):
        for total, start, end, skipped in _runs(totals):
            if (filler := fillers.get(call.elements - total)) is not None:
                return [waiting[index] for index in range(start, end) if index != skipped] + filler
    return None


def _runs(totals: Sequence[int]) -> Iterator[tuple[int, int, int, int | None]]:
    """Yield the likely choices among the waiting gradients as (elements, start, end, the one left out)."""
    count = len(totals) - 1
    for end in range(count, -1, -1):
        yield totals[end], 0, end, None
    for start in range(1, count):  # Another wrapper's gradients are still waiting.
        yield totals[count] - totals[start], start, count, None
    for end in range(count, 1, -1):
        for skipped in range(max(end - 1 - _SWAP_REACH, 0), end - 1):
            yield totals[end] - totals[skipped + 1] + totals[skipped], 0, end, skipped


def _sums_of(unused: list[Slot]) -> dict[int, list[Slot]]:
    sums: dict[int, list[Slot]] = {0: []}
    if len(unused) <= _MOST_UNUSED_TO_COMBINE:
        for slot in unused:
            sums = {total + sent_elements(slot.tensor): [*chosen, slot] for total, chosen in sums.items()} | sums
        return sums
    totals = [0, *accumulate(sent_elements(slot.tensor) for slot in unused)]
    for position, total in enumerate(totals):
        sums.setdefault(total, unused[:position])
        sums.setdefault(totals[-1] - total, unused[position:])
    return sums
