import pytest

from ddp_buckets_plugin.job.link import measured_link, nominal_link
from ddp_buckets_plugin.model.side_files import LinkSample

MB = 1_000_000


def test_two_sizes_give_latency_and_rate_despite_a_slow_call():
    link = measured_link([LinkSample(MB, 150), LinkSample(50 * MB, 5050)] * 2 + [LinkSample(MB, 9000)], 1)

    assert (link.latency_us, link.us_per_byte) == pytest.approx((50, 1e-4))


def test_one_size_gives_the_rate_alone_with_more_doubt():
    one = measured_link([LinkSample(50 * MB, 5000)], 1)
    two = measured_link([LinkSample(MB, 150), LinkSample(50 * MB, 5050)], 1)

    assert (one.latency_us, one.us_per_byte) == (None, pytest.approx(1e-4))
    assert one.rate_error > two.rate_error


def test_a_nominal_link_carries_each_byte_of_a_ring_almost_twice():
    # 8 Gbit/s is 1,000 bytes per µs, and a ring of four sends 1.5 times the buffer.
    assert nominal_link(8, 1).us_per_byte_of("all_reduce", 4) == pytest.approx(1.5e-3)
