"""Write the bundled example in which one GPU holds 4189 MiB and the other 3614. No GPU takes part in it.

    python -m scripts.make_extra_context_example [FOLDER]

The parameters and buckets are those recorded in the real ``vgg16`` example. Times and memory are made up.
"""

import argparse
import gzip
import json
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ddp_buckets_plugin.model.record import (
    RECORD_KEY,
    AllocatorStats,
    Record,
    RecordedContext,
    RecordedGpu,
    RecordedProcess,
)
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.records.codec import decode_record, encode_record
from tests.support.nccl_traces import Job, Rank, build_traces
from tests.support.nvidia_smi import Card, stray_context_cards, table

EXAMPLES = Path(__file__).resolve().parents[1] / "ddp_buckets_plugin" / "examples"
LABEL = "No GPU ran. The parameters and buckets are those of a real VGG16-BN run; times and memory are made up."
HOST = "example-host"
GPU_NAME, GPU_MIB = "NVIDIA GeForce GTX 1080 Ti", 11264
PIDS = (24310, 24311)
BATCH_SIZE = 8
RESERVED_BYTES = 2914 * MIB


def real_record() -> Record:
    trace = json.loads(gzip.decompress((EXAMPLES / "vgg16" / "rank0.pt.trace.json.gz").read_bytes()))
    return decode_record(trace[RECORD_KEY])


def job_of(record: Record) -> Job:
    [wrapper] = record.wrappers
    rank = partial(Rank, batch_size=BATCH_SIZE, host=HOST, gpu_name=GPU_NAME, gpu_bytes=GPU_MIB * MIB)
    return Job(
        steps=5,
        shapes=tuple(wrapper.parameters[position].tensor.shape for position in wrapper.ready_order),
        profile_memory=True,
        forward_us_per_sample=5800,
        backward_us_per_sample=14000,
        optimizer_us=6000,
        activation_bytes_per_sample=96 * MIB,
        host_keeps_pace=True,
        link_bytes_per_s=8.5e9,
        ranks={0: rank(pid=PIDS[0]), 1: rank(pid=PIDS[1], slowdown=1.005)},
    )


def add_momentum(trace: dict[str, Any], momentum_bytes: int) -> AllocatorStats:
    """Raise the allocator's totals by the optimizer's state, which the builder knows nothing of."""
    totals = [event["args"] for event in trace["traceEvents"] if event["name"] == "[memory]"]
    for total in totals:
        total["Total Allocated"] += momentum_bytes
        total["Total Reserved"] = RESERVED_BYTES
    return AllocatorStats(
        allocated_bytes=totals[-1]["Total Allocated"],
        peak_allocated_bytes=max(total["Total Allocated"] for total in totals),
        reserved_bytes=RESERVED_BYTES,
        peak_reserved_bytes=RESERVED_BYTES,
    )


def recorded_gpu(card: Card, rank: int, allocator: AllocatorStats) -> RecordedGpu:
    """Each rank has a context on its own GPU and, never having set its device, on GPU 0."""
    has_context = card.index in (0, rank)
    return RecordedGpu(
        ordinal=card.index,
        index=card.index,
        uuid=card.uuid,
        name=card.name,
        total_bytes=card.total_mib * MIB,
        used_bytes=card.used_mib * MIB,
        has_context=has_context,
        context=RecordedContext(stage="startup", iteration=0) if has_context else None,
        allocator=allocator if card.index == rank else None,
        processes=tuple(RecordedProcess(process.pid, (process.mib or 0) * MIB) for process in card.processes or ()),
    )


def write_example(folder: Path) -> None:
    record = real_record()
    job = job_of(record)
    momentum_bytes = sum(job.parameter_bytes)
    cards = stray_context_cards(*PIDS)
    for card in cards:
        card.name, card.total_mib = GPU_NAME, GPU_MIB
    folder.mkdir(parents=True, exist_ok=True)
    for rank, trace in enumerate(build_traces(job)):
        allocator = add_momentum(trace, momentum_bytes)
        own_record = Record(
            torch_version=record.torch_version.partition("+")[0],
            host=HOST,
            pid=PIDS[rank],
            wrappers=tuple(replace(wrapper, buffer_bytes=0) for wrapper in record.wrappers),
            optimizer="SGD",
            optimizer_bytes=momentum_bytes,
            batch_size=BATCH_SIZE,
            iteration=job.first_step,
            model_device=rank,
            current_device=0,
            gpus=tuple(recorded_gpu(card, rank, allocator) for card in cards),
        )
        document = {RECORD_KEY: json.loads(encode_record(own_record)), **trace, "ddp_buckets_simulated": LABEL}
        (folder / f"rank{rank}.pt.trace.json.gz").write_bytes(gzip.compress(json.dumps(document).encode(), mtime=0))
    (folder / "nvidia-smi.txt").write_text(f"Simulated: this table is made up.\n{table(cards)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=EXAMPLES / "extra-context-simulated")
    write_example(parser.parse_args().folder)


if __name__ == "__main__":
    main()
