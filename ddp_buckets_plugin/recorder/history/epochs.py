"""Follows torch's DataLoaders: when an epoch begins, and in which order a shuffling sampler draws it."""

import weakref
import zlib
from typing import Any

#: An order that repeats does so from the start, so later epochs would add nothing.
_MOST_EPOCHS = 32


class Epochs:
    """Only a loader that feeds two steps of one epoch counts. A validation loader may well repeat its order."""

    def __init__(self) -> None:
        #: By iterator: the fingerprint of its epoch's first indices, and the steps that it has fed since.
        self._orders: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[Any] | None = None
        self._count = 0

    def drew(self, iterator: Any, indices: object) -> None:
        if iterator._num_yielded == 0 and self._count < _MOST_EPOCHS and _shuffles(iterator._index_sampler):
            self._orders[iterator] = zlib.crc32(repr(indices).encode()), 0

    def yielded(self, iterator: Any) -> None:
        self._latest = weakref.ref(iterator)

    def step_ended(self) -> int | None:
        """Return the fingerprint of the training epoch's order, once for each epoch."""
        iterator, self._latest = self._latest and self._latest(), None
        if iterator is None or iterator not in self._orders:
            return None
        order, steps = self._orders.pop(iterator)
        if not steps:
            self._orders[iterator] = order, 1
            return None
        self._count += 1
        return order


def _shuffles(sampler: Any) -> bool:
    """Whether it, or the sampler inside it, is meant to get another order from ``set_epoch``."""
    return any(
        hasattr(each, "set_epoch") and getattr(each, "shuffle", False) is True
        for each in (sampler, getattr(sampler, "sampler", None))
    )
