"""Our stats table beside torch-tb-profiler's. A cause is named only where this run's traces show it."""

import importlib.util
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.logdir.storage import absolute
from ddp_buckets_plugin.loading.workers import ONE_THREAD
from ddp_buckets_plugin.model.collective import ROOTED
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.schema.communication import OperationStats
from ddp_buckets_plugin.schema.comparison import TbProfilerCell, TbProfilerRow, TbProfilerTable
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.report import RunReport

RESULT_FILE = "reading.msgpack"
_TIMEOUT_S = 300.0
_NOT_INSTALLED = (
    "torch-tb-profiler is not installed. Install this package with its `profiler` extra, or run "
    "`pip install torch-tb-profiler==0.4.3`, and restart TensorBoard."
)
_BELIEVE_OURS = "Believe ours"
_NOT_KNOWN = "The cause is not known: none of torch-tb-profiler's known faults shows here, so neither figure is proven."


class TbProfilerRequest(msgspec.Struct, frozen=True):
    rank: int
    #: By rank, the traces of the report's window.
    files: dict[int, str]


class TbProfilerOperation(Struct, frozen=True, kw_only=True):
    """A row of torch-tb-profiler's table, and what it was made from."""

    name: str
    #: In the order of the columns.
    values: tuple[float, ...]
    host_calls: int
    host_calls_with_shapes: int
    #: Of the calls that it counted, those for which it took the GPU's copy of the annotation.
    gpu_copies: int = 0
    #: Those to which it tied a kernel.
    calls_with_kernels: int = 0
    #: Those that it paired with another rank's call of a different name or shape.
    mispaired_calls: int = 0
    unsized_types: tuple[str, ...] = ()

    @property
    def calls(self) -> int:
        return int(self.values[0])


class TbProfilerReading(Struct, frozen=True, kw_only=True):
    operations: tuple[TbProfilerOperation, ...] = ()
    known_names: tuple[str, ...] = ()
    #: By rank.
    call_counts: dict[int, int] = {}
    #: The ranks whose files it could not parse.
    dropped_ranks: tuple[int, ...] = ()
    #: Its error on the file of the rank asked for.
    failure: str | None = None


_Explainer = Callable[[OperationStats, TbProfilerOperation, TbProfilerReading], str | None]


class _Column(NamedTuple):
    title: str
    field: str
    unit: Literal["us", "bytes", "count"]
    explain: _Explainer


def tb_profiler_table(folder: str, report: RunReport, rank: int, timeout_s: float = _TIMEOUT_S) -> TbProfilerTable:
    ours = next((each for each in report.ranks if each.rank == rank), None)
    if ours is None:
        raise UsageError(f"Run {report.name} has no trace of rank {rank}.")
    if importlib.util.find_spec("torch_tb_profiler") is None:
        return TbProfilerTable(rank=rank, unknown=_NOT_INSTALLED)
    request = TbProfilerRequest(rank, {each.rank: each.file for each in report.ranks})
    with tempfile.TemporaryDirectory(prefix="ddp-buckets-") as scratch:
        failure = _run_worker(absolute(folder), request, scratch, timeout_s)
        if failure:
            return TbProfilerTable(rank=rank, unknown=failure)
        reading = msgspec.msgpack.decode(Path(scratch, RESULT_FILE).read_bytes(), type=TbProfilerReading)
    return compare_tables(ours, reading)


def _run_worker(folder: str, request: TbProfilerRequest, scratch: str, timeout_s: float) -> str | None:
    """Return what went wrong, if anything did."""
    # The worker starts in the scratch folder, so it needs this process's import path spelled out.
    import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    try:
        worker = subprocess.run(
            [sys.executable, "-m", f"{__package__}.worker", folder],
            input=msgspec.msgpack.encode(request),
            cwd=scratch,
            env={**os.environ, **ONE_THREAD, "PYTHONPATH": import_path},
            capture_output=True,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        return f"torch-tb-profiler did not finish these traces in {timeout_s:g} s and was stopped."
    if worker.returncode < 0:
        return f"torch-tb-profiler was ended by signal {-worker.returncode}, perhaps for want of memory."
    if worker.returncode:
        last_line = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"torch-tb-profiler failed: {last_line}"
    return None


def _explain_calls(ours: OperationStats, theirs: TbProfilerOperation, _: TbProfilerReading) -> str | None:
    if theirs.host_calls != ours.calls:
        return None
    if theirs.calls < ours.calls:
        cause = "It keeps one call for each `External id`, and here some share one."
    elif theirs.gpu_copies:
        cause = "It also counts the GPU's copies of annotations that match no call in the window."
    else:
        return None
    return f"{cause} {_BELIEVE_OURS}: the trace has {counted(ours.calls, 'call')}."


def _explain_size(ours: OperationStats, theirs: TbProfilerOperation, reading: TbProfilerReading) -> str | None:
    if ours.total_bytes is None:
        if theirs.host_calls_with_shapes == theirs.host_calls and not theirs.unsized_types:
            return None
        return "The trace lacks the size of some calls, and it counts each as 0. The true total is unknown."
    if theirs.values[1] > ours.total_bytes:
        return None if theirs.calls == ours.calls else _explain_calls(ours, theirs, reading)
    if shapeless := theirs.host_calls - theirs.host_calls_with_shapes:
        return (
            f"It reads sizes only from a call's input shapes, which {shapeless:,} of these "
            f"{counted(theirs.host_calls, 'call')} lack, as they do without `record_shapes=True`, and counts 0. "
            f"{_BELIEVE_OURS}: it is the element count and type that NCCL itself wrote into the trace."
        )
    if theirs.gpu_copies:
        return (
            f"For {theirs.gpu_copies:,} of {counted(theirs.calls, 'call')} it takes the GPU's copy of the annotation, "
            f"which has no shapes, and counts 0 bytes. {_BELIEVE_OURS}: it comes from the calls themselves."
        )
    if theirs.unsized_types:
        types = ", ".join(f"`{name}`" for name in theirs.unsized_types)
        return f"It does not know the width of {types} and counts such tensors as 0 bytes. {_BELIEVE_OURS}."
    return None if theirs.calls == ours.calls else _explain_calls(ours, theirs, reading)


def _explain_latency(ours: OperationStats, theirs: TbProfilerOperation, reading: TbProfilerReading) -> str | None:
    if not ours.name.startswith("nccl:"):
        if theirs.gpu_copies:
            return f"It times the GPU's copy of the annotation, not gloo's work on the host. {_BELIEVE_OURS}."
        return None if theirs.calls == ours.calls else _explain_calls(ours, theirs, reading)
    if theirs.gpu_copies:
        timed = "the GPU's annotation around each call's kernels, not the kernels themselves"
        if theirs.gpu_copies < theirs.calls:
            timed = f"the GPU's annotation for {theirs.gpu_copies:,} calls and the host's launch for the others"
    elif theirs.calls_with_kernels:
        timed = "the host's launch of each call as well as its kernel"
    else:
        timed = "only the host's launch of each call, as it tied no NCCL kernel to a call"
    if ours.total_latency_us is None:
        return f"It times {timed}. The trace has no kernel for these calls, so their true time is unknown."
    return f"It times {timed}. {_BELIEVE_OURS}: it is the time that the kernels ran."


def _explain_transfer(ours: OperationStats, theirs: TbProfilerOperation, reading: TbProfilerReading) -> str | None:
    if not _agree(ours.total_latency_us, theirs.values[3]):
        cause = _explain_latency(ours, theirs, reading)
        return cause and f"It starts from the same spans as its latency. {cause}"
    if theirs.mispaired_calls:
        return (
            f"It pairs the ranks' calls by the order in which they started, and {theirs.mispaired_calls:,} of "
            f"{theirs.calls:,} met a call of another name or size. {_BELIEVE_OURS}: it pairs them in launch order."
        )
    if ours.name.partition(":")[2] in ROOTED:
        return f"It takes the shortest rank's time, but a sender returns once its data is buffered. {_BELIEVE_OURS}."
    if reading.dropped_ranks:
        return (
            f"It could not read {counted(len(reading.dropped_ranks), 'rank')} and counts the wait for them as "
            f"transfer. {_BELIEVE_OURS}."
        )
    return None


def compare_tables(ours: RankReport, reading: TbProfilerReading) -> TbProfilerTable:
    if not reading.operations:
        return TbProfilerTable(rank=ours.rank, unknown=_why_no_table(ours, reading))
    own = {stats.name: stats for stats in ours.communication}
    other = {operation.name: operation for operation in reading.operations}
    rows = tuple(_row(name, own.get(name), other.get(name), reading) for name in [*own, *other.keys() - own.keys()])
    cells = [cell for row in rows for cell in row.cells]
    differing = sum(cell.explanation is not None for cell in cells)
    summary = f"{differing} of {len(cells)} cells differ." if differing else "The two tables agree in every cell."
    return TbProfilerTable(rank=ours.rank, rows=rows, summary=summary)


def _why_no_table(ours: RankReport, reading: TbProfilerReading) -> str:
    if reading.failure:
        return f"torch-tb-profiler cannot read `{ours.file}`: {reading.failure}"
    counts = sorted(set(reading.call_counts.values()))
    if counts == [0]:
        return "torch-tb-profiler finds none of the calls that it knows, and shows no Distributed view for this run."
    if len(counts) > 1:
        return (
            f"torch-tb-profiler pairs calls by position and finds from {counts[0]:,} to {counts[-1]:,} on the ranks, "
            "so it shows no Distributed view for this run."
        )
    return "torch-tb-profiler shows no Distributed view for this run."


def _row(
    name: str, ours: OperationStats | None, theirs: TbProfilerOperation | None, reading: TbProfilerReading
) -> TbProfilerRow:
    cells = []
    for index, column in enumerate(_COLUMNS):
        own = getattr(ours, column.field, None)
        other = theirs.values[index] if theirs else None
        if _agree(own, other, exact=not column.title.startswith("Avg") and column.unit != "us"):
            explanation = None
        elif ours and theirs:
            explanation = column.explain(ours, theirs, reading) or _NOT_KNOWN
        elif name not in reading.known_names:
            explanation = f"It knows only five collectives by name and leaves `{name}` out. {_BELIEVE_OURS}."
        else:
            explanation = _NOT_KNOWN
        cells.append(
            TbProfilerCell(column=column.title, unit=column.unit, ours=own, theirs=other, explanation=explanation)
        )
    return TbProfilerRow(name=name, cells=tuple(cells))


def _agree(ours: float | None, theirs: float | None, exact: bool = False) -> bool:
    """It rounds averages, and loses fractions of a microsecond in timestamps of sixteen digits."""
    if ours is None or theirs is None or exact:
        return ours == theirs
    return math.isclose(ours, theirs, rel_tol=1e-7, abs_tol=1.0)


_COLUMNS = (
    _Column("Calls", "calls", "count", _explain_calls),
    _Column("Total Size", "total_bytes", "bytes", _explain_size),
    _Column("Avg Size", "avg_bytes", "bytes", _explain_size),
    _Column("Total Latency", "total_latency_us", "us", _explain_latency),
    _Column("Avg Latency", "avg_latency_us", "us", _explain_latency),
    _Column("Data Transfer Time", "transfer_us", "us", _explain_transfer),
    _Column("Avg Data Transfer Time", "avg_transfer_us", "us", _explain_transfer),
)
