"""The layout that a job keeps, chosen from its backward passes."""

from collections import Counter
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

#: What tells one wrapper's buckets from another's in any pass.
Signature = tuple[tuple[int | None, str | None, int | None], ...]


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
    if len(cuts) == 1:
        return Layout(cuts[0].buckets, cuts[0].wrappers)
    buckets: list[BucketContents] = []
    wrappers: list[Wrapper] = []
    known: Counter[Signature] = Counter()
    for cut in cuts:
        here: Counter[Signature] = Counter()
        numbers = {}
        for number, signature in signatures(cut.buckets).items():
            here[signature] += 1
            if here[signature] > known[signature]:
                numbers[number] = known.total()
                known[signature] += 1
                wrappers += cut.wrappers[number : number + 1]
        buckets += [replace(b, wrapper=numbers[b.wrapper]) for b in cut.buckets if b.wrapper in numbers]
    return Layout(tuple(buckets), tuple(wrappers) if len(wrappers) == known.total() else ())


def signatures(buckets: Sequence[BucketContents]) -> dict[int, Signature]:
    """By wrapper number, in rising order."""
    found: dict[int, list[tuple[int | None, str | None, int | None]]] = {}
    for bucket in buckets:
        found.setdefault(bucket.wrapper, []).append((bucket.size_bytes, bucket.dtype, bucket.parameter_count))
    return {number: tuple(found[number]) for number in sorted(found)}


def positions_in(layout: Sequence[BucketContents], sent: Sequence[BucketContents]) -> tuple[int, ...] | None:
    """Return where each bucket of a pass stands in the layout, or None if one of them is not in it."""
    if sent is layout:
        return tuple(range(len(sent)))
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
