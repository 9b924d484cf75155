"""DeepSpeed and Megatron-Core, on traces and truths that ``scripts/record_frameworks.py`` took from real gloo runs."""

import functools
import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.sharding import less_traffic
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.review.findings import blind_spot
from tests.support.invariants import violations
from tests.support.planning import balance_of

FIXTURES = Path(__file__).parents[2] / "fixtures" / "frameworks"
NAMES = sorted(path.name for path in FIXTURES.iterdir())
BUCKET_SIZE = 6000


@functools.cache
def run_of(name):
    return load_run(str(FIXTURES / name), LoadOptions(jobs=1))


@pytest.mark.parametrize("name", NAMES)
def test_buckets_and_shards_equal_the_librarys_own(name):
    truth, report = json.loads((FIXTURES / name / "truth.json").read_text()), run_of(name).report
    # Stage 3 counts a bucket before it pads each gradient.
    is_unpadded = name.startswith("deepspeed-3")

    assert (report.strategy, report.sync.status) == (name.partition("-")[0], "synced")
    assert [
        sum(p.bytes for p in one.parameters) if is_unpadded else one.bytes for one in report.buckets.observed
    ] == truth["units"]
    for figure in truth.keys() - {"version", "units"}:
        assert getattr(report.ranks[0].memory, figure) == truth[figure], figure
    assert violations(run_of(name)) == {}
    assert [one.title for one in report.findings if one.severity != "info"] == []
    assert "takes three" in blind_spot(report, "host-work")


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("deepspeed")])
def test_deepspeeds_stage_is_told_where_the_calls_differ(name):
    """Without accumulation, stage 1 with ``overlap_comm`` runs the very operators of stage 2."""
    stage = "1 or 2" if name in ("deepspeed-2", "deepspeed-2-reduce") else name.split("-")[1]
    assert run_of(name).report.sharding.name == f"DeepSpeed ZeRO {stage}"


def advice_for(name, **of_rank):
    report = run_of(name).report
    return less_traffic(replace(report, ranks=(replace(report.ranks[0], **of_rank),)), report.sharding)[0]


def test_each_option_is_offered_only_to_a_job_that_lacks_it():
    assert "once in a step instead of 2 times, but each rank would hold all gradients" in advice_for("deepspeed-2-bf16")
    assert "stage 1" not in advice_for("deepspeed-1-overlap")
    assert ["overlap_grad_reduce" in advice_for(name) for name in ("megatron-one", "megatron")] == [True, False]
    on_gpus = [advice_for("deepspeed-1", device_name="A100", overlap_pct=pct) for pct in (0.0, 40.0)]
    assert ["overlap_comm" in advice for advice in on_gpus] == [True, False]


@pytest.mark.parametrize("name", ["deepspeed-2", "deepspeed-3", "megatron", "megatron-tensor-parallel"])
def test_the_inferred_bucket_size_includes_the_real_one(name):
    bounds = re.search(r"from ([\d,]+) to ([\d,]+) elements", run_of(name).report.buckets.notes[0])
    low, high = (int(text.replace(",", "")) for text in bounds.groups())

    assert low <= BUCKET_SIZE <= high


def test_megatrons_tensor_parallel_calls_are_no_buckets():
    report = run_of("megatron-tensor-parallel").report
    calls = {role.role: role.calls for row in report.ranks[0].communication for role in row.roles}

    # Two split blocks, each with an all-reduce in both passes.
    assert (calls["tensor_parallel"], calls["unit_reduce"], report.sharding.ranks) == (4, 2, 2)
    assert "tensor or pipeline parallelism" in balance_of(run_of("megatron-tensor-parallel")).summary
