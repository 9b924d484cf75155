"""Scripts that die for lack of memory, on a GPU or on the host."""

import io
import os
import resource
import signal

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.habits import argument, pasted, quoted
from tests.support.mishaps import SIDE, STEPS, join, local_rank, mishap, network, ones, train

MIB, CARD_MIB = 1 << 20, 4000
ALONE = {"ranks": 1}


def fatal(cause, words, **options):
    return mishap("out-of-memory", cause, words, mib=CARD_MIB, **options)


def block(mib, device="cuda"):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=device)


def train_with_a_peak(mib):
    model = DistributedDataParallel(network())
    dist.barrier()
    train(model, then=lambda _: block(mib))


# Other processes.

CROWDED = ALONE | {"neighbour_mib": 2400}


@fatal("other processes hold", "have them stopped", start=CROWDED, advised={"neighbour_mib": 0})
def has_a_neighbour(_):
    join()
    train_with_a_peak(2000)


@fatal("other processes hold", "a free GPU", start=CROWDED, advised={"variables": [("CUDA_VISIBLE_DEVICES", "1")]})
def takes_a_busy_gpu(_):
    join()
    train_with_a_peak(2000)


@fatal("the other ranks' contexts", "Remove the extra contexts", start={"ranks": 3}, cards=3)
def is_crowded_out_by_contexts(found):
    if found:
        pasted(quoted(found, "set_device"), torch=torch, local_rank=local_rank())
    torch.cuda.synchronize()
    join()
    train_with_a_peak(2800)


def load_checkpoint(found, mib):
    """A small tensor is saved from GPU 0 and loaded. A large block then goes wherever torch has put that."""
    saved = [None]
    if dist.get_rank() == 0:
        torch.save(torch.zeros(8, device="cuda"), file := io.BytesIO())
        saved = [file.getvalue()]
    dist.broadcast_object_list(saved)
    return block(mib, torch.load(io.BytesIO(saved[0]), **argument(found, "map_location=")).device)


@fatal("the other ranks' tensors", '`map_location="cpu"`')
def is_crowded_out_by_a_checkpoint(found):
    join()
    load_checkpoint(found, 2200 * dist.get_rank())
    train_with_a_peak(1200)


@fatal("the allocator held in pieces", "expandable_segments:True")
def has_a_checkpoint_in_its_cache_too(found):
    join()
    load_checkpoint(found, 1200)
    train_with_a_peak(2400)


@fatal("the GPU is another rank's", '`map_location="cpu"`')
def loads_onto_a_full_gpu(found):
    join()
    kept = [block(2000)]
    dist.barrier()
    kept.append(load_checkpoint(found, 1200 * dist.get_rank()))
    train()


# The rank's own tensors.


@fatal("in pieces", "expandable_segments:True", start=ALONE)
def leaves_holes_in_its_cache(_):
    join()
    model = DistributedDataParallel(network())
    block(3000)
    pieces = [block(300) for _ in range(10)]
    del pieces[::2]
    train(model, then=lambda _: block(1000))


@fatal("memory grows", "Stop the growth", start=ALONE | {"flags": ("--skip", "3", "--steps", "4")})
def keeps_its_outputs_until_it_dies(found):
    join()
    model, kept = DistributedDataParallel(network()), []
    model.register_forward_hook(lambda _, __, out: kept.append(out.mean().item() if found else out.detach()))
    train(model, [ones(100 * MIB // (4 * SIDE), SIDE)] * 40)


@fatal("leaves no room for a batch", "Try this first: FSDP2")
def has_too_large_a_state(found):
    join()
    model = nn.Sequential(*(network(2, 2048) for _ in range(24)))
    if found:
        names = pasted(found.code, model=model, optimizer=torch.optim.AdamW(model.parameters()))
        model, optimizer = names["model"], names["optimizer"]
    else:
        model = DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(ones(1 if found else 4, 2048)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@fatal("even one sample", "`torch.utils.checkpoint`", variants=[("cut",), ("recompute",)], start=ALONE)
def has_too_long_a_sample(found, way):
    class Recomputed(nn.Sequential):
        def forward(self, values):
            return checkpoint(super().forward, values, use_reentrant=False)

    join()
    kind = Recomputed if found and way == "recompute" else nn.Sequential
    model = DistributedDataParallel(nn.Sequential(*(kind(*network(6)) for _ in range(6))))
    train(model, [ones(1, 1 << (17 if found and way == "cut" else 19), SIDE)] * 3)


# The host. A limit on the address space, and a check of the workers' memory, stand for the scheduler's.


@mishap("out-of-memory", "host memory", "Ask the scheduler for more memory", start=ALONE)
def is_granted_too_little(found):
    join()
    model = DistributedDataParallel(network())
    limit_bytes = psutil.Process().memory_info().vms + (8192 if found else 1024) * MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, resource.RLIM_INFINITY))
    train(model, then=lambda _: block(2048, "cpu"))


class Cached:
    """Each worker fills a cache of its own."""

    def __len__(self):
        return STEPS

    def __getitem__(self, _):
        vars(self).setdefault("cache", torch.ones(16 * MIB))
        return torch.ones(SIDE)


def train_within_a_limit(found, victim):
    def enforce(step):
        workers = psutil.Process().children()
        if step == 3 and sum(worker.memory_full_info().uss for worker in workers) > 240 * MIB:
            os.kill(victim(workers), signal.SIGKILL)
            signal.pause()

    join()
    loader = DataLoader(Cached(), num_workers=1 if found else 4, multiprocessing_context="fork")
    train(batches=(batch.cuda() for batch in loader), then=enforce)


@mishap("crash", "killed by SIGKILL", "use fewer `DataLoader` workers", start=ALONE)
def is_killed_for_its_workers(found):
    train_within_a_limit(found, lambda _: os.getpid())


@mishap("crash", "lost a DataLoader worker", "lower `num_workers`", start=ALONE)
def loses_a_worker(found):
    train_within_a_limit(found, lambda workers: workers[0].pid)
