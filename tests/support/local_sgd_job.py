"""A script whose ranks train alone, and average their weights every few steps. It takes ``make_step``'s arguments."""

import contextlib
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

from tests.support.ddp_jobs import Net, backward

STEPS = 40
LIBRARIES = ("periodic", "hierarchical", "accelerate")


def average(weights, how):
    if how == "flat":
        average_parameters(iter(weights), dist.group.WORLD)
    elif how == "never":
        dist.all_reduce(torch.ones(100))  # Only a metric.
    elif how == "evaluation":
        dist.all_reduce(torch.ones(100, 100))  # A confusion matrix, which is larger than any weight.
    else:
        # Streaming DiLoCo averages a few layers at a time.
        for weight in weights[:2] if how == "fragment" else weights:
            if how == "gossip":
                sent = dist.isend(weight.data.clone(), 1 - dist.get_rank())
                dist.recv(other := torch.empty_like(weight), 1 - dist.get_rank())
                sent.wait()
                weight.data += other
            elif how == "through_rank_0":
                dist.reduce(weight.data, 0)
                dist.broadcast(weight.data, 0)
            else:
                dist.all_reduce(weight.data)
            weight.data /= dist.get_world_size()


def library_step(how, model, optimizer, period):
    """Return what the script calls after the backward pass."""
    if how == "accelerate":
        from accelerate import Accelerator
        from accelerate.local_sgd import LocalSGD

        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        local_sgd = LocalSGD(Accelerator(cpu=True), model, period)
        return lambda: (optimizer.step(), local_sgd.step())
    from torch.distributed.algorithms.model_averaging import averagers, hierarchical_model_averager
    from torch.distributed.optim import PostLocalSGDOptimizer

    if how == "periodic":
        averager = averagers.PeriodicModelAverager(period, warmup_steps=period)
    else:
        averager = hierarchical_model_averager.HierarchicalModelAverager({period: 2}, warmup_steps=period)
    return PostLocalSGDOptimizer(optimizer, averager).step


def make_step(wrapping, how, period):
    """``how`` says in which way, or at which point of a step, the weights are averaged."""
    torch.manual_seed(0)
    model = DistributedDataParallel(Net()) if wrapping == "no_sync" else Net()
    weights, steps = list(model.parameters()), itertools.count(1)
    anchors = [nn.Parameter(weight.detach().clone()) for weight in weights]
    torch.manual_seed(1 + dist.get_rank())

    class Averaging(torch.optim.SGD):
        def step(self, is_due=False):
            super().step()
            if is_due and how == "in_step":
                average(weights, how)

    optimizer, outer = Averaging(weights, 0.1), how == "outer" and torch.optim.SGD(anchors, 0.7)
    by_library = how in LIBRARIES and library_step(how, model, optimizer, int(period))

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
        if by_library:
            by_library()
            return
        optimizer.step(is_due)
        if is_due and how == "outer":
            step_outer()
        elif is_due and how not in ("before_forward", "after_backward", "in_step"):
            average(weights, how)

    return step


if __name__ == "__main__":
    train_step = make_step(*sys.argv[1:])
    for _ in range(STEPS):
        train_step()
