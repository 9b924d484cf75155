"""Bad habits that let the replicas drift apart. They run on gloo, where the ranks' weights can be compared."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record
from tests.support.habits import habit, pasted
from tests.support.history_habits import SIDE, own_batches, spread


def drifting(words, **options):
    return habit("unsynced-gradients", words, "spread", on_gloo=True, **options)


def network():
    """No two parameters have the same size."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(SIDE, 24), nn.Tanh(), nn.Linear(24, 8))


def training(model, net, optimizer=None, passes=(contextlib.nullcontext,), update=None):
    """Each pass runs in its own context. ``update`` gets the last loss, and stands in for the optimizer's step."""
    optimizer, batches = optimizer or torch.optim.SGD(net.parameters(), lr=0.01), own_batches()

    def step():
        for context in passes:
            with context():
                (loss := model(next(batches)).square().mean()).backward()
        update(optimizer, loss) if update else optimizer.step()
        optimizer.zero_grad()

    def whole(weight):
        return (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().flatten()

    step.spread = lambda: spread(torch.cat([whole(weight) for weight in net.parameters()]))
    return step


def averaging(weights):
    def update(optimizer, _):
        for weight in weights:
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()
        optimizer.step()

    return update


@drifting("Put every trained parameter into a wrapper")
def leaves_its_head_out_of_the_wrapper(found):
    net = network()
    model = DistributedDataParallel(net) if found else nn.Sequential(DistributedDataParallel(net[:2]), net[2])
    return training(model, net)


@drifting("After unfreezing or adding parameters", launched=32)
def unfreezes_under_the_launcher(found):
    net = network()
    net[2].requires_grad_(False)
    model = DistributedDataParallel(net)
    net.requires_grad_(True)
    return training(pasted(found.code, model=model)["model"] if found else model, net)


@drifting("Make the last micro-batch the synchronised one")
def sends_only_the_first_pass(found):
    model = DistributedDataParallel(net := network())
    passes = [contextlib.nullcontext, model.no_sync]
    return training(model, net, passes=passes[::-1] if found else passes)


@drifting("Keep the last pass of each step outside `no_sync()`")
def sends_no_pass(found):
    model = DistributedDataParallel(net := network())
    return training(model, net, passes=[model.no_sync, contextlib.nullcontext if found else model.no_sync])


@drifting("Add them to the loop", variants=[("loop",), ("ddp",)])
def forgets_a_gradient(found, way):
    net = network()
    if found and way == "ddp":
        return training(DistributedDataParallel(net), net)
    return training(net, net, update=averaging(list(net.parameters())[: None if found else -1]))


@drifting("Shard them with the rest", variants=[("shard",), ("average",)])
def leaves_its_head_out_of_the_units(found, way):
    net = network()
    head, mesh = list(net[2].parameters()), dist.init_device_mesh("cpu", (2,))
    fully_shard(net, mesh=mesh, ignored_params=None if found and way == "shard" else set(head))
    return training(net, net, update=averaging(head) if found and way == "average" else None)


@drifting("before wrapping the model", variants=[("load",), ("rate",), ("skip",)])
def treats_its_ranks_differently(found, how):
    net, rank = network(), dist.get_rank()

    def load():
        if how == "load" and rank == 0:
            nn.init.constant_(net[0].weight, 0.1)

    if found:
        load()
    model = DistributedDataParallel(net)
    if not found:
        load()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01 * (1 + rank * (how == "rate" and not found)))
    record(model, optimizer)
    skips = [rank == 1] if how == "skip" else []

    def update(optimizer, _):
        skip = torch.tensor(float(bool(skips and skips.pop())))
        if found:
            dist.all_reduce(skip)
        if not skip:
            optimizer.step()

    return training(model, net, optimizer, update=update)


@drifting("All-reduce the metric", launched=64)
def schedules_by_its_own_loss(found):
    optimizer = torch.optim.SGD((net := network()).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=10)

    def update(optimizer, loss):
        optimizer.step()
        metric = loss.detach()
        if found:
            dist.all_reduce(metric)
        scheduler.step(metric)

    return training(DistributedDataParallel(net), net, optimizer, update=update)


@drifting("Load the optimizer's state on every rank", launched=32)
def resumes_its_optimizer_on_rank_0(found):
    model = DistributedDataParallel(net := network())
    optimizer = torch.optim.Adam(net.parameters())
    state = optimizer.state_dict()
    for number, weight in enumerate(net.parameters()):
        moments = {name: torch.ones_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        state["state"][number] = {"step": torch.tensor(9.0), **moments}
    if found or dist.get_rank() == 0:
        optimizer.load_state_dict(state)
    return training(model, net, optimizer)
