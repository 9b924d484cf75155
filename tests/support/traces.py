"""Traces and runs for tests, read in this process and without a cache."""

import io
import json
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.trace import Activity, Allocations, Gradients, ReducerEvents, Trace, TraceHeader
from ddp_buckets_plugin.rank.summary import summarise_rank
from ddp_buckets_plugin.readers.traces.reader import read_trace
from ddp_buckets_plugin.readers.traces.sniff import HEAD_BYTES, may_be_trace
from ddp_buckets_plugin.strategies.ddp.strategy import DDP
from ddp_buckets_plugin.strategies.registry import OTHER_DISTRIBUTED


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
    # Tests put odd text in place of the name of the optimizer's operator, which then is no operator.
    updates = [replace(update, verbs=()) for update in trace.updates]
    bare = msgspec.structs.replace(trace, file="", problems=(), updates=updates, operators=None)
    # Through JSON, which turns NaN into None.
    return json.loads(msgspec.json.encode(bare, enc_hook=np.ndarray.tolist))


def traces_in(folder):
    """By rank. Of two traces of a rank, the one whose name sorts last is kept."""
    paths = [path for path in sorted(Path(folder).iterdir()) if path.is_file()]
    traces = [read(path) for path in paths if may_be_trace(path.name, path.read_bytes()[:HEAD_BYTES])]
    return dict(sorted({trace.header.rank or 0: trace for trace in traces}.items()))


def run_of(folder):
    """The folder's traces as one window."""
    traces = traces_in(folder)
    world_size = next((trace.header.world_size for trace in traces.values() if trace.header.world_size), None)
    problems = tuple(problem for trace in traces.values() for problem in trace.problems)
    return make_run(traces, world_size, Path(folder).name, problems=problems)


def make_run(traces, world_size, name="run", reductions=None, **fields):
    """``traces`` is by rank, and so are ``reductions``, which stand in for what a strategy would recover."""
    pairs = {}
    for rank, trace in traces.items():
        strategy = None
        if reductions:
            like = DDP if reductions[rank].has_reducer else OTHER_DISTRIBUTED
            given = replace(reductions[rank], roles=reductions[rank].roles or ("other",) * len(trace.collectives))
            strategy = replace(like, recover=lambda _, given=given: given)
        pairs[rank] = summarise_rank(trace, strategy)
    summaries = {rank: summary for rank, (summary, _) in pairs.items()}
    return Run(name=name, world_size=world_size, ranks=summaries, detail=lambda rank: pairs[rank][1], **fields)


def with_traces(run, change, ranks=None, reductions=None):
    """The run with ``change`` applied to the traces of all ranks, or of those given."""
    traces = {rank: run.detail(rank).trace for rank in run.ranks}
    traces |= {rank: change(traces[rank]) for rank in ranks or traces}
    return make_run(traces, run.world_size, run.name, reductions, side_evidence=run.side_evidence)


def cut_short(run, rank):
    return with_traces(run, lambda trace: replace(trace, complete=False), [rank])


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
        "gradients": Gradients(times, times, times, indices, indices, np.empty(0, bool)),
        "reducer": ReducerEvents(times, times, indices, indices),
        "allocations": Allocations(times, sizes, sizes, sizes, indices, sizes),
        "tensors": (),
        "modules": (),
    }
    return Trace(**(fields | overrides))
