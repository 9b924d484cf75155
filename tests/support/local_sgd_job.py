"""A script whose ranks train alone, and average their weights every few steps. It takes ``make_step``'s arguments."""

import contextlib
import itertools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

from tests.support.ddp_jobs import Net, backward

STEPS = 40


def average(weights, how):
    if how == "flat":
        average_parameters(iter(weights), dist.group.WORLD)
    elif how == "never":
        dist.all_reduce(torch.ones(100))  # Only a metric.
    else:
        for weight in weights:
            dist.all_reduce(weight.data)
            weight.data /= dist.get_world_size()


def make_step(wrapping, how, period):
    """``how`` is "each", "flat", "in_step", "after_backward", "before_forward", "outer" or "never"."""
    torch.manual_seed(0)
    model = DistributedDataParallel(Net()) if wrapping == "no_sync" else Net()
    weights, steps = list(model.parameters()), itertools.count(1)
    anchors = [nn.Parameter(weight.detach().clone()) for weight in weights]
    torch.manual_seed(1 + dist.get_rank())

    class Averaging(torch.optim.SGD):
        def step(self, is_due):
            super().step()
            if is_due and how == "in_step":
                average(weights, how)

    optimizer, outer = Averaging(weights, 0.1), torch.optim.SGD(anchors, 0.7)

    @torch.no_grad()
    def step_outer():
        """As DiLoCo does."""
        for anchor, weight in zip(anchors, weights, strict=True):
            anchor.grad = anchor - weight
            dist.all_reduce(anchor.grad)
        outer.step()
        torch._foreach_copy_(weights, anchors)

    def step():
        is_due = next(steps) % int(period) == 0
        if is_due and how == "before_forward":
            average(weights, how)
        optimizer.zero_grad()
        with model.no_sync() if wrapping == "no_sync" else contextlib.nullcontext():
            backward(model)
        if is_due and how == "after_backward":
            average(weights, how)
        optimizer.step(is_due)
        if is_due and how == "outer":
            step_outer()
        elif is_due and how in ("each", "flat", "never"):
            average(weights, how)

    return step


if __name__ == "__main__":
    train_step = make_step(*sys.argv[1:])
    for _ in range(STEPS):
        train_step()
