import sys

import pytest

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.strategies.ddp.cutting import cut_pass
from ddp_buckets_plugin.strategies.passes import AllReduce, Pattern


def with_views(sizes, calls, unused=(), dtype="float32", sparse=False):
    """A pass without copies back. Each call is its elements, and how many gradients were ready by then."""
    return Pattern(
        tensors=tuple(Tensor((size,), "float32") for size in sizes),
        modules=(None,) * len(sizes),
        copies=(1,) * len(sizes),
        unused=tuple(Tensor((size,), "float32") for size in unused),
        copied_back=(),
        calls=tuple(
            AllReduce(elements=elements, dtype=dtype, sparse=sparse, after=after, in_hook=True, prepared=1)
            for elements, after in calls
        ),
        searched_unused=False,
        forwards=1,
    )


def lines_run(pattern):
    count = 0

    def tracer(*_):
        nonlocal count
        count += 1
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        cut_pass.__wrapped__(pattern)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    ("calls", "unused", "buckets"),
    [
        pytest.param([(3, 4), (12, 4)], [], [[1, 2], [4, 8]], id="in turn"),
        pytest.param([(12, 4), (3, 4)], [], [[4, 8], [1, 2]], id="the later ones first"),
        pytest.param([(5, 3), (10, 4)], [], [[1, 4], [2, 8]], id="two swapped"),
        pytest.param([(3, 2), (99, 3), (12, 4)], [], [[1, 2], [4, 8]], id="another call between"),
        pytest.param([(35, 2), (28, 4)], [16, 32], [[1, 2, 32], [4, 8, 16]], id="with unused parameters"),
    ],
)
def test_gradients_are_cut_by_the_sizes_of_the_calls(calls, unused, buckets):
    cut = cut_pass(with_views([1, 2, 4, 8], calls, unused))

    assert [[slot.tensor.elements for slot in bucket.slots] for bucket in cut.buckets] == buckets


@pytest.mark.parametrize(
    "pattern_of",
    [
        pytest.param(lambda n: with_views([10] * n, [(11, at + 1) for at in range(n)]), id="padded"),
        pytest.param(lambda n: with_views([10] * n, [(11, at + 1) for at in range(n)], dtype="float16"), id="halved"),
        pytest.param(lambda n: with_views([10] * n, [(11, at + 1) for at in range(n)], [2] * n), id="and unused"),
        pytest.param(lambda n: with_views([10] * n, [(1, at + 1) for at in range(n)]), id="low rank"),
        pytest.param(lambda n: with_views([10] * n, [(10, n)] * n), id="all sent at the end"),
        pytest.param(lambda n: with_views([10] * n, [(None, at + 1) for at in range(n)], sparse=True), id="sparse"),
    ],
)
def test_the_work_is_linear_in_the_parameters(pattern_of):
    assert lines_run(pattern_of(800)) < 2.2 * lines_run(pattern_of(400))
