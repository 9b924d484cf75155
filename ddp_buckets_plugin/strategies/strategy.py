"""What a strategy declares, and the parts that serve any job whose own way of sending gradients is not known."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Slot, Wrapper
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.tensor import total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.schema.buckets import Bucket, Buckets, Parameter
from ddp_buckets_plugin.schema.figures import StrategyId
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.strategies.groups import with_axes
from ddp_buckets_plugin.strategies.passes import (
    find_passes,
    fullest_pattern,
    role_by_call,
    trained_parameters,
    unsent_pass,
)


class Figure(Struct, frozen=True):
    size_bytes: int | None
    #: How it was worked out or, if it is unknown, why and what would supply it.
    note: str
    source: Source = "derived"


class TensorMemory(Struct, frozen=True, kw_only=True):
    parameters: Figure
    gradients: Figure
    buckets: Figure
    optimizer: Figure
    #: The gradients that also have a copy in a bucket.
    duplicate_bytes: int | None
    notes: tuple[str, ...] = ()

    @property
    def known_bytes(self) -> int:
        return sum(figure.size_bytes or 0 for figure in (self.parameters, self.gradients, self.buckets, self.optimizer))


def why_no_sizes(trace: Trace) -> str:
    if trace.is_gpu_only:
        return Reason.GPU_ONLY
    if not trace.has_shapes:
        return Reason.NO_PARAMETER_SIZES
    if trace.tensors and all(tensor.dtype is None for tensor in trace.tensors):
        return Reason.NO_TYPES
    return Reason.NO_WHOLE_PASS


def gradient_figure(size_bytes: int) -> Figure:
    if size_bytes:
        return Figure(size_bytes, Reason.GRADIENTS_APART)
    return Figure(0, Reason.GRADIENTS_ARE_VIEWS)


def optimizer_figure(record: Record | None) -> Figure:
    if record is None or record.optimizer_bytes is None:
        return Figure(None, Reason.STATE_NOT_RECORDED)
    return Figure(record.optimizer_bytes, Reason.RECORDED_STATE, "recorded")


def recover_passes(trace: Trace) -> Reduction:
    """Return the backward passes and the trained parameters, with no bucket sent."""
    passes = find_passes(trace)
    fullest = fullest_pattern(passes)
    roles = [role_by_call(call, in_forward=False) for call in trace.collectives]
    for events in passes:
        for call, index in zip(events.pattern.calls, events.collectives, strict=True):
            if call.in_hook:
                roles[index] = "gradient_outside_buckets"
    # The planner replays one pass.
    in_one_pass = trained_parameters(trace, (), (), fullest)
    return Reduction(
        has_reducer=False,
        passes=tuple(unsent_pass(trace, events) for events in passes),
        buckets=(),
        roles=tuple(roles),
        parameters=trained_parameters(trace, (), passes, fullest),
        wrappers=(Wrapper(walk="ready", slots=in_one_pass),) if in_one_pass else (),
    )


def passes_and_traffic(trace: Trace) -> Reduction:
    """Return the passes, with the calls of tensor and pipeline parallelism marked so that none passes for a bucket."""
    return with_axes(trace, recover_passes(trace))


def whole_model(trace: Trace, reduction: Reduction, may_be_sharded: bool = True) -> TensorMemory:
    """Return the holdings of a rank that has all parameters, a gradient for each, and no bucket."""
    buckets = Figure(0, Reason.NO_BUCKET_MEMORY)
    if not trace.complete:
        buckets = Figure(None, Reason.BUCKETS_MAY_BE_LOST)
    trained_bytes = total_if_known(slot.tensor.size_bytes for slot in reduction.parameters)
    calls = zip(trace.collectives, reduction.roles, strict=True)
    operations = {call.operation for call, role in calls if role != "tensor_parallel"}
    sharded = may_be_sharded and {"all_gather", "reduce_scatter"} <= operations
    parameters = gradients = Figure(None, Reason.SEEMS_SHARDED if sharded else why_no_sizes(trace))
    if reduction.axes.pipeline != 1 and trace.has_shapes and _trains_in_parts(trace, reduction):
        parameters = gradients = Figure(None, Reason.PASSES_OF_PARTS)
    elif trained_bytes and not sharded:
        parameters, gradients = Figure(trained_bytes, Reason.TRAINED_ONLY), gradient_figure(trained_bytes)
        if trace.record and trace.record.frozen_bytes is not None:
            # A GAN's critic may have been frozen for the moment as the record was made, and is then in both.
            unfrozen_bytes = sum(one.tensor.size_bytes or 0 for one in trace.record.trained) or trained_bytes
            size_bytes = max(min(trained_bytes, unfrozen_bytes) + trace.record.frozen_bytes, trained_bytes)
            parameters = Figure(size_bytes, Reason.ALL_PARAMETERS, "recorded")
    return TensorMemory(
        parameters=parameters,
        gradients=gradients,
        buckets=buckets,
        optimizer=optimizer_figure(trace.record),
        duplicate_bytes=None,
        notes=(parameters.note,) if parameters.note == Reason.TRAINED_ONLY else (),
    )


def _trains_in_parts(trace: Trace, reduction: Reduction) -> bool:
    """Whether no single pass shows all parameters, as when a rank runs several stages of a pipeline.

    Then some passes store no gradient, or a step creates more gradients than the fullest pass has.
    """
    if sum(phase.kind == "backward" for phase in trace.phases) > len(reduction.passes):
        return True
    leaves = [number for number, tensor in enumerate(trace.tensors) if tensor in trace.activation_leaves]
    begun_us = trace.gradients.start_us[~trace.gradients.added & ~among(trace.gradients.tensor, leaves)]
    steps = np.searchsorted([update.start_us for update in trace.updates], begun_us)
    return bool(trace.updates) and int(np.bincount(steps).max(initial=0)) > len(reduction.parameters)


def observed_layout(trace: Trace, reduction: Reduction, _: Assumptions) -> Buckets:
    """Return DDP's buckets as they were sent, with no prediction."""
    if not reduction.has_reducer:
        reason = Reason.GPU_ONLY if trace.is_gpu_only else Reason.NOT_DDP
        return Buckets(unknown=dict.fromkeys(("observed", "predicted"), reason))
    return Buckets(
        observed=tuple(map(describe_bucket, reduction.buckets)),
        first_iteration=tuple(map(describe_bucket, reduction.first_iteration)),
        total_bytes=total_if_known(bucket.size_bytes for bucket in reduction.buckets) if reduction.buckets else None,
        wrappers=len({bucket.wrapper for bucket in reduction.buckets}),
        notes=(*filter(None, [reduction.omissions]), *reduction.notes),
        sources={"observed": reduction.source} if reduction.buckets else {},
    )


def describe_bucket(contents: BucketContents) -> Bucket:
    return Bucket(
        bytes=contents.size_bytes,
        dtype=contents.dtype,
        parameters=tuple(map(describe_parameter, contents.slots)),
        parameter_count=contents.parameter_count,
        wrapper=contents.wrapper,
        wire_bytes=contents.wire_bytes,
        name=contents.name,
    )


def describe_parameter(slot: Slot) -> Parameter:
    return Parameter(
        name=slot.name,
        shape=slot.tensor.shape,
        bytes=slot.tensor.size_bytes,
        module=slot.module,
        unused=slot.ready is None,
    )


class Strategy(Struct, frozen=True, kw_only=True):
    """One way of keeping ranks in step."""

    name: str
    #: What the report calls it. None for a job whose way of keeping in step is not recognised.
    id: StrategyId | None
    recognises: Callable[[Trace], bool]
    recover: Callable[[Trace], Reduction] = recover_passes
    holdings: Callable[[Trace, Reduction], TensorMemory] = whole_model
    layout: Callable[[Trace, Reduction, Assumptions], Buckets] = observed_layout
    #: What the batch is split over, if ``balance`` can split it otherwise.
    splits_batch_over: Literal["rank", "GPU"] | None = None
    #: Whether gradients become ready when they would under DDP, so that the planner can replay them.
    replayable: bool = False
