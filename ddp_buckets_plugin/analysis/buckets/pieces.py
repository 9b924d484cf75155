"""A bucket as it is cut out of one backward pass, before it has a wrapper."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.buckets.patterns import Pattern
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.tensor import Tensor


class Piece(Struct, frozen=True, kw_only=True):
    #: Positions in ``Pattern.calls``.
    calls: tuple[int, ...]
    slots: tuple[Slot, ...] = ()
    parameter_count: int | None = None
    #: Pieces of different chains are known to belong to different wrappers.
    chain: int = 0
    #: Above 0 when its slots run against the ready order, below 0 when they follow it.
    reversal: int = 0


def sent_elements(tensor: Tensor) -> int:
    """Complex numbers travel as pairs of reals."""
    return tensor.elements * (2 if (tensor.dtype or "").startswith("complex") else 1)


def gradient_slots(pattern: Pattern, *, only_copied: bool) -> list[Slot]:
    """Return the gradients of known shape, or just those that the reducer was seen to take."""
    return [
        Slot(tensor=tensor, module=pattern.modules[ready], ready=ready)
        for ready, tensor in enumerate(pattern.tensors)
        if tensor is not None and (pattern.copies[ready] or not only_copied)
    ]
