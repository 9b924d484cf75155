"""The operators that a job called, with as much of their inputs as a plan for other settings needs."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.model.tensor import Tensor

#: Autocast runs "product" and "attention" in 16 bits, and "precise" and "softmax" in 32. "cross_entropy" takes its
#: logarithms as given, and widens them after. "batch_norm" keeps the type of its data, "dropout" also makes a mask,
#: and "max_pool" also makes indices. "split" makes views of parts of a tensor.
Family = Literal[
    "product",
    "attention",
    "precise",
    "softmax",
    "cross_entropy",
    "batch_norm",
    "dropout",
    "max_pool",
    "cast",
    "split",
    "add",
    "other",
]


class Signature(Struct, frozen=True, gc=False):
    name: str
    family: Family
    inputs: tuple[Tensor, ...]


class OperatorCalls(Struct, frozen=True):
    """In the order of their start."""

    start_us: NDArray[np.float64]
    end_us: NDArray[np.float64]
    #: Into ``Operators.signatures``.
    signature: NDArray[np.int32]

    def around(self, time_us: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the call that was running at each time, or -1."""
        latest = self.start_us.searchsorted(time_us, "right") - 1
        return np.where(time_us <= np.append(self.end_us, -np.inf)[latest], latest, -1)


class Operators(Struct, frozen=True, kw_only=True):
    signatures: tuple[Signature, ...]
    #: The outermost operators, without those that only make a view of a whole tensor.
    calls: OperatorCalls
    #: These have an entry for each call. Within an autograd node, the call that made the node; else -1.
    maker: NDArray[np.int32]
    #: For a call that repeats a checkpoint's forward pass, a number that it shares with the rest of that; else -1.
    recomputation: NDArray[np.int32]
    #: The span of the autograd nodes that it made; NaN without any.
    backward_start_us: NDArray[np.float64]
    backward_end_us: NDArray[np.float64]
    #: The copies from one floating-point type into another, at any depth. Their inputs are the target and the source.
    casts: OperatorCalls
