"""The probe on one rank: join the group, time the link under the profiler, and save what was found."""

import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
from msgspec import Struct
from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.recorder.probe_timing import Experiment, Stopwatch
from ddp_buckets_plugin.sidefiles.probe_results import ProbeResults, encode_probe_results

#: Starts the name of everything that the probe writes.
_PREFIX = "link-probe"
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class ProbeOptions(Struct, frozen=True, kw_only=True):
    logdir: Path
    #: None lets the probe choose.
    largest_bytes: int | None = None
    rounds: int = 5
    compare_buffers: bool = False


class ProbeOutcome(Struct, frozen=True):
    results: ProbeResults
    results_file: Path
    run_folder: Path


def run_probe(options: ProbeOptions, backend: str | None) -> ProbeOutcome | None:
    """Form the process group from torchrun's variables, and probe it."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if backend == "nccl" and not has_nccl:
        raise UsageError("This torch has no NCCL or sees no GPU. Use --backend gloo.")
    device = torch.device("cpu")
    if has_nccl and backend != "gloo":
        device = torch.device("cuda", own_gpu(torch.cuda.device_count()))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        return probe_group(options, device)
    finally:
        dist.destroy_process_group()
        # A gloo thread that outlives the interpreter aborts the process, so let go of whatever still holds the group.
        gc.collect()


def own_gpu(gpu_count: int) -> int:
    """Return this rank's ordinal. NCCL refuses two ranks on one GPU."""
    if gpu_count == 1 and any(os.environ.get(name) for name in _VISIBILITY_VARIABLES):
        return 0  # A launcher may show each rank only its own GPU.
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if local_ranks > gpu_count:
        raise UsageError(
            f"NCCL needs a GPU for each rank, and this host has {local_ranks} ranks and {counted(gpu_count, 'GPU')}. "
            "Start fewer ranks, or use --backend gloo."
        )
    return int(os.environ.get("LOCAL_RANK", "0")) % gpu_count


def probe_group(options: ProbeOptions, device: torch.device) -> ProbeOutcome | None:
    """Probe the default process group. Rank 0 gets the outcome."""
    run_folder = _prepare_folder(options.logdir, device)
    stopwatch = Stopwatch(device, options.largest_bytes)
    experiments = [Experiment("all_reduce", "random"), Experiment("send_recv", "random")]
    stopwatch.warm_up(experiments)
    with profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])],
        schedule=schedule(wait=0, warmup=1, active=options.rounds, repeat=1),
        on_trace_ready=tensorboard_trace_handler(str(run_folder), f"{_PREFIX}.rank{dist.get_rank()}", use_gzip=True),
        record_shapes=True,
    ) as profiler:
        for number in range(1 + options.rounds):
            stopwatch.time_round(experiments, keep=number > 0 and not options.compare_buffers)
            profiler.step()
    if options.compare_buffers:
        # A trace cannot tell contents apart, so these rounds stay out of it. They take turns, so that a change in
        # the load on the link falls on all alike. All-reduce writes its buffer, so it has no untouched one.
        others = [Experiment("all_reduce", "zeros"), *(Experiment("send_recv", c) for c in ("zeros", "untouched"))]
        stopwatch.warm_up(others)
        for _ in range(options.rounds):
            stopwatch.time_round(experiments + others, keep=True)
    results = ProbeResults(backend=dist.get_backend(), world_size=dist.get_world_size(), timings=stopwatch.timings())
    if dist.get_rank() != 0:
        return None
    results_file = options.logdir / f"{_PREFIX}.{results.backend}.{results.world_size}-ranks.json"
    results_file.write_bytes(encode_probe_results(results))
    return ProbeOutcome(results, results_file, run_folder)


def _prepare_folder(logdir: Path, device: torch.device) -> Path:
    """Return where the traces go: into a folder of their own if others' files are there, which they would join."""
    failure, occupied = None, False
    try:
        logdir.mkdir(parents=True, exist_ok=True)
        occupied = any(not path.name.startswith(_PREFIX) for path in logdir.iterdir())
        failure = None if os.access(logdir, os.W_OK) else "Permission denied"
    except OSError as error:
        failure = error.strerror
    # Hosts need not share the folder, but must agree, and must all stop if one cannot write.
    verdict = torch.tensor([failure is not None, occupied], dtype=torch.int32, device=device)
    dist.all_reduce(verdict)
    if verdict[0]:
        raise UsageError(f"Cannot write to {logdir}: {failure or 'it failed on another rank'}.")
    return logdir / _PREFIX if verdict[1] else logdir
