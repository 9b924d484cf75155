"""Questions about columns of numbers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ddp_buckets_plugin.model.trace import NO_INDEX, Flags


def among(values: NDArray[Any], wanted: ArrayLike) -> Flags:
    """Say which values are wanted. `np.isin` spends several times longer on choosing its method than this takes."""
    ordered = np.array(wanted)
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    ordered.sort()
    return np.asarray(ordered.take(ordered.searchsorted(values), mode="clip") == values)


def distinct(values: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the first row of each value, in rising order, and each row's place among those, as `np.unique` would."""
    order = values.argsort(kind="stable")
    ordered, is_first = values[order], np.empty(len(values), np.bool_)
    is_first[:1], is_first[1:] = True, ordered[1:] != ordered[:-1]
    return order[is_first], ordered[is_first].searchsorted(values)


def sorted_by(rows: NDArray[np.intp], column: NDArray[Any]) -> NDArray[np.intp]:
    """Return some rows in the order of their values. Equal ones keep their order."""
    return rows[column[rows].argsort(kind="stable")]


def take(values: NDArray[Any], positions: NDArray[Any], missing: float) -> NDArray[Any]:
    """Return ``values[positions]``, with ``missing`` for ``NO_INDEX``."""
    if not len(values):
        return np.full(len(positions), missing, values.dtype)
    found = values.take(positions, mode="clip")
    found[positions == NO_INDEX] = missing
    return found
