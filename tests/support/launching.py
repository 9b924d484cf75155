"""Scripts under ``-m ddp_buckets_plugin.run``, in ranks that have torch loaded, and the traces that they leave."""

import contextlib
import ctypes
import gzip
import io
import json
import os

from ddp_buckets_plugin.recorder.launcher import main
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


def launch_here(folder, words):
    os.chdir(folder)
    for library in folder.glob("libcuda.*"):
        ctypes.CDLL(str(library))
    messages, ending = io.StringIO(), None
    try:
        with contextlib.redirect_stderr(messages):
            main(words)
    except BaseException as error:
        ending = repr(error)
    return ending, messages.getvalue()


def launch(folder, script, *options):
    """Return how the script ended, what went to stderr, and the traces."""
    (folder / "train.py").write_text(script)
    ((ending, messages),) = run_ranks(launch_here, 1, folder, ["--logdir", "logs", *options, "train.py"])
    return ending, messages, traces_in(folder / "logs")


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
        if step["name"].startswith("ProfilerStep#")
    }


def record_in(trace):
    return decode_record(trace["ddp_buckets"])
