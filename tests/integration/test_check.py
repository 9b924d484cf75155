"""``ddp-buckets check`` on real two-rank gloo jobs.

A step is mostly a sleep, and the regressions are several times the limits, so that a busy machine decides nothing.
"""

import time

import pytest

from tests.support.command_line import ddp_buckets
from tests.support.gloo import run_ranks

torch = pytest.importorskip("torch")

GATES = ("--max-step-regression", "100", "--max-memory-regression", "10")


def train(folder, input_s=0.15, batch_size=16):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=5),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder)),
        record_shapes=True,
        profile_memory=True,
    ) as profiler:
        for _ in range(7):
            time.sleep(input_s)
            model(torch.ones(batch_size, 64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()


def train_all(logdir):
    train(logdir / "base")
    train(logdir / "rerun")
    train(logdir / "slow-input", input_s=1.0 if torch.distributed.get_rank() == 1 else 0.15)
    train(logdir / "large-batch", batch_size=1024)


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    run_ranks(train_all, 2, folder)
    (folder / "base.json").write_text(ddp_buckets("report", folder / "base", "--json").stdout, encoding="utf-8")
    return folder


def test_a_rerun_passes_and_each_regression_fails_its_own_gate(logdir):
    def check(run, base):
        status, stdout, _ = ddp_buckets("check", logdir / run, "--base", logdir / base, *GATES)
        return status, [line.split()[1] for line in stdout.splitlines() if "`--max-" in line]

    for base in ("base", "base.json"):
        assert check("rerun", base) == (0, ["PASS", "PASS"])
        assert check("slow-input", base) == (1, ["FAIL", "PASS"])
        assert check("large-batch", base) == (1, ["PASS", "FAIL"])
    assert ddp_buckets("check", logdir / "slow-input", "--fail-on", "straggler").status == 1
