"""Buckets from the reducer's copies back into the gradients, which come in bucket order."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from ddp_buckets_plugin.analysis.buckets.patterns import Pattern
from ddp_buckets_plugin.analysis.buckets.pieces import Piece, sent_elements
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.tensor import Tensor

#: Dead ends to try before giving up. Real traces need a handful at most.
_MOST_RETREATS = 200


def cut_copy_backs(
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
    """Return, bucket by bucket, the call that sent it and where its tensors end."""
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
    """Give each member the earliest gradient of its shape that was ready in time; one without is unused."""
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
    ready = [slot.ready for slot in slots if slot.ready is not None]
    return sum(abs(actual - expected) for actual, expected in zip(ready, sorted(ready), strict=True))
