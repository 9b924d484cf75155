"""From one rank's trace to DDP's buckets and options, the purpose of each collective, and what stays unknown."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BackwardPass, BucketContents, Reduction, Role, Setup, Wrapper
from ddp_buckets_plugin.model.trace import Phase, ReducerAction, Trace
from ddp_buckets_plugin.strategies.ddp.cutting import CutPasses, cut_pass
from ddp_buckets_plugin.strategies.ddp.recorded import apply_record
from ddp_buckets_plugin.strategies.ddp.steady import (
    RecoveredLayout,
    choose_layout,
    copy_numbers,
    find_setups,
    first_iterations,
    forward_of_calls,
    place_in_layout,
    rebuilt_sizes,
    setups_repeat,
)
from ddp_buckets_plugin.strategies.passes import (
    Pattern,
    find_passes,
    fullest_pattern,
    role_by_call,
    trained_parameters,
    unsent_pass,
)


def recover_reduction(trace: Trace) -> Reduction:
    passes = [(events, cut_pass(events.pattern)) for events in find_passes(trace)]
    forward_of = forward_of_calls(trace)
    setups = find_setups(trace, forward_of)
    repeating = setups_repeat(trace, setups)
    first = first_iterations(trace, passes, setups, repeating)
    early = [found for found, is_first in zip(passes, first, strict=True) if is_first]
    settled = [found for found, is_first in zip(passes, first, strict=True) if found[1].buckets and not is_first]

    fullest = fullest_pattern([events for events, _ in settled or early or passes])
    first_iteration = choose_layout(trace, early)
    layout, source = _best_layout(trace, choose_layout(trace, settled), setups, fullest)
    known = layout.buckets or first_iteration.buckets
    parameters = trained_parameters(trace, known, [events for events, _ in passes], fullest)
    backward = _backward_passes(trace, passes, first, layout)
    reduction = Reduction(
        has_reducer=True,
        passes=backward,
        buckets=layout.buckets,
        roles=_name_roles(trace, passes, setups, forward_of),
        warmup_steps=frozenset() if repeating else _warmup_steps(trace, backward, first, setups),
        parameters=parameters,
        wrappers=layout.wrappers if layout.buckets else _future_wrappers(first_iteration),
        source=source,
        unknown=_why_no_buckets(trace, passes, early) if not layout.buckets else None,
        omissions=_skipped_buckets_note(settled, layout) if source == "measured" else None,
        first_iteration=_named(first_iteration, layout).buckets,
        setups=setups,
        setups_repeat=repeating,
        nesting=max((cut.nesting for _, cut in passes), default=1),
        notes=_recovery_notes(trace, settled, layout, setups, source),
    )
    return _with_options(reduction, trace, passes)


def uses_ddp(trace: Trace) -> bool:
    """Other frameworks all-reduce in hooks too, and even share the class's name, so only these three signs count."""
    return (
        any(phase.kind == "ddp_forward" for phase in trace.phases)
        or bool(trace.reducer.are(ReducerAction.COPY_BACK).any())
        or bool(trace.record and trace.record.wrappers)
    )


def _best_layout(
    trace: Trace, traced: RecoveredLayout, setups: Sequence[Setup], pattern: Pattern | None
) -> tuple[RecoveredLayout, Literal["measured", "recorded", "derived"]]:
    """Prefer the record's layout. Without it, buckets of unknown size may get theirs from the rebuild's allocations."""
    if trace.record and (recorded := apply_record(trace.record, traced, pattern)) and recorded.buckets:
        reported = all(wrapper.buckets is not None for wrapper in trace.record.wrappers)
        confirmed = any(bucket.size_bytes for bucket in traced.buckets)
        return recorded, "recorded" if reported or confirmed else "derived"
    rebuilds = [setup for setup in setups if setup.kind == "rebuild"]
    unsized = traced.buckets and all(bucket.size_bytes is None for bucket in traced.buckets)
    if unsized and len(rebuilds) == 1 and (sizes := rebuilt_sizes(trace, rebuilds[0], len(traced.buckets))):
        sized = tuple(replace(bucket, size_bytes=size) for bucket, size in zip(traced.buckets, sizes, strict=True))
        return RecoveredLayout(sized), "derived"
    return traced, "measured"


def _future_wrappers(first_iteration: RecoveredLayout) -> tuple[Wrapper, ...]:
    """Return what the rebuild would start from, for a window that ends before it."""
    rebuilt = (wrapper for wrapper in first_iteration.wrappers if wrapper.walk != "definition")
    return tuple(Wrapper(walk="ready", slots=wrapper.slots) for wrapper in rebuilt)


def _named(first_iteration: RecoveredLayout, layout: RecoveredLayout) -> RecoveredLayout:
    """Carry recorded names over to the first iteration, whose gradients came in the same order."""
    names = {(slot.ready, slot.tensor): slot.name for bucket in layout.buckets for slot in bucket.slots if slot.name}
    if not names:
        return first_iteration
    return RecoveredLayout(
        tuple(
            replace(bucket, slots=tuple(replace(s, name=names.get((s.ready, s.tensor))) for s in bucket.slots))
            for bucket in first_iteration.buckets
        )
    )


def _backward_passes(
    trace: Trace, passes: CutPasses, first: Sequence[bool], layout: RecoveredLayout
) -> tuple[BackwardPass, ...]:
    placed: dict[tuple[int, int], tuple[tuple[BucketContents, ...], tuple[int, ...]]] = {}
    found = []
    for (events, cut), is_first, copy in zip(passes, first, copy_numbers(trace, passes), strict=True):
        if (id(cut), copy) not in placed:  # Equal passes share one cut.
            placed[id(cut), copy] = place_in_layout(cut.buckets, layout, len(events.pattern.tensors), copy)
        buckets, positions = (cut.buckets, ()) if is_first else placed[id(cut), copy]
        found.append(
            replace(
                unsent_pass(trace, events),
                buckets=buckets,
                sent_by=tuple(tuple(events.collectives[call] for call in calls) for calls in cut.calls),
                steady=bool(positions),
                positions=positions,
            )
        )
    return tuple(found)


def _warmup_steps(
    trace: Trace, passes: Sequence[BackwardPass], first: Sequence[bool], setups: Sequence[Setup]
) -> frozenset[int]:
    early = {found.step for found, is_first in zip(passes, first, strict=True) if is_first}
    last = max([*early, *(setup.step for setup in setups)], default=-1)
    # The step of the rebuild already sends the steady layout, so it stands in when the window has no later one.
    return frozenset(range(last + 1) if last + 1 < len(trace.steps) else early)


def _with_options(reduction: Reduction, trace: Trace, passes: CutPasses) -> Reduction:
    """Add DDP's arguments, from the record or from their signs in the passes, and whether ``no_sync`` is used."""
    synced = [(events.pattern, cut) for events, cut in passes if cut.buckets]
    lengths = {len(pattern.tensors) for pattern, _ in synced}
    accumulates = any(
        cut.method == "nothing_sent" and not events.pattern.copied_back and len(events.pattern.tensors) in lengths
        for events, cut in passes
    )
    if trace.record and (wrappers := trace.record.wrappers):
        return replace(
            reduction,
            bucket_views=all(wrapper.gradient_as_bucket_view for wrapper in wrappers),
            find_unused_parameters=any(wrapper.find_unused_parameters for wrapper in wrappers),
            static_graph=any(wrapper.static_graph for wrapper in wrappers),
            accumulates=accumulates,
        )
    if not synced:
        return reduction
    maps = [pattern.calls[index] for pattern, cut in synced for index in cut.used_maps]
    searches = any(pattern.searched_unused for pattern, _ in synced) or any(call.in_hook for call in maps)
    # Without the search, only a static graph gets by with parameters that have no gradient.
    has_unused = any(slot.ready is None for bucket in synced[-1][1].buckets for slot in bucket.slots)
    static = not searches and (has_unused or bool(maps))
    # Old releases of torch do not label the copy back. All that list their process groups in the trace do, so only
    # there does its absence prove bucket views.
    copies_back = any(pattern.copied_back for pattern, _ in synced)
    return replace(
        reduction,
        bucket_views=False if copies_back else (bool(trace.header.groups) or None),
        find_unused_parameters=None if static else searches,
        static_graph=True if static else (False if searches else None),
        accumulates=accumulates,
    )


def _name_roles(
    trace: Trace, passes: CutPasses, setups: Sequence[Setup], forward_of: dict[int, Phase]
) -> tuple[Role, ...]:
    roles = [role_by_call(call, index in forward_of) for index, call in enumerate(trace.collectives)]
    _name_joins(trace, roles, forward_of)
    for setup in setups:
        for index in setup.collectives:
            roles[index] = setup.kind
    for events, cut in passes:
        for call, index in zip(events.pattern.calls, events.collectives, strict=True):
            if call.in_hook:
                roles[index] = (
                    "bucket" if cut.nesting > 1 or cut.method == "unexplained" else "gradient_outside_buckets"
                )
        for position in cut.used_maps:
            roles[events.collectives[position]] = "used_parameter_map"
        for positions in cut.calls:
            for position in positions:
                roles[events.collectives[position]] = "bucket"
    return tuple(roles)


def _name_joins(trace: Trace, roles: list[Role], forward_of: dict[int, Phase]) -> None:
    """Under ``join()`` each forward opens with two all-reduces of one value."""
    calls_in: dict[Phase, list[int]] = {}
    for index, phase in sorted(forward_of.items()):
        calls_in.setdefault(phase, []).append(index)
    for calls in calls_in.values():
        singles = [index for index in calls if roles[index] == "metric" and trace.collectives[index].elements == 1]
        if len(singles) >= 2 and singles[0] == calls[0]:
            roles[singles[0]] = roles[singles[1]] = "join"


def _why_no_buckets(trace: Trace, passes: CutPasses, early: CutPasses) -> str:
    if trace.thinned:
        return Reason.EVENTS_MISSING
    methods = {cut.method for _, cut in passes}
    own_calls = sum(call.caller == "AccumulateGrad" for call in trace.collectives)
    if any(own_calls >= len(events.pattern.tensors) > 1 for events, _ in passes) or (
        trace.record and any(not w.has_reducer for w in trace.record.wrappers)
    ):
        return Reason.PYTHON_REDUCER
    if "unexplained" in methods:
        return Reason.HOOK_CHANGES_SIZES
    if early:
        return Reason.BEFORE_REBUILD
    if not trace.complete:
        return Reason.CUT_BEFORE_PASS
    if passes:
        return Reason.UPDATES_WITHOUT_SENDING if trace.updates else Reason.NO_PASS_SENDS
    has_backward = any(phase.kind == "backward" for phase in trace.phases)
    return Reason.NOTHING_ACCUMULATES if has_backward and trace.updates else Reason.NO_BACKWARD_PASS


def _skipped_buckets_note(settled: CutPasses, layout: RecoveredLayout) -> str | None:
    """Say so if the reducer has buckets that were never sent."""
    if not layout.wrappers or not any(events.pattern.searched_unused for events, _ in settled):
        return None
    placed = sum(slot.ready is None for bucket in layout.buckets for slot in bucket.slots)
    skipped = min(len(events.pattern.unused) for events, _ in settled) - placed
    return Reason.BUCKETS_SKIPPED if skipped > 0 else None


def _recovery_notes(
    trace: Trace, settled: CutPasses, layout: RecoveredLayout, setups: Sequence[Setup], source: str
) -> tuple[str, ...]:
    if not layout.buckets:
        return ()
    notes: list[str] = []
    named = any(slot.name for slot in layout.buckets[0].slots)
    if source == "derived":
        notes.append(Reason.LAYOUT_FROM_READY_ORDER if named else Reason.SIZES_FROM_ALLOCATIONS)
    if any(len(calls) > 1 for _, cut in settled for calls in cut.calls):
        notes.append(Reason.HOOK_SPLITS)
    elif any(bucket.wire_bytes not in (None, bucket.size_bytes) for bucket in layout.buckets):
        notes.append(Reason.HOOK_COMPRESSES)
    if any(cut.nesting > 1 for _, cut in settled):
        notes.append(Reason.ONE_OF_NESTED_WRAPPERS)
    if any(slot.sparse for bucket in layout.buckets for slot in bucket.slots):
        notes.append(Reason.SPARSE_BUCKET)
    if source == "measured":
        notes += _plain_trace_notes(trace, settled, layout, setups)
    return tuple(notes)


def _plain_trace_notes(trace: Trace, settled: CutPasses, layout: RecoveredLayout, setups: Sequence[Setup]) -> list[str]:
    notes: list[str] = []
    if len(layout.wrappers) > 1:
        notes.append(Reason.WRAPPERS_TOLD_APART)
    if any(not wrapper.exact_order for wrapper in layout.wrappers):
        notes.append(Reason.MEMBERS_FROM_SUMS)
    order_shown = any(cut.method == "copy_back" for _, cut in settled)
    may_be_first = len(settled) <= 2 and not setups and trace.steps[0].number == 0
    if may_be_first and not order_shown and len(layout.buckets) == 1:
        notes.append(Reason.MAY_BE_FIRST_ITERATION)
    return notes
