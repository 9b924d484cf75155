import numpy as np
import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import BucketContents, Slot
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.whatif.replay import (
    BucketSizes,
    Conditions,
    MeasuredPasses,
    replay,
    without_contention,
)

MB = 1_000_000
#: One MB takes 100 µs.
LINK = Conditions(
    latency_us=10, us_per_byte=1e-4, channels=1, compress=False, copy_us_per_byte=0, contention_us_per_byte=0
)


def layout(*sizes_mb, dtype="float32", places=None, wrappers=None):
    """A bucket for each gradient."""
    rows = zip(sizes_mb, places or range(len(sizes_mb)), wrappers or [0] * len(sizes_mb), strict=True)
    return BucketSizes.of(
        [
            BucketContents(
                wrapper=wrapper,
                size_bytes=size * MB,
                wire_bytes=None,
                dtype=dtype,
                slots=(Slot(tensor=Tensor((1,), dtype), ready=place),),
            )
            for size, place, wrapper in rows
        ]
    )


def passes(*ready_us, end_us=None):
    ready, ends = np.array([ready_us], float), np.array([end_us or ready_us[-1]], float)
    return MeasuredPasses(wrappers=(0,), per_step=1, ready_us=ready, start_us=ends * 0, end_us=ends, arrived_us=ends)


def test_a_bucket_leaves_when_it_is_ready_and_the_link_is_free():
    played = replay(passes(0, 50, 1000), layout(2, 1, 1), LINK)

    assert played.end_us[0] == pytest.approx([210, 320, 1110])
    assert played.finish_us == pytest.approx([1110])


def test_a_ready_bucket_waits_for_those_ahead_of_it():
    assert replay(passes(0, 500), layout(1, 1, places=[1, 0]), LINK).end_us[0] == pytest.approx([610, 720])


def test_two_channels_hide_latency_but_share_the_link():
    played = replay(passes(0, 0, 0), layout(1, 1, 1), replace(LINK, channels=2))

    assert played.finish_us == pytest.approx([310])


def test_early_buckets_are_copied_back_while_the_last_one_travels():
    copying = replace(LINK, copy_us_per_byte=2e-5)

    assert replay(passes(0, 1000), layout(4, 1), copying).finish_us == pytest.approx([1110 + 20])
    assert replay(passes(0, 1000), layout(9, 1), copying).finish_us == pytest.approx([1000 + 180 + 20])


def test_backward_work_after_the_last_gradient_hides_its_bucket():
    assert replay(passes(0, end_us=900), layout(1), LINK).finish_us == pytest.approx([900])


def test_only_the_wrappers_of_the_pass_are_sent():
    assert replay(passes(0), layout(7, 1, places=[0, 0], wrappers=[1, 0]), LINK).finish_us == pytest.approx([110])


@pytest.mark.parametrize(("dtype", "end_us"), [("float64", 210), ("float32", 410), ("bfloat16", 810)])
def test_compression_sends_two_bytes_for_each_element(dtype, end_us):
    assert replay(passes(0), layout(8, dtype=dtype), replace(LINK, compress=True)).finish_us == pytest.approx([end_us])


def test_drag_is_taken_out_of_the_measured_pass_and_put_back_by_the_replay():
    contending, measured, buckets = replace(LINK, contention_us_per_byte=2e-5), passes(0, 5000), layout(10, 1)

    free = without_contention(measured, buckets, contending)

    assert 5000 - free.end_us[0] == pytest.approx(200, rel=0.1)
    assert replay(free, buckets, contending).ready_us[0] == pytest.approx([0, 5000])
