"""Follows torch's DataLoaders: when an epoch begins, and in which order a shuffling sampler draws it."""

import zlib
from typing import Any

#: An order that repeats does so from the start, so later epochs would add nothing.
_MOST_EPOCHS = 32


class Epochs:
    """Only a loader that feeds two steps of one epoch counts. A validation loader may well repeat its order."""

    def __init__(self) -> None:
        #: By the ``id`` of an iterator: the fingerprint of its epoch's first indices, and whether it has fed a step.
        self.orders: dict[int, tuple[int, bool]] = {}
        #: The iterator that gave the latest batch.
        self.latest: int | None = None
        self._count = 0

    def began(self, iterator: Any, indices: object) -> None:
        self.orders.pop(id(iterator), None)
        if self._count < _MOST_EPOCHS and _shuffles(iterator._index_sampler):
            self.orders[id(iterator)] = zlib.crc32(repr(indices).encode()), False

    def step_ended(self) -> int | None:
        """Return the fingerprint of the training epoch's order, once for each epoch."""
        key, self.latest = self.latest, None
        if key not in self.orders:
            return None
        order, has_fed = self.orders[key]
        self.orders = {} if has_fed else {key: (order, True)}
        self._count += has_fed
        return order if has_fed else None


def _shuffles(sampler: Any) -> bool:
    """Whether it, or the sampler inside it, is meant to get another order from ``set_epoch``."""
    return any(
        hasattr(each, "set_epoch") and getattr(each, "shuffle", False) is True
        for each in (sampler, getattr(sampler, "sampler", None))
    )
