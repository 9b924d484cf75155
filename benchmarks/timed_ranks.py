"""Gloo ranks on this machine, for benchmarks that time and trace real training steps."""

import os
import random
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler

RANKS = 2
#: The second step rebuilds the buckets.
WARMUP_STEPS = 2

Step = Callable[[], None]


def run_on_ranks(job: Callable[[], None], ranks: int = RANKS) -> None:
    """Fork the ranks. torchrun would put each in a new session, where Linux ignores the caller's ``nice``."""
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (job, folder, ranks), ranks, start_method="fork")  # type: ignore[no-untyped-call]


def _rank(rank: int, job: Callable[[], None], folder: str, ranks: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::ranks] if ranks <= len(cores) else cores)
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    job()
    dist.destroy_process_group()


def warm_up(step: Step) -> Step:
    for _ in range(WARMUP_STEPS):
        step()
    return step


def time_rounds(steps: Mapping[str, Step], rounds: int) -> dict[str, list[float]]:
    """Time every step once per round, in ms and in a new order, so that the machine's drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        for name in random.Random(number).sample(list(steps), len(steps)):
            times[name].append(_time_ms(steps[name]))
    return times


def _time_ms(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return (time.perf_counter() - start) * 1e3


def trace(step: Step, folder: Path, step_count: int, memory: bool = False) -> None:
    with profile(
        activities=[ProfilerActivity.CPU],
        record_shapes=True,
        profile_memory=memory,
        schedule=schedule(wait=0, warmup=1, active=step_count, repeat=1),
        on_trace_ready=tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}", use_gzip=True),
    ) as profiler:
        for _ in range(step_count + 1):
            step()
            profiler.step()
