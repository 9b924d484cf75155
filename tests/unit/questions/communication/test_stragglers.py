import pytest

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.questions.facts import find_facts
from ddp_buckets_plugin.questions.time.arrivals import arrival_map
from tests.support.calls import STEP_US, Script, activity, summarise
from tests.support.nccl_traces import Job, Rank
from tests.support.shared import DATA, needs_shared
from tests.support.synthetic_runs import evidence_of, report_on
from tests.support.traces import run_of


def delays(world_size, delays_us):
    """One all-reduce a step, for which ``delays_us[step]`` makes some ranks late."""
    script = Script(world_size)
    for step, late_us in enumerate(delays_us):
        script.collective({rank: step * STEP_US + late_us.get(rank, 0) for rank in range(world_size)}, 1000)
    return script


def worst(result):
    return max(result.communication.last_arrivers, key=lambda one: one.late_us_per_step)


@pytest.mark.parametrize("link_bytes_per_s", [100e9, 1e9], ids=["fast link", "buckets queue"])
def test_a_delay_counts_once_although_every_bucket_is_late(link_bytes_per_s):
    job = Job(world_size=4, link_bytes_per_s=link_bytes_per_s, ranks={2: Rank(delay_us=9000, clock_shift_us=-4e6)})

    found = worst(report_on(evidence_of(job)))

    assert (found.rank, found.phase, found.late_us_per_step) == (2, "input", pytest.approx(9000, abs=5))


@pytest.mark.parametrize("link_bytes_per_s", [100e9, 1e9], ids=["fast link", "buckets queue"])
def test_a_slower_gpu_costs_what_it_adds_to_the_step(link_bytes_per_s):
    options = {"world_size": 4, "shapes": ((512, 512),) * 16, "bucket_lengths": (1,) * 16}
    even = report_on(evidence_of(Job(**options, link_bytes_per_s=link_bytes_per_s)))

    slowed = find_facts(evidence_of(Job(**options, link_bytes_per_s=link_bytes_per_s, ranks={1: Rank(slowdown=1.5)})))

    found = worst(slowed)
    assert (found.rank, found.phase) == (1, "backward")
    assert slowed.delays.steady.gain.gain_us == pytest.approx(slowed.pace.step_us - even.summary.step_us, rel=0.05)


def test_the_map_shows_who_was_late_in_each_step():
    found = arrival_map(gather_evidence(delays(3, [{1: 500}, {}, {2: 700}]).run({1: 3e6})))

    assert (found.ranks, found.steps, found.last_rank) == ((0, 1, 2), (0, 1, 2), (1, None, 2))
    assert found.late_us == ((0, 0, 0), (500, 0, 0), (0, 0, 700))


def test_the_map_of_many_ranks_keeps_the_late_one():
    found = arrival_map(gather_evidence(delays(200, [{137: 900}]).run()))

    assert (len(found.ranks), found.rank_count, found.last_rank) == (64, 200, (137,))
    assert found.late_us[found.ranks.index(137)] == (900,)


def test_the_map_of_one_trace_says_what_is_missing():
    found = arrival_map(gather_evidence(delays(2, [{1: 500}]).run(only=[0])))

    assert found.ranks == ()
    assert "at least two ranks" in found.unknown


def test_a_root_that_waits_for_a_slow_rank_is_not_blamed_for_coming_late_afterwards():
    script = Script(4, "gloo", [(0, 1, 2, 3)])
    for rank, span_us in enumerate([(0, 90_100), (0, 100), (90_000, 90_100), (0, 100)]):
        script.call(rank, *span_us, "broadcast")
    script.collective({0: 100_000, 1: 10_000, 2: 100_000, 3: 10_000}, 1000)

    assert arrival_map(gather_evidence(script.run())).late_us == ((0,), (0,), (90_000,), (0,))


def test_waiting_that_compute_hides_is_not_lateness():
    run = delays(2, [{1: 5000}]).run(compute=activity([(0, 4000)]))

    assert arrival_map(gather_evidence(run)).late_us == ((0,), (1000,))


def test_a_rank_that_stalls_now_and_then_is_found_with_its_mean_cost():
    found = worst(summarise(delays(4, [{3: 400_000} if step % 5 == 0 else {} for step in range(40)]).run()))

    assert (found.rank, found.last_count) == (3, 8)
    assert found.late_us_per_step == pytest.approx(80_000)


@needs_shared
def test_on_dlrm_rank_7_is_last_most_often():
    first = summarise(run_of(DATA / "traces" / "ddp-dlrm-v100-ws8")).communication.last_arrivers[0]

    assert (first.rank, first.last_count, first.phase) == (7, 5, None)


@needs_shared
def test_a_few_milliseconds_in_each_phase_make_no_straggler_on_the_cpu():
    found = worst(summarise(run_of(DATA / "cases" / "leak")))

    assert (found.rank, found.phase) == (1, None)
