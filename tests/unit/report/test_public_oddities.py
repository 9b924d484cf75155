"""Public runs that once got a wrong figure, or were told to do what they had done."""

import functools

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support.planning import plan_of
from tests.support.shared import DATA, needs_shared

pytestmark = needs_shared


@functools.cache
def run_of(folder):
    return load_run(str(DATA / folder), LoadOptions(jobs=1))


def test_gradients_that_a_compiled_backward_pass_reduces_one_by_one_are_followed():
    run = run_of("traces/perparam-allreduce-compiled-v100-ws2")

    assert (run.report.sync.status, len(run.evidence.reference.reduction.buckets)) == ("synced", 404)


def test_the_allocators_stall_in_the_first_step_is_named():
    findings = run_of("traces-awkward/torchrec-first-step-stall-v100-ws4").report.findings

    (stall,) = (one for one in findings if one.id == "periodic-stall")
    assert (stall.severity, "cudaMalloc" in stall.detail or "cudaFree" in stall.detail) == ("info", True)
    assert "exposed-communication" in {one.id for one in findings}
    last = run_of("traces-awkward/torchrec-first-step-stall-v100-ws4").report.ranks[0].steps[-1]
    exposed_us = last.time_of("transfer") + last.time_of("waiting")
    assert (exposed_us, last.duration_us) == pytest.approx((44_000, 157_000), rel=0.03)


def test_a_file_that_merges_four_ranks_is_read_as_those():
    report = run_of("traces-awkward/merged-resnet50-amd-ws4").report

    assert (report.world_size, len(report.ranks), report.problems) == (4, 4, ())
    assert (len(report.buckets.observed), report.buckets.agreement) == (5, "exact")


def test_gradients_outside_the_buckets_are_counted():
    buckets = run_of("traces/ddp-recsys-a100-ws8-rank3").report.buckets

    assert (buckets.total_bytes, buckets.total_bytes + buckets.outside_bytes) == (18_796_452, 200_037_404)


def test_one_trace_of_eight_gives_no_time_for_more_ranks_until_the_link_is_given():
    run = run_of("traces/ddp-resnet18-bf16-mi300x-ws8")

    assert plan_of(run, ranks=64).step_change_ms is None
    assert plan_of(run, ranks=64, network_gbit=400.0).step_change_ms is not None


@pytest.mark.parametrize(
    ("folder", "done"),
    [("cases/moved", "includes an optimizer step"), ("traces/single-resnet50-2021-06-memory", "profile_memory=True")],
)
def test_a_run_is_not_told_to_do_what_it_did(folder, done):
    report = run_of(folder).report

    assert not any(done in reason for reason in report.ranks[0].memory.unknown.values())


@pytest.mark.parametrize(
    ("folder", "done"),
    [
        ("traces/ddp-recsys-a100-ws8-rank3", "record_shapes"),
        ("traces/single-resnet50-2021-06-memory", "profile_memory"),
    ],
)
def test_the_answer_on_memory_asks_only_for_what_the_run_lacks(folder, done):
    (answer,) = (one for one in run_of(folder).report.answers if one.question == "memory")

    assert ("For the rest" in answer.detail, done in answer.detail) == (True, False)
