"""Hold the 10% throughput gate to real gloo jobs: 20 reruns with no change, and 20 with a planted loss of 20%.

Exits with 1 if more than one rerun does not pass, or any loss does.
"""

import argparse
import functools
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timed_ranks import run_on_ranks, trace, warm_up
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.review.gates import throughput_gate
from ddp_buckets_plugin.schema.report import RunReport
from tests.support.faulty_jobs import WIDTH, Paced

PAIRS = 20
LIMIT_PCT = 10
#: A quarter more time is a fifth less throughput.
EXTRA_TIME = 0.25
STALL_PERIOD = 4
LOSSES = ("evenly", "one rank", "stall")


def job(folder: Path, steps: int, on_cpu: bool, loss: str | None, step_s: float) -> None:
    net = nn.Sequential(nn.Linear(WIDTH, 1024), *(nn.Linear(1024, 1024) for _ in range(3))) if on_cpu else Paced(0.1)
    model, numbers = DistributedDataParallel(net), itertools.count()
    optimizer = torch.optim.SGD(net.parameters(), lr=0)

    def step() -> None:
        is_due = next(numbers) % STALL_PERIOD == 1
        share = {"evenly": 1, "one rank": dist.get_rank(), "stall": STALL_PERIOD * is_due * (dist.get_rank() == 0)}
        time.sleep(EXTRA_TIME * step_s * share.get(loss or "", 0))
        model(torch.ones(48, 8, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    trace(warm_up(step), folder, steps)


def report_of(steps: int, on_cpu: bool, loss: str | None = None, step_s: float = 0.0) -> RunReport:
    with tempfile.TemporaryDirectory() as folder:
        run_on_ranks(functools.partial(job, Path(folder), steps, on_cpu, loss, step_s))
        return load_run(folder, LoadOptions(use_cache=False, jobs=1)).report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="profiled steps in each run")
    parser.add_argument("--on-cpu", action="store_true", help="really compute, rather than wait as for a GPU")
    args = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for loss in itertools.islice(itertools.cycle(LOSSES), PAIRS):
        base = report_of(args.steps, args.on_cpu)
        step_s = (base.summary.mean_step_us or 0) / 1e6
        counts["none", throughput_gate(base, report_of(args.steps, args.on_cpu), LIMIT_PCT).status] += 1
        counts[loss, throughput_gate(base, report_of(args.steps, args.on_cpu, loss, step_s), LIMIT_PCT).status] += 1
    print("| Loss | Pass | Cannot tell | Fail |\n|---|---|---|---|")
    for loss in ("none", *LOSSES):
        print(f"| {loss} | {' | '.join(str(counts[loss, status]) for status in ('pass', 'undecided', 'fail'))} |")
    return int(counts["none", "pass"] < PAIRS - 1 or any(counts[loss, "pass"] for loss in LOSSES))


if __name__ == "__main__":
    sys.exit(main())
