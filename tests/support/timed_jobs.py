"""Real gloo jobs with planted times, which ``scripts/record_timed_jobs.py`` records. Sleeping stands in for work."""

import contextlib
import gc
import itertools
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from tests.support.ddp_jobs import trace_steps
from tests.support.faulty_jobs import WIDTH, Paced, Work
from tests.support.gloo_jobs import train_with_delay
from tests.support.timed_runs import DELAY_S, SLOW_RANKS

#: For each token. A usual step has 64 on each rank.
TOKEN_S = 0.002


def reduce_in_pairs(folder):
    """On four ranks: an all-reduce of the world, then one of the same size in each pair, with rank 3 late."""
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]

    def step():
        dist.all_reduce(torch.ones(1000))
        if dist.get_rank() == 3:
            time.sleep(DELAY_S)
        dist.all_reduce(torch.ones(1000), group=pairs[dist.get_rank() // 2])

    trace_steps(step, folder, skip=1, active=4)


def send_to_early_receiver(folder):
    """Rank 0 sends 1 MiB to the last rank, which has been waiting for it."""
    message, receiver = torch.ones(2**18), dist.get_world_size() - 1

    def step():
        if dist.get_rank() == 0:
            time.sleep(DELAY_S)
            dist.send(message, receiver)
        elif dist.get_rank() == receiver:
            dist.recv(message, 0)

    trace_steps(step, folder, skip=1, active=4)


def shard(module):
    from torch.distributed import device_mesh, fsdp

    return fsdp.fully_shard(module, mesh=device_mesh.init_device_mesh("cpu", (2,)))


def with_second_rank_half_as_fast(folder, wrap):
    """Each rank has 24 samples. BatchNorm makes the forward pass wait."""
    sample_s = 0.008 * (1 + dist.get_rank())
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    module.register_forward_hook(lambda _, __, output: Work.apply(output, sample_s * len(output)))
    model = wrap(module)
    trace_steps(lambda: model(torch.randn(24, 8)).sum().backward(), folder, skip=2, active=5)


def on_tokens(folder, batch=8, length=8, passes=1, slowdown=1, width=None, stall_s=0, evaluations=0, no_sync=False):
    """The stall and the evaluations come once in the window."""
    net = Paced(8 * TOKEN_S * batch * slowdown)
    if width:
        net.last = nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, width))
    model = DistributedDataParallel(net, gradient_as_bucket_view=no_sync)
    optimizer, numbers = torch.optim.SGD(net.parameters(), lr=0), itertools.count()

    def step():
        for index in range(passes):
            with model.no_sync() if no_sync and index < passes - 1 else contextlib.nullcontext():
                model(torch.ones(batch, length, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if next(numbers) == 5:
            time.sleep(stall_s)
            with torch.no_grad():
                for _ in range(round(evaluations / slowdown)):
                    net(torch.ones(batch, 3 * length, WIDTH))

    trace_steps(step, folder, skip=3, active=5)


def with_input_time(folder, input_s=(0.15, 0.15), batch_size=16):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        time.sleep(input_s[dist.get_rank()])
        model(torch.ones(batch_size, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    trace_steps(step, folder, skip=2, active=5, memory=True)


class Samples(Dataset):
    """Two ranks that take turns never both have a long sample."""

    def __init__(self, load_s=0.0, long=8):
        self.load_s, self.lengths = load_s, [long if index % 4 in (1, 2) else 8 for index in range(40)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        time.sleep(self.load_s)
        return torch.ones(self.lengths[index], WIDTH)


def on_samples(folder, chore=lambda step: None, active=4, **samples):
    model = DistributedDataParallel(Paced(0.06))
    batches = enumerate(DataLoader(Samples(**samples), sampler=range(dist.get_rank(), 40, 2)))

    def step():
        number, batch = next(batches)
        model(batch).sum().backward()
        chore(number)

    trace_steps(step, folder, skip=2, active=active)


def collecting_in_turn(folder):
    def make_garbage(step):
        if step % 2 == dist.get_rank():
            _ = [[] for _ in range(30_000)]

    gc.collect()
    gc.set_threshold(20_000)
    gc.callbacks.append(lambda phase, _: time.sleep(0.15 if phase == "start" else 0))
    on_samples(folder, make_garbage)


def save_on_rank_0(step):
    if step % 3 == 0 and dist.get_rank() == 0:
        time.sleep(0.3)


def delayed(phase):
    has_batch_norm = phase in ("input", "forward")
    return partial(
        train_with_delay, slow_rank=SLOW_RANKS[phase], phase=phase, delay_s=DELAY_S, batch_norm=has_batch_norm
    )


#: By the fixture's folder: the number of ranks, and a function of the folder for the traces.
JOBS = {
    **{f"delays/{phase}": (4, delayed(phase)) for phase in SLOW_RANKS},
    "delays/healthy": (4, partial(train_with_delay, slow_rank=None, phase=None, delay_s=0)),
    "delays/pairs": (4, reduce_in_pairs),
    "delays/send": (4, send_to_early_receiver),
    "balance/slow": (2, partial(with_second_rank_half_as_fast, wrap=DistributedDataParallel)),
    "balance/sharded": (2, partial(with_second_rank_half_as_fast, wrap=shard)),
    "balance/late": (2, partial(train_with_delay, slow_rank=0, phase="input", delay_s=0.3, batch_norm=True)),
    "throughput/base": (2, on_tokens),
    "throughput/checkpoint": (2, partial(on_tokens, stall_s=0.3)),
    "throughput/slow-checkpoint": (2, partial(on_tokens, stall_s=1.2)),
    "throughput/evaluation": (2, partial(on_tokens, evaluations=12)),
    "throughput/evaluation-slower": (2, partial(on_tokens, evaluations=12, slowdown=1.4)),
    "throughput/longer": (2, partial(on_tokens, batch=4, length=16)),
    "throughput/accumulating": (2, partial(on_tokens, batch=4, passes=2)),
    "throughput/sending-all": (2, partial(on_tokens, batch=2, passes=4, width=1400)),
    "throughput/sending-once": (2, partial(on_tokens, batch=2, passes=4, width=1400, no_sync=True)),
    "gates/base": (2, with_input_time),
    "gates/rerun": (2, with_input_time),
    "gates/slow-input": (2, partial(with_input_time, input_s=(0.15, 1.0))),
    "gates/large-batch": (2, partial(with_input_time, batch_size=1024)),
    "advice/slow-loader": (2, partial(on_samples, load_s=0.12)),
    "advice/lengths": (2, partial(on_samples, long=48)),
    "advice/garbage": (2, collecting_in_turn),
    "advice/checkpoint": (2, partial(on_samples, chore=save_on_rank_0, active=6)),
}
