"""Runs torch-tb-profiler's library on a window's traces, in a process of its own.

It takes the run's folder as its argument and a ``TbProfilerRequest`` on stdin, and leaves a ``TbProfilerReading`` in
its working folder. The library takes many times a trace's size in memory and cannot be interrupted, so
it stays out of the server.
"""

import logging
import shutil
import sys
from pathlib import Path
from typing import Any

import msgspec

from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.logdir.storage import list_files, open_file
from ddp_buckets_plugin.tb_profiler.table import RESULT_FILE, TbProfilerOperation, TbProfilerReading, TbProfilerRequest

_GZIP_MAGIC = b"\x1f\x8b"
#: The element types that the library knows the width of.
_SIZED_TYPES = {"long int", "float", "int", "c10::Half", "c10::BFloat16", "unsigned char"}


def main() -> None:
    logging.disable(logging.CRITICAL)
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=TbProfilerRequest)
    Path(RESULT_FILE).write_bytes(msgspec.msgpack.encode(_read(sys.argv[1], request)))


def _read(folder: str, request: TbProfilerRequest) -> TbProfilerReading:
    from torch_tb_profiler.profiler.data import DistributedRunProfileData
    from torch_tb_profiler.profiler.loader import RunLoader
    from torch_tb_profiler.profiler.trace import GlooOpNameSet, NcclOpNameSet

    names = (*NcclOpNameSet, *GlooOpNameSet)
    stored = {file.name: file for file in list_files(folder)[0]}
    profiles, dropped, events = {}, [], []
    # The rank asked for goes first: without it there is no table, whatever the others hold.
    for rank in sorted(request.files, key=lambda rank: rank != request.rank):
        try:
            profile = _parse(rank, stored[request.files[rank]])
        except Exception as error:  # The library drops a file on any error, and so must its stand-in.
            if rank == request.rank:
                return TbProfilerReading(failure=ascii(f"{type(error).__name__}: {error}")[1:-1])
            dropped.append(rank)
            continue
        profiles[rank] = DistributedRunProfileData(profile)
        if rank == request.rank:
            events = [event for event in profile.events if event.name in names]
        del profile
    calls = {rank: data.comm_node_list or [] for rank, data in profiles.items()}
    result = RunLoader("run", ".", None)._process_distributed_profiles(list(profiles.values()), None)
    rows = result.comm_ops["data"][str(request.rank)]["rows"] if result else []
    return TbProfilerReading(
        operations=tuple(_operation(row, events, calls, request.rank) for row in rows),
        known_names=names,
        call_counts={rank: len(nodes) for rank, nodes in calls.items()},
        dropped_ranks=tuple(dropped),
    )


def _parse(rank: int, file: StoredFile) -> Any:
    """Hand the library a copy whose name tells the truth about compression, as it goes by the name."""
    from torch_tb_profiler.profiler.data import RunProfileData

    copy = Path("trace.json")
    with open_file(file) as source, copy.open("wb") as target:
        head = source.read(len(_GZIP_MAGIC))
        target.write(head)
        shutil.copyfileobj(source, target)
    if head == _GZIP_MAGIC:
        copy = copy.replace("trace.json.gz")
    return RunProfileData.parse(str(rank), None, str(copy), ".")


def _operation(row: list[Any], events: list[Any], calls: dict[int, list[Any]], rank: int) -> TbProfilerOperation:
    name, *values = row
    own = [(position, node) for position, node in enumerate(calls[rank]) if node.name == name]
    copies = {(event.external_id, event.ts) for event in events if event.category == "gpu_user_annotation"}
    on_host = [event for event in events if event.name == name and event.category != "gpu_user_annotation"]
    types = {kind for _, node in own if node.input_shape for kind in node.input_type or ()}
    return TbProfilerOperation(
        name=name,
        values=tuple(map(float, values)),
        host_calls=len(on_host),
        host_calls_with_shapes=sum(bool(event.input_shape) for event in on_host),
        gpu_copies=sum((node.external_id, node.start_time) in copies for _, node in own),
        calls_with_kernels=sum(len(node.kernel_ranges) > 1 for _, node in own),
        unsized_types=tuple(sorted(types - _SIZED_TYPES)),
        mispaired_calls=sum(_differ([nodes[position] for nodes in calls.values()]) for position, _ in own),
    )


def _differ(partners: list[Any]) -> bool:
    return any((node.name, node.input_shape) != (partners[0].name, partners[0].input_shape) for node in partners)


if __name__ == "__main__":
    main()
