"""Throughput and its gates on real gloo jobs, whose passes wait out a time that is known."""

import contextlib
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin import load
from tests.support.command_line import ddp_buckets, flowing
from tests.support.ddp_jobs import trace_steps
from tests.support.faulty_jobs import WIDTH, Paced
from tests.support.gloo import run_ranks

#: For each token. A usual step has 64 on each rank.
TOKEN_S = 0.002
JOBS = {
    "base": {},
    "checkpoint": {"stall_s": 0.3},
    "slow checkpoint": {"stall_s": 1.2},
    "evaluation": {"evaluations": 12},
    "evaluation, slower": {"evaluations": 12, "slowdown": 1.4},
    "longer": {"batch": 4, "length": 16},
    "accumulating": {"batch": 4, "passes": 2},
    "sending all": {"batch": 2, "passes": 4, "width": 1400},
    "sending once": {"batch": 2, "passes": 4, "width": 1400, "no_sync": True, "views": True},
}


def train(folder, batch=8, length=8, passes=1, slowdown=1, width=None, stall_s=0, evaluations=0, **options):
    net = Paced(8 * TOKEN_S * batch * slowdown)
    if width:
        net.last = torch.nn.Sequential(torch.nn.Linear(WIDTH, width), torch.nn.Linear(width, width))
    model = DistributedDataParallel(net, gradient_as_bucket_view=options.get("views", False))
    optimizer, numbers = torch.optim.SGD(net.parameters(), lr=0), iter(range(99))

    def step():
        for index in range(passes):
            with model.no_sync() if options.get("no_sync") and index < passes - 1 else contextlib.nullcontext():
                model(torch.ones(batch, length, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if next(numbers) == 5:
            time.sleep(stall_s)
            with torch.no_grad():
                for _ in range(round(evaluations / slowdown)):
                    net(torch.ones(batch, 3 * length, WIDTH))

    trace_steps(step, folder, skip=3, active=5)


def train_all(logdir):
    for name, options in JOBS.items():
        train(logdir / name, **options)


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    run_ranks(train_all, 2, folder)
    return folder


def gate(logdir, base, run, *flags):
    finished = ddp_buckets("check", logdir / run, "--base", logdir / base, *flags)
    return finished.status, flowing(finished.stdout)


def test_a_slower_checkpoint_fails_the_throughput_gate_but_not_the_gate_on_the_typical_step(logdir):
    status, text = gate(logdir, "checkpoint", "slow checkpoint", "--max-throughput-drop", "25")

    assert (status, "FAIL" in text) == (1, True)
    assert gate(logdir, "checkpoint", "slow checkpoint", "--max-step-regression", "50")[0] == 0


def test_an_evaluation_neither_hides_a_loss_nor_passes_for_noise(logdir):
    status, text = gate(logdir, "evaluation", "evaluation, slower", "--max-throughput-drop", "15")

    assert (status, "in training steps" in text) == (1, True)
    assert [one.id for one in load(logdir / "evaluation").runs[0].findings][:1] == ["periodic-stall"]


@pytest.mark.parametrize(("run", "measure"), [("longer", "input elements"), ("accumulating", "samples")])
def test_the_same_work_in_another_shape_has_the_same_throughput(logdir, run, measure):
    for pair in (("base", run), (run, "base")):
        status, text = gate(logdir, *pair, "--max-throughput-drop", "30")

        assert (status, f"{measure} a second" in text.lower()) == (0, True)
    assert load(logdir / "accumulating").runs[0].summary.samples_per_step == 2 * 2 * 4


def test_no_sync_gets_the_credit_and_what_is_sent_is_counted_for_each_optimizer_step(logdir):
    before, after = (load(logdir / name).runs[0] for name in ("sending all", "sending once"))
    verdict = flowing(ddp_buckets("compare", logdir / "sending all", logdir / "sending once").stdout)

    assert before.summary.sent_bytes_per_step == 4 * after.summary.sent_bytes_per_step == 4 * after.buckets.total_bytes
    assert "after `no_sync` went from False to True" in verdict
    assert gate(logdir, "sending once", "sending all", "--max-sent-increase", "299")[0] == 1
    assert gate(logdir, "sending once", "sending all", "--max-sent-increase", "300")[0] == 0
