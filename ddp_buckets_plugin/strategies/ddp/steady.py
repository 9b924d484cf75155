"""When DDP built a wrapper or rebuilt its buckets, and so which layout the job keeps."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.reduction import BucketContents, Setup, SetupKind, Wrapper
from ddp_buckets_plugin.model.trace import CPU, Phase, Trace
from ddp_buckets_plugin.strategies.ddp.cutting import Cut, CutPasses
from ddp_buckets_plugin.strategies.passes import PassEvents, calls_between, step_at

#: A static graph, the slowest to settle, keeps its first layout for this many passes.
_PASSES_BEFORE_REBUILD = 2


class RecoveredLayout(Struct, frozen=True):
    buckets: tuple[BucketContents, ...] = ()
    #: By the number that their buckets carry; empty unless all are known.
    wrappers: tuple[Wrapper, ...] = ()


def forward_of_calls(trace: Trace) -> dict[int, Phase]:
    """Map the position of each call that was made within DDP's forward pass to the innermost such pass."""
    return {
        index: phase
        for phase in trace.phases
        if phase.kind == "ddp_forward"
        for index in calls_between(trace, phase.start_us, phase.end_us)
    }


def find_setups(trace: Trace, forward_of: dict[int, Phase]) -> tuple[Setup, ...]:
    broadcasts: defaultdict[Phase, list[int]] = defaultdict(list)
    for index, phase in sorted(forward_of.items()):
        if trace.collectives[index].operation == "broadcast":
            broadcasts[phase].append(index)
    rebuilds = [
        _setup(trace, "rebuild", calls[:2], start_us=phase.start_us)
        for phase, calls in _rebuilding_forwards(trace, broadcasts).items()
    ]
    return tuple(sorted([*rebuilds, *_constructors(trace, forward_of)], key=lambda setup: setup.start_us))


def setups_repeat(trace: Trace, setups: Sequence[Setup]) -> bool:
    """Whether wrappers are built or rebuilt again and again.

    Rebuilds in two steps can be normal: each wrapper rebuilds once, and a static graph does so a step after the others.
    """
    built_in = {setup.step for setup in setups if setup.kind == "constructor"}
    rebuilds = {
        (setup.step, trace.collectives[setup.collectives[0]].elements) for setup in setups if setup.kind == "rebuild"
    }
    steps_by_size = Counter(size for _, size in rebuilds)
    return len(built_in) > 1 or len({step for step, _ in rebuilds}) > 2 or max(steps_by_size.values(), default=0) > 1


def rebuilt_sizes(trace: Trace, rebuild: Setup, count: int) -> list[int] | None:
    """Read the new buckets' sizes off the host allocator, which unlike CUDA's does not round them.

    The reducer allocates them one after another, once it has freed the tensors that it broadcast.
    """
    events = trace.allocations
    last_call = trace.collectives[rebuild.collectives[-1]]
    start = int(events.time_us.searchsorted(last_call.launch_us))
    rows = slice(start, start + count + 16)
    sizes = events.size_bytes[rows].tolist()
    if trace.has_kernels or (events.device[rows] != CPU).any():
        return None
    # The second broadcast holds an int32 for each bucket.
    freed = [position for position, size in enumerate(sizes) if size == -4 * count]
    after = [size for size in sizes[freed[-1] :] if size > 0] if freed else []
    return after[:count] if len(after) >= count else None


def _rebuilding_forwards(trace: Trace, broadcasts: dict[Phase, list[int]]) -> dict[Phase, list[int]]:
    """Of the forward passes that broadcast something, return those that began with a rebuild."""
    if all(trace.collectives[calls[0]].dtype for calls in broadcasts.values()):
        return {
            phase: calls for phase, calls in broadcasts.items() if _is_rebuild([trace.collectives[i] for i in calls])
        }
    # Without types, the broadcasts of buffers look the same. But every step has those, so look for steps with more.
    forwards = Counter(step_at(trace, phase.start_us) for phase in trace.phases if phase.kind == "ddp_forward")
    totals = dict.fromkeys(forwards, 0)
    for phase, calls in broadcasts.items():
        totals[step_at(trace, phase.start_us)] += len(calls)
    spare = {step: total - min(totals.values()) for step, total in totals.items()}
    found = {}
    for phase, calls in broadcasts.items():
        step = step_at(trace, phase.start_us)
        # A rebuild adds two broadcasts. Further forward passes, as for an evaluation, would explain those too.
        if len(calls) >= 2 and spare[step] >= 2 and forwards[step] == min(forwards.values()):
            found[phase] = calls
            spare[step] -= 2
    return found


def _is_rebuild(calls: Sequence[Collective]) -> bool:
    """Rank 0 sends each parameter's position and the bucket count, then each bucket's length."""
    if len(calls) < 2 or not calls[0].dtype == calls[1].dtype == "int32":
        return False
    return (calls[0].elements or 0) > (calls[1].elements or 0) > 0


def _constructors(trace: Trace, forward_of: dict[int, Phase]) -> list[Setup]:
    """A new wrapper gathers the parameter count, then broadcasts the shapes and the values."""
    calls, found = trace.collectives, []
    for index, call in enumerate(calls):
        if call.operation != "all_gather" or (call.elements, call.dtype) != (1, "int64") or index in forward_of:
            continue
        end = index + 1
        while end < len(calls) and calls[end].operation == "broadcast" and end not in forward_of:
            end += 1
        # An object broadcast also starts with an int64, but goes on with bytes.
        if end - index > 2 and calls[index + 1].dtype == "int64" and calls[index + 2].dtype != "uint8":
            found.append(_setup(trace, "constructor", range(index, end), start_us=call.launch_us))
    return found


def _setup(trace: Trace, kind: SetupKind, calls: Sequence[int], *, start_us: float) -> Setup:
    last = trace.collectives[calls[-1]]
    return Setup(
        kind=kind,
        step=step_at(trace, start_us),
        collectives=tuple(calls),
        start_us=start_us,
        end_us=max(last.launch_us, last.end_us or 0.0),
    )


def first_iterations(trace: Trace, passes: CutPasses, setups: Sequence[Setup], repeating: bool) -> list[bool]:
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


def choose_layout(trace: Trace, passes: CutPasses) -> RecoveredLayout:
    """Return the buckets of the step that shows the most, the latest of equals. A window's edge can cut a pass."""

    def worth(layout: RecoveredLayout) -> tuple[bool, int, int]:
        return bool(layout.wrappers), sum(bucket.size_bytes or 0 for bucket in layout.buckets), len(layout.buckets)

    best, seen = RecoveredLayout(), set()
    numbered = list(zip(passes, copy_numbers(trace, passes), strict=True))
    for _, group in groupby(reversed(numbered), key=lambda found: step_at(trace, found[0][0].start_us)):
        cuts = [(cut, copy) for (_, cut), copy in group][::-1]
        if (key := tuple((id(cut), copy) for cut, copy in cuts)) not in seen:  # Equal passes share one cut.
            seen.add(key)
            best = max(best, _combine(cuts), key=worth)
    return best


def copy_numbers(trace: Trace, passes: CutPasses) -> list[int]:
    """Return for each pass which copy of its model it sends, where a job has several, such as twin critics.

    Their buckets are equal, so they are simply taken in turn.
    """
    alike: defaultdict[tuple[int, Hashable], list[int]] = defaultdict(list)
    for at, (events, cut) in enumerate(passes):
        alike[step_at(trace, events.start_us), sizes_of(cut.buckets)].append(at)
    numbers = [0] * len(passes)
    copies: dict[Hashable, int] = {}
    for (_, sizes), own in alike.items():
        if len(own) > 1 and sizes not in copies:
            copies[sizes] = _count_copies(trace, [passes[at][0] for at in own], passes[own[0]][1])
        for turn, at in enumerate(own):
            numbers[at] = turn % copies.get(sizes, 1)
    return numbers


def sizes_of(buckets: Sequence[BucketContents]) -> Hashable:
    return tuple((bucket.size_bytes, bucket.parameter_count) for bucket in buckets)


def _count_copies(trace: Trace, passes: Sequence[PassEvents], cut: Cut) -> int:
    """The record lists them. Without it, each must begin gradients of its own, and one optimizer must update all."""
    tensors = Counter(slot.tensor for bucket in cut.buckets for slot in bucket.slots)
    if not tensors:
        return 1
    if trace.record and trace.record.wrappers:
        recorded = (Counter(one.tensor for one in each.parameters if one.in_reducer) for each in trace.record.wrappers)
        return max(sum(own == tensors for own in recorded) // cut.nesting, 1)
    begun = sum(not trace.gradients.added[events.first_gradient] for events in passes)
    if any(update.shapes is None and update.count == begun * tensors.total() for update in trace.updates):
        return max(begun, 1)
    shapes = Counter(tensor.shape for tensor in tensors.elements())
    updated = (dict(listed or ()) for listed in {update.shapes for update in trace.updates})
    most = max((min(own.get(shape, 0) // count for shape, count in shapes.items()) for own in updated), default=1)
    return max(min(most, begun), 1)


def _combine(cuts: Sequence[tuple[Cut, int]]) -> RecoveredLayout:
    """Join the passes of one step, each with its copy's number. A wrapper that sends in several counts once."""
    buckets: list[BucketContents] = []
    wrappers: list[Wrapper | None] = []
    for cut, copy in cuts:
        new = list(cut.buckets)
        is_new_copy = copy and not _positions_in(buckets, new * (copy + 1))
        for number in range(0 if is_new_copy else len(wrappers)):
            sent_again = _positions_in(new, [bucket for bucket in buckets if bucket.wrapper == number]) or ()
            new = [bucket for position, bucket in enumerate(new) if position not in sent_again]
        numbers = {old: len(wrappers) + offset for offset, old in enumerate(sorted({b.wrapper for b in new}))}
        wrappers += [
            narrowed(cut.wrappers[old], [b for b in new if b.wrapper == old]) if cut.wrappers else None
            for old in numbers
        ]
        buckets += [replace(bucket, wrapper=numbers[bucket.wrapper]) for bucket in new]
    return RecoveredLayout(tuple(buckets), () if None in wrappers else tuple(filter(None, wrappers)))


def narrowed(wrapper: Wrapper, buckets: Sequence[BucketContents]) -> Wrapper:
    """Return the wrapper with only the parameters of these buckets, the others having turned out not to be its own."""
    kept = {id(slot) for bucket in buckets for slot in bucket.slots}
    if len(kept) == len(wrapper.slots):
        return wrapper
    return replace(wrapper, slots=tuple(slot for slot in wrapper.slots if id(slot) in kept))


def place_in_layout(
    sent: tuple[BucketContents, ...], layout: RecoveredLayout, gradient_count: int, copy: int
) -> tuple[tuple[BucketContents, ...], tuple[int, ...]]:
    """Return a pass's buckets with what the layout knows of them, and their positions if all are part of it."""
    with_earlier_copies = _positions_in(layout.buckets, sent * (copy + 1)) or _positions_in(layout.buckets, sent)
    if not with_earlier_copies:
        return sent, ()
    positions, informed = with_earlier_copies[-len(sent) :], []
    for own, position in zip(sent, positions, strict=True):
        known = layout.buckets[position]
        ready = [slot.ready for slot in known.slots]
        in_range = max(filter(None, ready), default=0) < gradient_count
        fits_pass = ready == [slot.ready for slot in own.slots] if own.slots else in_range
        informed.append(replace(known, wire_bytes=own.wire_bytes, slots=known.slots if fits_pass else own.slots))
    return tuple(informed), positions


def _positions_in(layout: Sequence[BucketContents], sent: Sequence[BucketContents]) -> tuple[int, ...] | None:
    """Find each bucket of ``sent`` in the layout, searching on from the one before. None if any is missing."""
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
