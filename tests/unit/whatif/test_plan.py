"""The simulated job is its own oracle: it is run again with each setting that the planner was asked about."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import astuple, replace

from ddp_buckets_plugin.advice.plans.plan import make_recommended_plan
from ddp_buckets_plugin.cli.demo import EXAMPLES
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.trace import Activity, ReducerAction
from ddp_buckets_plugin.schema.plan import WhatIf
from tests.support.nccl_traces import MIB, Job, Rank
from tests.support.planning import analyse, plan_of, simulate, traces_of
from tests.support.traces import run_of, with_traces

#: Twelve layers of 4 MiB, whose 16 ms backward pass takes about as long as sending them.
JOB = Job(shapes=((1024, 1024),) * 12, link_bytes_per_s=4e9, latency_us=150)


def changed(job=JOB, **fields):
    return dataclasses.replace(job, **fields)


def step_ms(job):
    step = traces_of(job)[0].steps[-1]
    return (step.end_us - step.start_us) / 1e3


@pytest.fixture(scope="module")
def run():
    return simulate(JOB)


@pytest.mark.parametrize(
    ("what_if", "job"),
    [
        ({"bucket_cap_mb": 1}, changed(limits_bytes=(MIB,))),
        ({"bucket_cap_mb": 10}, changed(limits_bytes=(10 * MIB,))),
        ({"bucket_cap_mb": 100}, changed(limits_bytes=(100 * MIB,))),
        ({"bucket_cap_mb": 100, "torch_version": "2.3.1"}, changed(limits_bytes=(MIB, 100 * MIB))),
        ({"link_gbit": 8}, changed(link_bytes_per_s=1e9)),
        ({"link_gbit": 400, "bucket_cap_mb": 8}, changed(link_bytes_per_s=50e9, limits_bytes=(8 * MIB,))),
        ({"compress": True}, changed(link_bytes_per_s=8e9)),
    ],
    ids=str,
)
def test_the_predicted_layout_and_change_are_those_of_running_it(run, what_if, job):
    plan = plan_of(run, **what_if)

    assert [bucket.bytes for bucket in plan.buckets] == job.bucket_bytes
    assert plan.step_change_ms == pytest.approx(step_ms(job) - step_ms(JOB), abs=0.01)
    assert plan.timeline.duration_us - plan.current_timeline.duration_us == pytest.approx(plan.step_change_ms * 1e3)
    assert 0 < plan.uncertainty_ms < abs(plan.step_change_ms) + 1


def test_no_what_if_is_no_change(run):
    plan = plan_of(run)

    assert (plan.step_change_ms, plan.uncertainty_ms, plan.memory_change_bytes, plan.code) == (0, 0, 0, None)
    assert (plan.current.bucket_cap_mb, plan.current.link_gbit) == ("default", pytest.approx(32))


def test_a_bucket_waits_for_the_latest_rank_whatever_its_clock_says():
    job = changed(world_size=3, ranks={2: Rank(slowdown=3, clock_shift_us=-7e6)})

    plan = plan_of(simulate(job), bucket_cap_mb=100)

    expected_ms = step_ms(changed(job, limits_bytes=(100 * MIB,))) - step_ms(job)
    assert plan.step_change_ms == pytest.approx(expected_ms, abs=0.01)


def test_the_recommended_cap_is_the_best_of_all(run):
    steps_ms = {cap: step_ms(changed(limits_bytes=(cap * MIB,))) for cap in (4, 8, 12, 16, 24, 48)}

    plan = make_recommended_plan(run.analysis, WhatIf())

    advice = plan.recommendation
    assert not advice.keep
    assert step_ms(JOB) + advice.step_change_ms == pytest.approx(min(steps_ms.values()), abs=0.01)
    assert f"bucket_cap_mb={advice.bucket_cap_mb:g})" in advice.code
    assert (plan.what_if.bucket_cap_mb, plan.code) == (advice.bucket_cap_mb, advice.code)


def test_on_a_fast_link_it_says_keep():
    run = simulate(changed(link_bytes_per_s=300e9, latency_us=10))

    plan = make_recommended_plan(run.analysis, WhatIf())

    assert (plan.recommendation.keep, plan.recommendation.code) == (True, None)
    assert plan.recommendation.text.startswith("Keep DDP's default cap")
    assert [bucket.bytes for bucket in plan.buckets] == JOB.bucket_bytes


def test_with_a_long_latency_it_recommends_fewer_buckets():
    plan = plan_of(simulate(changed(limits_bytes=(MIB, 12 * MIB), latency_us=5000)))

    assert plan.recommendation.bucket_cap_mb > 12


def test_one_message_size_widens_the_uncertainty(run):
    one_size = plan_of(simulate(changed(limits_bytes=(100 * MIB,))), link_gbit=8)
    several = plan_of(run, bucket_cap_mb=100, link_gbit=8)

    assert one_size.uncertainty_ms / one_size.step_change_ms > several.uncertainty_ms / several.step_change_ms
    assert any("do not tell the latency" in note for note in one_size.notes)


def test_a_stated_link_speed_keeps_the_share_of_it_that_the_run_reached():
    plan = plan_of(simulate(JOB, assumptions=Assumptions(link_gbit=100)), link_gbit=200)

    assert plan.step_change_ms == pytest.approx(step_ms(changed(link_bytes_per_s=8e9)) - step_ms(JOB), abs=0.01)


def test_bucket_views_save_or_cost_one_copy_of_the_gradients(run):
    on, off = plan_of(run, bucket_views=True), plan_of(simulate(changed(bucket_views=True)), bucket_views=False)

    assert (on.memory_change_bytes, off.memory_change_bytes) == (-48 * MIB, 48 * MIB)
    assert "gradient_as_bucket_view=True" in on.code
    assert any("leaves such copies out" in note for note in on.notes)


def with_copy_kernels(trace):
    """Give each copy out of a bucket a kernel of 100 µs."""
    launches_us = trace.reducer.start_us[trace.reducer.action == ReducerAction.COPY_BACK]
    added = Activity(launches_us, launches_us + 100, launches_us, np.zeros(len(launches_us), np.int32))
    columns = (np.concatenate(pair) for pair in zip(astuple(trace.compute), astuple(added), strict=True))
    return replace(trace, compute=Activity(*columns))


def test_bucket_views_save_the_copies_that_follow_the_last_transfer():
    run = simulate(JOB, lambda traces: {rank: with_copy_kernels(trace) for rank, trace in traces.items()})

    assert plan_of(run, bucket_views=True).step_change_ms == pytest.approx(-4 * 0.1)


def test_the_recorded_torch_version_sets_the_first_bucket():
    record = Record(torch_version="2.2.2+cu121")
    run = simulate(JOB, lambda traces: {rank: replace(trace, record=record) for rank, trace in traces.items()})

    counts = [len(plan_of(run, bucket_cap_mb=100, torch_version=version).buckets) for version in (None, "2.13")]

    assert counts == [2, 1]


def test_compression_halves_what_is_sent_and_names_the_hook(run):
    plan = plan_of(run, compress=True)

    assert [bucket.wire_bytes * 2 for bucket in plan.buckets] == JOB.bucket_bytes
    assert plan.code.endswith("model.register_comm_hook(None, bf16_compress_hook)")


def test_a_small_first_bucket_under_another_cap_implies_an_old_torch(run):
    old = plan_of(simulate(changed(limits_bytes=(MIB, 10 * MIB))), bucket_cap_mb=100)
    unknown = plan_of(run, bucket_cap_mb=100)

    assert (len(old.buckets), len(unknown.buckets)) == (2, 1)
    assert "assumes torch 2.3 or earlier" in old.notes[0]
    assert "assumes 2.4 or later" in unknown.notes[0]


def test_a_layout_that_no_cap_explains_is_not_taken_for_the_default():
    run = simulate(changed(bucket_lengths=(5, 1, 6)))

    assert plan_of(run).current.bucket_cap_mb is None
    assert [bucket.bytes for bucket in plan_of(run, bucket_cap_mb="default").buckets] == JOB.bucket_bytes


def test_one_process_gets_a_time_only_with_a_link_speed():
    alone = changed(world_size=1, latency_us=0)
    run = simulate(alone)

    without, with_link = plan_of(run), plan_of(run, link_gbit=32)

    assert (without.step_change_ms, without.recommendation) == (None, None)
    assert "--link-gbit" in without.unknown["step_change_ms"]
    assert with_link.step_change_ms == pytest.approx(step_ms(changed(alone, world_size=8)) - step_ms(alone), abs=0.01)


def test_with_ranks_missing_it_is_less_sure_and_says_so(run):
    plan = plan_of(simulate(JOB, lambda traces: {0: traces[0]}), bucket_cap_mb=100)

    assert plan.uncertainty_ms > plan_of(run, bucket_cap_mb=100).uncertainty_ms
    assert any("no whole trace" in note for note in plan.notes)


def late_arrivals(trace):
    moved = (replace(each, start_us=each.start_us + 2e4, end_us=each.end_us + 2e4) for each in trace.collectives)
    return replace(trace, collectives=tuple(moved))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda trace: replace(trace, compiled=True), "`torch.compile`"),
        (lambda trace: replace(trace, complete=False), "cut short"),
        (lambda trace: replace(trace, has_kernels=False), "ProfilerActivity.CUDA"),
        (late_arrivals, "misses the last bucket's arrival by a large part"),
    ],
    ids=["compiled", "truncated", "no kernels", "unexplained delay"],
)
def test_where_the_replay_is_not_valid_there_is_a_layout_but_no_time(change, reason):
    run = simulate(JOB, lambda traces: {rank: change(trace) for rank, trace in traces.items()})

    plan = plan_of(run, bucket_cap_mb=100, link_gbit=10)

    assert [bucket.bytes for bucket in plan.buckets] == [48 * MIB]
    assert (plan.step_change_ms, plan.timeline, plan.recommendation) == (None, None, None)
    assert {point.step_change_ms for point in plan.curve} == {None}
    assert reason in plan.unknown["step_change_ms"]


def test_without_shapes_it_names_the_setting():
    plan = plan_of(simulate(changed(record_shapes=False)), bucket_cap_mb=10)

    assert (plan.buckets, plan.step_change_ms) == ((), None)
    assert "record_shapes=True" in plan.unknown["buckets"]


@pytest.mark.parametrize(
    "what_if",
    [{"bucket_cap_mb": -1}, {"bucket_cap_mb": float("nan")}, {"link_gbit": 0}, {"torch_version": "new"}],
    ids=str,
)
def test_an_impossible_setting_is_refused(run, what_if):
    with pytest.raises(UsageError):
        plan_of(run, **what_if)


def test_on_the_cpu_sending_slows_the_pass_no_more_than_the_ranks_waited_for_a_core():
    def contention_us(cpu_wait_pct):
        record = Record(torch_version="2.13.0", cpu_wait_pct=cpu_wait_pct)
        run = with_traces(run_of(EXAMPLES / "slow-link"), lambda trace: replace(trace, record=record))
        analysed = analyse(run)
        sent_bytes = analysed.report.summary.sent_bytes_per_step
        waited_us = analysed.report.summary.mean_step_us * (cpu_wait_pct or 0) / 100
        return analysed.analysis.planner.hardware.contention_us_per_bus_byte * sent_bytes, waited_us

    for cpu_wait_pct in (0, 0.5):
        charged_us, waited_us = contention_us(cpu_wait_pct)
        assert charged_us == pytest.approx(waited_us, rel=0.01)
    assert contention_us(None)[0] == contention_us(100)[0] > charged_us
