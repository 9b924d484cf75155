"""Hold the throughput gate to real gloo jobs: 20 reruns with no change, and 20 with a planted loss of twice its limit.

On plain traces the limit is 10%, and one rerun may fail to pass. With ``--history`` the jobs run under the launcher,
the limit is 5%, every rerun must pass and every loss must fail. Otherwise it exits with 1.
"""

import argparse
import functools
import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # Or each forked rank would import it.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timed_ranks import run_on_ranks, trace, warm_up
from ddp_buckets_plugin.cli import run
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder.hook import arm
from ddp_buckets_plugin.recorder.launch.options import job_environment
from ddp_buckets_plugin.review.gates import throughput_gate
from ddp_buckets_plugin.schema.report import RunReport
from tests.support.faulty_jobs import WIDTH, Paced

PAIRS = 20
LAUNCHED_STEPS = 100
STALL_PERIOD = 4
LOSSES = ("evenly", "one rank", "stall")


def job(folder: Path, args: argparse.Namespace, loss: str | None, extra_s: float) -> None:
    if args.history:
        options = run.launch_options(_launcher().parse_args(["--logdir", str(folder)]))
        os.environ.update(job_environment(options, folder / "no-launcher"))
        arm()
    on_cpu = args.on_cpu
    net = nn.Sequential(nn.Linear(WIDTH, 1024), *(nn.Linear(1024, 1024) for _ in range(3))) if on_cpu else Paced(0.1)
    model, numbers = DistributedDataParallel(net), itertools.count()
    optimizer = torch.optim.SGD(net.parameters(), lr=0)

    def step() -> None:
        is_due = next(numbers) % STALL_PERIOD == 1
        share = {"evenly": 1, "one rank": dist.get_rank(), "stall": STALL_PERIOD * is_due * (dist.get_rank() == 0)}
        time.sleep(extra_s * share.get(loss or "", 0))
        model(torch.ones(48, 8, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    if args.history:
        for _ in range(LAUNCHED_STEPS):
            step()
    else:
        trace(warm_up(step), folder, args.steps)


def _launcher() -> argparse.ArgumentParser:
    run.add_arguments(parser := argparse.ArgumentParser())
    return parser


def report_of(args: argparse.Namespace, loss: str | None = None, extra_s: float = 0.0) -> RunReport:
    with tempfile.TemporaryDirectory() as folder:
        run_on_ranks(functools.partial(job, Path(folder), args, loss, extra_s))
        return load_run(folder, LoadOptions(use_cache=False, jobs=1)).report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="profiled steps in each run")
    parser.add_argument("--on-cpu", action="store_true", help="really compute, rather than wait as for a GPU")
    parser.add_argument("--history", action="store_true", help=f"launch jobs of {LAUNCHED_STEPS} steps instead")
    args = parser.parse_args()
    limit_pct = 5 if args.history else 10
    counts: Counter[tuple[str, str]] = Counter()
    for loss in itertools.islice(itertools.cycle(LOSSES), PAIRS):
        base = report_of(args)
        step_us = base.history.mean_step_us if base.history else base.summary.mean_step_us
        extra_s = (step_us or 0) / 1e6 * (100 / (100 - 2 * limit_pct) - 1)
        counts["none", throughput_gate(base, report_of(args), limit_pct).status] += 1
        counts[loss, throughput_gate(base, report_of(args, loss, extra_s), limit_pct).status] += 1
    print("| Loss | Pass | Cannot tell | Fail |\n|---|---|---|---|")
    for loss in ("none", *LOSSES):
        print(f"| {loss} | {' | '.join(str(counts[loss, status]) for status in ('pass', 'undecided', 'fail'))} |")
    if args.history:
        return int(counts["none", "pass"] < PAIRS or sum(counts[loss, "fail"] for loss in LOSSES) < PAIRS)
    return int(counts["none", "pass"] < PAIRS - 1 or any(counts[loss, "pass"] for loss in LOSSES))


if __name__ == "__main__":
    sys.exit(main())
