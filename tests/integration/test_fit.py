"""Plans for memory against reruns on the paper GPU, whose allocator is torch's own."""

import json

import pytest

from ddp_buckets_plugin.advice.plans.moving import BATCH_NORM_LINES
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.questions.facts import Facts
from tests.support import fit_jobs, paper_gpu
from tests.support.command_line import ddp_buckets, flowing
from tests.support.fit_jobs import Job
from tests.support.planning import plan_of

pytestmark = paper_gpu.needs_paper_gpu

#: Its logits are the large blocks that leave the cache in pieces.
JOB = Job(width=640, layers=3, vocabulary=20_000, length=320, batch=10, mib=6000)
CHECKPOINTED = JOB._replace(checkpointing=True, vocabulary=2000)
ADAPTED = {"lora": True, "checkpointing": True, "half_weights": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {job: tmp_path_factory.mktemp("run") for job in (JOB, CHECKPOINTED)}
    for job, folder in found.items():
        fit_jobs.run(job, steps=3, folder=folder, recorded=job == JOB, slowdown=10)
    return found


@pytest.fixture(scope="module")
def runs(folders):
    return {job: load_run(str(folder), LoadOptions(jobs=1, use_cache=False)) for job, folder in folders.items()}


@pytest.mark.parametrize("job", [JOB, CHECKPOINTED], ids=["recorded", "plain"])
def test_the_promised_batch_runs_and_a_tenth_more_does_not(folders, job):
    promised = json.loads(ddp_buckets("plan", folders[job], "--json").stdout)["max_batch_size"]

    assert fit_jobs.run(job._replace(batch=promised), steps=1)
    assert not fit_jobs.run(job._replace(batch=promised * 11 // 10), steps=1)


@pytest.mark.parametrize(
    ("job", "change", "what_if"),
    [
        (JOB, {"checkpointing": True}, {"checkpointing": True}),
        (JOB, {"autocast": False, "length": 512}, {"autocast": False, "length": 512}),
        (JOB, {"strategy": "fsdp2"}, {"strategy": "fsdp2"}),
        (JOB, {"passes": 2, "views": True}, {"accumulation": 2, "bucket_views": True, "keep_gradients": True}),
        (CHECKPOINTED, {"checkpointing": False}, {"checkpointing": False}),
        (CHECKPOINTED, {"strategy": "fsdp2", "batch": 30}, {"strategy": "fsdp2", "batch_size": 30}),
    ],
)
def test_the_peak_under_other_settings_is_that_of_a_rerun(runs, job, change, what_if):
    run = runs[job]

    change_bytes = plan_of(run, **what_if).memory_change_bytes

    peak_bytes = max(rank.memory.peak_allocated_bytes for rank in run.report.ranks) + change_bytes
    assert peak_bytes == pytest.approx(fit_jobs.run(job._replace(**change), steps=1)["peak_bytes"], rel=0.05)


def analysed(job, folder, **options):
    fit_jobs.run(job, steps=3, folder=folder, **options)
    return load_run(str(folder), LoadOptions(jobs=1, use_cache=False))


def test_what_is_computed_from_weights_alone_does_not_grow_with_the_batch(tmp_path):
    job = Job(net="mlp", width=768, layers=2, length=100, batch=3, autocast=False, squashes_weights=True)

    fit = plan_of(analysed(job, tmp_path), batch_size=60).fit

    assert fit.peak_bytes == pytest.approx(fit_jobs.run(job._replace(batch=60), steps=1)["peak_bytes"], rel=0.05)


def test_the_batch_promised_under_a_contrastive_loss_runs_and_a_tenth_more_does_not(tmp_path):
    job = Job(net="mlp", width=192, layers=1, length=12, batch=70, mib=6000, is_contrastive=True)

    run = analysed(job, tmp_path)
    promised = plan_of(run).max_batch_size

    assert fit_jobs.run(job._replace(batch=promised), steps=1)
    assert not fit_jobs.run(job._replace(batch=promised * 11 // 10), steps=1)
    assert plan_of(run, ranks=16).max_batch_size is None


@pytest.mark.parametrize(
    ("sizes", "trait", "least"),
    [
        ((1344, 5, 100_352, 512, 4), {"checkpointing": True, "strategy": "fsdp2", "mib": 24576}, 27),
        ((1024, 3, 18_820, 448, 2), {"passes": 2, "fused": False}, 63),
        ((1152, 5, 42_768, 384, 2), {**ADAPTED, "net": "neox", "mib": 24576}, 110),
        ((960, 5, 44_617, 576, 3), {**ADAPTED, "net": "neox", "mib": 40960}, 120),
    ],
    ids=["where the shards lie", "where the small blocks lie", "where the frozen weights lie", "past a failing batch"],
)
@pytest.mark.thorough
def test_the_promised_batch_runs_where_little_decides_whether_the_logits_find_room(tmp_path, sizes, trait, least):
    job = Job("llama", *sizes)._replace(**trait)

    promised = plan_of(analysed(job, tmp_path, recorded=job.passes > 1)).max_batch_size

    assert promised >= least
    assert fit_jobs.run(job._replace(batch=promised), steps=1)


@pytest.mark.parametrize(
    ("job", "change"),
    [
        (Job(width=1152, layers=3, vocabulary=500, batch=4, strategy="fsdp2", checkpointing=True), {"batch": 20}),
        (Job(passes=5), {"batch": 12}),
        (Job(net="llama", vocabulary=50_000, passes=2, keeps_output=True), {"passes": 1}),
        (Job(net="gpt2", width=1472, length=448, batch=9, vocabulary=27_000), {"strategy": "fsdp2"}),
        (Job(net="gpt2", width=1408, layers=3, length=384, batch=2, vocabulary=45_000), {"autocast": False}),
        (Job(net="convnext_tiny", vocabulary=1000, batch=27), {"checkpointing": True}),
    ],
    ids=[
        "gradients keep their size",
        "many passes",
        "a kept output",
        "its own loss",
        "tied weights",
        "rounding goes with its blocks",
    ],
)
@pytest.mark.thorough
def test_the_peak_of_other_kinds_of_job_is_that_of_a_rerun(tmp_path, job, change):
    what_if = {
        name.replace("batch", "batch_size").replace("passes", "accumulation"): value for name, value in change.items()
    }

    fit = plan_of(analysed(job, tmp_path), **what_if).fit

    assert fit.peak_bytes == pytest.approx(fit_jobs.run(job._replace(**change), steps=1)["peak_bytes"], rel=0.035)


def test_batch_norm_runs_in_fsdps_mixed_precision_with_the_lines_given(tmp_path):
    job = Job(net="resnet18", vocabulary=1000, batch=16)

    plan = plan_of(analysed(job, tmp_path), strategy="fsdp2")

    assert BATCH_NORM_LINES in plan.code
    rerun = fit_jobs.run(job._replace(strategy="fsdp2"), steps=1)
    assert plan.fit.peak_bytes == pytest.approx(rerun["peak_bytes"], rel=0.05)


def test_under_accelerate_the_shards_of_16_bit_weights_are_float32(tmp_path, monkeypatch):
    def sharded_state_bytes():
        scale = plan_of(load_run(str(tmp_path), LoadOptions(jobs=1)), strategy="fsdp2").scale
        (curve,) = (one for one in scale.curves if one.strategy == "fsdp2")
        return next(point.state_bytes for point in curve.points if point.ranks == 2)

    job = Job(layers=2, half_weights=True)
    values = analysed(job, tmp_path, recorded=True).report.ranks[0].memory.parameter_bytes // 2

    # Each rank has half of the weights, of their gradients and of Adam's two moments.
    assert sharded_state_bytes() == pytest.approx(4 * 2 * values / 2, rel=0.01)
    monkeypatch.setattr(Facts, "framework", "accelerate")
    assert sharded_state_bytes() == pytest.approx(4 * 4 * values / 2, rel=0.01)


def test_a_job_that_waits_for_its_host_has_no_time_for_new_settings_but_a_ranking(tmp_path):
    run = analysed(CHECKPOINTED._replace(passes=2), tmp_path, slowdown=0.01)

    for what_if in ({"strategy": "fsdp2"}, {"checkpointing": False}, {"accumulation": 4}, {"batch_size": 400}):
        assert "The host may set" in plan_of(run, **what_if).unknown["step_change_ms"]
    first = plan_of(run).table.options[0]
    assert (first.what_if.checkpointing, first.what_if.accumulation, first.step_ms) == (False, 1, None)


def test_a_sharded_job_that_waits_for_its_link_has_no_time_for_other_passes(tmp_path):
    run = analysed(CHECKPOINTED._replace(strategy="fsdp2"), tmp_path, slowdown=100, link_gbytes=0.05)

    assert "would hide" in plan_of(run, checkpointing=False).unknown["step_change_ms"]


def test_one_length_does_not_time_fused_attention_at_another(runs):
    plan = plan_of(runs[JOB], length=8 * JOB.length)

    assert (plan.step_change_ms, plan.memory_change_bytes > 0) == (None, True)
    assert "longer with a longer sequence" in plan.unknown["step_change_ms"]


def test_another_precision_has_a_direction_but_no_time(runs):
    plan = plan_of(runs[JOB], autocast=False)

    assert (plan.step_change_ms, plan.memory_change_bytes > 0) == (None, True)
    assert "longer without autocast" in plan.unknown["step_change_ms"]


def test_with_room_to_spare_checkpointing_is_traded_for_speed(runs, folders):
    report, table = runs[CHECKPOINTED].report, plan_of(runs[CHECKPOINTED]).table

    paces = [option.tokens_per_s for option in table.options if option.tokens_per_s]
    assert "checkpointing" in [change.id for change in report.changes]
    assert (paces, table.options[0].what_if.checkpointing) == (sorted(paces, reverse=True), False)
    assert flowing(ddp_buckets("plan", folders[CHECKPOINTED]).stdout).index("Settings that fit") < 300


def test_a_batch_that_does_not_fit_is_split_into_passes_that_do(runs):
    plan = plan_of(runs[JOB], batch_size=120)

    first = plan.table.options[0].what_if
    assert (plan.fit.fits, plan.table.leads, first.batch_size * first.accumulation) == (False, True, 120)
    change = {"batch": first.batch_size, "passes": first.accumulation, "strategy": first.strategy or "ddp"}
    switches = {
        "checkpointing": first.checkpointing,
        "views": first.bucket_views,
        "expandable": first.expandable_segments,
    }
    assert fit_jobs.run(JOB._replace(**change, **{name: bool(is_on) for name, is_on in switches.items()}), steps=1)


def test_the_logits_are_named_where_they_dominate(runs):
    assert ["logits" in runs[job].report.memory.peak_summary for job in (JOB, CHECKPOINTED)] == [True, False]


def test_the_batch_promised_to_a_launched_job_with_a_graph_runs_and_a_tenth_more_does_not(tmp_path):
    job = JOB._replace(graphs="step", batch=3, ranks=1, layers=2, mib=12_000)
    assert fit_jobs.launch(job, tmp_path)
    run = load_run(str(tmp_path), LoadOptions(jobs=1, use_cache=False))

    promised = plan_of(run).max_batch_size

    assert fit_jobs.run(job._replace(batch=promised), steps=1)
    assert not fit_jobs.run(job._replace(batch=promised * 11 // 10), steps=1)
    assert "only the batch" in plan_of(run, strategy="fsdp2").unknown["memory_change_bytes"]


@pytest.mark.parametrize(
    ("strategy", "long_step"),
    [
        ("ddp", 14),
        *(pytest.param(*case, marks=pytest.mark.thorough) for case in (("fsdp2", 9), ("ddp", 999), ("fsdp2", 999))),
    ],
)
def test_the_promise_holds_for_the_longest_samples_that_the_job_has_seen(tmp_path, strategy, long_step):
    job = JOB._replace(layers=2, batch=4, length=640, strategy=strategy, long_step=long_step)
    assert fit_jobs.launch(job, tmp_path)

    promised = plan_of(load_run(str(tmp_path), LoadOptions(jobs=1, use_cache=False))).max_batch_size

    longest = job.length if long_step < fit_jobs.LAUNCHED_STEPS else job.length // 2
    assert fit_jobs.run(job._replace(batch=promised), steps=fit_jobs.LAUNCHED_STEPS - fit_jobs.SETTLED_STEP)
    assert not fit_jobs.run(job._replace(batch=promised * 7 // 5, length=longest, long_step=None), steps=1)


def test_a_plain_trace_of_a_job_that_replays_graphs_is_promised_nothing(folders, tmp_path):
    for trace in folders[JOB].iterdir():
        (tmp_path / trace.name).write_text(trace.read_text().replace("cudaLaunchKernel", "cudaGraphLaunch", 1))

    plan = json.loads(ddp_buckets("plan", tmp_path, "--json", "--batch-size", 20).stdout)

    assert (plan["max_batch_size"], plan["memory_change_bytes"], plan["table"]) == (None, None, None)
    assert "CUDA graphs" in plan["unknown"]["max_batch_size"]
