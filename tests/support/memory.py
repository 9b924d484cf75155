"""Ranks built in memory, with only what the memory analysis reads. Sizes are in MiB."""

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.advice.memory.account import describe_memory, describe_rank_memory
from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.record import AllocatorStats, Record, RecordedGpu, RecordedProcess
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Slot
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_SIZE, Activity, Allocations, Device, TraceHeader
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.questions.facts import find_facts
from ddp_buckets_plugin.readers.nvidia_smi import read_capture
from tests.support.nvidia_smi import Card
from tests.support.traces import make_run, make_trace

GRADIENT_MIB, PEAK_MIB, RESERVED_MIB = 500, 2700, 2914


def tensor_of(mib):
    return Tensor((mib * MIB // 4,), "float32")


def reduction(mib=GRADIENT_MIB, **overrides):
    slots = (Slot(tensor=tensor_of(mib), ready=0),)
    bucket = BucketContents(wrapper=0, size_bytes=mib * MIB, wire_bytes=mib * MIB, dtype="float32", slots=slots)
    fields = {"has_reducer": True, "buckets": (bucket,), "parameters": slots, "bucket_views": False}
    return Reduction(**({"passes": (), "roles": ()} | fields | overrides))


def kernels(*devices):
    """One kernel of 10 µs on each of the devices in turn."""
    start_us = 10.0 * np.arange(len(devices))
    return Activity(start_us, start_us + 10, start_us, np.array(devices, np.int32))


def allocations(*rows):
    """Each row is a device, its allocated total and its reserved total."""
    device, allocated, reserved = np.array(rows, np.int64).reshape(-1, 3).T
    change = np.diff(allocated, prepend=0) * MIB
    return Allocations(
        np.arange(len(rows), dtype=float),
        change,
        allocated * MIB,
        reserved * MIB,
        device.astype(np.int32),
        np.full(len(rows), NO_SIZE),
    )


def gpu_trace(ordinal, pid, host="node1", visible=2, name=Card.name, rocm=False, profiled=True, **overrides):
    devices = tuple(Device(index, name, Card.total_mib * MIB) for index in range(visible))
    rows = [(ordinal, 1000, RESERVED_MIB), (ordinal, PEAK_MIB, RESERVED_MIB)] if profiled else []
    fields = {"has_kernels": True, "compute": kernels(ordinal), "allocations": allocations(*rows)}
    return make_trace(header=TraceHeader(host=host, pid=pid, devices=devices, rocm=rocm), **(fields | overrides))


def two_ranks(**options):
    """The job of ``stray_context_cards``."""
    return [gpu_trace(rank, 1000 + rank, **options) for rank in range(2)]


def allocator(peak_mib=PEAK_MIB, reserved_mib=RESERVED_MIB, retries=0):
    return AllocatorStats(
        allocated_bytes=0,
        peak_allocated_bytes=peak_mib * MIB,
        reserved_bytes=reserved_mib * MIB,
        peak_reserved_bytes=reserved_mib * MIB,
        retries=retries,
    )


def recorded_gpu(card, ordinal, **fields):
    """What the recorder writes of a card that NVML describes."""
    processes = tuple(RecordedProcess(process.pid, process.mib * MIB) for process in card.processes)
    known = {"index": card.index, "uuid": card.uuid, "name": card.name, "processes": processes}
    sizes = {"total_bytes": card.total_mib * MIB, "used_bytes": card.used_mib * MIB}
    return RecordedGpu(ordinal=ordinal, **(known | sizes | fields))


def record(model_device, gpus, **fields):
    return Record(torch_version="2.13.0", model_device=model_device, gpus=tuple(gpus), **fields)


def evidence_of(traces, files=None, world_size=None, reduced=None):
    """``files`` maps the names of captures to their text."""
    captures = tuple(read_capture(text.encode(), name) for name, text in (files or {}).items())
    by_rank = traces if isinstance(traces, dict) else dict(enumerate(traces))
    reductions = dict.fromkeys(by_rank, reduced or reduction())
    return gather_evidence(make_run(by_rank, world_size or len(traces), reductions=reductions, side_evidence=captures))


def account(traces, files=None, **options):
    """Account for the ranks, and check what must hold for any evidence."""
    facts = find_facts(evidence_of(traces, files, **options))
    ranks = {rank.rank: describe_rank_memory(rank.memory) for rank in facts.ranks}
    result = replace(facts.account, ranks=ranks, summary=describe_memory(facts))
    for memory in result.ranks.values():
        assert all(part.bytes > 0 for part in memory.parts)
        assert sum(part.bytes for part in memory.parts) == (memory.total_bytes or 0)
    return result


def contexts(result):
    """Return each rank's extra contexts as pairs of GPU and MiB."""
    found = (memory.extra_contexts for memory in result.ranks.values())
    return [None if own is None else [(c.gpu, c.bytes and c.bytes // MIB) for c in own] for own in found]


def parts(memory):
    return [(part.category, part.bytes / MIB) for part in memory.parts]
