"""Time that DDP spends beyond one round of buckets: rebuilds, the search for unused parameters, extra rounds."""

from bisect import bisect_left
from collections import Counter, defaultdict

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.trace import ReducerAction, Trace
from ddp_buckets_plugin.schema.buckets import Buckets, Rebuilds


def add_overheads(buckets: Buckets, trace: Trace, reduction: Reduction) -> Buckets:
    buckets = replace(buckets, rebuilds=_rebuilds(trace, reduction))
    if reduction.find_unused_parameters and not reduction.static_graph:
        buckets = replace(
            buckets,
            unused_search_us=_search_time(trace, reduction),
            unused_parameters=_most_unused(trace, reduction),
        )
    return _with_extra_rounds(buckets, trace, reduction)


def _rebuilds(trace: Trace, reduction: Reduction) -> Rebuilds:
    rebuilds = [setup for setup in reduction.setups if setup.kind == "rebuild"]
    carried = {index for found in reduction.passes for calls in found.sent_by for index in calls}
    copies = [i for i, role in enumerate(reduction.roles) if role == "bucket" and i not in carried]
    nested = reduction.setups_repeat and bool(copies) and bool(reduction.buckets)
    lost_us = None
    if reduction.setups_repeat and trace.complete:
        setups = Intervals.of((setup.start_us, setup.end_us) for setup in reduction.setups)
        lost_us = (setups.length_us + (_exposed_us(trace, copies) if nested else 0.0)) / len(trace.steps)
    return Rebuilds(
        count=len(rebuilds),
        steps=tuple(sorted({trace.steps[setup.step].number for setup in rebuilds})),
        wrappers_built=len(reduction.setups) - len(rebuilds),
        nested=nested,
        repeated=reduction.setups_repeat,
        lost_us_per_step=lost_us,
    )


def _exposed_us(trace: Trace, indices: list[int]) -> float:
    """Return the time of these collectives that no compute hides."""
    calls = [trace.collectives[index] for index in indices]
    spans = Intervals.of((c.start_us, c.end_us) for c in calls if c.start_us is not None and c.end_us is not None)
    return spans.length_us - Intervals.union(trace.compute.start_us, trace.compute.end_us).overlap_us(spans)


def _search_time(trace: Trace, reduction: Reduction) -> float | None:
    searches = trace.reducer.action == ReducerAction.SEARCH_UNUSED
    if not searches.any() or not trace.complete:
        return None
    each_us = median_of((trace.reducer.end_us - trace.reducer.start_us)[searches].tolist()) or 0.0
    return each_us * int(searches.sum()) / len({found.step for found in reduction.passes} or {0})


def _most_unused(trace: Trace, reduction: Reduction) -> int | None:
    """Return the most parameters that any pass left without a gradient."""
    sent = [found for found in reduction.passes if found.buckets]
    if not sent:
        return None
    if all(bucket.slots for bucket in reduction.buckets):
        in_layout = sum(slot.ready is None for bucket in reduction.buckets for slot in bucket.slots)
        short = max(
            sum(len(b.slots) for b in found.buckets) - found.end_gradient + found.first_gradient for found in sent
        )
        if max(in_layout, short) > 0:
            return max(in_layout, short)
    return round(int((trace.reducer.action == ReducerAction.ZERO_FILL).sum()) / len(sent) + 0.49)


def _with_extra_rounds(buckets: Buckets, trace: Trace, reduction: Reduction) -> Buckets:
    """Count the passes that send the same buckets between two optimizer steps."""
    updates = [phase.start_us for phase in trace.phases if phase.kind == "optimizer"]
    if not updates or reduction.setups_repeat:
        return buckets
    rounds: defaultdict[int, list[BackwardPass]] = defaultdict(list)
    for found in reduction.passes:
        if found.steady:
            rounds[bisect_left(updates, trace.gradients.start_us[found.first_gradient])].append(found)
    extra: list[BackwardPass] = []
    most = 0
    for passes in rounds.values():
        remaining = Counter(found.positions for found in passes)
        most = max(most, *remaining.values())
        for found in passes:
            remaining[found.positions] -= 1
            if remaining[found.positions]:
                extra.append(found)
    if not extra:
        return replace(buckets, syncs_per_step=most or None)
    sizes = [bucket.wire_bytes or bucket.size_bytes for bucket in extra[0].buckets]
    calls = [index for found in extra for indices in found.sent_by for index in indices]
    steps = len({found.step for found in reduction.passes if found.steady})
    return replace(
        buckets,
        syncs_per_step=most,
        redundant_bytes=None if None in sizes else sum(filter(None, sizes)) * (most - 1),
        redundant_us=_exposed_us(trace, calls) / steps if trace.complete else None,
    )
