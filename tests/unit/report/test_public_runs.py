"""Buckets from plain traces, against the figures that came with the public runs."""

import json
from collections import Counter
from functools import cache

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.run import Assumptions
from tests.support.shared import DATA, needs_shared, shared_names
from tests.support.synthetic_runs import report_on
from tests.support.traces import run_of

pytestmark = needs_shared

#: The runs whose layout a plain trace cannot give, and what the report must say instead.
UNKNOWABLE = {
    "small_noshapes": "record_shapes=True",
    "small_python_reducer": "Python reducer",
    "small_skip_unused": "skip_all_reduce_unused_params",
}


@cache
def report_of(folder, cap=None):
    return report_on(gather_evidence(run_of(DATA / folder), Assumptions(bucket_cap_mb=cap)))


def finding_ids(report):
    return {finding.id for finding in report.findings}


@pytest.mark.parametrize("name", shared_names("traces"))
def test_gpu_runs_have_the_expected_buckets(name):
    expected = json.loads((DATA / "traces/expected.json").read_text())[name]
    report = report_of(f"traces/{name}")
    kind = {"none": "single_process", None: "other_distributed", "manual": "other_distributed"}.get(
        report.strategy, report.strategy
    )
    assert (kind, report.world_size) == (expected["kind"], expected["world_size"])
    assert [bucket.bytes for bucket in report.buckets.observed] == expected["bucket_bytes"]
    assert "layout-mismatch" not in finding_ids(report)


@pytest.mark.parametrize("name", [name for name in shared_names("ddp") if name not in UNKNOWABLE])
def test_gloo_runs_have_the_reducers_buckets(name):
    truth = json.loads((DATA / "ddp" / name / "truth.json").read_text())
    shapes = {parameter["name"]: tuple(parameter["shape"]) for parameter in truth["params"]}
    buckets = report_of(f"ddp/{name}").buckets
    # With two wrappers the truth covers the one that sends last.
    observed = [bucket for bucket in buckets.observed if bucket.wrapper == buckets.wrappers - 1]

    assert [bucket.bytes for bucket in observed] == [bucket["bytes"] for bucket in truth["steady_buckets"]]
    if truth["config"]["shapes"]:
        assert [[parameter.shape for parameter in bucket.parameters] for bucket in observed] == [
            [shapes[name] for name in bucket["params"]] for bucket in truth["steady_buckets"]
        ]
    if truth["config"]["shapes"] and name != "small_cap_list":
        cap = truth["config"]["ddp"].get("bucket_cap_mb", 25)
        assert [bucket.bytes for bucket in buckets.predicted] == [bucket.bytes for bucket in buckets.observed]
        assert buckets.cap.low_mb <= cap <= (buckets.cap.high_mb or cap)


@pytest.mark.parametrize(("name", "cause"), UNKNOWABLE.items())
def test_the_other_gloo_runs_say_what_is_unknown(name, cause):
    report = report_of(f"ddp/{name}")
    assert any(cause in problem.message for problem in report.problems)
    assert (report.buckets.predicted, report.buckets.agreement) == ((), "unknown")


@pytest.mark.parametrize(
    ("finding", "runs"),
    [
        ("repeated-rebuild", {"small_rewrap", "small_nested", "small_deepcopy"}),
        ("layout-mismatch", {"small_cap_list"}),
        ("redundant-sync", set()),
    ],
)
def test_alarms_fire_only_on_the_runs_made_for_them(finding, runs):
    assert {name for name in shared_names("ddp") if finding in finding_ids(report_of(f"ddp/{name}"))} == runs


def test_vgg_explains_why_there_are_not_22_buckets():
    report = report_of("ddp/vgg16bn_default")
    finding = next(finding for finding in report.findings if finding.id == "oversized-parameter")
    assert report.verdict.startswith("6 all-reduces per step, exactly as predicted.")
    assert finding.title == "Why 6 buckets and not 22"
    assert "392 MiB" in finding.detail
    assert "92.2 MB" in finding.detail
    assert "oversized-parameter" not in finding_ids(report_of("ddp/resnet50_default"))


def test_a_given_cap_turns_a_consistency_check_into_a_prediction():
    inferred, given, wrong = (report_of("ddp/vgg16bn_25", cap).buckets for cap in (None, 25, 50))
    assert (inferred.cap.source, inferred.agreement) == ("inferred", "consistent")
    assert (given.cap.source, given.agreement) == ("given", "exact")
    assert (wrong.agreement, len(wrong.predicted), len(wrong.observed)) == ("mismatch", 4, 5)


def test_the_first_iteration_stands_beside_the_rebuilt_layout():
    report = report_of("ddp/small_cap2")
    assert [bucket.bytes for bucket in report.buckets.first_iteration] == [4_516_192]
    assert [step.steady for step in report.steps] == [False, False, True, True]
    assert "buckets-rebuilt" in finding_ids(report)
    assert "buckets-rebuilt" in finding_ids(report_of("ddp/small_world1"))
    assert "buckets-rebuilt" not in finding_ids(report_of("ddp/small_steady_only"))


def test_a_compressed_bucket_has_buffer_and_wire_bytes():
    bucket = report_of("ddp/small_hook_fp16").buckets.observed[0]
    assert (bucket.bytes, bucket.wire_bytes) == (570_456 * 4, 570_456 * 2)


@pytest.mark.parametrize(
    ("folder", "role", "calls"),
    [
        ("ddp/small_join", "join", 8),
        ("ddp/small_find_unused", "used_parameter_map", 4),
        ("ddp/small_delay", "gradient_outside_buckets", 4),
        ("ddp/small_rewrap", "constructor", 12),
        ("ddp/small_bn", "buffers", 8),
        ("traces/ddp-recsys-a100-ws8-rank3", "gradient_outside_buckets", 6),
    ],
)
def test_other_collectives_are_named(folder, role, calls):
    evidence = gather_evidence(run_of(DATA / folder))
    assert Counter(evidence.reference.reduction.roles)[role] == calls


def test_two_wrappers_whose_gradients_interleave_are_told_apart():
    assert [bucket.wrapper for bucket in report_of("traces/ddp-dlrm-v100-ws8").buckets.observed] == [0, 1, 0]


def test_unused_parameters_are_members_of_their_bucket():
    parameters = report_of("traces/ddp-recsys-a100-ws16-unused-params").buckets.observed[1].parameters
    unused = [parameter.bytes for parameter in parameters if parameter.unused]
    assert (len(unused), sum(unused)) == (24, 114_656_934 * 4)


def test_stacks_give_the_owning_module():
    last_layer = report_of("ddp/resnet50_stack").buckets.observed[0].parameters
    assert {parameter.module.rpartition("/")[2] for parameter in last_layer} == {"Linear_0"}


@needs_shared
def test_weights_as_wide_as_the_batch_are_parameters_and_their_all_reduce_is_in_the_headline():
    (run,) = load(DATA / "traces/ddp-recsys-a100-ws8-rank3").runs

    # The elements of the step's three all-reduces, from the raw events.
    assert run.ranks[0].memory.parameter_bytes == pytest.approx(4 * (45_310_188 + 267_040 + 4_432_073), abs=256)
    assert run.verdict.startswith("2 buckets and 1 other all-reduce per step.")


@needs_shared
def test_the_all_reduces_of_symmetric_memory_are_counted():
    (run,) = load(DATA / "traces/tp-inference-b200-ws8").runs

    row = run.ranks[0].communication[0]
    assert (row.name, row.calls, round(row.total_latency_us)) == ("symm_mem::multimem_all_reduce_", 73, 2120)


@needs_shared
def test_a_trace_with_shapes_is_not_told_to_record_them():
    assert "record_shapes" not in repr(load(DATA / "traces/single-resnet50-2020-12").runs[0].ranks[0].memory.unknown)
