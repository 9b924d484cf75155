"""Whole shares of a batch, and the loss weights that go with them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BISECTIONS = 64


def split_batch(total: int, speeds: Sequence[float], most: Sequence[int]) -> list[int]:
    """Share out ``total`` samples so that the last worker finishes as early as it can.

    Each gets at least one and at most its ``most``, so ``total`` must lie between the two sums.
    """
    rates, bounds = np.asarray(speeds, np.float64), np.asarray(most, np.int64)

    def done_by(time: float) -> NDArray[np.int64]:
        return np.clip(np.floor(rates * time), 1, bounds).astype(np.int64)

    too_early, enough = 0.0, float((total + 1) / rates.min())
    for _ in range(_BISECTIONS):
        middle = (too_early + enough) / 2
        too_early, enough = (too_early, middle) if done_by(middle).sum() >= total else (middle, enough)
    shares = done_by(too_early)
    # The workers that finish one more sample at the very same moment: only some of them are needed.
    tied = np.flatnonzero(done_by(enough) > shares)
    shares[tied[: total - shares.sum()]] += 1
    return [int(share) for share in shares]


def loss_weights(batch_sizes: Sequence[int]) -> list[float]:
    """DDP averages ranks equally, so a rank's mean loss needs W × n / N to count each sample once."""
    total = sum(batch_sizes)
    return [len(batch_sizes) * size / total for size in batch_sizes]
