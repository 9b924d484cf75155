import pytest

from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from tests.support.calls import STEP_US, Script, summarise

MB = 1_000_000
SIZES = (4000, 400_000, 4 * MB, 40 * MB)


def sweep(latency_us=50, bytes_per_us=1000, sizes=SIZES, world_size=2, wait_us=0):
    script = Script(world_size)
    for step in range(3):
        for number, size in enumerate(sizes):
            at_us = step * STEP_US + number * 200_000
            arrivals_us = dict.fromkeys(range(world_size), at_us) | {0: at_us + wait_us}
            script.collective(arrivals_us, latency_us + size / bytes_per_us, size_bytes=size)
    return script


def link_test(times_us, world_size=2, file="nccl.log"):
    samples = tuple(LinkSample(size, time_us) for size, time_us in times_us.items())
    return LinkTest(file=file, tool="nccl-tests", operation="all_reduce", world_size=world_size, samples=samples)


def series(run, link_gbit=None):
    (only,) = summarise(run, link_gbit).communication.bandwidth
    return only


def words(bandwidth):
    return " ".join((bandwidth.summary, *bandwidth.notes))


def test_the_fit_recovers_latency_and_rate_despite_waiting():
    found = series(sweep(world_size=4, wait_us=30_000).run())

    assert [(point.size_bytes, point.calls) for point in found.points] == [(size, 3) for size in SIZES]
    assert found.fit.latency_us == pytest.approx(50)
    assert (found.fit.algbw_bytes_per_s, found.fit.busbw_bytes_per_s) == pytest.approx((1e9, 1.5e9))


def test_one_size_gives_a_rate_and_no_latency():
    fit = series(sweep(latency_us=0, sizes=[4 * MB]).run()).fit

    assert (fit.latency_us, fit.algbw_bytes_per_s) == (None, pytest.approx(1e9))


def test_two_all_reduces_that_share_the_link_do_not_halve_its_rate():
    script = Script(2, "gloo")
    script.collective({0: 0, 1: 0}, 30_000, size_bytes=20 * MB)
    script.collective({0: 10_000, 1: 10_000}, 30_000, size_bytes=20 * MB)

    result = summarise(script.run())

    assert result.communication.bandwidth[0].points[0].algbw_bytes_per_s == pytest.approx(1e9)
    assert result.ranks[0].communication[0].algbw_bytes_per_s == pytest.approx(1e9)


def test_slow_first_messages_and_waiting_are_set_apart_and_explained():
    script = Script(2, "gloo")
    for step, transfer_us in enumerate([200_000, 40_000, 10_000, 10_000, 10_000, 10_000, 10_000]):
        at_us = step * STEP_US
        script.call(1, at_us, at_us + 100_000 + transfer_us, "recv", 40 * MB)
        script.call(0, at_us + 100_000, at_us + 99_000 + transfer_us, "send", 40 * MB)

    found = series(script.run(), link_gbit=40)

    assert [(p.warmup, p.calls, p.time_us) for p in found.points] == [(False, 5, 10_000), (True, 2, 120_000)]
    assert words(found) == (
        "`gloo:send/recv` moves its largest messages, of 38.1 MiB, at 4.0 GB/s (32 Gbit/s). A timer around the calls "
        "would read 282.8 MB/s, because it also counts waiting for the other rank and 2 warm-up calls. "
        "Size for size, the transfers reach 81% of a 40 Gbit/s link."
    )


def test_each_size_is_judged_against_its_own_size_and_not_the_peak():
    curve = link_test({size: 50 + size / 1000 for size in (4000, 400_000, 4000 * MB)})

    found = series(sweep(sizes=SIZES[:2]).run(link_tests=(curve,)))

    assert [p.expected_busbw_bytes_per_s for p in found.points] == pytest.approx([4000 / 54e-6, 400_000 / 450e-6])
    assert (found.yardstick_pct, found.lost_us_per_step) == pytest.approx((100, 0), abs=1e-6)


def test_the_time_lost_against_the_yardstick_is_per_step():
    curve = link_test({4 * MB: 1000, 40 * MB: 10_000})

    found = series(sweep(latency_us=0, sizes=SIZES[2:]).run(link_tests=(curve,)))

    assert (found.yardstick_pct, found.lost_us_per_step) == pytest.approx((25, 33_000))


def test_a_yardstick_of_small_messages_says_nothing_on_large_ones():
    found = series(sweep(sizes=SIZES[2:]).run(link_tests=(link_test({8: 20, 128: 20, 1024: 21}),)))

    assert found.yardstick_pct is None
    assert "outside those of nccl-tests (nccl.log)" in words(found)


def test_the_users_speed_comes_first_and_then_the_test_with_as_many_ranks():
    times_us = dict.fromkeys(SIZES, 100)
    run = sweep().run(link_tests=(link_test(times_us, 8, "eight.log"), link_test(times_us, 2, "two.log")))

    assert series(run).yardstick.label == "nccl-tests (two.log)"
    assert series(run, link_gbit=10).yardstick.source == "nominal"


def test_a_timer_is_not_said_to_count_waiting_where_calls_only_share_the_link():
    script = Script(2, "gloo")
    script.collective({0: 0, 1: 0}, 30_000, size_bytes=20 * MB)
    script.collective({0: 10_000, 1: 10_000}, 30_000, size_bytes=20 * MB)

    assert "666.7 MB/s, because it also counts time spent on other calls in flight." in words(series(script.run()))


def test_tiny_messages_get_a_time_and_no_rate():
    assert words(series(sweep(sizes=[44]).run())) == (
        "`nccl:all_reduce` takes 50 µs for its largest messages, of 44 B. They are too small to show the link's "
        "bandwidth."
    )


def test_a_nominal_speed_does_not_judge_messages_that_are_all_latency():
    script = Script(2, "gloo").jittered(3, [5000], size_bytes=4)
    assert series(script.run(), link_gbit=1).yardstick_pct is None

    script.collective({0: 100_000, 1: 100_000}, 8100, size_bytes=MB)
    assert series(script.run(), link_gbit=1).yardstick_pct == pytest.approx(100)
