"""DDP as a strategy: its layout against the predicted one, and its costs beyond that."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.statistics import median_of
from ddp_buckets_plugin.model.trace import ReducerAction, Trace
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes
from ddp_buckets_plugin.schema.buckets import Agreement, Bucket, Buckets, Cap, Rebuilds
from ddp_buckets_plugin.schema.report import RunReport, agreement_words
from ddp_buckets_plugin.strategies.ddp.holdings import ddp_holdings
from ddp_buckets_plugin.strategies.ddp.prediction import (
    Prediction,
    can_predict,
    describe_assignment,
    launch_order,
    members_of,
    predict_wrapper,
)
from ddp_buckets_plugin.strategies.ddp.recovery import USE_RECORDER, recover_reduction, uses_ddp
from ddp_buckets_plugin.strategies.ddp.rule import FIRST_LIMIT_BYTES
from ddp_buckets_plugin.strategies.strategy import (
    SET_SHAPES,
    Strategy,
    observed_layout,
)

_CAP_ORIGINS = {"recorded": "recorded", "given": "given by you", "default": "DDP's default"}


def ddp_layout(trace: Trace, reduction: Reduction, assumptions: Assumptions) -> Buckets:
    buckets = replace(observed_layout(trace, reduction, assumptions), unknown=_unknown(trace, reduction))
    if can_predict(reduction.wrappers) and reduction.omissions is None:
        buckets = _with_prediction(buckets, reduction, assumptions.bucket_cap_mb)
    return _with_overheads(buckets, trace, reduction)


def _unknown(trace: Trace, reduction: Reduction) -> dict[str, str]:
    unknown = {}
    if reason := reduction.unknown or reduction.omissions:
        unknown["observed"] = reason
    if any(bucket.size_bytes is None for bucket in reduction.buckets):
        unknown["bytes"] = unknown["total_bytes"] = f"The trace does not give the size of every bucket. {SET_SHAPES}"
    if any(not bucket.slots for bucket in reduction.buckets):
        unknown["parameters"] = (
            f"The trace does not show which gradients each bucket holds. {USE_RECORDER}"
            if trace.has_shapes
            else f"The trace has no tensor shapes, so the parameters are unknown. {SET_SHAPES}"
        )
    elif reduction.buckets and not any(slot.name for slot in reduction.buckets[0].slots):
        unknown["name"] = "A trace has shapes but no parameter names. Add `record(ddp_model)` to the training script."
    if not can_predict(reduction.wrappers) or reduction.omissions:
        unknown["predicted"] = unknown["cap"] = next(iter(unknown.values()), SET_SHAPES)
    return unknown


def _with_prediction(buckets: Buckets, reduction: Reduction, given_mb: float | None) -> Buckets:
    predictions = [
        predict_wrapper(wrapper, [bucket for bucket in reduction.buckets if bucket.wrapper == number], given_mb)
        for number, wrapper in enumerate(reduction.wrappers)
    ]
    wrappers = list(zip(reduction.wrappers, predictions, strict=True))
    if any(found.matches is False and not wrapper.exact_order for wrapper, found in wrappers):
        reason = (
            "With `find_unused_parameters` DDP takes the parameters in definition order, which a trace does not "
            f"show under `gradient_as_bucket_view`. {USE_RECORDER}"
        )
        return replace(buckets, unknown={**buckets.unknown, "predicted": reason, "cap": reason})
    rows = launch_order(reduction, [found.assignments for found in predictions])
    if all(found.matches for found in predictions):
        # Which wrapper sends first is no part of the rule.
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
        notes=(*buckets.notes, *_cap_notes(predictions, largest, given_mb)),
        sources={**buckets.sources, "predicted": "predicted"},
    )


def _explained(observed: Bucket, predicted: Bucket) -> Bucket:
    return replace(
        observed,
        as_predicted=True,
        limit_bytes=predicted.limit_bytes,
        closed_by=predicted.closed_by,
        reason=predicted.reason,
    )


def _agreement(predictions: Sequence[Prediction]) -> Agreement:
    if any(found.matches is None for found in predictions):
        return "unknown"
    if not all(found.matches for found in predictions):
        return "mismatch"
    return "consistent" if any(found.source == "inferred" for found in predictions) else "exact"


def _bounds(low_bytes: float, high_bytes: float) -> str:
    if not math.isfinite(high_bytes):
        return f"above {format_bytes(low_bytes)}"
    low, high = format_bytes(low_bytes), format_bytes(high_bytes)
    return f"about {high}" if low == high else f"between {low} and {high}"


def _cap(prediction: Prediction) -> Cap:
    limits, interval = prediction.limits_bytes, prediction.interval
    first_limit = limits[0] if limits[0] != limits[-1] else None
    first = f", first bucket {format_bytes(first_limit)}" if first_limit else ""
    low = high = limits[-1] / MIB
    if interval:
        low, high = interval.low_bytes / MIB, interval.high_bytes / MIB
        description = f"cap {_bounds(interval.low_bytes, interval.high_bytes)}{first} (inferred)"
    elif len(limits) > 2 or (first_limit and first_limit != FIRST_LIMIT_BYTES):
        description = f"caps {', '.join(map(format_bytes, limits))} (recorded)"
    else:
        description = f"cap {format_bytes(limits[-1])}{first} ({_CAP_ORIGINS[prediction.source]})"
    return Cap(
        source=prediction.source,
        low_mb=low,
        high_mb=high if math.isfinite(high) else None,
        assumed_mb=limits[-1] / MIB,
        first_limit_bytes=first_limit,
        description=description,
    )


def _cap_notes(predictions: Sequence[Prediction], largest: Prediction, given_mb: float | None) -> list[str]:
    notes = []
    if largest.source == "inferred":
        notes.append(
            "DDP's default does not give this layout, so the cap was inferred from it and "
            f"{format_bytes(largest.limits_bytes[-1])} is assumed. The match is a consistency check, not a prediction; "
            "give the job's `bucket_cap_mb` to make it one."
        )
    if given_mb is not None and largest.source == "recorded":
        notes.append("The recorded cap is used rather than the one that you gave. The planner shows other caps.")
    notes += [
        f"Wrapper {number} has its own setting: {_cap(found).description}."
        for number, found in enumerate(predictions)
        if found.limits_bytes != largest.limits_bytes
    ]
    return notes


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
        lost_us = (setups.length_us + (_exposed_us(trace, copies) if nested else 0.0)) / len(trace.steps)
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
    if not any(phase.kind == "optimizer" for phase in trace.phases) or reduction.setups_repeat:
        return buckets
    # A step that began before the window has no label, and nor has one that GradScaler skipped.
    cleared = (phase.start_us for phase in trace.phases if phase.kind in ("optimizer", "zero_grad"))
    updates = sorted([*cleared, *trace.scaler_updates_us])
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


def _opening(report: RunReport) -> str:
    buckets = report.buckets
    if not buckets.observed:
        roles = {role.role for rank in report.ranks for row in rank.communication for role in row.roles}
        if "gradient_outside_buckets" in roles and "bucket" not in roles:
            return "A DDP job that all-reduces its gradients without buckets."
        return "A DDP job, but this window does not show steady buckets."
    count = len(buckets.observed)
    repeated = buckets.rebuilds.repeated or buckets.rebuilds.nested or (buckets.syncs_per_step or 1) > 1
    one_call_each = not repeated and all(map(_is_one_call, buckets.observed))
    sent = f"{counted(count, 'all-reduce')} per step" if one_call_each else counted(count, "bucket")
    words = agreement_words(report)
    if one_call_each and (others := _other_all_reduces(report)):
        agreement = f", {words}," if words else ""
        return f"{counted(count, 'bucket')}{agreement} and {counted(others, 'other all-reduce')} per step."
    if buckets.total_bytes is None:
        return f"{sent}, of unknown size."
    return f"{sent}, {words or f'{format_bytes(buckets.total_bytes)} in all'}."


def _other_all_reduces(report: RunReport) -> int:
    """Return how many more all-reduces than its buckets a step has."""
    rank = next((rank for rank in report.ranks if rank.rank == report.buckets.rank), report.ranks[0])
    rows = (row for row in rank.communication if "allreduce" in row.name.replace("_", ""))
    calls = sum(role.calls for row in rows for role in row.roles if role.role != "bucket")
    return round(calls / max(len(report.steps), 1))


def _is_one_call(bucket: Bucket) -> bool:
    """Whether it is sent whole or cast to 16 bits. A hook that sends less, as PowerSGD does, takes several rounds."""
    return not bucket.bytes or bucket.bytes in [(bucket.wire_bytes or 0) * ratio for ratio in (1, 2, 4)]


DDP = Strategy(
    name="ddp",
    id="ddp",
    kind="ddp",
    recognises=uses_ddp,
    opening=_opening,
    recover=recover_reduction,
    holdings=ddp_holdings,
    layout=ddp_layout,
    splits_batch_over="rank",
    replayable=True,
)
