"""The recorder's account of the buckets, joined to what the trace shows."""

from collections import defaultdict, deque
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.record import Record, RecordedWrapper
from ddp_buckets_plugin.model.reduction import BucketContents, Slot, Walk, Wrapper
from ddp_buckets_plugin.model.tensor import Tensor, total_if_known
from ddp_buckets_plugin.strategies.ddp.rule import Rule, assign_buckets
from ddp_buckets_plugin.strategies.ddp.steady import RecoveredLayout, narrowed, same_bucket
from ddp_buckets_plugin.strategies.passes import Pattern, gradient_slots


def apply_record(record: Record, traced: RecoveredLayout, pattern: Pattern | None) -> RecoveredLayout | None:
    """Return the layout with each recorded wrapper in the place of the buckets that it sent.

    ``pattern`` is a pass of the trace, to find each parameter's gradient in. Return None if no wrapper fits.
    """
    placed: dict[int, BucketContents] = {}
    # Buckets that the trace does not show, each with the position of the bucket that it follows.
    unsent: list[tuple[int, BucketContents]] = []
    wrappers: list[Wrapper] = []
    # Backward reaches the wrapper that was made last first.
    for recorded in reversed(_distinct_wrappers(record, keep_twins=bool(traced.buckets))):
        order = _walk_order(recorded)
        if not recorded.has_reducer or order is None:
            continue
        walk = _walk(recorded, record)
        slots = _slots(recorded, pattern)
        members = _members(recorded, [slots[index] for index in order], order, walk)
        places = _places(recorded, members, slots, traced.buckets, placed)
        if traced.buckets and all(place is None for place in places):
            continue
        last = -1
        for indices, place in zip(members, places, strict=True):
            sent = None if place is None else traced.buckets[place]
            if sent is not None and [slot.tensor for slot in sent.slots] == [slots[i].tensor for i in indices]:
                for index, slot in zip(indices, sent.slots, strict=True):
                    slots[index] = replace(slots[index], ready=slot.ready, module=slot.module)
            contents = _contents([slots[index] for index in indices], len(wrappers), sent)
            if place is None:
                unsent.append((last if traced.buckets else len(wrappers), contents))
            else:
                placed[place], last = contents, place
        limits = recorded.limits_bytes or None
        wrappers.append(Wrapper(walk=walk, slots=tuple(slots[index] for index in order), limits_bytes=limits))
    return _merge(traced, placed, unsent, wrappers) if wrappers else None


def _distinct_wrappers(record: Record, *, keep_twins: bool) -> list[RecordedWrapper]:
    """Leave out a wrapper around a wrapper, whose names are the inner one's with ``module.`` before them.

    Two with equal names may be two copies of a model, or one model that was wrapped twice. Only the buckets in a trace
    can tell, so both are kept only under ``keep_twins``.
    """
    found, seen = [], set()
    for wrapper in record.wrappers:
        names = tuple(parameter.name for parameter in wrapper.parameters)
        inner = tuple(name.removeprefix("module.") for name in names)
        if inner not in seen or (keep_twins and inner == names):
            found.append(wrapper)
        seen.add(names)
    return found


def _walk(recorded: RecordedWrapper, record: Record) -> Walk:
    if recorded.find_unused_parameters and not recorded.static_graph:
        return "definition"
    return "ready_reversed" if record.environment.get("DDP_SET_LAST_BUCKET_CAP") == "1" else "ready"


def _walk_order(recorded: RecordedWrapper) -> list[int] | None:
    """Return the reducer's parameters in the order that its rule takes them, or None before any backward pass."""
    reduced = [index for index, parameter in enumerate(recorded.parameters) if parameter.in_reducer]
    if recorded.find_unused_parameters and not recorded.static_graph:
        return reduced
    known = set(reduced)
    ready = [index for index in dict.fromkeys(recorded.ready_order) if index in known]
    # A static graph puts its unused parameters last, in an order that only its buckets show.
    rest = [index for bucket in recorded.buckets or () for index in bucket if index in known] + reduced
    return list(dict.fromkeys(ready + rest)) if ready or recorded.buckets else None


def _slots(recorded: RecordedWrapper, pattern: Pattern | None) -> list[Slot]:
    """Return a slot for each parameter, with its gradient's place in the trace's passes."""
    order = list(dict.fromkeys(recorded.ready_order)) or list(reversed(range(len(recorded.parameters))))
    ready = {index: position for position, index in enumerate(order)}
    if pattern is not None and any(pattern.tensors):
        waiting: defaultdict[Tensor, deque[int]] = defaultdict(deque)
        for slot in gradient_slots(pattern, only_copied=False):
            waiting[slot.tensor].append(slot.ready or 0)
        for index in order:
            if index < len(recorded.parameters) and (queue := waiting[recorded.parameters[index].tensor]):
                ready[index] = queue.popleft()
    elif pattern is not None and len(order) != len(pattern.tensors):
        # Without shapes, and with other gradients in the pass, spread the recorded order evenly over it.
        ready = {index: position * len(pattern.tensors) // len(order) for index, position in ready.items()}
    return [
        Slot(tensor=parameter.tensor, name=parameter.name, ready=ready.get(index), sparse=parameter.sparse)
        for index, parameter in enumerate(recorded.parameters)
    ]


def _members(recorded: RecordedWrapper, walked: list[Slot], order: list[int], walk: Walk) -> list[Sequence[int]]:
    """Return each bucket's positions in ``recorded.parameters``: as the reducer reported them, or else by the rule."""
    if recorded.buckets is not None:
        return [bucket for bucket in recorded.buckets if bucket]
    if not recorded.limits_bytes:
        return []
    return [[order[i] for i in bucket.members] for bucket in assign_buckets(walked, Rule(recorded.limits_bytes, walk))]


def _places(
    recorded: RecordedWrapper,
    members: Sequence[Sequence[int]],
    slots: Sequence[Slot],
    traced: Sequence[BucketContents],
    placed: dict[int, BucketContents],
) -> list[int | None]:
    """Find a wrapper's buckets, in their order, among those sent. Only skipped ones may be missing."""
    places: list[int | None] = []
    start = 0
    for indices in members:
        contents = _contents([slots[index] for index in indices], 0, None)
        if recorded.skip_unused_buckets and all(slot.ready is None for slot in contents.slots):
            places.append(None)
            continue
        found = next(
            (i for i in range(start, len(traced)) if i not in placed and same_bucket(traced[i], contents)), None
        )
        if found is None and not recorded.skip_unused_buckets:
            return [None] * len(members)
        places.append(found)
        start = start if found is None else found + 1
    return places


def _contents(slots: Sequence[Slot], wrapper: int, sent: BucketContents | None) -> BucketContents:
    return BucketContents(
        wrapper=wrapper,
        size_bytes=total_if_known(slot.tensor.size_bytes for slot in slots),
        wire_bytes=sent.wire_bytes if sent else None,
        dtype=slots[0].tensor.dtype,
        slots=tuple(slots),
        parameter_count=len(slots),
    )


def _merge(
    traced: RecoveredLayout,
    placed: dict[int, BucketContents],
    unsent: Sequence[tuple[int, BucketContents]],
    wrappers: list[Wrapper],
) -> RecoveredLayout:
    """Put the recorded buckets in launch order among those of wrappers that were not recorded."""
    numbers: dict[int, int] = {}
    rows = list(placed.items())
    for position, bucket in enumerate(traced.buckets):
        if position not in placed:
            rows.append(
                (position, replace(bucket, wrapper=numbers.setdefault(bucket.wrapper, len(wrappers) + len(numbers))))
            )
    buckets = tuple(bucket for _, bucket in sorted([*rows, *unsent], key=lambda row: row[0]))
    if numbers and not traced.wrappers:
        return RecoveredLayout(buckets)
    others = [narrowed(traced.wrappers[old], [b for b in buckets if b.wrapper == new]) for old, new in numbers.items()]
    return RecoveredLayout(buckets, (*wrappers, *others))
