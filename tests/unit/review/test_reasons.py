"""The comparison's sentence: which runs train one model, what people changed, and what the change is owed to."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.history import History, HistoryPace
from ddp_buckets_plugin.schema.report import Model, Setting
from tests.support.nccl_traces import Job, Rank
from tests.support.run_reports import bucket, finding, memory, run_report
from tests.support.shared import needs_shared
from tests.support.synthetic_runs import evidence_of, report_on
from tests.unit.report.test_public_runs import report_of
from tests.unit.review.test_compare_runs import metric
from tests.unit.review.test_mirror import EXAMPLES

PAPER_GPU = Path(__file__).parents[2] / "fixtures" / "paper_gpu"
WIDE, NARROW, ADAPTER = (4096, 1024), (1024, 1024), (8, 1024)


def model(weights, trained):
    return run_report(buckets=[bucket(*trained)], model=Model(weights=tuple(weights.items())))


FULL = model({WIDE: 4, NARROW: 4}, [WIDE, NARROW] * 4)
ADAPTED = model({WIDE: 4, NARROW: 4, ADAPTER: 4}, [ADAPTER] * 4)


@pytest.mark.parametrize(
    ("base", "run", "is_same"),
    [
        pytest.param(FULL, ADAPTED, True, id="adapters"),
        pytest.param(FULL, model({WIDE: 4, NARROW: 4}, [NARROW]), True, id="frozen"),
        pytest.param(FULL, model({WIDE: 8, NARROW: 7}, [NARROW]), True, id="a frozen teacher"),
        pytest.param(ADAPTED, model({WIDE: 4, NARROW: 4, (16, 1024): 4}, [(16, 1024)] * 4), True, id="wider adapters"),
        pytest.param(FULL, model({WIDE: 5, NARROW: 5}, [WIDE, NARROW] * 5), False, id="deeper"),
        pytest.param(FULL, model({WIDE: 4, (512, 1024): 4}, [WIDE, (512, 1024)] * 4), False, id="narrower"),
        pytest.param(ADAPTED, model({(2048, 1024): 4, NARROW: 4, ADAPTER: 4}, [ADAPTER] * 4), False, id="another base"),
    ],
)
def test_what_counts_as_one_model(base, run, is_same):
    assert compare_runs(base, run).same_model == compare_runs(run, base).same_model == is_same


def test_tokens_are_not_set_against_pixels():
    comparison = compare_runs(report_of(EXAMPLES / "fsdp2"), report_of(EXAMPLES / "vgg16"))

    assert comparison.verdict.startswith("No clear winner: these are different models")
    assert "%" not in comparison.verdict
    assert not {"better", "worse"} & {row.verdict for row in comparison.metrics}


@needs_shared
@pytest.mark.parametrize("case", ["unfrozen_late", "frozen_ok", "fsdp2", "zero", "manual_ok"])
def test_freezing_and_sharding_keep_the_model(case):
    assert compare_runs(report_of("cases/healthy"), report_of(f"cases/{case}")).same_model


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [
        ("compiled", "compiled", "`torch.compile` was turned on"),
        ("tensor", "model_split", "the split went from none to tensor parallel 2"),
    ],
)
def test_one_setting_of_a_cuda_job(name, setting, words):
    comparison = compare_runs(report_of(PAPER_GPU / "healthy"), report_of(PAPER_GPU / name))

    assert [one.name for one in comparison.settings] == [setting]
    assert words in comparison.verdict


@pytest.mark.parametrize(
    ("name", "checkpointing", "precision"),
    [("healthy", "False", "bfloat16 autocast"), ("lora", "True", "bfloat16 autocast"), ("fsdp2", "False", "bfloat16")],
)
def test_checkpointing_and_precision_show_in_a_plain_trace(name, checkpointing, precision):
    settings = report_of(PAPER_GPU / name).settings

    assert (settings["checkpointing"].value, settings["precision"].value) == (checkpointing, precision)


def test_a_plain_trace_shows_the_length_and_sync_batch_norm():
    plain, synced = (report_of(PAPER_GPU / name).settings for name in ("healthy", "sync_bn"))

    assert (plain["length"].value, plain["sync_batch_norm"].value, synced["sync_batch_norm"].value) == (
        "1024",
        "False",
        "True",
    )


@pytest.mark.parametrize(
    ("label", "recorded", "changes"),
    [("Adam, AdamW", "Adam + AdamW", 0), ("ZeroRedundancyOptimizer", "AdamW", 0), ("SGD", "AdamW", 1)],
)
def test_the_records_name_for_an_optimizer_is_no_change(label, recorded, changes):
    plain = replace(run_report(), settings={"optimizer": Setting(label, "measured")})

    assert len(compare_runs(plain, run_report(settings={"optimizer": recorded})).settings) == changes


def test_a_setting_that_people_choose_is_named_before_one_that_follows_from_it():
    base = run_report(settings={"find_unused_parameters": "True", "checkpointing": "False"})
    run = run_report(steps_ms=(130, 131, 129), settings={"find_unused_parameters": "False", "checkpointing": "True"})

    assert compare_runs(base, run).verdict.endswith("after checkpointing was turned on (and 1 more setting).")


@pytest.mark.parametrize(
    ("step_ms", "peak_mib", "is_tight", "outcome"),
    [
        (62, 666, False, "better"),
        (62, 666, True, "mixed"),
        (62, 1200, False, "mixed"),
        (90, 620, False, "better"),
        (130, 400, False, "mixed"),
        (101.5, 300, False, "better"),
    ],
)
def test_a_change_that_matters_to_nobody_is_no_trade_off(step_ms, peak_mib, is_tight, outcome):
    base = run_report(steps_ms=[100] * 3, rank={"memory": memory(600)})
    run = run_report(steps_ms=[step_ms] * 3, rank={"memory": memory(peak_mib, tight=is_tight)})

    assert compare_runs(base, run).outcome == outcome


def test_a_finding_about_time_is_not_counted_against_a_measured_gain():
    def faster(*findings):
        return compare_runs(run_report(), run_report(steps_ms=(60, 61, 59), findings=findings)).outcome

    assert faster(finding("straggler", cost_us_per_step=9000)) == "better"
    assert faster(finding("oversized-parameter", cost_bytes=GIB)) == "mixed"


@needs_shared
def test_uneven_lengths_cost_waiting():
    comparison = compare_runs(report_of("cases/healthy"), report_of("cases/lengths"))

    assert "most of all in waiting for other ranks" in comparison.verdict
    assert [row.cause for row in comparison.metrics if row.cause and row.notable] == ["waiting"]


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (Job(world_size=4, ranks={2: Rank(delay_us=20_000)}), "the DataLoader"),
        (Job(world_size=4, ranks={2: Rank(slowdown=2)}), "waiting for other ranks"),
        (Job(world_size=4, link_bytes_per_s=1e9), "exposed transfer"),
    ],
)
def test_the_reason_is_the_cause_behind_the_waiting_where_one_shows(job, reason):
    base, run = (report_on(evidence_of(each)) for each in (Job(world_size=4), job))

    assert f"most of all in {reason}" in compare_runs(base, run).verdict


def test_with_another_batch_the_causes_are_of_equal_work():
    base = report_on(evidence_of(Job(link_bytes_per_s=1e9)))
    run = report_on(evidence_of(Job(link_bytes_per_s=1e9, ranks=dict.fromkeys(range(2), Rank(batch_size=64)))))

    comparison = compare_runs(base, run)

    causes = [row for row in comparison.metrics if row.cause]
    assert (causes[0].label, causes[0].verdict) == ("Exposed transfer, for 1,000 samples", "better")
    assert sum(row.run for row in causes) == pytest.approx(1e9 / metric(comparison, "throughput").run, rel=0.02)


def with_history(report, started_s, mean_ms, usual_ms=None):
    usual_us, slow_steps = 1e3 * (usual_ms or mean_ms), 10 if usual_ms else 0
    pace = HistoryPace(steps=1000, mean_us=1e3 * mean_ms, usual_us=usual_us, noise_us=100.0, slow_steps=slow_steps)
    sizes = {"first_step": 0, "last_step": 1000, "rank_count": 2, "stretch_steps": 1}
    history = History(started_s=started_s, on_gpu=False, points=(), pace=pace, **sizes)
    return replace(report, history=history, summary=replace(report.summary, unprofiled_step_us=usual_us))


@pytest.mark.parametrize(
    ("window_ms", "history_ms", "verdict"),
    [
        (200, (80,), "No measurable change: a step still takes 80.0 ms and"),
        (
            125,
            (100,),
            "Worse: throughput is 20% lower (200 to 160 samples a second, over the whole job), most of all in c",
        ),
        (100, (100,), "Worse: throughput is 20% lower (200 to 160 samples a second, over the whole job)."),
        (
            100,
            (160, 80),
            "Worse: throughput is 50% lower (200 to 100 samples a second, over the whole job), most of all in e",
        ),
    ],
)
def test_the_sentence_and_the_rows_follow_the_histories(window_ms, history_ms, verdict):
    base = with_history(run_report(steps_ms=[100] * 3), 1, 80)
    run = with_history(run_report(steps_ms=[window_ms] * 3), 2, *history_ms)

    comparison = compare_runs(base, run)

    assert comparison.verdict.startswith(verdict)
    assert (metric(comparison, "step_time").base, metric(comparison, "step_time").run) == (80e3, 1e3 * history_ms[0])
    assert any(row.notable for row in comparison.metrics) == (comparison.outcome != "same")


def test_only_rows_that_matter_come_first():
    run = run_report(steps_ms=(125, 126, 124), rank={"memory": memory(100, gradient_bytes=10 * MIB + 100)})

    shown = [row.id for row in compare_runs(run_report(), run).metrics if row.notable]

    assert shown == ["throughput", "step_time", "cause_compute", "cause_host"]
