"""The layout that DDP's rule gives, under the best cap that is known or under one of the caller's choice."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Slot, Wrapper
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.strategies.ddp.rule import (
    FIRST_LIMIT_BYTES,
    Assignment,
    Rule,
    assign_buckets,
    bucket_kind,
    limits_for,
)
from ddp_buckets_plugin.strategies.ddp.wrappers import CapInterval, cap_interval, fill_order
from ddp_buckets_plugin.strategies.strategy import describe_parameter

_CapSource = Literal["recorded", "given", "default", "inferred"]


class Prediction(Struct, frozen=True, kw_only=True):
    """For one wrapper."""

    source: _CapSource
    limits_bytes: tuple[int, ...]
    assignments: tuple[Assignment, ...]
    #: None when nothing was observed.
    matches: bool | None
    interval: CapInterval | None = None


class PlannedBucket(Struct, frozen=True):
    contents: BucketContents
    bucket: Bucket


def predict_wrapper(wrapper: Wrapper, observed: Sequence[BucketContents], given_mb: float | None) -> Prediction:
    """Take the cap from the record, else from the user, else try the default, and only then infer one."""

    def attempt(source: _CapSource, limits: tuple[int, ...], interval: CapInterval | None = None) -> Prediction:
        assignments = _in_observed_order(wrapper, assign_buckets(wrapper.slots, Rule(limits, wrapper.walk)), observed)
        predicted = [[wrapper.slots[member] for member in found.members] for found in assignments]
        matches = [members_of(slots) for slots in predicted] == [members_of(bucket.slots) for bucket in observed]
        return Prediction(
            source=source,
            limits_bytes=limits,
            assignments=tuple(assignments),
            matches=matches if observed else None,
            interval=interval,
        )

    if wrapper.limits_bytes:
        return attempt("recorded", wrapper.limits_bytes)
    if given_mb is not None:
        # A trace does not state its torch version, so the rule from before 2.4 gets its turn too.
        current, older = attempt("given", limits_for(given_mb)), attempt("given", limits_for(given_mb, "2.3"))
        return older if older.matches and not current.matches else current
    default = attempt("default", limits_for(None))
    if default.matches is not False:
        return default
    filled = fill_order([bucket.slots for bucket in observed], wrapper.walk, wrapper.exact_order)
    bounds = _bounds(wrapper, filled)
    inferred = (attempt("inferred", limits, bounds) for limits in _candidate_limits(filled, observed))
    return next((found for found in inferred if found.matches), default)


def _bounds(wrapper: Wrapper, filled: Sequence[Sequence[Slot]]) -> CapInterval:
    """Return the caps that cannot be ruled out under either rule for the first bucket."""
    if not wrapper.exact_order:  # Any parameter may have closed its bucket; the largest rules out the least.
        filled = [sorted(slots, key=lambda slot: slot.tensor.size_bytes or 0) for slots in filled]
    intervals = [found for small in (False, True) if (found := cap_interval(filled, small_first=small))]
    return CapInterval(
        min((found.low_bytes for found in intervals), default=0),
        max((found.high_bytes for found in intervals if wrapper.exact_members), default=math.inf),
    )


def _candidate_limits(
    filled: Sequence[Sequence[Slot]], observed: Sequence[BucketContents]
) -> Iterator[tuple[int, ...]]:
    # With several dtypes, the launch order also depends on whether the last bucket of each reached the cap.
    last_sizes = {bucket.dtype: bucket.size_bytes or 0 for bucket in observed}.values()
    for first in ((), (FIRST_LIMIT_BYTES,)):
        if interval := cap_interval(filled, small_first=bool(first)):
            for high_bytes in (interval.high_bytes, *filter(interval.admits, last_sizes)):
                yield *first, CapInterval(interval.low_bytes, high_bytes).roundest_bytes()


def members_of(slots: Sequence[Slot]) -> list[tuple[str, tuple[int, ...], str]]:
    """Return what a bucket holds, in a form that ignores order."""
    return sorted((slot.name or "", slot.tensor.shape, slot.tensor.dtype or "") for slot in slots)


def _in_observed_order(
    wrapper: Wrapper, assignments: list[Assignment], observed: Sequence[BucketContents]
) -> list[Assignment]:
    """Interleave the dtypes as observed, where the rule or the trace leaves that open.

    Unfinished buckets come out of a hash map, and a trace shows the order of definition, or of unused parameters,
    only within each dtype.
    """
    kinds = [bucket_kind(wrapper.slots[found.members[0]]) for found in assignments]
    wanted = [bucket_kind(bucket.slots[0]) for bucket in observed]
    if kinds == wanted or sorted(kinds) != sorted(wanted):
        return assignments
    by_kind = {kind: iter([a for a, k in zip(assignments, kinds, strict=True) if k == kind]) for kind in kinds}
    reordered = [next(by_kind[kind]) for kind in wanted]
    moved = [before for before, after in zip(assignments, reordered, strict=True) if before is not after]
    left_open = wrapper.walk == "definition" or all(
        found.closed_by == "end" or wrapper.slots[found.members[-1]].ready is None for found in moved
    )
    return reordered if left_open else assignments


def can_predict(wrappers: Sequence[Wrapper]) -> bool:
    tensors = {slot.tensor for wrapper in wrappers for slot in wrapper.slots}
    return bool(tensors) and all(tensor.size_bytes is not None for tensor in tensors)


def rebucket(reduction: Reduction, limits_bytes: Sequence[int]) -> list[PlannedBucket] | None:
    """Return the buckets in launch order, or None if the parameters are unknown."""
    if not can_predict(reduction.wrappers):
        return None
    layouts = [assign_buckets(wrapper.slots, Rule(tuple(limits_bytes), wrapper.walk)) for wrapper in reduction.wrappers]
    planned = []
    for number, assignment in launch_order(reduction, layouts):
        slots = reduction.wrappers[number].slots
        bucket = describe_assignment(slots, assignment, number)
        contents = BucketContents(
            wrapper=number,
            size_bytes=bucket.bytes,
            wire_bytes=bucket.bytes,
            dtype=bucket.dtype,
            slots=tuple(slots[member] for member in assignment.members),
            parameter_count=len(assignment.members),
        )
        planned.append(PlannedBucket(contents, bucket))
    return planned


def launch_order(reduction: Reduction, layouts: Sequence[Sequence[Assignment]]) -> list[tuple[int, Assignment]]:
    """Merge the wrappers' buckets. Each waits for its gradients and for its wrapper's earlier buckets."""
    pass_of: dict[int, int] = {}
    for order, found in enumerate(reduction.passes):
        for position in found.positions:
            pass_of.setdefault(reduction.buckets[position].wrapper, order)
    rows = []
    for number, (wrapper, assignments) in enumerate(zip(reduction.wrappers, layouts, strict=True)):
        ready = -math.inf
        for assignment in assignments:
            ready = max(ready, *(wrapper.slots[member].ready or 0 for member in assignment.members))
            rows.append(((pass_of.get(number, 0), ready), number, assignment))
    return [(number, assignment) for _, number, assignment in sorted(rows, key=lambda row: row[0])]


def describe_assignment(slots: Sequence[Slot], assignment: Assignment, wrapper: int = 0) -> Bucket:
    parameters = tuple(describe_parameter(slots[member]) for member in assignment.members)
    return Bucket(
        bytes=assignment.size_bytes,
        dtype=slots[assignment.members[0]].tensor.dtype,
        parameters=parameters,
        parameter_count=len(parameters),
        wrapper=wrapper,
        limit_bytes=assignment.limit_bytes,
        closed_by=assignment.closed_by,
    )
