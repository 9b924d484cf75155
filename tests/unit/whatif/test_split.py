import itertools
import random

import pytest

from ddp_buckets_plugin.whatif.split import loss_weights, split_batch


def finish(shares, speeds):
    return max(share / speed for share, speed in zip(shares, speeds, strict=True))


def test_no_other_split_finishes_earlier():
    rng = random.Random(0)
    for _ in range(150):
        speeds = [rng.choice([1, 1, 2, 3, rng.uniform(0.01, 9)]) for _ in range(rng.randint(1, 4))]
        most = [rng.randint(1, 6) for _ in speeds]
        total = rng.randint(len(most), sum(most))
        allowed = [each for each in itertools.product(*(range(1, top + 1) for top in most)) if sum(each) == total]

        shares = split_batch(total, speeds, most)

        assert tuple(shares) in allowed
        assert finish(shares, speeds) == pytest.approx(min(finish(each, speeds) for each in allowed))


def test_a_large_batch_over_many_ranks():
    assert split_batch(3 * 4096 * 500, [2, 1] * 500, [10**6] * 1000) == [8192, 4096] * 500


def test_loss_weights_are_ranks_times_share():
    assert loss_weights([2, 6]) == [0.5, 1.5]
