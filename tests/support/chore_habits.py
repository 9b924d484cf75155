"""Chores that hold a rank up, each done by one rank, by the ranks in turn, or by all in every third step.

A chore is a function of the finding. It returns what a rank does after a step, in the advised way if there is advice.
"""

import gc
import itertools
import time

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.parallel import DistributedDataParallel

from tests.support import paper_gpu
from tests.support.gpu_habits import VERSIONS, SlowDisk, compute_for, crowd_its_core, sharded
from tests.support.habits import (
    BATCH,
    HOST_S,
    PAUSE_S,
    WIDTH,
    Slow,
    argument,
    habit,
    loading,
    mlp,
    pasted,
    stepping,
    work_briefly,
)


def reading(found):
    total, counts = torch.zeros(1, device="cuda"), itertools.count(1)

    def chore():
        if not found or next(counts) % 100 == 0:
            total.item()
        work_briefly()

    return chore


def copying(found):
    labels, options = torch.empty(1 << 18, pin_memory=bool(found)), argument(found, "non_blocking")
    return lambda: (labels.to("cuda", **options), work_briefly())


def emptying(found):
    return lambda: found or torch.cuda.empty_cache()


def collecting(found):
    """It collects as the collector would, once enough objects have been made."""
    if found:
        pasted(found.code)
    return lambda: gc.isenabled() and gc.collect()


def compiling(found):
    torch._dynamo.config.recompile_limit = 99
    options, sizes = {"dynamic": False} | argument(found, "dynamic"), itertools.count(8)

    @torch.compile(backend="eager", **options)
    def metric(values):
        for _ in range(30):
            values = values.tanh()
        return values

    def chore():
        torch.cuda.synchronize()  # As when the size is read from the GPU. A host that runs ahead would hide the pause.
        metric(torch.ones(next(sizes), device="cuda"))

    chore()
    return chore


def sharing(found):
    return lambda: found or paper_gpu.lend_card(PAUSE_S)


#: Each with words of its fix, and the options of its habits.
CHORES = {
    "read": (reading, "read them less often", {}),
    "copy": (copying, "`non_blocking=True`", {}),
    "empty_cache": (emptying, "`torch.cuda.empty_cache()`", {"malloc_us": 5000}),
    "gc": (collecting, "automatic collection", {"with_stack": True}),
    "compile": (compiling, "`dynamic=True`", {}),
    "shared_gpu": (sharing, "another process uses that GPU", {}),
}


def is_its_turn(step):
    return step % 2 == dist.get_rank()


def with_chores(id, *names, **options):
    """Declare a habit for each of these chores, from a function that says in which steps this rank does it."""

    def declare(is_due):
        def make(found, name):
            chore = CHORES[name][0](found)
            return stepping(then=lambda _, step: is_due(step) and chore())

        make.__name__ = is_due.__name__
        for name in names:
            habit(id, CHORES[name][1], variants=[(name,)], **CHORES[name][2], **options)(make)

    return declare


@with_chores("straggler", "read", "copy", "empty_cache", "gc", "compile")
def one_rank_has_a_chore(_):
    return dist.get_rank() == 1


@with_chores("shifting-straggler", "read", "copy", "empty_cache", "compile", "shared_gpu")
def takes_turns_at_a_chore(step):
    return is_its_turn(step)


@with_chores("periodic-stall", "empty_cache", "gc", "compile", ranks=1)
def has_a_chore_at_times(step):
    return step % 3 == 2


@with_chores("host-work", "gc", ranks=1)
def always_has_a_chore(_):
    return True


@habit("shifting-straggler", "`prefetch_factor`", slowdown=6)
def takes_turns_at_a_slow_batch(found):
    rank = dist.get_rank()

    class Uneven(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index) if index % 2 == rank else index

    options = {"num_workers": 3, "prefetch_factor": 4} if found else {}
    return stepping(load=loading(Uneven(2 * PAUSE_S), None, **options), then=lambda loss, _: loss.item())


@habit("shifting-straggler", "whether the GPUs are throttled")
def takes_turns_at_more_work(found):
    """The work does not show in the input's shape. As advised, all ranks do it in the same steps."""
    values, steps = torch.ones(BATCH, WIDTH, device="cuda"), itertools.count()

    def work(*_):
        step = next(steps)
        for _ in range(20 * (step % 2 == 0 if found else is_its_turn(step))):
            values.T @ values

    net = mlp()
    net[1].register_forward_hook(work)
    return stepping(DistributedDataParallel(net))


@habit("shifting-straggler", "CPU cores", slowdown=8)
def takes_turns_on_a_crowded_core(found):
    def log(loss, step):
        loss.item()
        compute_for(HOST_S / 2 * is_its_turn(step))

    return stepping(crowd_its_core(found), then=log)


@habit("periodic-stall", "CPU cores", ranks=1)
def decodes_a_large_batch_on_a_crowded_core(found):
    class Decoded(Slow):
        def __getitem__(self, index):
            return compute_for(self.seconds * (index % 3 == 2)) or index

    return stepping(crowd_its_core(found), load=loading(Decoded(HOST_S), None))


@habit("straggler", "between an update and the next forward pass")
def one_rank_prepares_its_batch_slowly(found):
    batch = torch.ones(BATCH, WIDTH, device="cuda")

    def load():
        if not found and dist.get_rank() == 1:
            time.sleep(PAUSE_S)
        return batch

    return stepping(load=load)


@habit("straggler", "check whether it shares its device")
def one_rank_is_slow_in_a_job_that_never_trains(found):
    model, batch = mlp().requires_grad_(False), torch.ones(BATCH, WIDTH, device="cuda")

    def step():
        if not found and dist.get_rank() == 1:
            time.sleep(PAUSE_S)
        dist.all_reduce(model(batch))

    return step


@habit("periodic-stall", "from another thread", variants=VERSIONS, slowdown=2)
def saves_its_shards_in_the_loop(found, version):
    model = sharded(version, layers=4, width=512)

    def save(_, step):
        if step % 3 == 2 and found:
            pasted(found.code, model=model, path=SlowDisk())
        elif step % 3 == 2:
            state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
            if dist.get_rank() == 0:
                torch.save(state, SlowDisk())

    return stepping(model, 32 * BATCH, width=512, then=save)
