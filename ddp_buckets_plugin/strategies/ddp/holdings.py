"""What a rank holds under DDP: its parameters, its gradients and their copies in the buckets."""

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.record import Record, RecordedParameter, RecordedWrapper
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import Tensor, total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.strategies.strategy import (
    Figure,
    TensorMemory,
    gradient_figure,
    optimizer_figure,
    why_no_sizes,
)


def ddp_holdings(trace: Trace, reduction: Reduction) -> TensorMemory:
    if trace.marks.labels:  # FSDP shards another model of the job.
        unknown = Figure(None, Reason.SEEMS_SHARDED)
        return TensorMemory(
            parameters=unknown,
            gradients=unknown,
            buckets=_traced_buckets(trace, reduction),
            optimizer=optimizer_figure(trace.record),
            duplicate_bytes=None,
        )
    if trace.record and trace.record.wrappers:
        return _from_record(trace.record, reduction, _allocates_beside_views(trace, reduction))
    buckets = _traced_buckets(trace, reduction)
    optimizer = optimizer_figure(trace.record)
    trained_bytes = total_if_known(slot.tensor.size_bytes for slot in reduction.parameters) or buckets.size_bytes
    if not trained_bytes:
        unknown = Figure(None, why_no_sizes(trace))
        gradients = gradient_figure(0) if reduction.bucket_views else unknown
        return TensorMemory(
            parameters=unknown, gradients=gradients, buckets=buckets, optimizer=optimizer, duplicate_bytes=None
        )
    parameters = Figure(trained_bytes, Reason.TRAINED_ONLY)
    sparse_bytes = sum(slot.tensor.size_bytes or 0 for slot in reduction.parameters if slot.sparse)
    dense_bytes = trained_bytes - sparse_bytes
    # DDP can be told to ignore parameters, and another framework may train some beside it.
    unbucketed_bytes = 0 if buckets.size_bytes is None else max(dense_bytes - buckets.size_bytes, 0)
    copied_bytes = max(dense_bytes - unbucketed_bytes - _unused_bytes(reduction), 0)
    copied_bytes = 0 if reduction.bucket_views and not _allocates_beside_views(trace, reduction) else copied_bytes
    gradients = gradient_figure(copied_bytes + unbucketed_bytes)
    if reduction.bucket_views is None:
        gradients = Figure(None, Reason.VIEWS_NOT_SHOWN)
    return TensorMemory(
        parameters=parameters,
        gradients=gradients,
        buckets=buckets,
        optimizer=optimizer,
        duplicate_bytes=copied_bytes if gradients.size_bytes is not None else None,
        notes=(parameters.note, *_gradient_notes(reduction, has_sparse=sparse_bytes > 0)),
    )


def _allocates_beside_views(trace: Trace, reduction: Reduction) -> bool:
    """Whether gradients take memory of their own in spite of bucket views.

    ``zero_grad`` drops the views by default. A pass under ``no_sync`` then allocates new gradients, and they last until
    the pass that sends them.
    """
    unsent = (one for one in reduction.passes if not one.buckets and one.step not in reduction.warmup_steps)
    added = (trace.gradients.added[one.first_gradient : one.end_gradient] for one in unsent)
    return reduction.accumulates and any(2 * own.sum() < len(own) for own in added)


def _traced_buckets(trace: Trace, reduction: Reduction) -> Figure:
    # A sparse gradient is sent as it is, with no buffer.
    dense = [bucket for bucket in reduction.buckets if not any(slot.sparse for slot in bucket.slots)]
    size_bytes = total_if_known(bucket.size_bytes for bucket in dense) if reduction.buckets else None
    if size_bytes and reduction.nesting > 1:
        return Figure(size_bytes * reduction.nesting, Reason.NESTED_BUCKETS, "measured")
    note = (reduction.unknown or why_no_sizes(trace)) if size_bytes is None else Reason.SUM_OF_BUCKETS
    return Figure(size_bytes, note, "measured")


def _unused_bytes(reduction: Reduction) -> int:
    """A parameter that the backward pass does not reach keeps its place in a bucket, but gets no gradient."""
    if not (reduction.find_unused_parameters or reduction.static_graph):
        return 0  # DDP allows none then; a slot without a gradient is another wrapper's or another pass's.
    unused = [slot for slot in reduction.parameters if slot.ready is None and not slot.sparse]
    return sum(slot.tensor.size_bytes or 0 for slot in unused) if len(unused) < len(reduction.parameters) else 0


def _gradient_notes(reduction: Reduction, has_sparse: bool) -> list[str]:
    notes: list[str] = [Reason.SPARSE_NOT_COUNTED] if has_sparse else []
    if _unused_bytes(reduction) and not reduction.bucket_views:
        notes.append(Reason.UNUSED_NOT_COUNTED)
    return notes


def _from_record(record: Record, reduction: Reduction, beside_views: bool) -> TensorMemory:
    # A model that is wrapped again and again leaves wrappers behind, which all share its parameters.
    wrappers = list({w.parameters: w for w in record.wrappers}.values() if reduction.setups_repeat else record.wrappers)
    held = _each_once(wrappers)
    bucketed_bytes = sum(_dense_gradient_bytes(p) for w in wrappers for p in w.parameters if _is_bucketed(w, p))
    unbucketed_bytes = sum(_dense_gradient_bytes(p) for w, p in held if not _is_bucketed(w, p))
    copied_bytes = sum(
        _dense_gradient_bytes(p)
        for w, p in held
        if _is_bucketed(w, p) and (beside_views or not w.gradient_as_bucket_view)
    )
    copied_bytes = max(copied_bytes - _unused_bytes(reduction), 0)
    # An optimizer may train parameters that were unfrozen after wrapping, or that lie in no wrapper which runs.
    was_trainable: dict[tuple[str | None, Tensor], bool] = {(one.name, one.tensor): one.trainable for _, one in held}
    beside = [one for one in record.trained if one.place != "reduced" and not was_trainable.get((one.name, one.tensor))]
    unbucketed_bytes += sum(one.tensor.size_bytes or 0 for one in beside)
    tensors = [one.tensor for _, one in held] + [p.tensor for p in beside if (p.name, p.tensor) not in was_trainable]
    parameter_bytes = total_if_known(tensor.size_bytes for tensor in tensors)
    if parameter_bytes is None:
        parameters = gradients = buckets = Figure(None, Reason.UNKNOWN_TYPE)
    else:
        parameters = Figure(parameter_bytes, Reason.ALL_PARAMETERS, "recorded")
        gradients = gradient_figure(copied_bytes + unbucketed_bytes)
        buckets = Figure(bucketed_bytes, Reason.ONE_SLOT_EACH, "recorded")
    return TensorMemory(
        parameters=parameters,
        gradients=gradients,
        buckets=buckets,
        optimizer=optimizer_figure(record),
        duplicate_bytes=None if parameter_bytes is None else copied_bytes,
        notes=tuple(_gradient_notes(reduction, has_sparse=any(parameter.sparse for _, parameter in held))),
    )


def _each_once(wrappers: list[RecordedWrapper]) -> list[tuple[RecordedWrapper, RecordedParameter]]:
    """A wrapper around another lists the inner one's parameters too, with ``module.`` before their names."""
    listed = [(wrapper, parameter) for wrapper in wrappers for parameter in wrapper.parameters]
    owners = {(parameter.name, parameter.tensor): wrapper for wrapper, parameter in listed}
    return [
        (wrapper, parameter)
        for wrapper, parameter in listed
        if "module." not in parameter.name
        or owners.get((parameter.name.partition("module.")[2], parameter.tensor), wrapper) is wrapper
    ]


def _is_bucketed(wrapper: RecordedWrapper, parameter: RecordedParameter) -> bool:
    return wrapper.has_reducer and parameter.in_reducer


def _dense_gradient_bytes(parameter: RecordedParameter) -> int:
    return (parameter.tensor.size_bytes or 0) if parameter.trainable and not parameter.sparse else 0
