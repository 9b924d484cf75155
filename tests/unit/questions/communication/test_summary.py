import json

import msgspec
import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.trace import Activity, Step
from tests.support.calls import STEP_US, Script, activity, summarise
from tests.support.nccl_traces import Job, Rank
from tests.support.shared import DATA, needs_shared, shared_names
from tests.support.synthetic_runs import evidence_of, report_on
from tests.support.traces import cut_short, make_run, make_trace, run_of, with_traces


def test_the_table_has_unions_and_the_bandwidths_of_nccl_tests():
    script = Script(4, "gloo", [(0, 1, 2, 3)])
    script.collective({0: 0, 1: 0, 2: 0, 3: 600}, 400, size_bytes=4000)
    script.collective({0: 800, 1: 800, 2: 800, 3: 900}, 300, size_bytes=8000)
    script.collective({0: 2000, 1: 2000, 2: 2000, 3: 2000}, 400, size_bytes=8)

    (row,) = summarise(script.run()).ranks[0].communication

    assert (row.name, row.calls, row.total_bytes, row.avg_bytes) == ("gloo:all_reduce", 3, 12_008, 4003)
    assert (row.total_latency_us, row.transfer_us) == (1200 + 400, 600 + 400)
    assert (row.avg_latency_us, row.avg_transfer_us) == pytest.approx((1600 / 3, 1000 / 3))
    assert (row.algbw_bytes_per_s, row.busbw_bytes_per_s) == pytest.approx((12_008e3, 12_008e3 * 1.5))
    assert (row.lower_bound, row.unknown) == (False, {})


@pytest.mark.parametrize(
    ("operation", "algbw", "busbw"),
    [("all_gather", 16e6, 12e6), ("reduce_scatter", 4e6, 3e6), ("all_to_all", 4e6, 3e6), ("broadcast", 4e6, 4e6)],
)
def test_each_operation_has_its_own_size_and_bus_factor(operation, algbw, busbw):
    script = Script(4)
    script.collective(dict.fromkeys(range(4), 0), 1000, operation=operation, size_bytes=4000)

    (row,) = summarise(script.run()).ranks[0].communication

    assert (row.total_bytes, row.algbw_bytes_per_s, row.busbw_bytes_per_s) == pytest.approx((4000, algbw, busbw))


def test_an_unmatched_call_does_not_spoil_the_rate():
    script = Script(2).jittered(2, [1000, 1000])
    script.call(0, 30_000, 39_000)

    (row,) = summarise(script.run()).ranks[0].communication

    assert (row.transfer_us, row.algbw_bytes_per_s) == (13_000, pytest.approx(4e6))


def test_unknown_sizes_name_the_profiler_flag():
    (row,) = summarise(Script(2).jittered(1, [100], size_bytes=None).run()).ranks[0].communication

    assert (row.total_bytes, row.avg_bytes, row.algbw_bytes_per_s, row.transfer_us) == (None, None, None, 100)
    assert "record_shapes=True" in row.unknown["total_bytes"]


def test_a_bucket_whose_call_shows_no_size_takes_it_from_the_layout():
    job = Job()
    evidence = evidence_of(job)
    reductions = {rank: evidence.run.detail(rank).reduction for rank in evidence.run.ranks}

    def without_sizes(trace):
        return replace(trace, collectives=tuple(replace(call, elements=None) for call in trace.collectives))

    evidence = gather_evidence(with_traces(evidence.run, without_sizes, reductions=reductions))

    (row,) = report_on(evidence).ranks[0].communication

    assert row.total_bytes == job.steps * sum(job.bucket_bytes)
    assert [(role.role, role.label, role.calls) for role in row.roles] == [("bucket", "gradient buckets", 9)]


def test_a_group_of_one_has_calls_but_no_time():
    rank = report_on(evidence_of(Job(world_size=1))).ranks[0]

    (row,) = rank.communication
    assert (row.calls, row.total_latency_us, row.algbw_bytes_per_s, rank.overlap_pct) == (9, None, None, None)
    assert "one rank" in row.unknown["total_latency_us"]


def test_with_a_rank_missing_waiting_is_unknown_and_rates_are_lower_bounds():
    result = report_on(evidence_of(Job(ranks={1: Rank(delay_us=9000)}), only=[0]))

    rank = result.ranks[0]
    assert rank.communication[0].lower_bound
    assert {step.wait_us for step in (*rank.steps, rank.typical_step, *rank.bucket_times)} == {None}
    assert "every rank's trace" in rank.unknown["wait_us"]
    assert result.communication.bandwidth[0].lower_bound
    assert "no less than" in result.communication.bandwidth[0].summary


def test_a_truncated_trace_has_counts_but_no_timings():
    run = evidence_of(Job()).run
    run = cut_short(run, 1)

    rank = summarise(run).ranks[1]

    assert (rank.communication[0].calls, rank.communication[0].total_latency_us) == (9, None)
    assert (rank.overlap_pct, rank.typical_step, rank.steps) == (None, None, ())
    assert {bucket.transfer_us for bucket in rank.bucket_times} == {None}


def test_a_step_is_divided_into_parts_that_add_up():
    script = Script(2)
    script.collective({0: 1000, 1: 4000}, 2000)

    rank = summarise(script.run(compute=activity([(0, 1500), (5500, 9000)]))).ranks[0]

    (step,) = rank.steps
    assert [step.time_of(cause) for cause in ("compute", "transfer", "waiting")] == [5000, 1500, 2500]
    assert (step.transfer_us, step.wait_us, sum(one.us for one in step.causes)) == (2000, 3000, STEP_US)
    assert rank.overlap_pct == step.overlap_pct == 20


def test_kernels_belong_to_the_step_of_their_launch():
    late = activity([(100, 500), (500, 1200)])
    compute = Activity(late.start_us, late.end_us, late.start_us * 0 + [10, 110], late.device)
    trace = make_trace(has_kernels=True, compute=compute, steps=(Step(0, 0, 100), Step(1, 100, 200)))

    steps = summarise(make_run({0: trace}, None)).ranks[0].steps

    assert [(step.duration_us, step.time_of("compute")) for step in steps] == [(500, 400), (700, 700)]


def test_warmup_steps_stay_out_of_typical_figures_unless_there_are_no_others():
    script = Script(2)
    for step, transfer_us in enumerate([90_000, 90_000, 1000]):
        script.collective(dict.fromkeys((0, 1), step * STEP_US), transfer_us)
    evidence = gather_evidence(script.run())

    def with_warmup(*positions):
        ranks = {rank: replace(own, warmup_steps=positions) for rank, own in evidence.run.ranks.items()}
        return summarise(replace(evidence.run, ranks=ranks))

    assert with_warmup(0, 1).ranks[0].typical_step.transfer_us == 1000
    assert [step.steady for step in with_warmup(0, 1).steps] == [False, False, True]
    assert with_warmup(0, 1, 2).ranks[0].typical_step.transfer_us == pytest.approx(181_000 / 3)


def test_steps_that_do_not_all_communicate_are_averaged():
    script = Script(2)
    script.collective(dict.fromkeys((0, 1), 3 * STEP_US), 8000)

    assert summarise(script.run()).ranks[0].typical_step.time_of("transfer") == 2000


def test_the_stub_after_the_last_step_is_not_steady():
    steps = (Step(0, 0, STEP_US), Step(1, STEP_US, STEP_US + 30))
    run = Script(2).jittered(1, [100]).run()
    run = with_traces(run, lambda trace: replace(trace, steps=steps))

    result = summarise(run)

    assert [step.steady for step in result.steps] == [True, False]
    assert result.ranks[0].typical_step.duration_us == STEP_US


def test_bucket_times_follow_from_the_job():
    job = Job(world_size=4, ranks={2: Rank(delay_us=1000, clock_shift_us=5e6)})

    result = report_on(evidence_of(job))

    transfers_us = [job.transfer_us(size) for size in job.bucket_bytes]
    assert [b.transfer_us for b in result.ranks[0].bucket_times] == pytest.approx(transfers_us, abs=0.01)
    assert result.ranks[0].bucket_times[0].wait_us == pytest.approx(1000, abs=1)
    assert [b.wait_us for b in result.ranks[2].bucket_times] == pytest.approx([0, 0, 0], abs=0.01)
    assert result.communication.last_bucket_exposed_us == pytest.approx(transfers_us[-1], abs=0.01)
    assert sum(b.exposed_us for b in result.ranks[0].bucket_times) == pytest.approx(
        result.ranks[0].typical_step.time_of("transfer", "waiting"), abs=1
    )


def test_a_call_that_is_stamped_after_its_step_counts_only_within_it():
    script = Script(2, "gloo")
    script.collective(dict.fromkeys((0, 1), STEP_US - 3000), 4000)
    evidence = gather_evidence(script.run())

    assert report_on(evidence).communication.exposed_us == 3000


def test_a_run_without_traces_has_an_empty_summary():
    result = summarise(make_run({}, None))

    assert (result.ranks, result.steps, result.communication.bandwidth, result.communication.exposed_us) == (
        (),
        (),
        (),
        None,
    )


def test_the_summary_stays_small_when_every_call_has_another_size():
    script = Script(2)
    for number in range(3000):
        script.collective(dict.fromkeys((0, 1), number * 300), 100, size_bytes=4 * (number + 1) ** 2)

    assert len(msgspec.json.encode(summarise(script.run()).communication)) < 25_000


@needs_shared
@pytest.mark.parametrize("name", [name for name in shared_names("traces") if not name.startswith(("single", "tp"))])
def test_public_traces_give_their_expected_figures(name):
    expected = json.loads((DATA / "traces" / "expected.json").read_text())[name]

    result = summarise(run_of(DATA / "traces" / name))

    for figures in expected["ranks"]:
        (rank,) = (one for one in result.ranks if one.rank == figures["rank"])
        (row,) = (row for row in rank.communication if row.name == "nccl:all_reduce")
        assert (row.calls, row.total_bytes) == (figures["all_reduce_calls"], figures.get("all_reduce_bytes"))
        assert row.total_latency_us == pytest.approx(figures["all_reduce_kernel_us"], abs=1)
        assert rank.overlap_pct == pytest.approx(figures["overlap_pct"], abs=0.1)
        assert row.lower_bound == (len(expected["ranks"]) < expected["world_size"])
    assert result.communication.unmatched == 0


def test_the_typical_step_rests_on_the_steps_that_all_ranks_profiled():
    script = Script(2)
    for at_us in (0, STEP_US):
        script.collective({0: at_us, 1: at_us + 900}, 100)

    typical = summarise(script.run(steps={1: range(1, 2)})).ranks[0].typical_step

    assert (typical.transfer_us, typical.wait_us, typical.time_of("transfer", "waiting")) == (100, 900, 1000)


def broadcasts_on_a_slow_link():
    """The root hands a megabyte to its socket in 800 µs, and it takes 8 ms to arrive."""
    script = Script(2, backend="gloo")
    for at_us in range(0, 3 * STEP_US, STEP_US):
        script.collective({0: at_us + 1000, 1: at_us + 1000}, 100)
        script.call(0, at_us + 50_000, at_us + 50_800, "broadcast", 1_000_000)
        script.call(1, at_us + 47_000, at_us + 58_000, "broadcast", 1_000_000)
    return script


def test_a_broadcast_is_timed_to_its_arrival_and_the_root_is_told_why_that_exceeds_its_latency():
    result = summarise(broadcasts_on_a_slow_link().run(shifts_us={1: 300_000}))

    root, receiver = (next(row for row in own.communication if "broadcast" in row.name) for own in result.ranks)

    assert (root.algbw_bytes_per_s, receiver.algbw_bytes_per_s) == pytest.approx((125e6, 125e6))
    assert (len(root.notes), root.transfer_us > root.total_latency_us, receiver.notes) == (1, True, ())


def test_the_root_alone_gives_no_rate_for_a_broadcast():
    operations = summarise(broadcasts_on_a_slow_link().run(only=[0])).ranks[0].communication

    (row,) = (row for row in operations if "broadcast" in row.name)

    assert row.algbw_bytes_per_s is None
    assert "receive" in row.unknown["algbw_bytes_per_s"]
