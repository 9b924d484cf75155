"""Launched scripts in ranks that have torch loaded already, and the traces that they leave."""

import argparse
import contextlib
import gzip
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from ddp_buckets_plugin.cli import run
from ddp_buckets_plugin.recorder.hook import arm
from ddp_buckets_plugin.recorder.launch.options import job_environment
from ddp_buckets_plugin.recorder.launch.outcome import Results
from ddp_buckets_plugin.records.codec import decode_record
from tests.support.gloo import run_ranks

FORWARD = "DistributedDataParallel.forward"
SETUP = """\
import torch
from torch.nn.parallel import DistributedDataParallel
from tests.support.ddp_jobs import *
ddp = DistributedDataParallel(Net(), bucket_cap_mb=CAP_MB)
"""
ADAM = "optimizer = torch.optim.Adam(ddp.parameters())\n"
LOOP = SETUP + ADAM + "for _ in range({}): train_step(ddp, optimizer)\n"
#: As ``LOOP``, on GPU 1. It never calls `set_device`.
GPU_LOOP = """\
import torch
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, device="cuda:1"), device_ids=[1])
optimizer, inputs = torch.optim.SGD(ddp.parameters(), momentum=0.9), torch.ones(8, 64, device="cuda:1")
def train(steps):
    for _ in range(steps):
        ddp(inputs).sum().backward()
        optimizer.step()
train({})
"""


def launch_here(folder, words):
    """Be both the launcher and its rank, for ``words``: flags, a script and its arguments.

    Return how the script ended, and what went to stderr. It changes the process for good.
    """
    from ddp_buckets_plugin.recorder import following

    os.chdir(folder)
    run.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(words)
    options, scratch, ending = run.launch_options(args), Path(tempfile.mkdtemp()), None
    results = Results(Path(options.logdir), scratch)
    os.environ.update(job_environment(options, scratch))
    with captured_stderr() as messages:
        # Only the follower's own, so that the process lives on to report.
        at_exits = []
        following.atexit = SimpleNamespace(register=at_exits.append)
        arm()
        sys.argv[:] = args.command
        try:
            _still_alive = runpy.run_path(args.command[0], run_name="__main__")
        except BaseException as error:
            ending = repr(error)
        for at_exit in at_exits:
            at_exit()
        run._say(run._summary(results.collect(int(ending is not None)), options.logdir))
    return ending, messages[0]


@contextlib.contextmanager
def captured_stderr():
    captured, original = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield captured
        finally:
            os.dup2(original, 2)
            file.seek(0)
            captured.append(file.read())


def launch(folder, script, *options, **ranks_options):
    """Return how the script ended, what went to stderr, and the traces."""
    (folder / "train.py").write_text(script)
    words = ["--logdir", "logs", *options, "train.py"]
    ((ending, messages),) = run_ranks(launch_here, 1, folder, words, **ranks_options)
    return ending, messages, traces_in(folder / "logs")


def launch_on_gpu(folder, script, *options, **gpus):
    return launch(folder, script, *options, gpus=gpus, backend="nccl")


def traces_in(folder):
    return [json.loads(gzip.decompress(path.read_bytes())) for path in sorted(folder.glob("*.gz"))]


def events_by_step(trace, prefix):
    """For each step's number, the names that start with ``prefix`` among the events that lie wholly inside it."""
    events = sorted((event for event in trace["traceEvents"] if event["ph"] == "X"), key=lambda event: event["ts"])
    return {
        int(step["name"].partition("#")[2]): [
            event["name"]
            for event in events
            if event["name"].startswith(prefix) and step["ts"] <= event["ts"] <= step["ts"] + step["dur"] - event["dur"]
        ]
        for step in events
        if step["name"].startswith("ProfilerStep#") and step["cat"] == "user_annotation"
    }


def record_in(trace):
    return decode_record(trace["ddp_buckets"])
