"""Where a job's results go, and how Kineto's JSON becomes a trace file.

Of the job's file system, only the logdir itself is ours. We make it when there is something to put in it, and not the
folders above it, which the job may want to make. Everything else lies in the launcher's scratch folder.
"""

import gzip
import re
import time
from collections.abc import Iterable
from pathlib import Path

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.model.labels import UNFINISHED_LABEL
from ddp_buckets_plugin.recorder.launch.notes import Note, TraceFile

#: In the scratch folder. Results wait there while the folder above the logdir does not exist.
WAITING = "waiting"
_BLOCK_BYTES = 1 << 20


def results_folder(logdir: Path, scratch: Path) -> Path:
    folder = scratch / WAITING if scratch.is_dir() and not logdir.parent.exists() else logdir
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def file_stem(note: Note) -> str:
    return f"{note.host if note.rank is None else f'rank{note.rank}'}.{time.time_ns()}"


def ranks_that_wrote(names: Iterable[str]) -> set[int]:
    """Go by the names of their traces, of which a rank may have several."""
    return {int(found[1]) for name in names if (found := re.match(r"rank(\d+)\.", name))}


def snapshot_name(rank: int | None) -> str:
    return f"oom-rank{rank or 0}.pickle"


def json_path(trace: TraceFile, folder: Path) -> Path:
    return folder / trace.name.removesuffix(".gz")


def compress_trace(trace: TraceFile, source: Path, folder: Path) -> None:
    """Also relabel the step that was under way when the profiler stopped, so that no reader takes it for whole."""
    unfinished, label = f'"ProfilerStep#{trace.steps.stop}"'.encode(), f'"{UNFINISHED_LABEL}"'.encode()
    ending = b""
    with source.open("rb") as text, replacing(folder / trace.name) as partial:
        with gzip.open(partial, "wb", compresslevel=1) as compressed:
            while block := text.read(_BLOCK_BYTES) + text.readline():
                compressed.write(block.replace(unfinished, label))
                ending = block[-2:]
        # Kineto only logs a failure to write.
        if not ending.rstrip().endswith(b"}"):
            raise OSError(f"the profiler's output in {source.parent} is cut short")
