"""From one rank's trace to its buckets, its backward passes and the purpose of each collective."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.caveats import layout_gap, layout_notes, why_no_buckets
from ddp_buckets_plugin.analysis.buckets.cutting import Cut, cut_pass
from ddp_buckets_plugin.analysis.buckets.options import read_options
from ddp_buckets_plugin.analysis.buckets.patterns import PassEvents, Pattern, find_passes
from ddp_buckets_plugin.analysis.buckets.pieces import gradient_slots
from ddp_buckets_plugin.analysis.buckets.recorded import apply_record
from ddp_buckets_plugin.analysis.buckets.roles import name_roles
from ddp_buckets_plugin.analysis.buckets.setups import (
    find_setups,
    forward_of_calls,
    rebuilt_sizes,
    setups_repeat,
    step_at,
)
from ddp_buckets_plugin.analysis.buckets.steady import Layout, choose_layout, first_iterations, place_in_layout
from ddp_buckets_plugin.model.reduction import BackwardPass, BucketContents, Reduction, Setup, Slot, Wrapper
from ddp_buckets_plugin.model.trace import ReducerAction, Trace


def recover_reduction(trace: Trace) -> Reduction:
    is_ddp = _is_ddp(trace)
    found = find_passes(trace) if trace.steps else []
    if not trace.complete and not trace.has_kernels:
        found = found[:-1]  # The file ends among the host's events, so the last pass may lack some.
    passes = [(events, cut_pass(events.pattern) if is_ddp else Cut(method="nothing_sent")) for events in found]
    forward_of = forward_of_calls(trace)
    setups = find_setups(trace, forward_of) if is_ddp else ()
    repeating = setups_repeat(trace, setups)
    first = first_iterations(trace, passes, setups, repeating)
    early = [found for found, is_first in zip(passes, first, strict=True) if is_first]
    settled = [found for found, is_first in zip(passes, first, strict=True) if found[1].buckets and not is_first]

    fullest = max((events.pattern for events, _ in reversed(settled or early or passes)), key=_length, default=None)
    first_iteration = choose_layout(trace, early)
    layout, source = _best_layout(trace, choose_layout(trace, settled), setups, fullest)
    parameters = _parameters(trace, layout if layout.buckets else first_iteration, fullest)
    backward = _backward_passes(trace, passes, first, layout)
    options = read_options(trace, passes)
    return Reduction(
        is_ddp=is_ddp,
        passes=backward,
        buckets=layout.buckets,
        roles=name_roles(trace, passes, setups, forward_of),
        warmup_steps=frozenset() if repeating else _warmup_steps(trace, backward, first, setups),
        parameters=parameters,
        bucket_views=options.bucket_views,
        find_unused_parameters=options.find_unused_parameters,
        static_graph=options.static_graph,
        accumulates=options.accumulates,
        wrappers=layout.wrappers if layout.buckets else _future_wrappers(is_ddp, first_iteration, parameters),
        source=source,
        unknown=why_no_buckets(trace, passes, early) if is_ddp and not layout.buckets else None,
        gap=layout_gap(settled, layout) if source == "measured" else None,
        first_iteration=_named(first_iteration, layout).buckets,
        setups=setups,
        setups_repeat=repeating,
        notes=layout_notes(trace, settled, layout, setups, source),
    )


def _length(pattern: Pattern) -> int:
    return len(pattern.tensors)


def _is_ddp(trace: Trace) -> bool:
    """Other frameworks all-reduce in hooks too, and even share the class's name, but they leave none of these."""
    return (
        any(phase.kind == "ddp_forward" for phase in trace.phases)
        or bool((trace.reducer.action == ReducerAction.COPY_BACK).any())
        or bool(trace.record and trace.record.wrappers)
    )


def _best_layout(
    trace: Trace, traced: Layout, setups: Sequence[Setup], pattern: Pattern | None
) -> tuple[Layout, Literal["measured", "recorded", "derived"]]:
    if trace.record and (recorded := apply_record(trace.record, traced, pattern)) and recorded.buckets:
        reported = all(wrapper.buckets is not None for wrapper in trace.record.wrappers)
        confirmed = any(bucket.size_bytes for bucket in traced.buckets)
        return recorded, "recorded" if reported or confirmed else "derived"
    rebuilds = [setup for setup in setups if setup.kind == "rebuild"]
    unsized = traced.buckets and all(bucket.size_bytes is None for bucket in traced.buckets)
    if unsized and len(rebuilds) == 1 and (sizes := rebuilt_sizes(trace, rebuilds[0], len(traced.buckets))):
        sized = tuple(replace(bucket, size_bytes=size) for bucket, size in zip(traced.buckets, sizes, strict=True))
        return Layout(sized), "derived"
    return traced, "measured"


def _parameters(trace: Trace, layout: Layout, pattern: Pattern | None) -> tuple[Slot, ...]:
    """Return the buckets' parameters, with those that are trained outside them."""
    slots = [slot for bucket in layout.buckets for slot in bucket.slots]
    left_out = Counter(slot.tensor for slot in slots) + Counter(trace.checkpoint_inputs)
    for slot in gradient_slots(pattern, only_copied=False) if pattern else ():
        if left_out[slot.tensor]:
            left_out[slot.tensor] -= 1
        elif not (layout.buckets and _is_input(trace, slot)):
            slots.append(slot)
    return tuple(sorted(slots, key=lambda slot: (slot.ready is None, slot.ready or 0)))


def _is_input(trace: Trace, slot: Slot) -> bool:
    """A batch that requires a gradient gets one just as a parameter does, but in no bucket."""
    shape = slot.tensor.shape
    return len(shape) > 1 and trace.batch_size in shape[:2]


def _future_wrappers(is_ddp: bool, first_iteration: Layout, parameters: tuple[Slot, ...]) -> tuple[Wrapper, ...]:
    """Return what a rebuild would start from, for a window that ends before it or a job that is not wrapped yet."""
    if is_ddp:
        return tuple(
            Wrapper(walk="ready", slots=wrapper.slots)
            for wrapper in first_iteration.wrappers
            if wrapper.walk != "definition"
        )
    return (Wrapper(walk="ready", slots=parameters),) if parameters else ()


def _named(first_iteration: Layout, layout: Layout) -> Layout:
    """Carry recorded names over to the first iteration, whose gradients came in the same order."""
    names = {(slot.ready, slot.tensor): slot.name for bucket in layout.buckets for slot in bucket.slots if slot.name}
    if not names:
        return first_iteration
    return Layout(
        tuple(
            replace(bucket, slots=tuple(replace(s, name=names.get((s.ready, s.tensor))) for s in bucket.slots))
            for bucket in first_iteration.buckets
        )
    )


def _backward_passes(
    trace: Trace, passes: Sequence[tuple[PassEvents, Cut]], first: Sequence[bool], layout: Layout
) -> tuple[BackwardPass, ...]:
    placed: dict[int, tuple[tuple[BucketContents, ...], tuple[int, ...]]] = {}
    found = []
    for (events, cut), is_first in zip(passes, first, strict=True):
        if id(cut) not in placed:  # Equal passes share one cut.
            placed[id(cut)] = place_in_layout(cut.buckets, layout, len(events.pattern.tensors))
        buckets, positions = (cut.buckets, ()) if is_first else placed[id(cut)]
        found.append(
            BackwardPass(
                step=step_at(trace, events.start_us),
                first_gradient=events.first_gradient,
                end_gradient=events.first_gradient + len(events.pattern.tensors),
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
