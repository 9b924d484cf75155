"""Jobs that split their model, held to what torch said of them on the paper GPU and to arithmetic."""

import functools
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.reasons import Reason
from tests.support.command_line import ddp_buckets
from tests.support.invariants import violations
from tests.support.nccl_traces import MIB, Group, Job
from tests.support.planning import plan_of, simulate
from tests.support.shared import DATA, needs_shared

FIXTURES = Path(__file__).parents[2] / "fixtures"
MEGATRON = DATA / "traces-awkward" / "megatron-tp2-v100"
#: One batch of activations of ``tests.support.cuda_job``, at its defaults.
ELEMENTS = 8 * 1024 * 1024


@functools.cache
def run_of(name):
    return load_run(str(FIXTURES / name), LoadOptions(jobs=1))


def sizes_of(report):
    return report.parallelism.data, report.parallelism.tensor, report.parallelism.pipeline


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("paper_gpu/healthy", (2, 1, 1)),
        ("paper_gpu/sync_bn", (2, 1, 1)),
        ("paper_gpu/fsdp2", (2, 1, 1)),
        ("paper_gpu/tensor", (1, 2, 1)),
        ("paper_gpu/pipeline", (1, 1, 2)),
        ("frameworks/megatron", (3, 1, 1)),
        ("frameworks/megatron-tensor-parallel", (2, 2, 1)),
    ],
)
def test_each_axis_has_its_size(name, sizes):
    assert sizes_of(run_of(name).report) == sizes


@pytest.mark.parametrize(("name", "sent_bytes"), [("tensor", ELEMENTS * (2 + 4)), ("pipeline", ELEMENTS * 4)])
def test_ranks_that_share_a_batch_count_it_once_and_each_holds_its_own_part(name, sent_bytes):
    run = run_of(f"paper_gpu/{name}")
    report = run.report
    truths = [json.loads(path.read_text()) for path in sorted((FIXTURES / "paper_gpu" / name).glob("truth.*"))]

    assert report.summary.samples_per_step == truths[0]["samples_per_step"]
    assert report.summary.samples_per_s == pytest.approx(8 / truths[0]["step_ms"] * 1e3, rel=0.03)
    assert [(rank.memory.parameter_bytes, rank.memory.optimizer_bytes) for rank in report.ranks] == [
        (truth["parameter_bytes"], truth["optimizer_bytes"]) for truth in truths
    ]
    assert [(one.axis, one.sent_bytes) for one in report.parallelism.traffic] == [(name, sent_bytes)]
    assert report.buckets.summary.startswith(f"{name.title()} parallel 2.")
    assert (report.sync.status, report.summary.sync) == ("synced", None)
    assert violations(run) == {}


def test_the_gate_does_not_credit_a_tensor_parallel_base_with_each_ranks_samples():
    # 16 samples in 169 ms, against 8 in 156 ms.
    run, base = FIXTURES / "paper_gpu" / "healthy", FIXTURES / "paper_gpu" / "tensor"
    assert ddp_buckets("check", run, "--base", base, "--max-throughput-drop", "2").status == 0
    assert "the split went from tensor parallel 2 to none" in " ".join(ddp_buckets("compare", base, run).stdout.split())


def test_a_stage_with_more_work_is_the_slowest_and_no_straggler():
    (finding,) = run_of("paper_gpu/pipeline").report.findings
    # The last stage has the head beside its block.
    assert (finding.id, finding.severity, finding.ranks) == ("pipeline-bubble", "warning", (1,))
    assert "8 micro-batches instead of 2" in finding.fix


@pytest.mark.parametrize("rank", [0, 1])
def test_one_stage_alone_does_not_tell_the_samples(rank, tmp_path):
    shutil.copy(FIXTURES / "paper_gpu" / "pipeline" / f"rank{rank}.pt.trace.json.gz", tmp_path)
    report = load_run(str(tmp_path), LoadOptions(jobs=1)).report

    assert (report.parallelism.data, report.parallelism.unknown) == (None, Reason.AXES_UNCLEAR)
    assert (report.summary.samples_per_step, report.sync.status) == (None, "unknown")
    assert {one.severity for one in report.findings} <= {"info"}


def test_more_ranks_are_more_replicas_of_a_tensor_parallel_job():
    run = run_of("paper_gpu/tensor")
    plan = plan_of(run, ranks=8)
    # A ring of four sends 1.5 times a rank's gradients, at the paper GPU's 20 GB/s. None of it to all of it may hide.
    all_reduce_ms = 1.5 * 164_671_488 / 20e9 * 1e3

    assert "data parallel 4 × tensor parallel 2" in plan.summary
    assert 0 < plan.step_change_ms < all_reduce_ms < plan.step_change_ms + plan.uncertainty_ms
    assert {point.ranks % 2 for point in plan.scale.curves[0].points} == {0}
    assert plan_of(run, ranks=7).unknown["step_change_ms"] == Reason.NOT_WHOLE_REPLICAS
    assert plan_of(run, strategy="fsdp2").unknown["step_change_ms"] == Reason.SPLIT_KEEPS_STRATEGY


def test_a_group_of_one_rank_sends_nothing():
    job = Job(groups=(Group((0,), 64 * MIB), Group((1,), 64 * MIB)))
    run, plain = simulate(job), simulate(Job())
    (row,) = run.report.ranks[0].communication

    assert (row.calls, row.total_bytes) == (3 * 4, 3 * (sum(job.bucket_bytes) + 64 * MIB))
    assert run.report.summary.sent_bytes_per_step == sum(job.bucket_bytes)
    assert row.busbw_bytes_per_s == pytest.approx(job.link_bytes_per_s, rel=0.02)
    assert plan_of(run, ranks=8).step_change_ms == pytest.approx(plan_of(plain, ranks=8).step_change_ms)


def test_a_report_that_was_saved_without_the_split_has_it_unknown():
    saved = json.loads(ddp_buckets("report", FIXTURES / "paper_gpu" / "tensor", "--json").stdout)
    del saved["runs"][0]["parallelism"]
    report = msgspec.convert(saved["runs"][0], type(run_of("paper_gpu/tensor").report))
    assert sizes_of(report) == (None, None, None)


@needs_shared
def test_megatron_with_a_folder_for_each_rank_is_one_tensor_parallel_run_without_buckets():
    (report,) = json.loads(ddp_buckets("report", MEGATRON, "--json").stdout)["runs"]

    assert [report["parallelism"][axis] for axis in ("data", "tensor", "pipeline")] == [1, 2, 1]
    assert (len(report["ranks"]), report["backend"], report["buckets"]["observed"]) == (2, "nccl", [])
    assert "averages the gradients" not in json.dumps(report)


@needs_shared
def test_without_the_gradients_sizes_more_replicas_are_not_planned():
    plan = plan_of(load_run(str(MEGATRON), LoadOptions(jobs=1)), ranks=8)
    assert (plan.step_change_ms, plan.summary) == (None, Reason.REPLICAS_NEED_SIZES)
    assert plan.scale.fit_summary is None


@needs_shared
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("ddp-recsys-a100-ws16-unused-params", (16, 1, 1)), ("tp-inference-b200-ws8", (None, None, None))],
)
def test_sharded_tables_are_no_tensor_axis_and_inference_tells_none(name, sizes):
    assert sizes_of(load_run(str(DATA / "traces" / name), LoadOptions(jobs=1)).report) == sizes
