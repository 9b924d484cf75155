"""How a job with a bad habit is declared, and the parts that such jobs share.

A habit is a function of the finding, which is None in the first run, and returns a training step. It takes what it
changes from the finding's code or words.
"""

import itertools
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ddp_buckets_plugin.schema.findings import Finding

WIDTH, BATCH, PAUSE_S = 2048, 4096, 0.06
#: Python's work in a step. It costs nothing while the GPU has work queued.
HOST_S = 0.015


class Habit(NamedTuple):
    make: Callable
    id: str
    #: Words of the fix, which tell the finding's kinds of advice apart.
    words: str
    #: What the advice must lower: a figure of `following_advice`, or else a function that the step has by this name.
    figure: str
    #: One is enough for a habit of the host's. Two would wait for each other's turn on a core.
    ranks: int
    hosts: int
    #: None for gloo, if the finding rests on values, which the paper GPU does not compute.
    gpus: dict | None
    #: For a finding of the history, how many steps it takes under the launcher.
    launched: int
    #: A library that the project does not depend on.
    library: str | None
    #: Whether the window has Python's stacks, without which it does not show garbage collection.
    with_stack: bool


class Outcome(NamedTuple):
    found: Finding | None
    #: The finding, or one that is reported in its place, if it is there after the change.
    left: Finding | None = None
    #: Why the second run cannot show that the finding is gone, or that it trains as before.
    doubt: str | None = None
    #: The figure that the advice aims at, if it has one.
    before: float | None = None
    after: float | None = None

    @property
    def fault(self):
        if not self.found:
            return "not advised"
        if self.left:
            return f"still advised: {self.left.title}"
        return self.doubt or (None if self.before is None or self.after < 0.95 * self.before else "no gain")


HABITS = {}


def habit(
    id,
    words,
    figure="step_ms",
    variants=((),),
    ranks=2,
    hosts=1,
    launched=0,
    on_gloo=False,
    library=None,
    with_stack=False,
    **gpus,
):
    gpus = None if on_gloo else {"cards": max(ranks // hosts, 2)} | gpus

    def declare(make):
        for own in variants:
            name = "-".join((make.__name__, *own))
            HABITS[name] = Habit(
                lambda found, own=own: make(found, *own),
                id,
                words,
                figure,
                ranks,
                hosts,
                gpus,
                launched,
                library,
                with_stack,
            )

    return declare


def quoted(found, word):
    return next(code for code in re.findall("`([^`]+)`", found.fix) if word in code)


def argument(found, word):
    """Return a quoted argument as keywords, or none in the first run."""
    return eval(f"dict({quoted(found, word)})", vars(fsdp) | {"torch": torch}) if found else {}


def pasted(code, **names):
    exec(code, names)
    return names


def mlp(layers=4, width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width, device="cuda") for _ in range(layers)))


def stepping(model=None, rows=BATCH, *, load=None, then=None, optimizer=None, width=WIDTH, passes=1):
    """``load`` gives each step's batch, and ``then`` gets its loss and its number."""
    model = DistributedDataParallel(mlp()) if model is None else model
    optimizer, steps = optimizer or torch.optim.SGD(model.parameters()), itertools.count()
    batch = torch.ones(rows, width, device="cuda")

    def step():
        for _ in range(passes - 1):
            with model.no_sync():
                model(batch).sum().backward()
        loss = model(load() if load else batch).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if then:
            then(loss, next(steps))

    step.samples = passes * rows
    return step


def work_briefly():
    until_s, number = time.perf_counter() + HOST_S, torch.ones(1, device="cuda")
    while time.perf_counter() < until_s:
        number.neg()
        time.sleep(HOST_S / 100)


def endless(loader, prepare=lambda batch: batch):
    batches = (prepare(batch) for _ in itertools.count() for batch in loader)
    return lambda: next(batches)


class Slow:
    """A dataset of numbers, each of which takes a time to load."""

    def __init__(self, seconds, length=1000):
        self.seconds, self.length = seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def loading(dataset, found, **options):
    names = {"workers_until_now": options.get("num_workers")}
    more = eval(f"dict({found.code.splitlines()[-1]})", names) if found else {}
    context = {"multiprocessing_context": "fork"} if (options | more).get("num_workers") else {}
    torch.multiprocessing.current_process()._config["daemon"] = False
    batch = torch.ones(BATCH, WIDTH, device="cuda")
    # Only a copy that waits for the GPU lets the loader's pauses reach it.
    return endless(DataLoader(dataset, **options | more | context), lambda index: (index.cuda(), batch)[1])


# The host.
