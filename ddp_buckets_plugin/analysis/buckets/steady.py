"""The layout that a job keeps, chosen from its backward passes."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.cutting import Cut
from ddp_buckets_plugin.analysis.buckets.patterns import PassEvents
from ddp_buckets_plugin.analysis.buckets.setups import step_at
from ddp_buckets_plugin.model.reduction import BucketContents, Setup, Wrapper
from ddp_buckets_plugin.model.trace import Trace

#: A static graph, the slowest to settle, keeps its first layout for this many passes.
_PASSES_BEFORE_REBUILD = 2


class Layout(Struct, frozen=True):
    buckets: tuple[BucketContents, ...] = ()
    #: By the number that their buckets carry; empty unless all are known.
    wrappers: tuple[Wrapper, ...] = ()


def first_iterations(
    trace: Trace, passes: Sequence[tuple[PassEvents, Cut]], setups: Sequence[Setup], repeating: bool
) -> list[bool]:
    """Return for each pass whether it still used the layout from before the rebuild."""
    rebuilds = [setup.start_us for setup in setups if setup.kind == "rebuild"]
    synced = sum(bool(cut.buckets) for _, cut in passes)
    # A wrapper that is thrown away after one pass never rebuilds, and its first layout is the one that the job keeps.
    never_rebuilds = not rebuilds and (repeating or synced > _PASSES_BEFORE_REBUILD)
    flags = []
    for events, cut in passes:
        if never_rebuilds or not cut.buckets:
            flags.append(False)
        elif rebuilds and not repeating:
            flags.append(events.start_us < rebuilds[-1] and not events.pattern.searched_unused)
        else:
            flags.append(_looks_first(events, cut) or (repeating and _rebuilt_next(trace, events, cut, rebuilds)))
    return flags


def _looks_first(events: PassEvents, cut: Cut) -> bool:
    """Before the rebuild, parameters are in definition order and, since torch 1.12, in one bucket for each dtype."""
    if any(not events.pattern.calls[index].in_hook for index in cut.used_maps):
        return True
    return any(
        wrapper.walk == "ready_reversed" and _one_bucket_per_dtype([b for b in cut.buckets if b.wrapper == number])
        for number, wrapper in enumerate(cut.wrappers)
    )


def _one_bucket_per_dtype(buckets: Sequence[BucketContents]) -> bool:
    dtypes = [bucket.dtype for bucket in buckets if not (bucket.slots and bucket.slots[0].sparse)]
    return len(dtypes) == len(set(dtypes))


def _rebuilt_next(trace: Trace, events: PassEvents, cut: Cut, rebuilds: Sequence[float]) -> bool:
    step = step_at(trace, events.start_us)
    return _one_bucket_per_dtype(cut.buckets) and any(
        time_us > events.end_us and step_at(trace, time_us) == step for time_us in rebuilds
    )


def choose_layout(trace: Trace, passes: Sequence[tuple[PassEvents, Cut]]) -> Layout:
    """Return the buckets of the step that shows the most, the latest of equals. A window's edge can cut a pass."""

    def worth(layout: Layout) -> tuple[bool, int, int]:
        return bool(layout.wrappers), sum(bucket.size_bytes or 0 for bucket in layout.buckets), len(layout.buckets)

    best, seen = Layout(), set()
    for _, group in groupby(reversed(passes), key=lambda found: step_at(trace, found[0].start_us)):
        cuts = [cut for _, cut in group][::-1]
        if (key := tuple(map(id, cuts))) not in seen:
            seen.add(key)
            best = max(best, _combine(cuts), key=worth)
    return best


def _combine(cuts: Sequence[Cut]) -> Layout:
    """Join the passes of one step. A wrapper that sends in several of them counts once."""
    buckets: list[BucketContents] = []
    wrappers: list[Wrapper | None] = []
    for cut in cuts:
        new = list(cut.buckets)
        for number in range(len(wrappers)):
            sent_again = _positions_in(new, [bucket for bucket in buckets if bucket.wrapper == number]) or ()
            new = [bucket for position, bucket in enumerate(new) if position not in sent_again]
        numbers = {old: len(wrappers) + offset for offset, old in enumerate(sorted({b.wrapper for b in new}))}
        wrappers += [
            narrowed(cut.wrappers[old], [b for b in new if b.wrapper == old]) if cut.wrappers else None
            for old in numbers
        ]
        buckets += [replace(bucket, wrapper=numbers[bucket.wrapper]) for bucket in new]
    return Layout(tuple(buckets), () if None in wrappers else tuple(filter(None, wrappers)))


def narrowed(wrapper: Wrapper, buckets: Sequence[BucketContents]) -> Wrapper:
    """Return the wrapper with only the parameters of these buckets, the others having turned out not to be its own."""
    kept = {id(slot) for bucket in buckets for slot in bucket.slots}
    if len(kept) == len(wrapper.slots):
        return wrapper
    return replace(wrapper, slots=tuple(slot for slot in wrapper.slots if id(slot) in kept))


def place_in_layout(
    sent: tuple[BucketContents, ...], layout: Layout, gradient_count: int
) -> tuple[tuple[BucketContents, ...], tuple[int, ...]]:
    """Return a pass's buckets with what the layout knows of them, and their positions if all are part of it."""
    positions = _positions_in(layout.buckets, sent)
    if not positions:
        return sent, ()
    informed = []
    for own, position in zip(sent, positions, strict=True):
        known = layout.buckets[position]
        ready = [slot.ready for slot in known.slots]
        in_range = max(filter(None, ready), default=0) < gradient_count
        fits_pass = ready == [slot.ready for slot in own.slots] if own.slots else in_range
        informed.append(replace(known, wire_bytes=own.wire_bytes, slots=known.slots if fits_pass else own.slots))
    return tuple(informed), positions


def _positions_in(layout: Sequence[BucketContents], sent: Sequence[BucketContents]) -> tuple[int, ...] | None:
    positions: list[int] = []
    taken: set[int] = set()
    for bucket in sent:
        start = positions[-1] + 1 if positions else 0
        candidates = ((start + offset) % len(layout) for offset in range(len(layout)))
        found = next((index for index in candidates if index not in taken and same_bucket(layout[index], bucket)), None)
        if found is None:
            return None
        positions.append(found)
        taken.add(found)
    return tuple(positions)


def same_bucket(one: BucketContents, other: BucketContents) -> bool:
    """Whether nothing that is known of two buckets tells them apart."""
    pairs = ((one.size_bytes, other.size_bytes), (one.parameter_count, other.parameter_count))
    return all(first is None or second is None or first == second for first, second in pairs)
