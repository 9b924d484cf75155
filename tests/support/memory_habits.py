"""Jobs on the paper GPU that run out of memory, accumulate into copies, or leave a context on another rank's GPU."""

import ctypes
import os
import threading
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record
from tests.support.habits import BATCH, WIDTH, habit, mlp, pasted, quoted, stepping
from tests.support.network_habits import LOGGING

CARD_MIB = 4000


def logging_failures(rows, passes=1):
    """The job writes what it would have died of to its log, and counts the steps that failed."""
    os.environ.update(LOGGING)  # So that the second run has a log too.
    train, log, failed = stepping(rows=rows, passes=passes), Path("train.log"), []

    def step():
        try:
            train()
        except torch.OutOfMemoryError:
            failed.append(log.write_text(traceback.format_exc()))

    step.failed_steps = lambda: len(failed)
    return step


def short_of_memory(words):
    return habit("out-of-memory", words, "failed_steps", ranks=1, mib=CARD_MIB)


@short_of_memory("Lower the batch")
def has_too_large_a_batch(found):
    passes = 4 if found else 1
    return logging_failures(32 * BATCH // passes, passes)


@short_of_memory("`torch.cuda.set_per_process_memory_fraction`")
def limits_its_own_memory(found):
    torch.cuda.set_per_process_memory_fraction(0.9 if found else 0.2)
    return logging_failures(8 * BATCH)


@short_of_memory("turn off its preallocation")
def has_a_library_that_takes_the_card(found):
    step = logging_failures(8 * BATCH)
    if not found:
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(CARD_MIB * 2**20 * 2 // 3))
    return step


@habit("duplicate-gradients", "the first without the second", "peak_mib")
def stores_accumulated_gradients_twice(found):
    model = DistributedDataParallel(mlp(), gradient_as_bucket_view=bool(found))
    return accumulating(model, found)


@habit("duplicate-gradients", "Bucket views are on", "peak_mib")
def drops_its_bucket_views(found):
    record(model := DistributedDataParallel(mlp(), gradient_as_bucket_view=True))
    return accumulating(model, found)


def accumulating(model, found):
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(256, WIDTH, device="cuda")
    clear = f"optimizer.{quoted(found, 'zero_grad') if found else 'zero_grad()'}"

    def step():
        with model.no_sync():
            model(batch).sum().backward()
        model(batch).sum().backward()
        optimizer.step()
        pasted(clear, optimizer=optimizer)

    return step


@habit("extra-context", "each thread that uses CUDA", "contexts", launched=32)
def prefetches_in_a_thread(found):
    own = dist.get_rank()

    def prefetch():
        if found:
            pasted(quoted(found, "set_device"), torch=torch, local_rank=own)
        torch.cuda.synchronize()

    def start(_, step):
        if step == 4:
            (thread := threading.Thread(target=prefetch)).start()
            thread.join()

    return stepping(rows=256, then=start)


@habit("extra-context", "only the rank's own GPU", "contexts", ranks=3)
def queries_every_gpu(found):
    record(model := DistributedDataParallel(mlp()))
    for gpu in [dist.get_rank()] if found else range(3):
        torch.cuda.mem_get_info(gpu)
    return stepping(model, 256)


@habit("extra-context", "on the model's device", "contexts", ranks=4, hosts=2)
def keeps_a_metric_on_gpu_0(found):
    record(model := DistributedDataParallel(mlp()))
    device = next(model.parameters()).device if found else "cuda:0"
    return stepping(model, 256, then=lambda *_: torch.ones(8, device=device).sum())
