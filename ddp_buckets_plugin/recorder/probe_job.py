"""The probe on one rank: join the group, time the link under the profiler, and save and print what was found.

Each buffer is allocated once, and written unless that is the experiment. A barrier comes before each call, so nobody
waits for a peer inside it. The first call of each size stays apart. A call lasts until its slowest rank is done, which
for a message is the receiver.
"""

import gc
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

# The profiler would import it later, when its default arguments would take hold of the process group for good.
import torch.distributed.nn
from msgspec import Struct
from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import MIB, counted
from ddp_buckets_plugin.readers.link_tests import ProbeResults, ProbeTiming, encode_probe_results

#: Starts the name of everything that the probe writes.
_PREFIX = "link-probe"
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_SMALLEST_BYTES = 1024
_GROWTH = 4
_LARGEST_BYTES = {"cuda": 256 * MIB, "cpu": 64 * MIB}
#: Left to itself the probe stops at the size that takes this long, provided that the size outruns socket buffers.
_LONG_CALL_US = 250_000
_BEYOND_BUFFERS_BYTES = 16 * MIB
_VERY_LONG_CALL_US = 2_000_000
_ELEMENT_BYTES = 4
Contents = Literal["random", "zeros", "untouched"]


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


class Experiment(Struct, frozen=True):
    operation: Literal["all_reduce", "send_recv"]
    contents: Contents


class Stopwatch:
    """Every rank must make the same calls on it."""

    def __init__(self, device: torch.device, largest_bytes: int | None) -> None:
        self._device = device
        self._may_stop_early = largest_bytes is None
        self._sizes = message_sizes(largest_bytes or _LARGEST_BYTES[device.type])
        self._buffers: dict[Contents, torch.Tensor] = {}
        self._inbox = torch.zeros(self._sizes[-1] // _ELEMENT_BYTES, dtype=torch.float32, device=device)
        self._first_us: dict[tuple[Experiment, int], float] = {}
        self._times_us: dict[tuple[Experiment, int], list[float]] = defaultdict(list)

    def warm_up(self, experiments: Sequence[Experiment]) -> None:
        """Make the first call of each size. The first time, also drop the sizes that are too much for the link."""
        for position, size_bytes in enumerate(self._sizes):
            times_us = self._slowest([self._time_us(experiment, size_bytes) for experiment in experiments])
            self._first_us |= {(one, size_bytes): us for one, us in zip(experiments, times_us, strict=True)}
            limit_us = _LONG_CALL_US if size_bytes >= _BEYOND_BUFFERS_BYTES else _VERY_LONG_CALL_US
            # The first calls also set up connections, which can take seconds.
            if self._may_stop_early and size_bytes >= MIB and max(times_us) > limit_us:
                self._sizes = self._sizes[: position + 1]
                break
        self._may_stop_early = False

    def time_round(self, experiments: Sequence[Experiment], keep: bool) -> None:
        for size_bytes in self._sizes:
            for experiment in experiments:
                time_us = self._time_us(experiment, size_bytes)
                if keep:
                    self._times_us[experiment, size_bytes].append(time_us)

    def timings(self) -> tuple[ProbeTiming, ...]:
        timings = []
        for (experiment, size_bytes), own_us in self._times_us.items():
            times_us = self._slowest(own_us)
            timings.append(
                ProbeTiming(
                    operation=experiment.operation,
                    contents=experiment.contents,
                    size_bytes=size_bytes,
                    time_us=statistics.median(times_us),
                    fastest_us=min(times_us),
                    slowest_us=max(times_us),
                    first_us=self._first_us[experiment, size_bytes],
                )
            )
        return tuple(sorted(timings, key=lambda timing: (timing.operation, timing.contents, timing.size_bytes)))

    def _time_us(self, experiment: Experiment, size_bytes: int) -> float:
        elements = size_bytes // _ELEMENT_BYTES
        message = self._buffer(experiment.contents)[:elements]
        inbox = self._inbox[:elements]
        # The last rank is the one most likely to be on another host than the first.
        rank, receiver = dist.get_rank(), dist.get_world_size() - 1
        if experiment.operation == "all_reduce":
            inbox.copy_(message)
        self._finish()
        self._barrier()
        self._finish()
        start_ns = time.perf_counter_ns()
        if experiment.operation == "all_reduce":
            dist.all_reduce(inbox)
        elif rank == 0:
            dist.send(message, receiver)
        elif rank == receiver:
            dist.recv(inbox, 0)
        self._finish()
        time_us = (time.perf_counter_ns() - start_ns) / 1e3
        # A rank that is done must not prepare the next call while another, on the same cores, is still timing this one.
        self._barrier()
        return time_us

    def _buffer(self, contents: Contents) -> torch.Tensor:
        if contents not in self._buffers:
            make = {"random": torch.rand_like, "zeros": torch.zeros_like, "untouched": torch.empty_like}[contents]
            self._buffers[contents] = make(self._inbox)
        return self._buffers[contents]

    def _barrier(self) -> None:
        dist.barrier(device_ids=[self._device.index] if self._device.type == "cuda" else None)

    def _finish(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _slowest(self, times_us: list[float]) -> list[float]:
        everyone = torch.tensor(times_us, dtype=torch.float64, device=self._device)
        dist.all_reduce(everyone, dist.ReduceOp.MAX)
        return [round(time_us, 3) for time_us in everyone.tolist()]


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


def message_sizes(largest_bytes: int) -> list[int]:
    """Return rising sizes of whole elements, which end at ``largest_bytes``."""
    sizes = [largest_bytes - largest_bytes % _ELEMENT_BYTES]
    size_bytes = _SMALLEST_BYTES
    while size_bytes < sizes[-1]:
        sizes.insert(-1, size_bytes)
        size_bytes *= _GROWTH
    return sizes
