"""Real gloo jobs under FSDP2, FSDP1, ZeroRedundancyOptimizer and hand-written sharding, against their own objects."""

import functools

import pytest

from ddp_buckets_plugin.advice.findings.sharding import keep_gathered, less_traffic
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.report.queries import answer
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.gloo import run_ranks
from tests.support.invariants import violations
from tests.support.planning import plan_of
from tests.support.sharded_jobs import PROFILED, ShardedJob, train_all

WIDE = (2000, 2000, 2001)
FSDP = {
    "fsdp2": ShardedJob("fsdp2", hidden=WIDE),
    "fsdp2 one unit": ShardedJob("fsdp2", hidden=WIDE, one_unit=True),
    "fsdp2 nested": ShardedJob("fsdp2", nested=True, checkpointed=True),
    "fsdp2 mixed": ShardedJob("fsdp2", hidden=WIDE, mixed_precision=True),
    "fsdp2 kept": ShardedJob("fsdp2", hidden=WIDE, reshard=False),
    "fsdp2 every pass": ShardedJob("fsdp2", passes=2, frozen=True),
    "fsdp2 last pass": ShardedJob("fsdp2", passes=2, frozen=True, quiet=(0,)),
    "fsdp2 hsdp": ShardedJob("fsdp2", replicas=2, fused=True, hidden=(70,) * 5),
    "fsdp nested": ShardedJob("fsdp", nested=True, passes=2),
    "fsdp mixed kept": ShardedJob("fsdp", nested=True, passes=2, quiet=(0,), mixed_precision=True, reshard=False),
    "fsdp original frozen": ShardedJob("fsdp", original_parameters=True, frozen=True),
    "fsdp hsdp": ShardedJob("fsdp", replicas=2),
}
ZERO = {
    "zero": ShardedJob("zero", words=20_000),
    "zero views": ShardedJob("zero", bucket_views=True),
    "zero groups": ShardedJob("zero", groups=True),
}
IGNORING = {f"{name} ignoring": ShardedJob(name, ignores_head=True) for name in ("fsdp2", "fsdp", "by_hand")}
DOUBTFUL = {
    "first pass": (ShardedJob("fsdp2", passes=2, quiet=(1,), hidden=(70,)), "last backward pass"),
    "apart": (ShardedJob("fsdp2", beside="nothing", hidden=(70,)), "no call joins the groups"),
    "no shapes": (ShardedJob("fsdp2", shapes=False, hidden=(70,)), "record_shapes=True"),
}
JOBS = FSDP | ZERO | IGNORING | {name: job for name, (job, _) in DOUBTFUL.items()} | {"by hand": ShardedJob("by_hand")}
JOBS["tensor"] = ShardedJob("fsdp2", beside="tensor", hidden=(70,))
JOBS["columns"] = ShardedJob("fsdp2", by_columns=True, hidden=(72,))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Return a job's run, and the truth of each rank that was profiled."""
    folder = tmp_path_factory.mktemp("sharded")
    truths = run_ranks(train_all, 4, folder, JOBS)
    return functools.cache(
        lambda name: (load_run(str(folder / name), LoadOptions(jobs=1)), [truths[rank][name] for rank in PROFILED])
    )


def sent(run, *roles):
    parts = [part for row in run.report.ranks[0].communication for part in row.roles if part.role in roles]
    return sum(part.calls for part in parts), sum(part.total_bytes for part in parts)


def finding_ids(run):
    return {finding.id for finding in run.report.findings}


@pytest.mark.parametrize("name", [*FSDP, "fsdp2 ignoring", "fsdp ignoring"])
def test_units_and_shards_equal_fsdps_own(job, name):
    run, truths = job(name)
    report = run.report

    assert report.strategy == JOBS[name].strategy
    assert sorted(unit.bytes for unit in report.buckets.observed) == sorted(truths[0]["units"])
    assert (report.sharding.ranks, report.sharding.replicas) == (4 // JOBS[name].replicas, JOBS[name].replicas)
    for rank, truth in zip(report.ranks, truths, strict=True):
        for figure in ("parameter_bytes", "gradient_bytes", "optimizer_bytes"):
            assert getattr(rank.memory, figure) == truth[figure], (rank.rank, figure)
    if name in FSDP:
        assert (report.sync.status, report.buckets.agreement) == ("synced", "exact")


def test_a_matrix_that_is_split_by_columns_needs_no_padding(job):
    run, (truth, _) = job("columns")
    report = run.report

    assert (report.sync.status, report.buckets.agreement) == ("synced", "consistent")
    assert [len(unit.parameters) for unit in report.buckets.observed] == [6, 3]
    assert report.ranks[0].memory.parameter_bytes == truth["parameter_bytes"]


@pytest.mark.parametrize("name", ZERO)
def test_zeros_shares_equal_its_own(job, name):
    run, truths = job(name)
    report = run.report

    assert (report.uses_ddp, report.strategy, report.sync.status) == (True, "zero_redundancy", "synced")
    assert list(report.sharding.owned_bytes) == truths[0]["units"]
    assert (report.sharding.predicted_owned_bytes == report.sharding.owned_bytes) == (name != "zero groups")
    assert [rank.memory.optimizer_bytes for rank in report.ranks] == [truth["optimizer_bytes"] for truth in truths]
    assert ("uneven-shards" in finding_ids(run)) == (name == "zero")
    # One call for each of the 21 parameters, or one for each rank.
    assert sent(run, "parameter_broadcast") == (4 if name == "zero views" else 21, truths[0]["parameter_bytes"])


def test_stacks_that_are_padded_by_hand_are_followed(job):
    run, (truth, _) = job("by hand")
    report = run.report

    assert (report.strategy, report.sync.status) == ("manual", "synced")
    assert [unit.bytes for unit in report.buckets.observed] == truth["units"]
    assert report.ranks[0].memory.parameter_bytes == truth["parameter_bytes"]
    assert plan_of(run, ranks=8).summary.startswith("With the run's own strategy on 8 ranks")


@pytest.mark.parametrize("name", IGNORING)
def test_parameters_outside_every_unit_drift(job, name):
    run, (first, last) = job(name)

    assert first["head"] != last["head"]
    assert (run.report.sync.status, run.report.sync.unsynced_bytes) == ("diverging", first["head_bytes"])


@pytest.mark.parametrize("name", DOUBTFUL)
def test_what_a_trace_cannot_settle_is_not_called_synced(job, name):
    sync = job(name)[0].report.sync

    assert sync.status == "unknown"
    assert DOUBTFUL[name][1] in sync.summary


def test_tensor_parallel_calls_are_told_from_the_units(job):
    run, (truth, _) = job("tensor")

    # The block all-reduces a batch of 4 × 5 × 37 floats in each pass.
    assert sent(run, "tensor_parallel") == (2, 2 * 4 * 5 * 37 * 4)
    assert (run.report.parallelism.data, run.report.parallelism.tensor, run.report.sync.status) == (2, 2, "synced")
    assert sorted(unit.bytes for unit in run.report.buckets.observed) == sorted(truth["units"])
    assert run.report.ranks[0].memory.parameter_bytes == truth["parameter_bytes"]


def test_the_timeline_ties_each_call_to_its_unit(job):
    run, _ = job("fsdp2 hsdp")
    names = [unit.name for unit in run.report.buckets.observed]
    calls = [(names[one.bucket], one.role) for one in answer("timeline", run, {}).transfers]

    def roles(name):
        return [role for unit, role in calls if unit == name]

    assert roles("blocks.1") == ["unit_gather", "unit_gather", "unit_reduce", "replica_reduce"]
    assert roles("root") == ["unit_gather", "unit_reduce", "replica_reduce"]


def test_a_unit_for_each_block_lowers_the_peak_as_advised(job):
    whole, split = job("fsdp2 one unit")[0], job("fsdp2")[0]

    assert ("oversized-unit" in finding_ids(whole), "oversized-unit" in finding_ids(split)) == (True, False)
    assert split.report.ranks[0].memory.peak_allocated_bytes < 0.8 * whole.report.ranks[0].memory.peak_allocated_bytes


@pytest.mark.parametrize(
    ("before", "after", "option", "role"),
    [
        ("fsdp2", "fsdp2 kept", "reshard_after_forward=False", "unit_gather"),
        ("fsdp2", "fsdp2 mixed", "MixedPrecisionPolicy", "unit_gather"),
        ("fsdp2 every pass", "fsdp2 last pass", "set_requires_gradient_sync", "unit_reduce"),
        ("fsdp nested", "fsdp mixed kept", "SHARD_GRAD_OP", "unit_gather"),
        ("fsdp nested", "fsdp mixed kept", "no_sync", "unit_reduce"),
        ("fsdp nested", "fsdp mixed kept", "MixedPrecision(", "unit_gather"),
    ],
)
def test_each_option_sends_less_and_is_not_offered_to_a_job_that_has_it(job, before, after, option, role):
    runs = [job(name)[0] for name in (before, after)]

    assert [option in (less_traffic(run.analysis.facts, run.report.sharding) or [""])[0] for run in runs] == [
        True,
        False,
    ]
    (calls, size_bytes), (fewer_calls, fewer_bytes) = (sent(run, role) for run in runs)
    if "MixedPrecision" in option:
        assert fewer_bytes / fewer_calls < 0.6 * size_bytes / calls
    else:
        assert fewer_calls < 0.6 * calls


@pytest.mark.parametrize("name", ["fsdp2 hsdp", "fsdp mixed kept", "zero", "tensor", "no shapes", *IGNORING])
def test_the_invariants_hold(job, name):
    assert violations(job(name)[0]) == {}


def test_keeping_the_parameters_gathered_is_promised_no_more_than_the_backward_passs_gathers(job):
    def change_for(run):
        return keep_gathered(run.analysis.facts)

    run = job("fsdp2")[0]
    gathers_us = [
        sum(one.us for one in step.causes if one.phase == "backward" and "gathered" in (one.where or ""))
        for rank in run.report.ranks
        for step in rank.steps
    ]

    assert 0 < change_for(run).gain_us <= max(gathers_us)
    assert change_for(job("fsdp2 kept")[0]) is None


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ("fsdp2", "fsdp2 kept", {"reshard_after_forward": "False"}),
        ("fsdp2", "fsdp2 mixed", {"precision": "bfloat16"}),
        ("fsdp nested", "fsdp mixed kept", {"reshard_after_forward": "False", "precision": "bfloat16"}),
    ],
)
def test_compare_sees_fsdps_options_change(job, before, after, changed):
    settings = compare_runs(job(before)[0].report, job(after)[0].report).settings

    assert {one.name: one.run for one in settings} == changed
