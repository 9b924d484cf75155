"""The batch of real jobs whose first layer does not show it plainly, and inputs that look like parameters."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ddp_buckets_plugin import load
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import profile_steps, tensor_bytes
from tests.support.gloo import run_ranks

BATCH, LENGTH, WIDTH = 6, 20, 16


class Text(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding, self.body = nn.Embedding(50, WIDTH), body

    def forward(self, ids):
        result = self.body(self.embedding(ids))
        return result[0] if isinstance(result, tuple) else result


class Adapted(nn.Module):
    """More than 30 trained tensors, for which the profiler drops the shapes of a fused optimizer's lists."""

    def __init__(self, reentrant):
        super().__init__()
        self.embedding, self.reentrant = nn.Embedding(50, WIDTH).requires_grad_(False), reentrant
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(16))

    def forward(self, ids):
        x = self.embedding(ids).requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def tokens(*lengths, length_first=False):
    shapes = ((length, BATCH) if length_first else (BATCH, length) for length in itertools.cycle(lengths))
    return (torch.randint(50, shape) for shape in shapes)


def attention(**options):
    return Text(nn.TransformerEncoderLayer(WIDTH, 2, 32, **options))


def compiled(module):
    return torch.compile(module, backend="aot_eager")


JOBS = {
    "attention, batch first": lambda: (attention(batch_first=True), tokens(LENGTH)),
    "attention, length first": lambda: (attention(), tokens(LENGTH, length_first=True)),
    "lstm, batch first": lambda: (Text(nn.LSTM(WIDTH, WIDTH, batch_first=True)), tokens(LENGTH)),
    "lstm, length first": lambda: (Text(nn.LSTM(WIDTH, WIDTH)), tokens(LENGTH, length_first=True)),
    "compiled tokens": lambda: (compiled(Text(nn.Linear(WIDTH, 8))), tokens(LENGTH)),
    "compiled vectors": lambda: (compiled(nn.Linear(WIDTH, 8)), itertools.repeat(torch.ones(BATCH, LENGTH, WIDTH))),
    "adapters": lambda: (Adapted(False), tokens(LENGTH)),
    "adapters, any length": lambda: (Adapted(False), tokens(LENGTH, 31, 12, 17)),
    "adapters, reentrant, any length": lambda: (Adapted(True), tokens(LENGTH, 31, 12, 17)),
    # The recorder stays with the process, so this comes last.
    "attention, length first, recorded": lambda: (attention(), tokens(LENGTH, length_first=True)),
}


def train(name, folder):
    module, batches = JOBS[name]()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    model, optimizer = DistributedDataParallel(module), torch.optim.AdamW(trained, fused=True)
    if "recorded" in name:
        record(model, optimizer)

    def step():
        model(next(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile_steps(step, folder / name, active=4)
    return tensor_bytes(trained)


def train_all(folder):
    return {name: train(name, folder) for name in JOBS}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    trained_bytes = run_ranks(train_all, 2, folder)[0]
    return {run.name: (run, trained_bytes[run.name]) for run in load(folder, cache=False).runs}


@pytest.mark.parametrize("name", JOBS)
def test_samples_and_parameters_are_the_jobs_own_and_it_is_in_sync(jobs, name):
    run, trained_bytes = jobs[name]

    assert (run.summary.samples_per_step, run.ranks[0].batch_size) == (2 * BATCH, BATCH)
    assert (run.sync.status, run.ranks[0].memory.parameter_bytes) == ("synced", trained_bytes)
