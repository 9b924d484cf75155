"""A DDP script whose faults begin after the launcher's window, or show only across steps. It takes their names."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, BATCH, EPOCH_STEPS, EPOCHS = 16, 4, 8, 8
RATES_PART_AFTER = 40


class Net(nn.Module):
    def __init__(self, has_local_codes):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
        self.has_local_codes = has_local_codes
        self.register_buffer("codes", torch.zeros(WIDTH))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, values):
        self.codes += dist.get_rank() if self.has_local_codes else 1
        self.cache += dist.get_rank()
        return self.layers(values)


def train(faults):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(BATCH * EPOCH_STEPS * (1 if "same" in faults else 2), WIDTH))
    sampler = DistributedSampler(data, **({"num_replicas": 1, "rank": 0} if "same" in faults else {}))
    loader = DataLoader(data, BATCH, sampler=sampler)
    # As in many scripts, it shuffles by default and never learns of the epoch.
    validation = DataLoader(data, BATCH, sampler=DistributedSampler(data))
    model = DistributedDataParallel(Net("codes" in faults))
    optimizer = torch.optim.Adam(model.parameters())
    if "state" in faults and dist.get_rank() == 0:
        for weight in model.parameters():
            moments = {name: torch.ones_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.tensor(9.0), **moments}
    for epoch in range(EPOCHS):
        if "order" not in faults:
            sampler.set_epoch(epoch)
        for step, (values,) in enumerate(loader, epoch * EPOCH_STEPS):
            model(values).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step == RATES_PART_AFTER and ("rates" not in faults or dist.get_rank() == 1):
                optimizer.param_groups[0]["lr"] /= 10
        for _ in validation:
            pass
        while "gated" in faults and epoch == EPOCHS // 2 and not Path("go").exists():
            time.sleep(0.05)


if __name__ == "__main__":
    train(sys.argv[1:])
