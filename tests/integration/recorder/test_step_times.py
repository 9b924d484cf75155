"""The time of unprofiled steps. The clock is made up, so that each step's length is known."""

import os
import subprocess
import time

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, schedule

from ddp_buckets_plugin.recorder import record
from ddp_buckets_plugin.records.codec import decode_record
from tests.support.ddp_jobs import Net, backward, exported, window
from tests.support.gloo import run_ranks
from tests.support.launching import ADAM, SETUP, launch, record_in


def optimizers_of(style, parameters):
    """Those that step in each training step, before the twelfth and from then on."""
    one, other = torch.optim.SGD(parameters), torch.optim.Adam(parameters)
    zero = ZeroRedundancyOptimizer(parameters, torch.optim.SGD)
    return {
        "one": ([one], [one]),
        "two": ([one, other], [one, other]),
        "nested": ([zero], [zero]),
        "replaced": ([one], [other]),
    }[style]


def timed_job(style, wait, warmup, record_first=True):
    """Step n takes n ms. The records are those of two windows."""
    clock_ns, records = [0], []
    time.perf_counter_ns = lambda: clock_ns[0]
    ddp = DistributedDataParallel(Net())
    early, late = optimizers_of(style, list(ddp.parameters()))
    if record_first:
        record(ddp)
    with profile(
        schedule=schedule(wait=wait, warmup=warmup, active=2, repeat=2),
        on_trace_ready=lambda profiler: records.append(decode_record(exported(profiler)["ddp_buckets"])),
    ) as profiler:
        record(ddp)
        for step in range(2 * (wait + warmup + 2)):
            clock_ns[0] += step * 1_000_000
            backward(ddp)
            for optimizer in early if step < 12 else late:
                optimizer.step()
            profiler.step()
    return [(each.unprofiled_steps, each.unprofiled_step_us) for each in records]


@pytest.mark.parametrize("style", ["one", "two", "nested"])
def test_the_median_leaves_out_the_first_steps_the_warm_up_the_window_and_the_step_that_saves_it(style):
    # Steps 10 to 16, and then also 22 to 37.
    assert run_ranks(timed_job, 1, style, 17, 2) == [[(7, 13_000), (23, 26_000)]]


def test_timing_passes_to_an_optimizer_that_takes_over():
    # Steps 12 and 13 pass for one, so the first window has 10, 11, 25, 14, 15 and 16.
    assert run_ranks(timed_job, 1, "replaced", 17, 2)[0][0] == (6, 14_500)


def test_too_few_steps_give_no_time():
    assert run_ranks(timed_job, 1, "one", 14, 1)[0][0] == (4, None)


def test_a_warm_up_that_began_before_the_recorder_is_left_out():
    assert run_ranks(timed_job, 1, "one", 0, 20, False) == [[(0, None), (0, None)]]


@pytest.mark.parametrize("step", ["optimizer.step()", "pass"])
def test_the_launchers_default_window_comes_after_enough_timed_steps(tmp_path, step):
    script = SETUP + (ADAM if "optimizer" in step else "") + "import time\ntime.perf_counter_ns = lambda: now\n"
    script += f"now = 0\nfor n in range(26): backward(ddp); now += n * 1_000_000; {step}"
    _, _, (trace,) = launch(tmp_path, script)
    # Steps 10 to 18.
    assert (record_in(trace).unprofiled_steps, record_in(trace).unprofiled_step_us) == (9, 14_000)


def share_a_core(busy_s):
    """With one other process that never rests, a busy thread gets half of the core at most."""
    ddp = DistributedDataParallel(Net())
    record(ddp)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as other:
        try:
            with window() as trace:
                until_s = time.monotonic() + busy_s
                while time.monotonic() < until_s:
                    pass
                time.sleep(0.5 - busy_s)
        finally:
            other.kill()
    return trace["record"].cpu_wait_pct


def test_the_record_says_how_long_the_rank_waited_for_a_core():
    (busy,), (resting,) = (run_ranks(share_a_core, 1, busy_s) for busy_s in (0.5, 0))

    assert busy > 35 > resting
