"""Time the planner's answers for a real two-rank job with 5,000 parameters, as the tab's slider asks for them."""

import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timed_ranks import run_on_ranks, trace, warm_up
from ddp_buckets_plugin.advice.plans.plan import make_plan
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.schema.plan import WhatIf

LAYERS = 2500
LONGEST_ANSWER_MS = 100


def job(folder: Path) -> None:
    wrapper = DistributedDataParallel(nn.Sequential(*(nn.Linear(128, 128) for _ in range(LAYERS))))
    trace(warm_up(lambda: wrapper(torch.ones(2, 128)).sum().backward()), folder, step_count=2)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        run_on_ranks(functools.partial(job, Path(folder)))
        analysed = load_run(folder, LoadOptions(use_cache=False, jobs=1))

    def answer_ms(cap_mb: float) -> float:
        start = time.process_time()
        msgspec.json.encode(make_plan(analysed.analysis, WhatIf(bucket_cap_mb=cap_mb)))
        return (time.process_time() - start) * 1e3

    first_ms, *later_ms = (answer_ms(cap_mb) for cap_mb in range(3, 90, 4))
    plan = make_plan(analysed.analysis, WhatIf())
    print(f"{sum(len(bucket.parameters) for bucket in plan.buckets):,} parameters. {plan.summary}")
    print(f"CPU time: {first_ms:.0f} ms for the first answer, then a median of {statistics.median(later_ms):.0f} ms.")
    # An answer that refuses to give a time would be quick for the wrong reason.
    return 0 if plan.recommendation and statistics.median(later_ms) <= LONGEST_ANSWER_MS else 1


if __name__ == "__main__":
    sys.exit(main())
