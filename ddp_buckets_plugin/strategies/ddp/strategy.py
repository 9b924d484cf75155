"""DDP as a strategy: its layout against the predicted one, and its costs beyond that."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.statistics import median_of
from ddp_buckets_plugin.model.tensor import total_if_known
from ddp_buckets_plugin.model.trace import ReducerAction, Trace
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.buckets import Agreement, Bucket, Buckets, Cap, Rebuilds
from ddp_buckets_plugin.strategies.carrying import gradient_tensors
from ddp_buckets_plugin.strategies.ddp.holdings import ddp_holdings
from ddp_buckets_plugin.strategies.ddp.prediction import (
    Prediction,
    can_predict,
    describe_assignment,
    launch_order,
    members_of,
    predict_wrapper,
)
from ddp_buckets_plugin.strategies.ddp.recovery import recover_reduction, uses_ddp
from ddp_buckets_plugin.strategies.ddp.steady import sizes_of
from ddp_buckets_plugin.strategies.strategy import (
    Strategy,
    observed_layout,
)


def ddp_layout(trace: Trace, reduction: Reduction, assumptions: Assumptions) -> Buckets:
    buckets = replace(observed_layout(trace, reduction, assumptions), unknown=_unknown(trace, reduction))
    if can_predict(reduction.wrappers) and reduction.omissions is None:
        buckets = _with_prediction(buckets, reduction, assumptions.bucket_cap_mb)
    dense_bytes = total_if_known(slot.tensor.size_bytes for slot in reduction.parameters if not slot.sparse)
    if dense_bytes and buckets.total_bytes and not reduction.omissions:
        buckets = replace(buckets, outside_bytes=max(dense_bytes - buckets.total_bytes, 0))
    return _with_overheads(buckets, trace, reduction)


def _unknown(trace: Trace, reduction: Reduction) -> dict[str, str]:
    unknown = {}
    if reason := reduction.unknown or reduction.omissions:
        unknown["observed"] = reason
    if any(bucket.size_bytes is None for bucket in reduction.buckets):
        unknown["bytes"] = unknown["total_bytes"] = Reason.BUCKET_WITHOUT_SIZE
    if any(not bucket.slots for bucket in reduction.buckets):
        unknown["parameters"] = Reason.BUCKET_MEMBERS_HIDDEN if trace.has_shapes else Reason.NO_SHAPES
    elif reduction.buckets and not any(slot.name for slot in reduction.buckets[0].slots):
        unknown["name"] = Reason.NO_NAMES
    if not can_predict(reduction.wrappers) or reduction.omissions:
        unknown["predicted"] = unknown["cap"] = next(iter(unknown.values()), Reason.NO_SHAPES)
    return unknown


def _with_prediction(buckets: Buckets, reduction: Reduction, given_mb: float | None) -> Buckets:
    predictions = [
        predict_wrapper(wrapper, [bucket for bucket in reduction.buckets if bucket.wrapper == number], given_mb)
        for number, wrapper in enumerate(reduction.wrappers)
    ]
    wrappers = list(zip(reduction.wrappers, predictions, strict=True))
    if any(found.matches is False and not wrapper.exact_order for wrapper, found in wrappers):
        reason = Reason.DEFINITION_ORDER_HIDDEN
        return replace(buckets, unknown={**buckets.unknown, "predicted": reason, "cap": reason})
    rows = launch_order(reduction, [found.assignments for found in predictions])
    if all(found.matches for found in predictions):
        # The rule says nothing about the order of different wrappers' buckets, so take the observed one.
        queues = [iter(found.assignments) for found in predictions]
        rows = [(bucket.wrapper, next(queues[bucket.wrapper])) for bucket in reduction.buckets]
    predicted = tuple(describe_assignment(reduction.wrappers[number].slots, found, number) for number, found in rows)
    members = [members_of([reduction.wrappers[number].slots[m] for m in found.members]) for number, found in rows]
    observed = tuple(
        _explained(bucket, predicted[index])
        if index < len(rows) and members[index] == members_of(reduction.buckets[index].slots)
        else replace(bucket, as_predicted=False)
        for index, bucket in enumerate(buckets.observed)
    )
    largest = max(predictions, key=lambda found: sum(assignment.size_bytes for assignment in found.assignments))
    return replace(
        buckets,
        observed=observed,
        predicted=predicted,
        cap=_cap(largest),
        agreement=_agreement(predictions),
        wrapper_caps={n: _cap(own) for n, own in enumerate(predictions) if own.limits_bytes != largest.limits_bytes},
        sources={**buckets.sources, "predicted": "predicted"},
    )


def _explained(observed: Bucket, predicted: Bucket) -> Bucket:
    return replace(observed, as_predicted=True, limit_bytes=predicted.limit_bytes, closed_by=predicted.closed_by)


def _agreement(predictions: Sequence[Prediction]) -> Agreement:
    if any(found.matches is None for found in predictions):
        return "unknown"
    if not all(found.matches for found in predictions):
        return "mismatch"
    return "consistent" if any(found.source == "inferred" for found in predictions) else "exact"


def _cap(prediction: Prediction) -> Cap:
    limits, interval = prediction.limits_bytes, prediction.interval
    low_bytes, high_bytes = (interval.low_bytes, interval.high_bytes) if interval else (limits[-1], limits[-1])
    return Cap(
        source=prediction.source,
        low_mb=low_bytes / MIB,
        high_mb=high_bytes / MIB if math.isfinite(high_bytes) else None,
        assumed_mb=limits[-1] / MIB,
        first_limit_bytes=limits[0] if limits[0] != limits[-1] else None,
        limits_bytes=tuple(limits),
    )


def _with_overheads(buckets: Buckets, trace: Trace, reduction: Reduction) -> Buckets:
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
    nested = reduction.nesting > 1 and bool(copies)
    lost_us = None
    if (reduction.setups_repeat or nested) and trace.complete:
        setups = Intervals.of((setup.start_us, setup.end_us) for setup in reduction.setups)
        lost_us = (setups.length_us + (_exposed_us(trace, copies) if nested else 0.0)) / max(len(trace.steps), 1)
    return Rebuilds(
        count=len(rebuilds),
        steps=tuple(sorted({trace.steps[setup.step].number for setup in rebuilds})),
        wrappers_built=len(reduction.setups) - len(rebuilds),
        nested=nested,
        nesting=reduction.nesting,
        repeated=reduction.setups_repeat,
        lost_us_per_step=lost_us,
    )


def _exposed_us(trace: Trace, indices: list[int]) -> float:
    """Return the time of these collectives that no compute hides."""
    calls = [trace.collectives[index] for index in indices]
    spans = Intervals.of((c.start_us, c.end_us) for c in calls if c.start_us is not None and c.end_us is not None)
    return spans.length_us - Intervals.union(trace.compute.start_us, trace.compute.end_us).overlap_us(spans)


def _search_time(trace: Trace, reduction: Reduction) -> float | None:
    searches = trace.reducer.are(ReducerAction.SEARCH_UNUSED)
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
    return math.ceil(int(trace.reducer.are(ReducerAction.ZERO_FILL).sum()) / len(sent))


def _with_extra_rounds(buckets: Buckets, trace: Trace, reduction: Reduction) -> Buckets:
    """Count the passes that send the same buckets between two optimizer steps."""
    if not any(phase.kind == "optimizer" for phase in trace.phases) or reduction.setups_repeat:
        return buckets
    # An optimizer's step has no label if it began before the window or GradScaler skipped it. So `zero_grad` and the
    # scaler's update also end a round.
    cleared = (phase.start_us for phase in trace.phases if phase.kind in ("optimizer", "zero_grad"))
    updates = sorted([*cleared, *trace.scaler_updates_us])
    rounds: defaultdict[int, list[BackwardPass]] = defaultdict(list)
    for found in reduction.passes:
        rounds[bisect_left(updates, trace.gradients.start_us[found.first_gradient])].append(found)
    extra: list[BackwardPass] = []
    most = 0
    for passes in rounds.values():
        by_sizes: defaultdict[Hashable, list[BackwardPass]] = defaultdict(list)
        for found in (found for found in passes if found.steady):
            by_sizes[sizes_of(found.buckets)].append(found)
        for sending in by_sizes.values():
            needed = _count_beginnings(trace, passes, sending[-1]) or len({found.positions for found in sending})
            most = max(most, len(sending) // needed, 1)
            extra += sending[:-needed] if len(sending) >= 2 * needed else []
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


def _count_beginnings(trace: Trace, passes: Sequence[BackwardPass], like: BackwardPass) -> int:
    """Count the passes that begin new gradients of the same shapes. Each such set has to be sent once.

    They belong to copies of one model, or follow a ``model.zero_grad()``, which has no label.
    """
    tensors, added = Counter(gradient_tensors(trace, like)), trace.gradients.added
    new = (one for one in passes if not added[one.first_gradient : one.end_gradient].any())
    return sum(Counter(gradient_tensors(trace, one)) == tensors for one in new)


DDP = Strategy(
    name="ddp",
    id="ddp",
    recognises=uses_ddp,
    recover=recover_reduction,
    holdings=ddp_holdings,
    layout=ddp_layout,
    splits_batch_over="rank",
    replayable=True,
)
