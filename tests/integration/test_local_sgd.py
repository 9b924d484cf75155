"""Real gloo jobs that average their weights now and then, and their twins that never do."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support import local_sgd_job
from tests.support.ddp_jobs import Net, backward, trace_steps
from tests.support.gloo import run_ranks
from tests.support.histories import findings_of, report_on
from tests.support.launching import launch_here

WRAPPINGS = ("no_sync", "none")
AVERAGES = (
    "each",
    "flat",
    "in_step",
    "after_backward",
    "before_forward",
    "outer",
    "fragment",
    "gossip",
    "through_rank_0",
)


def faulty_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return lambda: (optimizer.zero_grad(), backward(model), optimizer.step())


def trace_all(folder):
    for wrapping, how in itertools.product(WRAPPINGS, (*AVERAGES, "never")):
        # Only the first of the traced steps averages.
        trace_steps(local_sgd_job.make_step(wrapping, how, 4), folder / wrapping / how, skip=3, active=3)
    for how in (*local_sgd_job.LIBRARIES, "never"):
        trace_steps(local_sgd_job.make_step("no_sync", how, 99), folder / "stacks" / how, skip=1, with_stack=True)
    moved, bypassed = DistributedDataParallel(Net()).double().float(), DistributedDataParallel(Net())
    for wrapping, model in (("no_sync", moved), ("none", bypassed.module)):
        trace_steps(local_sgd_job.make_step(wrapping, "each", 99), folder / wrapping / "between", skip=3)
        trace_steps(faulty_step(model), folder / wrapping / "fault", skip=3)
    nets = [Net(), torch.nn.Linear(96, 5)]
    optimizers = [torch.optim.SGD(net.parameters()) for net in nets]

    def forget_one_of_two_models():
        for net, optimizer in zip(nets, optimizers, strict=True):
            optimizer.zero_grad()
            backward(net)
            for weight in net.parameters() if net is nets[0] else ():
                dist.all_reduce(weight.grad)
            optimizer.step()

    trace_steps(forget_one_of_two_models, folder / "two models", skip=1)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    run_ranks(trace_all, 2, folder := tmp_path_factory.mktemp("local"))
    return folder


def launched(folder, *arguments):
    words = ["--logdir", "logs", "--steps", "2", local_sgd_job.__file__, *arguments]
    assert [ending for ending, _ in run_ranks(launch_here, 2, folder, words)] == [None, None]
    return report_on(folder / "logs")


def assert_no_alarm(report):
    assert (report.sync.status, "local SGD" in report.sync.summary) == ("unknown", True)
    assert not {"unsynced-gradients", "unbucketed-gradients"} & set(findings_of(report))


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("how", AVERAGES)
def test_an_average_anywhere_in_the_window_raises_no_alarm(traced, wrapping, how):
    assert_no_alarm(report_on(traced / wrapping / how))


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_window_without_an_average_is_a_fault_and_says_what_would_clear_it(traced, wrapping):
    found = findings_of(report_on(traced / wrapping / "never"))["unsynced-gradients"]

    assert (found.severity, "`ddp-buckets run`" in found.detail) == ("critical", True)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_between_its_averages_it_gets_the_verdict_of_a_fault_whose_operators_are_the_same(traced, wrapping):
    def operators(folder):
        events = json.loads(next(folder.glob("rank0*")).read_text())["traceEvents"]
        spans = sorted((one for one in events if one["ph"] == "X"), key=lambda one: one["ts"])
        return [(one["name"], one["args"].get("Input Dims")) for one in spans if "Optimizer." not in one["name"]]

    between, fault = traced / wrapping / "between", traced / wrapping / "fault"

    assert operators(between) == operators(fault)
    assert report_on(between).sync.status == report_on(fault).sync.status == "diverging"


@pytest.mark.parametrize("how", local_sgd_job.LIBRARIES)
def test_stacks_show_a_librarys_averager_between_its_averages(traced, how):
    assert_no_alarm(report_on(traced / "stacks" / how))
    assert report_on(traced / "stacks" / "never").sync.status == "diverging"


def test_a_second_model_that_is_never_sent_is_no_local_sgd(traced):
    assert report_on(traced / "two models").sync.parameter_count == 2


@pytest.mark.parametrize("how", ["each", "flat", "outer", "fragment", "gossip", "through_rank_0"])
def test_the_launcher_sees_an_average_that_comes_only_after_its_window(tmp_path, how):
    assert_no_alarm(launched(tmp_path, "no_sync" if how == "each" else "none", how, "30"))


@pytest.mark.parametrize("how", local_sgd_job.LIBRARIES)
def test_the_launcher_sees_a_librarys_averager_before_its_first_average(tmp_path, how):
    assert_no_alarm(launched(tmp_path, "no_sync", how, "500"))


@pytest.mark.parametrize(("wrapping", "how"), [("no_sync", "never"), ("none", "evaluation")])
def test_a_launched_job_that_averages_only_a_metric_diverges(tmp_path, wrapping, how):
    found = findings_of(launched(tmp_path, wrapping, how, "9"))["unsynced-gradients"]

    assert (found.severity, "`ddp-buckets run`" in found.detail) == ("critical", False)
