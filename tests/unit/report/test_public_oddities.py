"""Public runs that once got a wrong figure, or were told to do what they had done."""

import functools

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.render.markdown import to_markdown
from ddp_buckets_plugin.render.run_document import run_document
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


@pytest.mark.parametrize("folder", ["cases/moved", "cases/bypass"])
def test_a_run_whose_gradients_stay_local_is_not_told_to_profile_an_optimizer_step(folder):
    report = run_of(folder).report

    assert (report.sync.status, "includes an optimizer step" in repr(report)) == ("diverging", False)


def test_host_work_is_one_figure_in_the_finding_the_changes_and_the_step():
    report = run_of("traces/ddp-resnet50-a100-ws2").report

    (found,) = (one for one in report.findings if one.id == "host-work")
    in_step_us = sum(one.us for one in report.ranks[0].typical_step.causes if one.cause == "host")
    assert (found.cost_us_per_step, found.change.gain_us) == pytest.approx((in_step_us,) * 2, rel=1e-3)


def test_a_step_that_differs_from_the_profilers_own_says_by_which_clock():
    assert "`ProfilerStep` takes" in run_of("traces/single-resnet50-2020-12").report.summary.step_words
    assert "ProfilerStep" not in run_of("traces/ddp-resnet50-a100-ws2").report.summary.step_words


def test_gaps_in_graphs_are_not_answered_as_kernel_launches():
    report = run_of("traces/ddp-recsys-a100-ws16-unused-params").report

    (answer,) = (one for one in report.answers if one.question == "time")
    assert ("CUDA graphs" in answer.title, "launch-bound" in {one.id for one in report.findings}) == (True, False)
    assert "kernel launches" not in to_markdown([run_document(report)]).lower()
