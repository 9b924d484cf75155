"""The bytes of one rank's parameters, gradients, buckets and optimizer state."""

from collections.abc import Iterable

from msgspec import Struct

from ddp_buckets_plugin.model.record import Record, RecordedParameter, RecordedWrapper
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.schema.statistics import Source

ADD_RECORDER = "`record(ddp_model, optimizer)`"
_NO_SHAPES = "The trace does not show the parameters' sizes. Profile a backward pass with `record_shapes=True`."
_SHARDED = "The parameters appear to be sharded across ranks, so their shapes do not tell what one rank holds."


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


def tensor_memory(trace: Trace, reduction: Reduction) -> TensorMemory:
    if trace.record and trace.record.wrappers:
        return _from_record(trace.record, reduction)
    buckets = _traced_buckets(trace, reduction)
    optimizer = _optimizer(trace.record)
    trained_bytes = _total(slot.tensor.size_bytes for slot in reduction.parameters) or buckets.size_bytes
    sharded = not reduction.is_ddp and {"all_gather", "reduce_scatter"} <= {c.operation for c in trace.collectives}
    if sharded or not trained_bytes:
        unknown = Figure(None, _SHARDED if sharded else _NO_SHAPES)
        gradients = _gradients(0) if reduction.bucket_views else unknown
        return TensorMemory(
            parameters=unknown, gradients=gradients, buckets=buckets, optimizer=optimizer, duplicate_bytes=None
        )
    parameters = Figure(trained_bytes, "Covers the trained parameters only: a plain trace does not show frozen ones.")
    sparse_bytes = sum(slot.tensor.size_bytes or 0 for slot in reduction.parameters if slot.sparse)
    dense_bytes = trained_bytes - sparse_bytes
    # DDP can be told to ignore parameters, and another framework may train some beside it.
    unbucketed_bytes = 0 if buckets.size_bytes is None else max(dense_bytes - buckets.size_bytes, 0)
    copied_bytes = max(dense_bytes - unbucketed_bytes - _unused_bytes(reduction), 0)
    copied_bytes = 0 if reduction.bucket_views else copied_bytes
    gradients = _gradients(copied_bytes + unbucketed_bytes)
    if reduction.is_ddp and reduction.bucket_views is None:
        gradients = Figure(None, f"The trace does not show whether gradients are views of buckets. Add {ADD_RECORDER}.")
    return TensorMemory(
        parameters=parameters,
        gradients=gradients,
        buckets=buckets,
        optimizer=optimizer,
        duplicate_bytes=copied_bytes if reduction.is_ddp and gradients.size_bytes is not None else None,
        notes=(parameters.note, *_gradient_notes(reduction, has_sparse=sparse_bytes > 0)),
    )


def _total(sizes: Iterable[int | None]) -> int | None:
    total = 0
    for size in sizes:
        if size is None:
            return None
        total += size
    return total


def _traced_buckets(trace: Trace, reduction: Reduction) -> Figure:
    if not reduction.is_ddp:
        if trace.complete:
            return Figure(0, "The run does not use DDP's buckets.")
        return Figure(None, "The trace is cut short, so it may have lost its buckets.")
    # A sparse gradient is sent as it is, with no buffer.
    dense = [bucket for bucket in reduction.buckets if not any(slot.sparse for slot in bucket.slots)]
    size_bytes = _total(bucket.size_bytes for bucket in dense) if reduction.buckets else None
    return Figure(size_bytes, _NO_SHAPES if size_bytes is None else "The sum of the observed buckets.", "measured")


def _gradients(size_bytes: int) -> Figure:
    if size_bytes:
        return Figure(size_bytes, "Gradients apart from the buckets, held from the backward pass to `zero_grad`.")
    return Figure(0, "With `gradient_as_bucket_view=True` the gradients live in the buckets.")


def _unused_bytes(reduction: Reduction) -> int:
    """A parameter that the backward pass does not reach keeps its place in a bucket, but gets no gradient."""
    if not (reduction.find_unused_parameters or reduction.static_graph):
        return 0  # DDP allows none then; a slot without a gradient is another wrapper's or another pass's.
    unused = [slot for slot in reduction.parameters if slot.ready is None and not slot.sparse]
    return sum(slot.tensor.size_bytes or 0 for slot in unused) if len(unused) < len(reduction.parameters) else 0


def _gradient_notes(reduction: Reduction, has_sparse: bool) -> list[str]:
    notes = ["Sparse gradients change size with each batch and are not counted as gradients."] if has_sparse else []
    if (unused_bytes := _unused_bytes(reduction)) and not reduction.bucket_views:
        notes.append(
            f"{format_bytes(unused_bytes)} of parameters got no gradient on this rank, and none is counted for them."
        )
    return notes


def _from_record(record: Record, reduction: Reduction) -> TensorMemory:
    # A model that is wrapped again and again leaves wrappers behind, which all share its parameters.
    wrappers = list({w.parameters: w for w in record.wrappers}.values() if reduction.setups_repeat else record.wrappers)
    held = _each_once(wrappers)
    bucketed_bytes = sum(_dense_gradient_bytes(p) for w in wrappers for p in w.parameters if _is_bucketed(w, p))
    unbucketed_bytes = sum(_dense_gradient_bytes(p) for w, p in held if not _is_bucketed(w, p))
    copied_bytes = sum(
        _dense_gradient_bytes(p) for w, p in held if _is_bucketed(w, p) and not w.gradient_as_bucket_view
    )
    copied_bytes = max(copied_bytes - _unused_bytes(reduction), 0)
    parameter_bytes = _total(parameter.tensor.size_bytes for _, parameter in held)
    if parameter_bytes is None:
        parameters = gradients = buckets = Figure(None, "A parameter has a type whose size is not known.")
    else:
        parameters = Figure(parameter_bytes, "All parameters, frozen ones too; a tied one counts once.", "recorded")
        gradients = _gradients(copied_bytes + unbucketed_bytes)
        buckets = Figure(bucketed_bytes, "One slot for each parameter that DDP reduces.", "recorded")
    return TensorMemory(
        parameters=parameters,
        gradients=gradients,
        buckets=buckets,
        optimizer=_optimizer(record),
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


def _optimizer(record: Record | None) -> Figure:
    if record is None or record.optimizer_bytes is None:
        return Figure(None, f"Optimizer state is not recorded. Pass the optimizer to {ADD_RECORDER}.")
    return Figure(record.optimizer_bytes, f"The state of {record.optimizer or 'the optimizer'}.", "recorded")
