"""Large traces for the benchmarks: a short one is made or recorded, and then repeated up to a size."""

import gzip
import json
import re
from pathlib import Path

import numpy as np

_LIST_START = re.compile(rb'"traceEvents":\s*\[')
_EVENT = re.compile(rb"\n  \{.*?\n  \}", re.DOTALL)
_WRITTEN_ONCE = re.compile(rb'"ph": "M"|"cat": "Trace"|"s": "g"')
#: The numbers that must not recur: times, steps, autograd's nodes, and the ids that link events.
_NUMBERS = re.compile(
    rb'(?:("ts": )|("ProfilerStep#)|("Sequence number": )'
    rb'|"(?:correlation|External id|id|Python id|Python parent id)": )([1-9]\d*)'
)


def simulate_nccl(path: Path) -> None:
    """Three steps of a made-up GPU job with as many parameters as ResNet-50."""
    from tests.support.kineto import kineto_text
    from tests.support.nccl_traces import SHAPES, Job, build_traces

    path.write_bytes(kineto_text(build_traces(Job(shapes=SHAPES * 20))[0], key_per_line=False))


def record_gloo(path: Path, with_stack: bool) -> None:
    """Six steps of a small transformer under DDP, with shapes, and with either Python stacks or memory."""
    from tests.support.gloo import run_ranks

    run_ranks(_train, 2, path, with_stack)


def _train(path: Path, with_stack: bool) -> None:
    import torch
    from torch import nn, profiler

    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    schedule = profiler.schedule(wait=2, warmup=1, active=6, repeat=1)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU],
        schedule=schedule,
        record_shapes=True,
        with_stack=with_stack,
        profile_memory=not with_stack,
    ) as profiling:
        for _ in range(9):
            optimizer.zero_grad()
            model(torch.randn(8, 16, 64)).sum().backward()
            optimizer.step()
            profiling.step()
    if torch.distributed.get_rank() == 0:
        profiling.export_chrome_trace(str(path))


def repeat_trace(source: Path, folder: Path, size_bytes: float, ranks: int) -> None:
    """Write a trace for each rank, as text, since the reader's speed depends on the profiler's own layout."""
    text = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    opening = _LIST_START.search(text)
    found = list(_EVENT.finditer(text, opening.end())) if opening else []
    if not opening or not found:
        raise SystemExit(f"{source} is not laid out as the profiler writes its traces")
    once = b"".join(b"," + event[0] for event in found if _WRITTEN_ONCE.search(event[0]))
    events = b",".join(event[0] for event in found if not _WRITTEN_ONCE.search(event[0]))
    template, numbers, strides = _cut_out_numbers(events)
    # Gzip members can be joined, so all ranks share the compressed events.
    members = [
        gzip.compress(b"," * bool(copy) + template % tuple((numbers + copy * strides).tolist()), 6)
        for copy in range(max(1, round(size_bytes / len(events))))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(ranks):
        head, tail = (_as_rank(part, rank, ranks) for part in (text[: opening.end()], text[found[-1].end() :]))
        with (folder / f"rank{rank}.pt.trace.json.gz").open("wb") as file:
            file.writelines([gzip.compress(head, 1), *members, gzip.compress(once + tail, 1)])


def _cut_out_numbers(events: bytes) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Return the text with a hole for each number, the numbers, and by how much each grows from copy to copy."""
    found = list(_NUMBERS.finditer(events))
    numbers = np.array([int(one[4]) for one in found])
    kinds = np.array([next((group for group in (1, 2, 3) if one[group]), 0) for one in found])
    strides = np.zeros_like(numbers)
    for kind in set(kinds.tolist()):
        strides[kinds == kind] = np.ptp(numbers[kinds == kind]) + 1
    spans = re.findall(rb'"ts": (\d+)[.\d]*,\s*"dur": (\d+)', events)
    strides[kinds == 1] = max(int(start) + int(length) for start, length in spans) - numbers[kinds == 1].min() + 2
    template = _NUMBERS.sub(lambda one: one[0].removesuffix(one[4]) + b"%d", events.replace(b"%", b"%%"))
    return template, numbers, strides


def _as_rank(text: bytes, rank: int, ranks: int) -> bytes:
    text = re.sub(rb'"rank": \d+', b'"rank": %d' % rank, text)
    text = re.sub(rb'"(world_size|pg_size)": \d+', rb'"\1": %d' % ranks, text)
    return re.sub(rb'"ranks": \[[^]]*\]', b'"ranks": ' + json.dumps(list(range(ranks))).encode(), text)
