"""A real DDP job with faults that cost time, each of which can be mended as our advice says.

Its passes wait out their time inside an operator, as a host waits for its GPU, so a busy machine hardly moves them.
"""

import itertools
import random
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

WIDTH, BATCH = 64, 4
#: Every fault repeats within this many steps.
PERIOD = 4
#: By the id of the finding, with the range from which each one's size is drawn.
FAULTS = {
    "input-bound": (0.03, 0.15),
    "straggler": (0.04, 0.15),
    "periodic-stall": (0.2, 0.7),
    "shifting-straggler": (2.5, 4),
    "buffer-broadcast": (48, 160),
    "small-collectives": (100, 400),
}


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, values, time_s):
        context.time_s = time_s
        time.sleep(time_s / 3)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * context.time_s / 3)
        return gradient, None


class Paced(nn.Module):
    def __init__(self, step_s):
        super().__init__()
        self.first, self.last, self.step_s = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), step_s

    def forward(self, values):
        return self.last(Work.apply(self.first(values), self.step_s * values.shape[1] / 8))


class Batches(Dataset):
    def __init__(self, load_s, length_of):
        self.load_s, self.length_of = load_s, length_of

    def __len__(self):
        return 1 << 20

    def __getitem__(self, step):
        time.sleep(self.load_s)
        return torch.ones(BATCH, self.length_of(step), WIDTH)


def draw_faults(seed):
    """Return the time of the passes, and two faults with their sizes."""
    rng = random.Random(seed)
    return rng.uniform(0.06, 0.15), {id: rng.uniform(*FAULTS[id]) for id in rng.sample(list(FAULTS), 2)}


class FaultyJob:
    def __init__(self, step_s, faults, mended=None, workers=8):
        self.faults, self.mended, self.rank, self.steps = faults, mended, dist.get_rank(), itertools.count()
        net = Paced(step_s)
        if megabytes := faults.get("buffer-broadcast"):
            net.register_buffer("table", torch.ones(int(megabytes) << 18))
        self.model = DistributedDataParallel(net, broadcast_buffers=mended != "buffer-broadcast")
        self.optimizer = torch.optim.SGD(net.parameters(), lr=0)
        dataset = Batches(faults.get("input-bound", 0), self._length_of)
        self.batches = iter(DataLoader(dataset, batch_size=None, num_workers=workers * (mended == "input-bound")))

    def _length_of(self, step):
        # Mended, the long samples come to all ranks in the same step.
        turn = 0 if self.mended == "shifting-straggler" else self.rank
        return round(8 * self.faults.get("shifting-straggler", 1)) if step % dist.get_world_size() == turn else 8

    def step(self):
        number, faults = next(self.steps), self.faults
        self.model(next(self.batches)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        values = [torch.ones(()) for _ in range(int(faults.get("small-collectives", 0)))]
        for value in [torch.stack(values)] if self.mended == "small-collectives" else values:
            dist.all_reduce(value)
        if self.rank == 1 and self.mended != "straggler":
            time.sleep(faults.get("straggler", 0))
        if self.rank == 0 and number % PERIOD == 1 and (save_s := faults.get("periodic-stall")):
            saving = threading.Thread(target=time.sleep, args=(save_s,))
            saving.start() if self.mended == "periodic-stall" else saving.run()
