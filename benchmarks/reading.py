"""`ddp-buckets report` on large traces and many ranks, beside the time that other tools take just to load them."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.measuring import Cost, Figure, at_least, at_most, measure, median
from benchmarks.workspace import Workspace

_REPEATS = 5

_INFLATE = """
import pathlib, sys
from isal import igzip
for path in pathlib.Path(sys.argv[1]).iterdir():
    with igzip.open(path) as stream:
        while stream.read(1 << 18):
            pass
"""

#: By environment: the tool's name, and its leanest way to load a folder.
_PEERS = {
    "torch-tb-profiler": (
        "torch-tb-profiler",
        """
import pathlib, sys, tempfile
from torch_tb_profiler.profiler.data import RunProfileData
(path,) = pathlib.Path(sys.argv[1]).iterdir()
with tempfile.TemporaryDirectory() as scratch:
    assert RunProfileData.parse("worker", None, str(path), scratch).events
""",
    ),
    "hta": (
        "HolisticTraceAnalysis",
        """
import os, sys
from hta.trace_analysis import TraceAnalysis
assert len(TraceAnalysis(trace_dir=sys.argv[1]).t.traces) == len(os.listdir(sys.argv[1]))
""",
    ),
}


def one_trace(name: str, workspace: Workspace) -> Iterator[Figure]:
    traces = workspace.traces(name)
    ours, peers = _side_by_side(workspace, traces, _PEERS, _REPEATS)
    yield Figure("`report`, cold", ours)
    turns = [(*cold_runs(traces, 1), _inflation(traces)) for _ in range(_REPEATS)]
    beside, inflating = (median(costs) for costs in zip(*turns, strict=True))
    yield Figure("Inflating alone", inflating)
    yield at_most("CPU over that of inflating", beside.cpu_s / inflating.cpu_s, 6)
    for label, theirs in peers.items():
        yield Figure(label, theirs)
        yield at_least(f"CPU, {label} over ours", theirs.cpu_s / ours.cpu_s, 30)
        yield at_least(f"Memory, {label} over ours", theirs.peak_mib / ours.peak_mib, 20)


def ten_times(workspace: Workspace) -> Iterator[Figure]:
    small, large = in_turn(workspace.traces("nccl-300mb"), workspace.traces("nccl-3gb"))
    yield Figure("`report`, cold", large)
    yield Figure("Inflating alone", _inflation(workspace.traces("nccl-3gb")))
    yield at_most("CPU over that for 300 MB", large.cpu_s / small.cpu_s, 11)
    yield at_most("Memory", large.peak_mib, 400, " MiB")


def many_ranks(workspace: Workspace) -> Iterator[Figure]:
    traces = workspace.traces("ranks-256")
    # torch-tb-profiler starts a process for every file at once, which no ordinary machine survives here.
    ours, peers = _side_by_side(workspace, traces, ["hta"], 2)
    yield Figure("`report`, cold", ours)
    yield Figure("Inflating alone", _inflation(traces))
    yield at_least("Cores busy", ours.cpu_s / ours.wall_s, 0.8 * min(os.cpu_count() or 1, 2), "")
    for label, theirs in peers.items():
        yield Figure(label, theirs)
        yield at_least(f"CPU, {label} over ours", theirs.cpu_s / ours.cpu_s, 10)


def thousand_ranks(workspace: Workspace) -> Iterator[Figure]:
    quarter, whole = in_turn(workspace.traces("ranks-256"), workspace.traces("ranks-1024"))
    yield Figure("`report`, cold", whole)
    yield at_most("CPU for each rank, over that for 256 ranks", whole.cpu_s / 4 / quarter.cpu_s, 1.15)
    yield at_most("Memory", whole.peak_mib, 1024, " MiB")


def ten_thousand_ranks(workspace: Workspace) -> Iterator[Figure]:
    (quarter,), (whole,) = (cold_runs(workspace.traces(name), 1) for name in ("ranks-2500", "ranks-10000"))
    yield Figure("`report` on 2,500 ranks, cold", quarter)
    yield Figure("`report`, cold", whole)
    yield at_most("Memory for each rank, over that for 2,500 ranks", whole.peak_mib / 4 / quarter.peak_mib, 1.1)
    yield at_most("CPU for each rank, over that for 2,500 ranks", whole.cpu_s / 4 / quarter.cpu_s, 1.3)
    yield at_most("Memory", whole.peak_mib, 1024, " MiB")


def reopening(workspace: Workspace) -> Iterator[Figure]:
    traces = workspace.traces("ranks-256")
    with tempfile.TemporaryDirectory() as cache_folder:
        cold = _report(traces, cache_folder)
        warm = median([_report(traces, cache_folder) for _ in range(_REPEATS)])
    yield Figure("`report`, cold", cold)
    yield Figure("`report`, from the cache", warm)
    yield at_least("Wall time, cold over cached", cold.wall_s / warm.wall_s, 20)
    yield at_least("CPU, cold over cached", cold.cpu_s / warm.cpu_s, 20)


def _side_by_side(
    workspace: Workspace, traces: Path, peers: Iterable[str], repeats: int
) -> tuple[Cost, dict[str, Cost]]:
    """Measure ours before and after each peer, so that the machine's drift falls on both."""
    ours, theirs = cold_runs(traces, repeats), {}
    for peer in peers if workspace.with_peers else ():
        label, script = _PEERS[peer]
        theirs[label] = measure([workspace.peer_python(peer), "-I", "-c", script, traces])
        ours += cold_runs(traces, repeats)
    return median(ours), theirs


def in_turn(small: Path, large: Path) -> tuple[Cost, Cost]:
    small_costs, large_costs = cold_runs(small, 1), []
    for _ in range(3):
        large_costs += cold_runs(large, 1)
        small_costs += cold_runs(small, 1)
    return median(small_costs), median(large_costs)


def cold_runs(traces: Path, repeats: int) -> list[Cost]:
    """Each with an empty cache, which the command fills as it would for a user."""
    costs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache_folder:
            costs.append(_report(traces, cache_folder))
    return costs


def _report(traces: Path, cache_folder: str) -> Cost:
    command = Path(sysconfig.get_path("scripts"), "ddp-buckets")
    return measure([command, "report", traces], {"DDP_BUCKETS_CACHE": cache_folder})


def _inflation(traces: Path) -> Cost:
    return median([measure([sys.executable, "-c", _INFLATE, traces]) for _ in range(3)])


READING_ROWS: dict[str, Callable[[Workspace], Iterator[Figure]]] = {
    "nccl-300mb": partial(one_trace, "nccl-300mb"),
    "stacks-300mb": partial(one_trace, "stacks-300mb"),
    "nccl-3gb": ten_times,
    "ranks-256": many_ranks,
    "ranks-1024": thousand_ranks,
    "ranks-10000": ten_thousand_ranks,
    "reopen-256": reopening,
}
