"""Which wrapper each bucket of a pass belongs to, and which caps can have produced a wrapper's layout."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import Slot, Walk, Wrapper
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.strategies.ddp.rule import DEFAULT_CAP_BYTES, FIRST_LIMIT_BYTES, bucket_kind
from ddp_buckets_plugin.strategies.passes import in_ready_order

#: Splitting tries every stretch of buckets, so beyond this many they are left with one wrapper.
_MOST_BUCKETS_TO_SPLIT = 256


class Piece(Struct, frozen=True, kw_only=True):
    """A bucket whose wrapper is not known yet."""

    #: Positions in ``Pattern.calls``.
    calls: tuple[int, ...]
    slots: tuple[Slot, ...] = ()
    parameter_count: int | None = None
    #: Pieces of different chains are known to belong to different wrappers.
    chain: int = 0
    #: Above 0 when its slots run against the ready order, below 0 when they follow it.
    reversal: int = 0


class CapInterval(Struct, frozen=True):
    """The caps above ``low_bytes`` and up to ``high_bytes``."""

    low_bytes: int
    high_bytes: float

    def admits(self, cap_bytes: int) -> bool:
        return self.low_bytes < cap_bytes <= self.high_bytes

    def roundest_bytes(self) -> int:
        """Return the cap in the interval that a person is most likely to have typed."""
        if self.admits(DEFAULT_CAP_BYTES):
            return DEFAULT_CAP_BYTES
        for step_mb in (100, 50, 10, 5, 1, 0.5, 0.1, 0.01, 0.001):
            cap_bytes = int((self.low_bytes // (step_mb * MIB) + 1) * step_mb * MIB)
            if self.admits(cap_bytes):
                return cap_bytes
        return self.low_bytes + 1


def split_wrappers(
    pieces: Sequence[Piece], *, most: int, keeps_definition_order: bool, order_is_known: bool
) -> tuple[list[int], tuple[Wrapper, ...]]:
    """Return each piece's wrapper number, and the wrappers if every piece's members are known.

    A trace does not label wrappers. They are told apart by the order of copies back, by gradients that interleave,
    and else by a bucket that is too small to have been anything but a wrapper's last.

    There are at most ``most``. ``keeps_definition_order`` says that some wrapper searches for unused parameters, and so
    never rebuilds its buckets. ``order_is_known`` says that the copies back showed the order within each bucket.
    """
    if not pieces or not all(piece.slots for piece in pieces):
        return [0] * len(pieces), ()

    def walk_of(group: Sequence[Piece]) -> Walk:
        reversal = sum(piece.reversal for piece in group)
        if not keeps_definition_order:
            return "ready_reversed" if reversal > 0 else "ready"
        # Of several wrappers, only some may search for unused parameters.
        ready = [slot.ready or 0 for piece in group for slot in piece.slots]
        return "ready" if most > 1 and reversal < 0 and ready == sorted(ready) else "definition"

    def filled(group: Sequence[Piece]) -> list[Sequence[Slot]]:
        return fill_order([piece.slots for piece in group], walk_of(group), order_is_known)

    def fits(test: Callable[[Sequence[Sequence[Slot]]], bool], part: Sequence[Piece]) -> bool:
        return (walk_of(part) != "ready" or _unused_come_last(part)) and test(filled(part))

    groups = _chains(pieces, interleave=most > 1 and not order_is_known and not keeps_definition_order)
    for group in list(groups):
        spare = most - len(groups)
        if spare > 0 and len(group) <= _MOST_BUCKETS_TO_SPLIT and not fits(_fits_default, group):
            # A bucket that closes at the first bucket's 1 MiB limit hardly does so by chance, so it starts a wrapper.
            parts = _fewest_parts(group, spare + 1, partial(fits, _fits_default), cut_early=True)
            if parts := parts or _fewest_parts(group, spare + 1, partial(fits, _fits_some_cap), cut_early=False):
                groups.remove(group)
                groups += parts
    groups.sort(key=lambda group: group[0].calls)
    number_of = {piece.calls: number for number, group in enumerate(groups) for piece in group}
    wrappers = tuple(
        replace(_wrapper(walk_of(group), filled(group), order_is_known), exact_members=most == 1) for group in groups
    )
    return [number_of[piece.calls] for piece in pieces], wrappers


def fill_order(launched: Sequence[Sequence[Slot]], walk: Walk, order_is_known: bool) -> list[Sequence[Slot]]:
    """Return the buckets in the order in which DDP's rule filled them.

    Only under the "ready" walk is that the order of their launches. Under the others the last one filled is sent
    first, and where the order within a bucket is not known, it is taken to be the reverse of the ready order.
    """
    if walk == "ready":
        return list(launched)
    return [slots if order_is_known else slots[::-1] for slots in reversed(launched)]


def _wrapper(walk: Walk, filled: Sequence[Sequence[Slot]], order_is_known: bool) -> Wrapper:
    slots = [slot for bucket in filled for slot in bucket]
    if walk == "definition":
        return Wrapper(walk=walk, slots=tuple(slots), exact_order=order_is_known)
    # The order comes from the gradients and not from the buckets, or the prediction could not fail.
    return Wrapper(walk=walk, slots=in_ready_order(slots))


def _unused_come_last(pieces: Sequence[Piece]) -> bool:
    """A static graph's rebuild appends the unused parameters to the ready order."""
    ended: set[str | None] = set()
    for piece in pieces:
        if piece.slots[0].ready is not None and piece.slots[0].tensor.dtype in ended:
            return False
        if piece.slots[-1].ready is None:
            ended.add(piece.slots[0].tensor.dtype)
    return True


def _chains(pieces: Sequence[Piece], *, interleave: bool) -> list[list[Piece]]:
    """Group the pieces so that no wrapper has some in two groups. A group may still hold several wrappers."""
    if not interleave:
        numbers = sorted({piece.chain for piece in pieces})
        return [[piece for piece in pieces if piece.chain == number] for number in numbers]
    # One wrapper's buckets of one dtype follow each other in ready order, so those that overlap have two owners.
    chains: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: _ready_range(piece)[0]):
        home = next((chain for chain in chains if not _overlaps(chain, piece)), None)
        if home is None:
            chains.append([piece])
        else:
            home.append(piece)
    return [sorted(chain, key=lambda piece: piece.calls) for chain in chains]


def _ready_range(piece: Piece) -> tuple[float, float]:
    ready = [slot.ready for slot in piece.slots if slot.ready is not None]
    return (min(ready), max(ready)) if ready else (math.inf, math.inf)


def _overlaps(chain: Sequence[Piece], piece: Piece) -> bool:
    kind = bucket_kind(piece.slots[0])
    last = next((other for other in reversed(chain) if bucket_kind(other.slots[0]) == kind), None)
    return last is not None and _ready_range(last)[1] > _ready_range(piece)[0]


def _fewest_parts(
    pieces: list[Piece], most: int, fits: Callable[[Sequence[Piece]], bool], *, cut_early: bool
) -> list[list[Piece]] | None:
    """Split into the fewest stretches that each fit, or return None if that takes more than ``most``."""
    # The best split of the pieces from each position on.
    best: dict[int, list[list[Piece]]] = {len(pieces): []}
    for start in reversed(range(len(pieces))):
        for end in sorted(best, key=lambda end: (len(best[end]), end if cut_early else -end)):
            if len(best[end]) < most and fits(pieces[start:end]):
                best[start] = [pieces[start:end], *best[end]]
                break
    return best.get(0)


def cap_interval(buckets: Sequence[Sequence[Slot]], *, small_first: bool) -> CapInterval | None:
    """Return the caps under which the rule fills ``buckets`` in this order, or None if there are none.

    ``small_first`` says that the first bucket of each dtype closes at 1 MiB instead.
    """
    by_dtype: dict[str | None, list[Sequence[Slot]]] = {}
    for slots in buckets:
        if slots and not slots[0].sparse:
            by_dtype.setdefault(slots[0].tensor.dtype, []).append(slots)
    low, high = 0, math.inf
    for series in by_dtype.values():
        for position, slots in enumerate(series):
            still_open = sum(slot.tensor.size_bytes or 0 for slot in slots[:-1])
            closed_at = math.inf if position == len(series) - 1 else still_open + (slots[-1].tensor.size_bytes or 0)
            if position > 0 or not small_first:
                low, high = max(low, still_open), min(high, closed_at)
            elif not still_open < FIRST_LIMIT_BYTES <= closed_at:
                return None
    return CapInterval(low, high) if low < high else None


def _fits_default(buckets: Sequence[Sequence[Slot]]) -> bool:
    interval = cap_interval(buckets, small_first=True)
    return interval is not None and interval.admits(DEFAULT_CAP_BYTES)


def _fits_some_cap(buckets: Sequence[Sequence[Slot]]) -> bool:
    return any(cap_interval(buckets, small_first=small_first) for small_first in (True, False))
