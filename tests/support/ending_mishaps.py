"""Scripts that hang or crash."""

import ctypes
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler

from tests.support.habits import argument, pasted, quoted
from tests.support.mishaps import (
    FATAL_STEP,
    SIDE,
    STEPS,
    impatient,
    join,
    local_rank,
    mishap,
    network,
    ones,
    strikes,
    train,
)

# Choosing a GPU.


@mishap("crash", "the same GPU", "`torch.cuda.set_device(local_rank)`")
def puts_all_ranks_on_gpu_0(found):
    if found:
        pasted(quoted(found, "set_device"), torch=torch, local_rank=local_rank())
    join(sets_device=False)
    train(DistributedDataParallel(network(device="cuda")), [torch.ones(8, SIDE, device="cuda")] * STEPS)


@mishap("crash", "the same GPU", "no more ranks on a host", start={"ranks": 3}, advised={"ranks": 2})
def deals_two_gpus_to_three_ranks(_):
    os.environ["LOCAL_RANK"] = str(local_rank() % torch.cuda.device_count())
    join()
    train()


@mishap("crash", "invalid device ordinal", "no more ranks on a host", start={"ranks": 3}, advised={"ranks": 2})
def has_more_ranks_than_gpus(_):
    join()
    train()


# DDP's own errors.


@mishap("crash", "got no gradient", "`requires_grad_(False)`")
def never_uses_a_layer(found):
    join()
    net = network()
    net[0].spare = network(1)
    if found:
        pasted(f"spare.{quoted(found, 'requires_grad_')}", spare=net[0].spare)
    train(DistributedDataParallel(net))


@mishap("crash", "got no gradient", "`find_unused_parameters=True`")
def skips_a_layer_at_times(found):
    class Skipping(nn.Sequential):
        depth = 2

        def forward(self, values):
            return self[0](values) if self.depth == 1 else super().forward(values)

    join()
    net = Skipping(*network())
    model = DistributedDataParallel(net, **argument(found, "find_unused"))
    train(model, then=lambda step: setattr(net, "depth", 1 if step == FATAL_STEP else 2))


@mishap("crash", "ready twice", "`use_reentrant=False`")
def checkpoints_a_layer_twice(found):
    class Twice(nn.Sequential):
        def forward(self, values):
            values, options = self[0](values), argument(found, "use_reentrant") or {"use_reentrant": True}
            return checkpoint(self[1], checkpoint(self[1], values, **options), **options)

    join()
    train(DistributedDataParallel(Twice(*network())))


@mishap("crash", "ready twice", "no parameter outside the wrapper's `forward`")
def calls_its_head_outside_the_wrapper(found):
    class Headless(nn.Sequential):
        def forward(self, values):
            return super().forward(values) if found else self[0](values)

    join()
    net = Headless(*network())
    model = DistributedDataParallel(net, find_unused_parameters=True)
    train(model if found else nn.Sequential(model, net[1]))


@mishap("crash", "different models", "sizes that no rank's data sets")
def sizes_its_model_by_its_data(found):
    join()
    labels = [3, 4]
    net = network()
    net.extend(network(max(labels) if found else labels[dist.get_rank()]))
    train(DistributedDataParallel(net))


# A rank that leaves.


@mishap("crash", "raised `KeyError`", "Fix that error")
def lacks_a_label(found):
    join()
    labels = {False: 0, True: 1} if found else {False: 0}
    train(then=lambda step: labels[strikes(step)])


@mishap(
    "crash",
    "killed by SIGSEGV",
    "`PYTHONFAULTHANDLER=1`",
    start={"ranks": 1, "opening": ""},
    reveals="in read_from_nowhere",
)
def crashes_in_native_code(_):
    """Python reads that variable only as it starts, so the script needs a cold one."""

    def read_from_nowhere():
        ctypes.string_at(0)

    join()
    train(then=lambda step: strikes(step, 0) and read_from_nowhere())


def on_any_rank(decision):
    dist.all_reduce(votes := torch.full([1], float(decision), device="cuda"))
    return bool(votes.item())


@mishap("crash", "exited with status 3", "all-reduce the decision to stop")
def stops_early_alone(found):
    join()
    train(then=lambda step: on_any_rank(strikes(step)) if found else strikes(step) and sys.exit(3))


@mishap("hang", "not all ranks joined", "every rank started", start={"ranks": 1}, advised={"ranks": 2}, on_gloo=True)
def starts_too_few_ranks(found):
    dist.init_process_group("gloo", world_size=2, timeout=timedelta(seconds=60 if found else 2))
    train()


# Ranks that wait.


@mishap("hang", "stuck", "a longer `timeout`")
def evaluates_for_longer_than_the_timeout(found):
    join()
    model = impatient(DistributedDataParallel(network()), 60 if found else 2)
    train(model, then=lambda step: strikes(step) and time.sleep(9))
    dist.barrier()


def train_on_a_share(found, way, count):
    """Dealt out in turn, the samples do not come out even."""
    model, samples = impatient(DistributedDataParallel(network())), range(count)
    is_sampled = found and way == "sampler"
    share = DistributedSampler(samples) if is_sampled else samples[dist.get_rank() :: dist.get_world_size()]
    opening = quoted(found, "join") if found and way == "join" else "if True:"
    pasted(f"{opening} train(model, batches)", train=train, model=model, batches=[ones(8, SIDE) for _ in share])
    dist.barrier()


UNEVEN = {"variants": [("sampler",), ("join",)], "start": {"ranks": 3}, "cards": 3}


@mishap("hang", "a batch fewer", "`DistributedSampler`", **UNEVEN)
def has_a_batch_fewer(found, way):
    join()
    train_on_a_share(found, way, 3 * STEPS - 1)


@mishap("hang", "a batch more", "`DistributedSampler`", **UNEVEN)
def has_a_batch_more(found, way):
    join()
    train_on_a_share(found, way, 3 * STEPS + 1)


LOOP = """\
for step in range({steps}):
    loss = model(batch).sum() * (float("nan") if strikes(step) else 1)
    {skipping}
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@mishap("hang", "skipped a backward pass", "all-reduce the decision first", on_gloo=True)
def skips_a_bad_loss_alone(found):
    join()
    model = impatient(DistributedDataParallel(network()))
    skipping = (found.code if found else "if not loss.isfinite(): continue").replace("\n", "\n    ")
    names = {"torch": torch, "model": model, "batch": ones(8, SIDE), "strikes": strikes}
    pasted(LOOP.format(steps=STEPS, skipping=skipping), optimizer=torch.optim.SGD(model.parameters()), **names)
    dist.barrier()


@mishap("hang", "alone called the DDP wrapper", "`model.module`", variants=[("module",), ("everywhere",)])
def evaluates_the_wrapper_on_rank_0(found, way):
    join()
    net = network()
    net.register_buffer("scale", ones(SIDE))
    model = impatient(DistributedDataParallel(net))
    evaluated = eval(quoted(found, "module"), {"model": model}) if found and way == "module" else model

    @torch.no_grad()
    def evaluate(step):
        if step == FATAL_STEP:
            if dist.get_rank() == 0 or (found and way == "everywhere"):
                evaluated(ones(8, SIDE)).sum().item()
            dist.barrier()

    train(model, then=evaluate)


@mishap("hang", "another call than the others", "Make the same calls", variants=[("branch",), ("shape",)])
def averages_a_metric_in_its_own_way(found, how):
    def log(step):
        if how == "shape":
            dist.all_reduce(ones(3 if strikes(step) and not found else 5))
        elif step == FATAL_STEP and (found or strikes(step)):
            dist.all_reduce(ones(3))

    join()
    train(impatient(DistributedDataParallel(network())), then=log)
    dist.barrier()
