"""How a whole script with a mishap is declared, and the parts that such scripts share.

A habit is only a training step. A mishap lies in how a job starts or ends, so its script runs under torchrun and joins
its own group. The script is a function of the finding, which is None in the first run.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.schema.findings import Finding

STEPS, SIDE = 10, 64
#: The step in which a rank goes wrong.
FATAL_STEP = 6


class Start(NamedTuple):
    """How a run is started and read."""

    ranks: int = 2
    #: The flags of ``ddp-buckets run``, or None to start the job without it.
    flags: tuple[str, ...] | None = ("--skip", "99")
    variables: tuple[tuple[str, str], ...] = ()
    #: Lines that come before the script imports torch. With None it runs in a warm Python, which has done so already.
    opening: str | None = None
    #: What another job holds on GPU 0.
    neighbour_mib: int = 0
    #: The cap that the reader is given.
    bucket_cap_mb: float | None = None


class Mishap(NamedTuple):
    script: Callable
    module: str
    id: str
    #: Words of the finding that name the cause, and words of its fix.
    cause: str
    words: str
    #: The first run's start, and the second's.
    starts: tuple[Start, Start]
    #: None for gloo, if the advice rests on values, which the paper GPU does not compute.
    gpus: dict | None
    #: For advice that only helps to find the cause, what the second run's log must show, and the first's must not.
    reveals: str | None


MISHAPS = {}


def mishap(id, cause, words, variants=((),), start=None, advised=None, on_gloo=False, reveals=None, **gpus):
    """``start`` has fields of ``Start``, and ``advised`` those that the advice changes."""
    first = Start(**start or {})
    starts, gpus = (first, first._replace(**advised or {})), None if on_gloo else gpus

    def declare(script):
        for own in variants:
            name = "-".join((script.__name__, *own))
            MISHAPS[name] = Mishap(
                lambda found, own=own: script(found, *own), script.__module__, id, cause, words, starts, gpus, reveals
            )

    return declare


def run_rank(name):
    MISHAPS[name].script(msgspec.json.decode(Path("found.json").read_bytes(), type=Finding | None))
    dist.destroy_process_group()


def local_rank():
    return int(os.environ["LOCAL_RANK"])


def own_device():
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def join(sets_device=True):
    if sets_device and torch.cuda.is_available():
        torch.cuda.set_device(local_rank())
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


def network(layers=2, side=SIDE, device=None):
    return nn.Sequential(*(nn.Linear(side, side, device=device or own_device()) for _ in range(layers)))


def ones(*shape):
    return torch.ones(shape, device=own_device())


def impatient(model, timeout_s=3):
    """Shorten the timeout only once all ranks have started, which can take longer."""
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout_s))
    return model


def train(model=None, batches=None, then=None):
    """``then`` gets each step's number, and ends the training by returning True."""
    model = DistributedDataParallel(network()) if model is None else model
    optimizer = torch.optim.SGD(model.parameters())
    for step, batch in enumerate([ones(8, SIDE)] * STEPS if batches is None else batches):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if then and then(step) is True:
            break


def strikes(step, rank=1):
    return step == FATAL_STEP and dist.get_rank() == rank
