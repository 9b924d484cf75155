"""Synthetic multi-rank NCCL traces in the dialect that torch has written since 2024, labelled as simulated.

    write_run(folder, Job(world_size=4, ranks={2: Rank(delay_us=9000)}))

Every figure follows from the job by arithmetic. In each step a rank loads its input, runs one forward kernel and
one backward kernel per parameter, and updates. A bucket's kernel starts once its gradients are ready and the bucket
before it is done, and ends on all ranks at once: ``transfer_us`` after the last rank started it. The host waits for
the GPU at the end of each step.
"""

import gzip
import itertools
import json
import math
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.kineto import BASE_NS, NODE, Events

MIB = 1 << 20
#: In ready order. At the default cap they make buckets of 4,100,000, 33,570,816 and 4,202,496 bytes.
SHAPES = ((1000,), (1000, 1024), (1024,), (1024, 2048), (3072,), (3072, 2048), (2048,), (2048, 512))
#: Element bytes, and the type as operators and as collectives spell it.
DTYPES = {"float32": (4, "float", "Float"), "bfloat16": (2, "c10::BFloat16", "BFloat16")}
_GRADIENT = "torch::autograd::AccumulateGrad"
_KERNEL = "ncclDevKernel_{}_RING_LL(ncclDevComm*, unsigned long, ncclWork*)"


@dataclass(frozen=True)
class Rank:
    batch_size: int = 32
    #: Added to each step's input loading.
    delay_us: float = 0
    #: Added to that of every fourth step.
    stall_us: float = 0
    #: Multiplies the time of each compute kernel.
    slowdown: float = 1
    #: How far this host's clock is ahead.
    clock_shift_us: float = 0
    host: str = "node0"
    #: Defaults: the rank modulo the GPUs per host, and 1000 + rank.
    device: int | None = None
    pid: int | None = None
    gpu_name: str = "NVIDIA A100-SXM4-40GB"
    gpu_bytes: int = 40960 * MIB
    #: More top-level keys, such as a record.
    header: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    ranks: tuple
    size_bytes: int = 16 * MIB
    #: The bus bandwidth between its ranks.
    link_bytes_per_s: float = 100e9
    description: str = "undefined"


@dataclass(frozen=True)
class Job:
    world_size: int = 2
    steps: int = 3
    first_step: int = 5
    shapes: tuple = SHAPES
    dtype: str = "float32"
    #: The number of parameters in each bucket. If None, a bucket closes on reaching its limit; the last repeats.
    bucket_lengths: tuple | None = None
    limits_bytes: tuple = (MIB, 25 * MIB)
    bucket_views: bool = False
    record_shapes: bool = True
    profile_memory: bool = False
    #: Kernel time of a whole pass, for each sample; shared equally among the parameters.
    forward_us_per_sample: float = 250
    backward_us_per_sample: float = 500
    optimizer_us: float = 1000
    input_us: float = 200
    activation_bytes_per_sample: int = 8 * MIB
    #: The bus bandwidth, as nccl-tests defines it.
    link_bytes_per_s: float = 10e9
    latency_us: float = 20
    gpus_per_host: int = 8
    #: Whether the host waits for each kernel to start, rather than queue a whole step at once.
    host_keeps_pace: bool = False
    #: The standard deviation of each compute kernel's time, as a share of it, and the seed that draws them.
    jitter: float = 0
    seed: int = 0
    #: The steps of one update. All but the last run under ``no_sync``, and without the optimizer.
    accumulation: int = 1
    #: Further process groups. Each all-reduces once in a step, before the optimizer.
    groups: tuple = ()
    #: Those that differ from ``Rank()``.
    ranks: dict = field(default_factory=dict)
    #: One process under ``nn.DataParallel`` that drives ``world_size`` GPUs; rank 0 has the whole batch.
    data_parallel: bool = False

    @property
    def parameter_bytes(self):
        return [math.prod(shape) * DTYPES[self.dtype][0] for shape in self.shapes]

    @property
    def buckets(self):
        """The positions in ``shapes`` of each bucket's parameters."""
        buckets = [[]]
        for position in range(len(self.shapes)):
            buckets[-1].append(position)
            if self.bucket_lengths:
                full = len(buckets[-1]) == self.bucket_lengths[len(buckets) - 1]
            else:
                limit = self.limits_bytes[min(len(buckets), len(self.limits_bytes)) - 1]
                full = self.bytes_of(buckets[-1]) >= limit
            if full:
                buckets.append([])
        return [bucket for bucket in buckets if bucket]

    @property
    def bucket_bytes(self):
        return [self.bytes_of(bucket) for bucket in self.buckets]

    def bytes_of(self, positions):
        return sum(math.prod(self.shapes[position]) for position in positions) * DTYPES[self.dtype][0]

    def transfer_us(self, size_bytes):
        bus_factor = 2 * (self.world_size - 1) / self.world_size
        return self.latency_us + size_bytes * bus_factor / self.link_bytes_per_s * 1e6


def build_traces(job=None):
    """Return each rank's trace as the object that its JSON holds."""
    job = job or Job()
    processes = [_Process(job, rank) for rank in range(1 if job.data_parallel else job.world_size)]
    for number in range(job.first_step, job.first_step + job.steps):
        updates = (number - job.first_step + 1) % job.accumulation == 0
        arrivals = [process.run_until_exchange(updates) for process in processes]
        done_us = 0
        for bucket, size_bytes in enumerate(job.bucket_bytes if updates and not job.data_parallel else []):
            starts = [max(done_us, ranks_buckets[bucket][0]) for ranks_buckets in arrivals]
            done_us = max(starts) + job.transfer_us(size_bytes)
            for start_us, ranks_buckets in zip(starts, arrivals, strict=True):
                ranks_buckets[bucket][1](start_us, done_us)
        for process in processes:
            process.gpu_us = max(process.gpu_us, done_us)
        for name, group in enumerate(job.groups, 1):
            calls = [processes[rank].all_reduce(group.size_bytes, str(name), group.ranks) for rank in group.ranks]
            over = replace(job, world_size=len(group.ranks), link_bytes_per_s=group.link_bytes_per_s)
            end_us = max(start_us for start_us, _ in calls) + over.transfer_us(group.size_bytes)
            for rank, (start_us, write_kernel) in zip(group.ranks, calls, strict=True):
                write_kernel(start_us, end_us)
                processes[rank].gpu_us = end_us
        for process in processes:
            process.finish_step(number, updates)
    return [process.document() for process in processes]


def write_run(folder, job=None, *, only_ranks=None, stamp=1):
    """Write gzipped traces into ``folder`` and return their paths. Windows of one run differ in ``stamp``."""
    folder, paths = Path(folder), []
    folder.mkdir(parents=True, exist_ok=True)
    for rank, document in enumerate(build_traces(job)):
        if only_ranks is None or rank in only_ranks:
            paths.append(folder / f"rank{rank}.{stamp}.pt.trace.json.gz")
            paths[-1].write_bytes(gzip.compress(json.dumps(document).encode(), 1, mtime=0))
    return paths


class _Process:
    def __init__(self, job, rank):
        self.job, self.rank, self.own = job, rank, job.ranks.get(rank, Rank())
        self.device = rank % job.gpus_per_host if self.own.device is None else self.own.device
        zero_us = 4e12 + self.own.clock_shift_us + job.first_step * 1e7
        self.events = Events(self.own.pid or 1000 + rank, zero_us, job.record_shapes, DTYPES[job.dtype][1])
        self.gpu_us = self.step_start_us = 0
        self.steps, self.chance = itertools.count(), random.Random(f"{job.seed} {rank}")
        copies = 1 if job.data_parallel else 2
        self.allocated = self.reserved = copies * sum(job.parameter_bytes)
        self.gradients, self.activations, self.addresses = [], [], itertools.count(1 << 40, 1 << 32)

    def run_until_exchange(self, updates):
        """Return, for each bucket, when its kernel could start and a function that writes that kernel."""
        job, events = self.job, self.events
        self.step_start_us = events.now_us
        with events.label("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
            events.now_us += job.input_us + self.own.delay_us + self.own.stall_us * (next(self.steps) % 4 == 1)
        with events.label("Optimizer.zero_grad#SGD.zero_grad"):
            while self.gradients:
                self._free(self.gradients)
        self._forward()
        events.operator("aten::ones_like", [[]])
        with events.on_thread(events.pid + 100_000):
            return self._backward(updates)

    def finish_step(self, number, updates):
        job, events = self.job, self.events
        if updates and not (job.bucket_views or job.data_parallel):
            with events.on_thread(events.pid + 100_000):
                for shape in job.shapes:
                    with events.span("torch.distributed.ddp.reducer::copy_bucket_to_grad", [shape]):
                        events.operator("aten::copy_", [shape, shape])
        if updates:
            with events.label("Optimizer.step#SGD.step"), events.span("aten::_foreach_add_"):
                self._compute(job.optimizer_us)
        events.now_us = max(events.now_us, self.gpu_us) + 10
        events.add("user_annotation", f"ProfilerStep#{number}", self.step_start_us, events.now_us)

    def document(self):
        job, own, size = self.job, self.own, self.job.world_size
        gpus = range(max(min(size, job.gpus_per_host), self.device + 1))
        groups = [
            {
                "pg_name": str(name),
                "pg_desc": group.description,
                "pg_size": len(group.ranks),
                "ranks": list(group.ranks),
            }
            for name, group in enumerate([Group(range(size), description="default_pg"), *job.groups])
            if self.rank in group.ranks
        ]
        distributed = {
            "backend": "nccl",
            "rank": self.rank,
            "world_size": size,
            "pg_count": len(groups),
            "pg_config": groups,
        }
        return {
            "schemaVersion": 1,
            "deviceProperties": [{"id": gpu, "name": own.gpu_name, "totalGlobalMem": own.gpu_bytes} for gpu in gpus],
            **({} if job.data_parallel else {"distributedInfo": distributed}),
            **{flag: 1 for flag in ("record_shapes", "profile_memory") if getattr(job, flag)},
            "ddp_buckets_simulated": "All of it: a script wrote these events, and no GPU ran.",
            "host_name": own.host,
            **own.header,
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": BASE_NS,
            "traceEvents": self.events.all(),
            "traceName": f"rank{self.rank}.pt.trace.json",
        }

    def _forward(self):
        job, events, batch = self.job, self.events, self.own.batch_size
        with events.label("DataParallel.forward" if job.data_parallel else "DistributedDataParallel.forward"):
            if job.data_parallel:
                events.operator("Scatter", [[batch, job.shapes[-1][-1]]])
                with events.span("Broadcast", job.shapes):
                    self._copy_between_gpus("Broadcast")
            for shape in reversed(job.shapes):
                with events.span("aten::linear", [[self._samples(), shape[-1]], shape]):
                    self._compute(job.forward_us_per_sample * self._samples() / len(job.shapes), replicated=True)
                    self._allocate(self.activations, self._activation_bytes())

    def _backward(self, reduces):
        job, events, arrivals = self.job, self.events, []
        for _ in job.shapes if job.data_parallel else ():
            self._differentiate()
        if job.data_parallel:
            with events.span(NODE + "BroadcastBackward"), events.span("ReduceAddCoalesced"):
                self._copy_between_gpus("Reduce_Sum_f32")
        closers = {bucket[-1]: job.bytes_of(bucket) for bucket in job.buckets}
        for position, (shape, size_bytes) in enumerate(zip(job.shapes, job.parameter_bytes, strict=True)):
            if not job.data_parallel:
                self._differentiate()
            self._allocate(self.gradients, size_bytes)
            with events.span(NODE + _GRADIENT):
                events.operator(_GRADIENT, [shape])
                if job.data_parallel:
                    continue
                with events.span("torch::distributed::reducer::mul_out", [shape]):
                    events.operator("aten::mul", [shape, [], shape])
                if job.bucket_views:
                    self._free(self.gradients)
                if reduces and position in closers:
                    arrivals.append(self.all_reduce(closers[position], "0", range(job.world_size)))
        return arrivals

    def _differentiate(self):
        with self.events.span(NODE + "AddmmBackward0"), self.events.span("AddmmBackward0"):
            pass_us = self.job.backward_us_per_sample * self._samples()
            self._compute(pass_us / len(self.job.shapes), replicated=True)
            self._free(self.activations)

    def all_reduce(self, size_bytes, group_name, ranks):
        events, size, elements = self.events, len(ranks), size_bytes // DTYPES[self.job.dtype][0]
        details = {
            "Collective name": "allreduce",
            "dtype": DTYPES[self.job.dtype][2],
            "In msg nelems": elements,
            "Out msg nelems": elements,
            "Group size": size,
            "Process Group Name": group_name,
            "Process Group Description": "default_pg" if group_name == "0" else "undefined",
        }
        with (
            events.span("c10d::allreduce_", [[[elements]]]),
            events.span("record_param_comms", [[[elements]]], details),
            events.label("nccl:all_reduce", [[elements]]),
        ):
            # NCCL launches nothing for a group of one.
            correlation = events.launch("cudaLaunchKernelExC") if size > 1 else None

        def write_kernel(start_us, end_us):
            if correlation:
                name = _KERNEL.format("AllReduce_Sum_f32")
                events.kernel(name, start_us, end_us, correlation, self.device, 20, details)
                events.kernel("nccl:all_reduce", start_us, end_us, None, self.device, 20, cat="gpu_user_annotation")

        return max(self.gpu_us, events.now_us), write_kernel

    def _copy_between_gpus(self, kind):
        self._compute(self.job.transfer_us(sum(self.job.parameter_bytes)) / 2, _KERNEL.format(kind), replicated=True)

    def _compute(self, time_us, name="ampere_sgemm_128x64_nn", *, replicated=False):
        devices = self._devices() if replicated else [self.device]
        correlations = [self.events.launch() for _ in devices]
        start_us = max(self.gpu_us, self.events.now_us)
        self.gpu_us = start_us + time_us * self.own.slowdown * self.chance.gauss(1, self.job.jitter)
        for device, correlation in zip(devices, correlations, strict=True):
            self.events.kernel(name, start_us, self.gpu_us, correlation, device)
        if self.job.host_keeps_pace:
            self.events.now_us = start_us

    def _devices(self):
        return range(self.job.world_size) if self.job.data_parallel else [self.device]

    def _samples(self):
        return self.own.batch_size // len(self._devices())

    def _activation_bytes(self):
        return self.job.activation_bytes_per_sample * self._samples() // len(self.job.shapes)

    def _allocate(self, blocks, size_bytes):
        blocks.append((size_bytes, next(self.addresses)))
        self._report(*blocks[-1])

    def _free(self, blocks):
        size_bytes, address = blocks.pop()
        self._report(-size_bytes, address)

    def _report(self, size_bytes, address):
        if self.job.profile_memory and size_bytes:
            self.allocated += size_bytes
            self.reserved = max(self.reserved, math.ceil(self.allocated / (2 * MIB)) * 2 * MIB)
            self.events.memory(size_bytes, self.allocated, self.reserved, self.device, address)
