"""A run's observed layout set against the predicted one."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.caveats import USE_RECORDER
from ddp_buckets_plugin.analysis.buckets.describe import describe_assignment, describe_parameter
from ddp_buckets_plugin.analysis.buckets.overheads import add_overheads
from ddp_buckets_plugin.analysis.buckets.prediction import Prediction, members_of, predict_wrapper
from ddp_buckets_plugin.analysis.buckets.rebucket import can_predict, launch_order
from ddp_buckets_plugin.analysis.buckets.rule import FIRST_LIMIT_BYTES
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import MIB, format_bytes
from ddp_buckets_plugin.schema.buckets import Agreement, Bucket, Buckets, Cap

SET_SHAPES = "Profile with `record_shapes=True`."
_CAP_ORIGINS = {"recorded": "recorded", "given": "given by you", "default": "DDP's default"}


def summarise_buckets(evidence: Evidence) -> Buckets:
    rank = evidence.reference_rank
    trace, reduction = evidence.run.traces[rank], evidence.reductions[rank]
    if not reduction.is_ddp:
        reason = "The job does not use `DistributedDataParallel`, so it has no buckets."
        return Buckets(unknown={"observed": reason, "predicted": reason})
    sizes = [bucket.size_bytes for bucket in reduction.buckets]
    buckets = Buckets(
        observed=tuple(map(_describe, reduction.buckets)),
        first_iteration=tuple(map(_describe, reduction.first_iteration)),
        rank=rank,
        total_bytes=sum(filter(None, sizes)) if sizes and None not in sizes else None,
        wrappers=len({bucket.wrapper for bucket in reduction.buckets}),
        notes=(*filter(None, [reduction.gap]), *reduction.notes),
        sources={"observed": reduction.source} if reduction.buckets else {},
        unknown=_unknown(trace, reduction),
    )
    if can_predict(reduction.wrappers) and reduction.gap is None:
        buckets = _with_prediction(buckets, reduction, evidence.assumptions.bucket_cap_mb)
    return add_overheads(buckets, trace, reduction)


def _describe(contents: BucketContents) -> Bucket:
    return Bucket(
        bytes=contents.size_bytes,
        dtype=contents.dtype,
        parameters=tuple(map(describe_parameter, contents.slots)),
        parameter_count=contents.parameter_count,
        wrapper=contents.wrapper,
        wire_bytes=contents.wire_bytes,
    )


def _unknown(trace: Trace, reduction: Reduction) -> dict[str, str]:
    unknown = {}
    if reason := reduction.unknown or reduction.gap:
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
    if not can_predict(reduction.wrappers) or reduction.gap:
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
