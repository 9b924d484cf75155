"""The bytes of one rank's parameters, gradients, buckets and optimizer state, in the form that any strategy gives."""

from collections.abc import Iterable

from msgspec import Struct

from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.schema.statistics import Source

ADD_RECORDER = "`record(ddp_model, optimizer)`"
TRAINED_ONLY = "Covers the trained parameters only: a plain trace does not show frozen ones."
NO_SHAPES = "The trace does not show the parameters' sizes. Profile a backward pass with `record_shapes=True`."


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


def total_if_known(sizes: Iterable[int | None]) -> int | None:
    total = 0
    for size in sizes:
        if size is None:
            return None
        total += size
    return total


def gradient_figure(size_bytes: int) -> Figure:
    if size_bytes:
        return Figure(size_bytes, "Gradients apart from the buckets, held from the backward pass to `zero_grad`.")
    return Figure(0, "With `gradient_as_bucket_view=True` the gradients live in the buckets.")


def optimizer_figure(record: Record | None) -> Figure:
    if record is None or record.optimizer_bytes is None:
        return Figure(None, f"Optimizer state is not recorded. Pass the optimizer to {ADD_RECORDER}.")
    return Figure(record.optimizer_bytes, f"The state of {record.optimizer or 'the optimizer'}.", "recorded")
