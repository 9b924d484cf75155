"""Jobs on the paper GPU with one bad habit each, which a profiled window shows."""

import gc
import hashlib
import io
import itertools
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record
from ddp_buckets_plugin.recorder.probe_job import ProbeOptions, probe_group
from tests.support import paper_gpu
from tests.support.habits import (
    BATCH,
    HOST_S,
    PAUSE_S,
    WIDTH,
    Slow,
    argument,
    endless,
    habit,
    loading,
    mlp,
    pasted,
    quoted,
    stepping,
    work_briefly,
)


@habit("host-sync", "read them less often", ranks=1)
def reads_the_loss(found):
    names = {"total": 0, "print": lambda _: None}

    def log(loss, step):
        names.update(loss=loss, step=step)
        exec(found.code if found else "print(loss.item())", names)
        work_briefly()

    return stepping(then=log)


@habit("host-sync", "`GradScaler` reads", ranks=1)
def scaler_reads(found):
    model, scaler = DistributedDataParallel(mlp()), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters(), **argument(found, "fused"))
    batch = torch.ones(BATCH, WIDTH, device="cuda")

    def step():
        work_briefly()
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


@habit("host-work", "`pin_memory=True`", ranks=1)
def copies_pageable_memory(found):
    batch = torch.empty(BATCH, WIDTH, pin_memory=bool(found))
    code = found.code if found else "batch = batch.to(device)"

    def load():
        on_gpu = pasted(code, batch=batch, device="cuda")["batch"]
        work_briefly()
        return on_gpu

    return stepping(load=load)


@habit("host-work", "`torch.cuda.empty_cache()`", ranks=1, malloc_us=2000)
def empties_the_cache(found):
    return stepping(then=lambda *_: found or torch.cuda.empty_cache())


@habit("shifting-straggler", "automatic collection")
def collects_garbage(found):
    def make_garbage(_, step):
        # As the collector would, once enough objects have been made.
        if gc.isenabled() and step % 2 == dist.get_rank():
            gc.collect()

    if found:
        pasted(found.code)
    return stepping(then=make_garbage)


@habit("host-work", "`dynamic=True`", ranks=1)
def recompiles(found):
    torch._dynamo.config.recompile_limit = 99
    options = {"dynamic": False} | argument(found, "dynamic")
    model, sizes = DistributedDataParallel(torch.compile(mlp(), backend="eager", **options)), itertools.count(BATCH)
    return stepping(model, load=lambda: torch.ones(next(sizes), WIDTH, device="cuda"))


@habit("host-work", "another thread", ranks=1)
def works_on_the_host(found):
    def log(*_):
        if found:
            threading.Thread(target=time.sleep, args=[PAUSE_S]).start()
        else:
            time.sleep(PAUSE_S)

    return stepping(then=log)


@habit("input-bound", "workers", ranks=1)
def loads_in_the_training_process(found):
    return stepping(load=loading(Slow(PAUSE_S), found))


@habit("input-bound", "more workers", ranks=1)
def has_too_few_workers(found):
    return stepping(load=loading(Slow(PAUSE_S), found, num_workers=1))


def compute_for(seconds):
    until_s = time.thread_time() + seconds
    while time.thread_time() < until_s:
        pass


def crowd_its_core(found):
    """Until it is advised to run fewer threads, the rank shares one core with six that are always busy."""
    record(model := DistributedDataParallel(mlp()))
    if found:
        return model
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    def hash_forever():
        while True:
            hashlib.sha256(bytes(1 << 24))  # That does not hold the interpreter's lock.

    for _ in range(6):
        threading.Thread(target=hash_forever, daemon=True).start()
    return model


@habit("host-work", "CPU cores", ranks=1)
def has_a_crowded_core(found):
    return stepping(crowd_its_core(found), then=lambda *_: compute_for(HOST_S))


@habit("straggler", "CPU cores")
def one_rank_has_a_crowded_core(found):
    return stepping(crowd_its_core(found or dist.get_rank() == 0), then=lambda *_: compute_for(HOST_S / 3))


@habit("input-bound", "CPU cores", variants=[("0",), ("1",)], ranks=1)
def loads_on_a_crowded_core(found, workers):
    class Decoded(Slow):
        def __getitem__(self, index):
            return compute_for(self.seconds) or index

    model = crowd_its_core(found)
    return stepping(model, load=loading(Decoded(HOST_S / 3), None, num_workers=int(workers)))


@habit("gaps-in-graphs", "without CUDA graphs", "untraced_ms", ranks=1)
def hides_kernels_in_a_graph(found):
    """The paper GPU's profiler misses nothing, so in the graph a time without events stands for the products."""
    model, values = DistributedDataParallel(mlp()), torch.ones(BATCH, WIDTH, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values.neg_()
        paper_gpu.lend_card(PAUSE_S, torch.cuda.current_stream().cuda_stream)
        values.neg_()
    step = stepping(model, then=lambda *_: [values.T @ values for _ in range(40)] if found else graph.replay())

    def untraced_ms():
        with torch.profiler.profile() as profiler:
            step()
            torch.cuda.synchronize()
        kernels = [one.time_range for one in profiler.events() if one.device_type.name == "CUDA"]
        kernels.sort(key=lambda one: one.end)
        return max(later.start - earlier.end for earlier, later in itertools.pairwise(kernels)) / 1e3

    step.untraced_ms = untraced_ms
    return step


@habit("launch-bound", "the batch size", variants=[("alone",), ("accumulating",)], ranks=1)
def launches_small_kernels(found, how):
    """The products keep the GPU busy once the small kernels are fused."""
    net = nn.Sequential(mlp(2), nn.Linear(WIDTH, 8, device="cuda"), *(nn.Tanh() for _ in range(600)))
    model = DistributedDataParallel(net)
    model = pasted(found.code, model=model)["model"] if found else model
    return stepping(model, BATCH // 2, passes=2 if how == "accumulating" else 1)


@habit("launch-bound", "the batch size", "sample_us", ranks=1)
def has_a_small_batch(found):
    return stepping(DistributedDataParallel(mlp(16, 1024)), 2 * BATCH if found else 16, width=1024)


@habit("launch-bound", "`fused=True`", ranks=1)
def updates_one_by_one(found):
    net = nn.Sequential(mlp(), nn.Linear(WIDTH, 8, device="cuda"), mlp(120, 8))
    optimizer = torch.optim.AdamW(net.parameters(), **argument(found, "fused") or {"foreach": False})
    return stepping(DistributedDataParallel(net), optimizer=optimizer)


# Late ranks and stalls.


@habit("periodic-stall", "another process uses that GPU")
def shares_its_gpu_at_times(found):
    is_shared = not found and dist.get_rank() == 1
    return stepping(then=lambda _, step: is_shared and step % 3 == 2 and paper_gpu.lend_card(3 * PAUSE_S))


@habit("straggler", "another process uses that GPU")
def shares_its_gpu(found):
    return stepping(then=lambda *_: not found and dist.get_rank() == 1 and paper_gpu.lend_card(PAUSE_S))


@habit("straggler", "data loading")
def one_rank_loads_slowly(found):
    return stepping(load=loading(Slow(PAUSE_S * dist.get_rank()), None, num_workers=6 * bool(found)))


@habit("straggler", "only that rank does at the end of a step")
def one_rank_averages_the_weights(found):
    average = torch.ones(1 << 29, device="cuda")
    return stepping(then=lambda *_: not found and dist.get_rank() == 0 and [average.mul_(0.9) for _ in range(4)])


@habit("straggler", "Python work that only that rank does")
def one_rank_logs_in_a_hook(found):
    net = mlp()
    if not found and dist.get_rank() == 1:
        net[1].register_forward_hook(lambda *_: time.sleep(PAUSE_S))
    return stepping(DistributedDataParallel(net))


@habit("uneven-load", "`UnevenSampler`", slowdown=[1, 3])
def has_a_slower_gpu(found):
    if not found:
        return stepping()
    loader = pasted(found.code, dataset=range(99 * BATCH))["loader"]
    return stepping(rows=len(next(iter(loader))))


@habit("shifting-straggler", "by length")
def mixes_lengths(found):
    lengths = [BATCH // 4, 2 * BATCH, 2 * BATCH, BATCH // 4] * 3
    given = {"dataset": lengths, "lengths": lengths, "batch_size": 1, "world_size": 2, "epoch": 0, "pad": max}
    rank = dist.get_rank()
    loader = pasted(found.code, rank=rank, **given)["loader"] if found else lengths[rank::2]
    return stepping(load=endless(loader, lambda length: torch.ones(1, length, WIDTH, device="cuda")))


class SlowDisk(io.RawIOBase):
    def write(self, data):
        time.sleep(len(data) * 1e-7)
        return len(data)


@habit("periodic-stall", "from another thread")
def saves_in_the_loop(found):
    model = DistributedDataParallel(mlp(4, 512))
    code = found.code if found else "import torch\ntorch.save(model.state_dict(), path)"
    return stepping(
        model, 32 * BATCH, width=512, then=lambda _, step: step % 3 == 2 and pasted(code, model=model, path=SlowDisk())
    )


@habit("periodic-stall", "Evaluate less often")
def evaluates_often(found):
    model, batch = DistributedDataParallel(mlp()), torch.ones(BATCH, WIDTH, device="cuda")

    @torch.no_grad()
    def evaluate(_, step):
        for _ in range(12 * (step % (300 if found else 3) == 2)):
            model.module(batch)

    return stepping(model, then=evaluate)


@habit("periodic-stall", "`prefetch_factor`", ranks=1)
def has_a_slow_batch_at_times(found):
    class Uneven(Slow):
        def __getitem__(self, index):
            return super().__getitem__(index) if index % 4 == 3 else index

    return stepping(load=loading(Uneven(2 * PAUSE_S), None, num_workers=5 * bool(found)))


@habit("periodic-stall", "`persistent_workers=True`")
def restarts_its_workers(found):
    return stepping(load=loading(Slow(0, 3), found, num_workers=1, worker_init_fn=lambda _: time.sleep(3 * PAUSE_S)))


# Traffic.


def probe_the_link():
    device = torch.device("cuda", torch.cuda.current_device())
    with tempfile.TemporaryDirectory() as folder:
        if outcome := probe_group(ProbeOptions(logdir=Path(folder), largest_bytes=1 << 26), device):
            shutil.copy(outcome.results_file, ".")


@habit("low-bandwidth", "look for other traffic")
def shares_its_link(found):
    probe_the_link()
    if not found:
        os.environ["PAPER_GPU_LINK_GBYTES"] = "2"
    return stepping()


@habit("exposed-communication", "ompress", link_gbytes=2)
def sends_32_bits(found):
    model = DistributedDataParallel(mlp(8))
    return stepping(pasted(found.code, model=model)["model"] if found else model, BATCH)


@habit("exposed-communication", "bucket_cap_mb", link_gbytes=8)
def has_one_bucket(found):
    model = DistributedDataParallel(mlp(16).bfloat16(), bucket_cap_mb=1000)
    batch = torch.ones(4 * BATCH, WIDTH, device="cuda", dtype=torch.bfloat16)
    return stepping(pasted(found.code, model=model)["model"] if found else model, load=lambda: batch)


@habit("exposed-communication", "`async_op=True`", link_gbytes=10)
def blocks_on_its_own_call(found):
    features, train, options = torch.ones(1 << 25, device="cuda"), stepping(rows=2 * BATCH), argument(found, "async_op")

    def step():
        work = dist.all_reduce(features, **options)
        train()
        return work and work.wait()

    return step


@habit("exposed-communication", "`parameters_as_bucket_view=True`", "calls", link_gbytes=0.2)
def zero_broadcasts_small_parameters(found):
    model, options = DistributedDataParallel(mlp(40, 256), bucket_cap_mb=0.5), argument(found, "parameters_as")
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
    return stepping(model, 48 * BATCH, width=256, optimizer=optimizer)


@habit("exposed-communication", "Accumulate gradients", "sample_us", link_gbytes=3)
def zero_broadcasts_large_parameters(found):
    model = DistributedDataParallel(mlp(8), bucket_cap_mb=4)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    return stepping(model, 2 * BATCH, optimizer=optimizer, passes=8 if found else 1)


def sharded(version, by_block=True, layers=8, width=WIDTH, **options):
    net = mlp(layers, width)
    if version == "fsdp1":
        policy = ModuleWrapPolicy([nn.Linear]) if by_block else None
        return fsdp.FullyShardedDataParallel(net, auto_wrap_policy=policy, **options)
    for block in net if by_block else ():
        fsdp.fully_shard(block, **options)
    return fsdp.fully_shard(net, **options)


VERSIONS = [("fsdp1",), ("fsdp2",)]


@habit("exposed-communication", "need not gather", variants=VERSIONS, link_gbytes=0.5)
def gathers_again(found, version):
    return stepping(sharded(version, **argument(found, "SHARD_GRAD_OP" if version == "fsdp1" else "reshard")))


@habit("exposed-communication", "16 bits", variants=VERSIONS, link_gbytes=0.5)
def gathers_32_bits(found, version):
    return stepping(sharded(version, **argument(found, "param_dtype")))


@habit("exposed-communication", "all but the last micro-batch", variants=VERSIONS, link_gbytes=0.5)
def reduces_each_pass(found, version):
    model, batch = sharded(version), torch.ones(BATCH, WIDTH, device="cuda")
    last_pass, line = stepping(model), "model(batch).sum().backward()"
    if found and version == "fsdp1":
        line = f"with {quoted(found, 'no_sync')}: {line}"
    elif found:
        line = f"{quoted(found, 'gradient_sync')}; {line}; model.set_requires_gradient_sync(True)"
    return lambda: (pasted(line, model=model, batch=batch), last_pass())


@habit("redundant-sync", "`model.no_sync()`", variants=[(), ("static",)], link_gbytes=1)
def sends_each_pass(found, graph=None):
    model, steps = DistributedDataParallel(mlp(), static_graph=graph == "static"), itertools.count()
    optimizer, batches = torch.optim.SGD(model.parameters()), torch.ones(2, BATCH, WIDTH, device="cuda")
    code = found.code if found else "for batch in batches: compute_loss(model, batch).backward()"

    def step():
        pasted(code, model=model, batches=batches, step=next(steps), compute_loss=lambda net, x: net(x).sum())
        optimizer.step()
        optimizer.zero_grad()

    return step


@habit("unbucketed-gradients", "Wrap the model", link_gbytes=5)
def averages_by_hand(found):
    net = mlp(8)
    if found:
        return stepping(pasted(found.code, model=net)["model"])
    optimizer = torch.optim.SGD(net.parameters())
    batch = torch.ones(BATCH, WIDTH, device="cuda")

    def step():
        net(batch).sum().backward()
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


@habit("buffer-broadcast", "`broadcast_buffers=False`")
def broadcasts_a_table(found):
    net = mlp()
    net.register_buffer("table", torch.ones(1 << 26, device="cuda"))
    return stepping(DistributedDataParallel(net, **argument(found, "broadcast_buffers")))


@habit("small-collectives", "stack them", "calls")
def averages_each_metric(found):
    code = found.code if found else "import torch\nfor value in values: torch.distributed.all_reduce(value)"
    return stepping(then=lambda loss, _: pasted(code, values=[loss.detach() + number for number in range(40)]))


@habit("sync-batch-norm", "`convert_sync_batchnorm`", "calls")
def syncs_its_norms(found):
    net = nn.Sequential(*(part for layer in mlp(12) for part in (layer, nn.BatchNorm1d(WIDTH, device="cuda"))))
    return stepping(DistributedDataParallel(net if found else nn.SyncBatchNorm.convert_sync_batchnorm(net)), 1024)


# DDP's arguments.


@habit("unused-parameter-search", "Remove `find_unused_parameters=True`", "calls")
def searches(found):
    return stepping(DistributedDataParallel(mlp(), find_unused_parameters=not found))


@habit("unused-parameter-search", "`static_graph=True`", "calls", variants=[("static",), ("frozen",)])
def searches_for_a_spare_layer(found, way):
    net = mlp()
    net[0].spare = nn.Linear(8, 8, device="cuda").requires_grad_(not found or way == "static")
    options = argument(found, "static_graph") if way == "static" else {}
    return stepping(DistributedDataParallel(net, find_unused_parameters=not found, **options))


@habit("repeated-rebuild", "once", "calls")
def wraps_twice(found):
    model = DistributedDataParallel(mlp())
    return stepping(model if found else DistributedDataParallel(model))


@habit("unsynced-gradients", "wrap again", "unsent_parameters")
def unfreezes_late(found):
    net = mlp()
    net[-1].requires_grad_(False)
    model = DistributedDataParallel(net)
    net.requires_grad_(True)
    step = stepping(model := pasted(found.code, model=model)["model"] if found else model)
    sent = sum(len(bucket.parameters()) for bucket in model.reducer._get_zeros_like_grad_buckets())
    step.unsent_parameters = lambda: len(list(net.parameters())) - sent
    return step


@habit("unsynced-gradients", "Call the wrapper itself", "unsent_steps")
def bypasses_the_wrapper(found):
    model = DistributedDataParallel(mlp())
    return counting_unsent_steps(stepping(model if found else model.module))


@habit("unsynced-gradients", "`register_comm_hook`", "unsent_steps")
def has_a_silent_hook(found):
    record(model := DistributedDataParallel(mlp()))
    if not found:
        model.register_comm_hook(None, noop_hook)
    return counting_unsent_steps(stepping(model))


@habit("unsynced-gradients", "before you wrap it", "unsent_steps")
def casts_after_wrapping(found):
    model = (
        DistributedDataParallel(mlp().double().float()) if found else DistributedDataParallel(mlp()).double().float()
    )
    return counting_unsent_steps(stepping(model))


def counting_unsent_steps(step):
    def unsent_steps():
        calls = dist.group.WORLD._get_sequence_number_for_group()
        step()
        return int(calls == dist.group.WORLD._get_sequence_number_for_group())

    step.unsent_steps = unsent_steps
    return step


# Memory.


@habit("duplicate-gradients", "`gradient_as_bucket_view=True`", "peak_mib")
def stores_gradients_twice(found):
    return stepping(DistributedDataParallel(mlp(), **argument(found, "_view")), 256)


@habit("oversized-unit", "blocks", "peak_mib", variants=VERSIONS)
def has_one_unit(found, version):
    return stepping(sharded(version, by_block=bool(found)), 256)


@habit("uneven-shards", "`fully_shard`", "peak_mib")
def gives_one_rank_the_state(found):
    net = nn.Sequential(nn.Linear(WIDTH, 8 * WIDTH, device="cuda"), nn.Linear(8 * WIDTH, 8, device="cuda"))
    if found:
        return stepping(fsdp.fully_shard(net), 256, optimizer=torch.optim.AdamW(net.parameters()))
    model = DistributedDataParallel(net)
    return stepping(model, 256, optimizer=ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW))


@habit("memory-growth", "`tensor.item()`", "peak_mib")
def keeps_its_outputs(found):
    model, kept = DistributedDataParallel(mlp()), []
    model.register_forward_hook(lambda _, __, out: kept.append(out.mean().item() if found else out.detach()))
    return stepping(model)


@habit("fragmentation", "expandable_segments:True", "retries")
def grows_its_tensors(found):
    sizes = itertools.count(7 << 30, 16 << 20)
    return stepping(then=lambda *_: torch.empty(next(sizes), dtype=torch.uint8, device="cuda"))


@habit("fragmentation", "is on already", "retries", launched=40, mib=8192)
def fills_three_streams_in_turn(found):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # The card holds two of these tensors, or all three at the smaller batch.
    rows, streams = 1700 if found else 3400, [torch.cuda.Stream() for _ in range(3)]

    def fill(*_):
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.empty(rows, 1 << 20, dtype=torch.uint8, device="cuda")

    return stepping(rows=rows, then=fill)


@habit("extra-context", "", "contexts", variants=[("load",), ("thread",)])
def touches_gpu_0(found, how):
    own = dist.get_rank()
    if how == "load":
        saved = [None]
        if own == 0:
            torch.save(torch.zeros(8, device="cuda"), file := io.BytesIO())
            saved = [file.getvalue()]
        dist.broadcast_object_list(saved)
        torch.load(io.BytesIO(saved[0]), **argument(found, "map_location="))
    else:

        def touch():
            if found:
                pasted(quoted(found, "set_device"), torch=torch, local_rank=own)
            torch.ones(1, device="cuda")

        (thread := threading.Thread(target=touch)).start()
        thread.join()
    record(model := DistributedDataParallel(mlp()))
    return stepping(model, 256)
