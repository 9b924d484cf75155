"""Runs a job with a bad habit, runs it again with the advice that it drew, and judges the outcome."""

import os
import re
import time
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from msgspec.structs import replace

from ddp_buckets_plugin.advice.evidence import lacks
from ddp_buckets_plugin.advice.findings.registry import RULES, SPECIAL_CASES
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support import (  # noqa: F401  They declare their habits.
    chore_habits,
    gpu_habits,
    history_habits,
    memory_habits,
    network_habits,
    split_habits,
    sync_habits,
)
from tests.support.ddp_jobs import trace_steps
from tests.support.gloo import run_ranks
from tests.support.habits import HABITS, Outcome
from tests.support.launching import launch_here
from tests.support.planning import balance_of

#: DDP waits for the GPU in each of its first ten steps.
WARM_STEPS, STEPS = 11, 6


def _train(name, found, folder):
    """Return torch's own figure, from steps that no profiler slows."""
    own = HABITS[name]
    if own.gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    step, count = own.make(found), (own.launched // 2 or STEPS) if own.gpus else 0
    for _ in range(own.launched - count if own.launched else WARM_STEPS):
        step()
    figures = _measure(step, count) if own.gpus else {}
    figure = figures[own.figure] if own.figure in figures else getattr(step, own.figure)()
    if not own.launched:
        trace_steps(step, folder, skip=3, active=STEPS, memory=True, with_stack=own.with_stack)
    return figure


def _measure(step, count):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    calls, began_s = dist.group.WORLD._get_sequence_number_for_group(), time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    step_ms = 1000 * (time.perf_counter() - began_s) / count
    return {
        "step_ms": step_ms,
        "sample_us": 1000 * step_ms / getattr(step, "samples", 1),
        "calls": (dist.group.WORLD._get_sequence_number_for_group() - calls) / count,
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
        "host_mib": psutil.Process().memory_info().rss / 2**20,
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],
        "contexts": sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))),
    }


def _run(name, found, folder):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    if not HABITS[name].launched:
        return _train(name, found, folder)
    figures = []
    with mock.patch("runpy.run_path", side_effect=lambda *_, **__: figures.append(_train(name, found, folder))):
        ending, messages = launch_here(folder.parent, ["--logdir", folder.name, "--steps", "3", "train.py"])
    assert ending is None, (ending, messages)
    return figures[0]


def follow_the_advice(name, folder):
    own = HABITS[name]

    def run(found, folder):
        variables = dict(re.findall(r"^Set `(\w+)=(\S+)`", found.fix if found else ""))
        with mock.patch.dict(os.environ, variables):
            backend = "nccl" if own.gpus else "gloo"
            figures = run_ranks(_run, own.ranks, name, found, folder, gpus=own.gpus, hosts=own.hosts, backend=backend)
        return load_run(str(folder), LoadOptions(use_cache=False, jobs=1)), max(figures)

    def finding_in(run, *ids):
        return next((one for one in run.report.findings if one.id in ids and own.words in one.fix), None)

    first, before = run(None, folder / "before")
    if not (found := finding_in(first, own.id)):
        return Outcome(None)
    second, after = run(
        replace(found, code=balance_of(first).code) if own.id == "uneven-load" else found, folder / "after"
    )
    report = second.report
    doubt = lacks(report, RULES[own.id].needs) if report.strategy == first.report.strategy else None
    never_trains = first.report.sync.reason == report.sync.reason == "no_step"
    doubt = doubt or (None if report.sync.status == "synced" or never_trains else report.sync.summary)
    return Outcome(found, finding_in(second, own.id, *SPECIAL_CASES.get(own.id, ())), doubt, before, after)
