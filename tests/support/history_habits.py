"""Bad habits that only the launcher's history shows."""

import collections
import itertools
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.habits import BATCH, PAUSE_S, WIDTH, Slow, habit, loading, mlp, pasted, quoted, stepping

#: The launcher's windows are over by this step.
LATE = 40
SIDE = 16


# Time and memory.


@habit("slowing-down", "`torch.no_grad()`", launched=240)
def keeps_a_graph_in_a_running_mean(found):
    net, mean = mlp(), torch.zeros(BATCH, WIDTH, device="cuda")

    def shift(_, __, out):
        with eval(quoted(found, "no_grad")) if found else torch.enable_grad():
            mean.add_(net[0].bias, alpha=1e-6)
        return out + mean

    net.register_forward_hook(shift)
    return stepping(DistributedDataParallel(net))


@habit("slowing-down", "a list that is logged or summed again", launched=240, ranks=1)
def sums_all_losses_again(found):
    kept = []

    def log(loss, _):
        kept[:] = [sum(kept, loss.item())] if found else [*kept, loss.item()]
        time.sleep(len(kept) * PAUSE_S / 200)

    return stepping(then=log)


@habit("slowing-down", "a dataset or a cache that grows", launched=160, ranks=1)
def searches_a_growing_cache(found):
    class Cached(Slow):
        def __getitem__(self, index):
            time.sleep(self.seconds * (1 if found else index))
            return index

    return stepping(load=loading(Cached(PAUSE_S / 150), None))


def with_a_queue(found):
    """Return a function that adds to a queue on the GPU and goes through all of it. The advised queue is bounded."""
    queue = collections.deque(maxlen=1 if found else None)
    values = torch.ones(1 << 26, device="cuda")

    def work(*_):
        queue.append(values)
        for each in queue:
            each.neg_()

    return work


@habit("slowing-down", "a list in the model that grows", launched=160, ranks=1)
def keeps_a_queue_in_the_model(found):
    net = mlp()
    net.register_forward_hook(with_a_queue(found))
    return stepping(DistributedDataParallel(net))


@habit("slowing-down", "work on the gradients that grows", launched=160, ranks=1)
def keeps_a_queue_of_gradients(found):
    class Averaging(torch.optim.SGD):
        def step(self):
            work()
            return super().step()

    model, work = DistributedDataParallel(mlp()), with_a_queue(found)
    return stepping(model, optimizer=Averaging(model.parameters()))


@habit("slowing-down", "other traffic on the link", launched=160)
def loses_its_link_to_another_job(found):
    def share(_, step):
        if step == 2 * LATE and not found:
            os.environ["PAPER_GPU_LINK_GBYTES"] = "1"

    return stepping(then=share)


@habit("straggler", "larger or longer samples", launched=120)
def one_rank_begins_to_get_more_samples(found):
    steps, batch = itertools.count(), torch.ones(2 * BATCH, WIDTH, device="cuda")
    is_dealt_more = not found and dist.get_rank() == 1
    return stepping(load=lambda: batch if is_dealt_more and next(steps) > LATE else batch[: BATCH // 2])


@habit("host-memory-growth", "running sums", "host_mib", launched=160, ranks=1)
def keeps_its_predictions(found):
    kept = []

    def keep(*_):
        predictions = torch.ones(1 << 20)
        kept[:] = [sum(kept, float(predictions.sum()))] if found else [*kept, predictions]

    return stepping(then=keep)


@habit("memory-growth", "`tensor.item()`", "peak_mib", launched=160, ranks=1)
def begins_to_keep_its_outputs(found):
    model, kept, steps = DistributedDataParallel(mlp()), [], itertools.count()
    model.register_forward_hook(
        lambda _, __, out: kept.append(out.mean().item() if found or next(steps) < LATE else out.detach())
    )
    return stepping(model)


@habit("straggler", "data loading", launched=160)
def one_rank_begins_to_load_slowly(found):
    class Ageing(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index) if index > LATE else index

    return stepping(load=loading(Ageing(PAUSE_S * dist.get_rank()), None, num_workers=6 * bool(found)))


@habit("periodic-stall", "on fewer batches", launched=200)
def evaluates_outside_the_window(found):
    model, batch = DistributedDataParallel(mlp()), torch.ones(BATCH, WIDTH, device="cuda")

    @torch.no_grad()
    def evaluate(_, step):
        for _ in range((2 if found else 100) * (step % LATE == LATE - 1)):
            model(batch)

    return stepping(model, then=evaluate)


# What the job learns.


def counting_repeats(step, batches):
    """Give the step the share of all ranks' batches that had been drawn before."""

    def repeated_share():
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), batches, dist.new_group(backend="gloo"))
        drawn = list(itertools.chain(*everyones))
        return 1 - len(set(drawn)) / len(drawn)

    step.repeated_share = repeated_share
    return step


@habit("repeated-epoch", "`set_epoch`", "repeated_share", launched=64)
def never_sets_the_epoch(found):
    sampler, drawn, batch = DistributedSampler(range(64)), [], torch.ones(BATCH, WIDTH, device="cuda")

    def batches():
        loader = DataLoader(range(64), 4, sampler=sampler)
        for epoch in itertools.count():
            pasted(found.code if found else "", sampler=sampler, epoch=epoch)
            for numbers in loader:
                drawn.append(tuple(numbers.tolist()))
                yield batch

    return counting_repeats(stepping(load=batches().__next__), drawn)


def on_the_cpu(model, batches, clip=lambda: None):
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(next(batches)).square().sum().backward()
        clip()
        optimizer.step()
        optimizer.zero_grad()

    return step


def own_batches():
    torch.manual_seed(dist.get_rank())
    return (torch.randn(4, SIDE) for _ in itertools.count())


def spread(values):
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), values)
    return float((everyones[0] - everyones[1]).abs().max())


@habit("same-data", "`DistributedSampler`", "repeated_share", launched=64, on_gloo=True)
def has_no_sampler(found):
    torch.manual_seed(0)
    data, drawn = torch.randn(1024, SIDE), []
    loader = DataLoader(data, 4, sampler=DistributedSampler(data) if found else None)
    batches = (drawn.append(float(batch.sum())) or batch for batch in loader)
    return counting_repeats(on_the_cpu(DistributedDataParallel(nn.Linear(SIDE, SIDE)), batches), drawn)


@habit("unsynced-buffers", "all_reduce", "spread", variants=[("broadcast",), ("kept",)], launched=64, on_gloo=True)
def updates_a_codebook_alone(found, how):
    def update(net, given):
        change = given[0].mean(0)
        if found:
            eval(quoted(found, "all_reduce"))(change)
        net.codes += change

    net = nn.Linear(SIDE, SIDE)
    net.register_buffer("codes", torch.zeros(SIDE))
    net.register_forward_pre_hook(update)
    step = on_the_cpu(DistributedDataParallel(net, broadcast_buffers=how == "broadcast"), own_batches())
    step.spread = lambda: spread(net.codes)
    return step


@habit("local-clipping", "`clip_grad_norm_`", "spread", launched=64, on_gloo=True)
def clips_its_own_shard(found):
    model, norms = FullyShardedDataParallel(nn.Linear(SIDE, SIDE), device_id=torch.device("cpu")), []
    line = found.code.splitlines()[-1] if found else "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)"
    names = {"torch": torch, "model": model, "max_norm": 0.05}
    step = on_the_cpu(model, own_batches(), lambda: norms.append(eval(line, names)))
    step.spread = lambda: spread(norms[-1])
    return step
