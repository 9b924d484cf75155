"""Buckets as the report shows them, each with the reason that it closed."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.buckets.rule import Assignment
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.schema.buckets import Bucket, Parameter


def describe_parameter(slot: Slot) -> Parameter:
    return Parameter(
        name=slot.name,
        shape=slot.tensor.shape,
        bytes=slot.tensor.size_bytes,
        module=slot.module,
        unused=slot.ready is None,
    )


def parameter_label(parameter: Parameter) -> str:
    """Name a parameter in a sentence by the best that is known of it."""
    if parameter.name:
        return f"`{parameter.name}`"
    shape = "×".join(map(str, parameter.shape)) or "scalar"
    if len(parameter.shape) == 1:
        shape += "-element"
    owner = f" of `{parameter.module.rpartition('/')[2]}`" if parameter.module else ""
    return f"the {shape} parameter{owner}"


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
        reason=_reason(assignment, parameters[-1]),
    )


def _reason(assignment: Assignment, last: Parameter) -> str:
    if assignment.limit_bytes is None:
        return "A sparse gradient always gets a bucket of its own."
    limit = format_bytes(assignment.limit_bytes)
    if assignment.closed_by == "end":
        return f"No parameters were left, so it stayed under the {limit} limit."
    limit = f"the first bucket's {limit} limit" if assignment.closed_by == "first_limit" else f"the {limit} limit"
    last_bytes = last.bytes or 0
    closer = f"{parameter_label(last)} ({format_bytes(last_bytes)})"
    if len(assignment.members) == 1:
        return f"It holds only {closer}, which reaches {limit} alone and is never split."
    reached = "to" if assignment.size_bytes == assignment.limit_bytes else "past"
    return f"It held {format_bytes(assignment.size_bytes - last_bytes)} until {closer} took it {reached} {limit}."
