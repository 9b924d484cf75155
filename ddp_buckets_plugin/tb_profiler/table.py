"""torch-tb-profiler's own table for a run, beside ours."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.workers import ONE_THREAD
from ddp_buckets_plugin.logdir.storage import absolute
from ddp_buckets_plugin.schema.comparison import TbProfilerTable
from ddp_buckets_plugin.schema.report import RunReport
from ddp_buckets_plugin.tb_profiler.comparison import TbProfilerReading, compare_tables

RESULT_FILE = "reading.msgpack"

_TIMEOUT_S = 300.0
_NOT_INSTALLED = (
    "torch-tb-profiler is not installed. Install this package with its `profiler` extra, or run "
    "`pip install torch-tb-profiler==0.4.3`, and restart TensorBoard."
)


class TbProfilerRequest(msgspec.Struct, frozen=True):
    rank: int
    #: By rank, the traces of the report's window.
    files: dict[int, str]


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
