"""Questions about columns of numbers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ddp_buckets_plugin.model.trace import Flags


def among(values: NDArray[Any], wanted: ArrayLike) -> Flags:
    """Say which values are wanted. `np.isin` spends several times longer on choosing its method than this takes."""
    ordered = np.sort(wanted)
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    return np.asarray(ordered.take(ordered.searchsorted(values), mode="clip") == values)
