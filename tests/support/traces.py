"""Traces and runs for tests, read in this process and without a cache."""

import io
import json
from pathlib import Path

import msgspec
import numpy as np

from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.model.trace import Activity, Allocations, Gradients, ReducerEvents, Trace, TraceHeader
from ddp_buckets_plugin.traces.reader import read_trace
from ddp_buckets_plugin.traces.sniff import HEAD_BYTES, may_be_trace


def read(path):
    path = Path(path)
    with path.open("rb") as stream:
        trace = read_trace(stream, path.name)
    assert isinstance(trace, Trace), f"{path}: {trace}"
    return trace


def read_data(data, name="rank0.pt.trace.json", **limits):
    """Whatever the reader makes of some bytes, or of an object as JSON."""
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return read_trace(io.BytesIO(data), name, Limits(**limits))


def figures(trace):
    """All that a trace says but its file and problems, in a form that can be compared."""
    assert isinstance(trace, Trace), trace
    bare = msgspec.structs.replace(trace, file="", problems=())
    # Through JSON, which turns NaN into None.
    return json.loads(msgspec.json.encode(bare, enc_hook=np.ndarray.tolist))


def run_of(folder):
    """The folder's traces as one window. Of two traces of a rank, the one whose name sorts last is kept."""
    folder = Path(folder)
    paths = [path for path in sorted(folder.iterdir()) if path.is_file()]
    traces = [read(path) for path in paths if may_be_trace(path.name, path.read_bytes()[:HEAD_BYTES])]
    by_rank = {trace.header.rank or 0: trace for trace in traces}
    return Run(
        name=folder.name,
        world_size=next((trace.header.world_size for trace in traces if trace.header.world_size), None),
        traces=dict(sorted(by_rank.items())),
        problems=tuple(problem for trace in by_rank.values() for problem in trace.problems),
    )


def make_trace(**overrides):
    """A whole trace in which nothing happens, but for the given fields."""
    times, indices, sizes = np.empty(0, np.float64), np.empty(0, np.int32), np.empty(0, np.int64)
    fields = {
        "file": "rank0.pt.trace.json",
        "header": TraceHeader(),
        "record": None,
        "problems": (),
        "complete": True,
        "has_shapes": False,
        "has_step_marks": False,
        "has_kernels": False,
        "compiled": False,
        "batch_size": None,
        "steps": (),
        "phases": (),
        "collectives": (),
        "compute": Activity(times, times, times, indices),
        "communication": Activity(times, times, times, indices),
        "gradients": Gradients(times, times, times, indices, indices),
        "reducer": ReducerEvents(times, times, indices, indices),
        "allocations": Allocations(times, sizes, sizes, sizes, indices),
        "tensors": (),
        "modules": (),
    }
    return Trace(**(fields | overrides))
