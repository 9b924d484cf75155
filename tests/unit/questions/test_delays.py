"""Who is late, and what that costs, mostly on step tables written by hand."""

import random

import numpy as np
import pytest

from ddp_buckets_plugin.job.step_table import of
from ddp_buckets_plugin.model.causes import Key, Place
from ddp_buckets_plugin.questions.time.delays import Delays
from tests.support.nccl_traces import Job, Rank
from tests.support.planning import simulate
from tests.support.step_tables import rank_steps, synchronised, table_of

WORK, LOADING = Key("compute", "forward"), Key("input", "input")
#: What one of three healthy ranks on two cores spent beyond the others, in ms.
CROWDED = np.array([36, 45, 35, 40, 29, 17])


@pytest.mark.parametrize("waiting_in", ["backward", "optimizer"])
def test_a_pause_gains_as_much_after_the_steps_last_collective_as_before_it(waiting_in):
    transfers = {Key("transfer", "backward"): [5], Key("transfer", "optimizer"): [1]}
    waits = rank_steps(transfers | {Key("waiting", waiting_in): [40]})
    saves = rank_steps(transfers | {Key("host", "optimizer", Place("inside", "save")): [40]})

    assert table_of(waits, saves).without(of("host")).gain_us == 40_000


@pytest.mark.parametrize(
    ("excess_ms", "fields", "on_gpu", "is_late"),
    [
        (CROWDED, {}, False, False),
        (CROWDED, {"cpu_wait_share": (0.0, 0.45)}, False, False),
        (CROWDED, {"cpu_wait_share": (0.0, 0.0)}, False, True),
        (CROWDED, {"elements": (1, 1.5)}, False, True),
        (CROWDED, {}, True, True),
        (3 * CROWDED, {}, False, True),
        (np.array([30, 31, 29, 30, 32, 30]), {}, False, True),
    ],
    ids=["not measured", "measured", "a core of its own", "more work", "a GPU", "doubled", "the same in each step"],
)
def test_a_rank_on_a_crowded_core_is_no_straggler(excess_ms, fields, on_gpu, is_late):
    table = synchronised({WORK: [44] * 6}, {WORK: 44 + excess_ms}, **fields)

    assert (Delays(table, on_gpu).steady is not None) == is_late


@pytest.mark.parametrize("slow", [(5,), (0, 1, 2, 3), (2, 3, 4, 5, 6, 7)])
def test_slow_ranks_are_found_however_many_they_are(slow):
    table = synchronised(*({WORK: [130 if rank in slow else 100] * 5} for rank in range(8)))

    found = Delays(table, on_gpu=True).steady

    assert (tuple(sorted(found.ranks)), found.kind, found.gain.gain_us) == (slow, "compute", pytest.approx(30_000))


def test_delays_that_strike_at_random_are_pinned_on_nobody():
    chance = random.Random(1)
    late = [chance.randrange(4) for _ in range(60)]
    table = synchronised(*({WORK: [100] * 60, LOADING: [200 * (one == rank) for one in late]} for rank in range(4)))

    delays = Delays(table, on_gpu=True)

    assert (delays.steady, delays.stall) == (None, None)
    assert delays.shifting.gain.gain_us == pytest.approx(200_000)


def test_a_stall_a_late_rank_and_a_common_wait_each_get_their_own_time_and_no_more():
    stalls = [10 + 400 * (step % 5 == 4) for step in range(10)]
    table = synchronised(*({WORK: [100] * 10, LOADING: wait} for wait in ([10] * 10, [10] * 10, [40] * 10, stalls)))

    delays = Delays(table, on_gpu=True)

    assert (delays.stall.ranks, delays.stall.steps, delays.steady.ranks) == ([3], [4, 9], [2])
    assert delays.stall.gain.gain_us == pytest.approx((410_000 - 40_000) / 5)
    assert delays.common_us("input").sum(axis=2) == pytest.approx(10_000)


def test_ranks_that_do_other_work_are_not_compared():
    stages = ({WORK: [100 if rank < 2 else 150] * 5} for rank in range(4))

    assert Delays(synchronised(*stages, work_kind="aabb"), on_gpu=True).steady is None


def test_a_broadcast_that_holds_up_only_its_root_does_not_hide_a_late_rank():
    broadcast, reduction = Key("waiting", "forward", Place("buffers")), Key("waiting", "backward")

    def rank(loading_ms, broadcast_ms, reduction_ms):
        times_ms = {LOADING: loading_ms, broadcast: broadcast_ms, WORK: 10, reduction: reduction_ms}
        return rank_steps({key: [ms] * 5 for key, ms in times_ms.items()})

    found = Delays(table_of(rank(0, 400, 0), rank(0, 0, 400), rank(400, 0, 0)), on_gpu=False).steady

    assert (found.ranks, found.gain.gain_us) == ([2], pytest.approx(400_000))


def ending_in_stalls(stalls_ms, waits_ms):
    """Rank 0 saves at the end of some steps, and rank 1 waits for that in the step after."""
    passes = {WORK: [100] * 6, Key("transfer", "backward"): [1] * 6}
    saves = rank_steps(passes | {Key("host", "optimizer"): stalls_ms})
    return table_of(saves, rank_steps(passes | {Key("waiting", "backward"): waits_ms}))


def test_a_stall_in_the_last_step_counts_although_the_others_wait_for_it_after_the_window():
    table = ending_in_stalls([0, 0, 300, 0, 0, 300], [0, 0, 0, 300, 0, 0])

    assert Delays(table, on_gpu=True).stall.gain.gain_us == pytest.approx(100_000)


def test_waiting_for_a_stall_before_the_window_is_no_gain():
    table = ending_in_stalls([0, 0, 300, 0, 0, 0], [300, 0, 0, 300, 0, 0])

    assert table.without(of("input")).gain_us == pytest.approx(0)
    assert Delays(table, on_gpu=True).stall.gain.gain_us == pytest.approx(50_000)


def test_short_pauses_that_shift_do_not_hide_long_samples_that_shift():
    turns = np.array([[1, 0] * 4, [0, 1] * 4])
    table = synchronised(*({WORK: 100 + 200 * turn, LOADING: 40 * turn} for turn in turns))

    found = Delays(table, on_gpu=True).shifting

    assert (found.kind, found.gain.gain_us) == ("compute", pytest.approx(100_000))


def test_random_pauses_on_all_ranks_seldom_leave_a_straggler_behind():
    def has_straggler(pauses_ms):
        table = synchronised(*({WORK: [100] * 6, LOADING: own} for own in pauses_ms))
        return Delays(table, on_gpu=True).steady is not None

    jobs_ms = np.random.default_rng(0).exponential(40, (100, 4, 6))

    assert sum(map(has_straggler, jobs_ms)) <= 10
    assert sum(map(has_straggler, jobs_ms + np.array([0, 100, 0, 0])[:, None])) >= 80


def test_a_pause_while_the_others_compute_for_as_long_makes_nobody_late():
    turns = np.array([[1, 0] * 4, [0, 1] * 4])
    work_ms = np.array([100, 100, 110, 110] * 2)
    table = synchronised(*({WORK: work_ms + 40 * (1 - turn), LOADING: 70 * turn} for turn in turns))

    assert Delays(table, on_gpu=False).shifting is None


@pytest.mark.parametrize("seed", range(3))
def test_a_rank_is_as_late_in_the_steps_under_no_sync_as_in_those_that_reduce(seed):
    job = Job(steps=12, accumulation=4, jitter=0.02, seed=seed, ranks={1: Rank(delay_us=15_000)})

    assert simulate(job).analysis.facts.delays.steady.gain.gain_us == pytest.approx(15_000, rel=0.03)


def test_batches_padded_to_a_few_lengths_at_random_are_pinned_on_nobody():
    for lengths in 1 + 0.3 * np.random.default_rng(0).binomial(4, 0.3, (10, 8, 20)):
        delays = Delays(synchronised(*({WORK: 100 * own} for own in lengths), elements=lengths), on_gpu=True)

        assert (delays.steady, delays.shifting.kind) == (None, "longer_input")
