"""The layout of all wrappers under limits of the caller's choice."""

import math
from collections.abc import Sequence

from msgspec import Struct

from ddp_buckets_plugin.analysis.buckets.describe import describe_assignment
from ddp_buckets_plugin.analysis.buckets.rule import Assignment, Rule, assign_buckets
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Wrapper
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.buckets import Bucket


class PlannedBucket(Struct, frozen=True):
    contents: BucketContents
    bucket: Bucket


def can_predict(wrappers: Sequence[Wrapper]) -> bool:
    tensors = {slot.tensor for wrapper in wrappers for slot in wrapper.slots}
    return bool(tensors) and all(tensor.size_bytes is not None for tensor in tensors)


def rebucket(trace: Trace, reduction: Reduction, limits_bytes: Sequence[int]) -> list[PlannedBucket] | None:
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
