"""The tab in a real TensorBoard: on a logdir of many runs, and on a run of many ranks."""

import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path

import psutil

from benchmarks.measuring import MIB, Figure, at_most
from benchmarks.workspace import Workspace
from tests.support.tensorboard import ask_json, fetch, run_names, serving

_RUNS = 200
_STARTS = 7
_VIEWS = ("timeline", "ranks_timeline", "arrivals", "memory_curve", "plan", "balance")

#: TensorBoard with its built-in plugins and, if the first argument says so, with ours.
_TENSORBOARD = """
import sys
from tensorboard import default, program
plugins = default.get_static_plugins()
if sys.argv.pop(1) == "True":
    from ddp_buckets_plugin.server.loader import DdpBucketsLoader
    plugins.append(DdpBucketsLoader)
tensorboard = program.TensorBoard(plugins)
tensorboard.configure(sys.argv)
tensorboard.main()
"""


def many_runs(workspace: Workspace) -> Iterator[Figure]:
    logdir = workspace.many_runs(_RUNS)
    starts_s = [[_start_s(logdir, with_tab=with_tab) for with_tab in (False, True)] for _ in range(_STARTS)]
    without_s, with_s = (statistics.median(column) for column in zip(*starts_s, strict=True))
    yield Figure("Start to first reply, without and with the tab", f"{without_s:.2f} s, {with_s:.2f} s")
    yield at_most("Start with the tab over start without", with_s / without_s, 1.1)
    with _tensorboard(logdir, with_tab=True) as (_, url, cache_folder):
        started = time.monotonic()
        names = run_names(url)
        yield Figure(f"Listing {len(names)} runs", f"{time.monotonic() - started:.2f} s")
        yield at_most("Files parsed to list them", len(list(cache_folder.iterdir())), 0, "")
        ask_json(url, "runs", summaries=1)
        started = time.monotonic()
        ask_json(url, "run", run=names[-1])
        yield Figure("Opening the last run while all are queued", f"{time.monotonic() - started:.2f} s")
        ready = sum(run["state"] == "ready" for run in ask_json(url, "runs")["runs"])
        yield at_most("Other runs read by then", ready - 1, 2, "")


def many_ranks(traces: str, workspace: Workspace) -> Iterator[Figure]:
    with _tensorboard(workspace.traces(traces), with_tab=True) as (process, url, _):
        (name,) = run_names(url)
        first_screen = sum(len(_body(url, route, name)) for route in ("runs", "run"))
        yield at_most("The first screen's data, not compressed", first_screen / 1e3, 1000, " kB")
        for route in _VIEWS:
            started = time.monotonic()
            size_kb = len(_body(url, route, name)) / 1e3
            yield Figure(f"`{route}`", f"{size_kb:,.0f} kB in {time.monotonic() - started:.2f} s")
        resident = sum(member.memory_info().rss for member in (process, *process.children()))
        yield at_most("Memory of TensorBoard and its workers afterwards", resident / MIB, 1024, " MiB")


def _body(url: str, route: str, run: str) -> bytes:
    """Polls as the tab does, for as long as it takes."""
    while (reply := fetch(f"{url}data/plugin/ddp_buckets/{route}?run={run}&thin=1"))[0] == 202:
        time.sleep(0.25)
    status, _, body = reply
    if status != 200:
        sys.exit(f"{route} answered {status}: {body!r}")
    return body


def _start_s(logdir: Path, *, with_tab: bool) -> float:
    started = time.monotonic()
    with _tensorboard(logdir, with_tab=with_tab) as (_, url, _):
        listing = fetch(f"{url}data/plugins_listing")[2]
        elapsed_s = time.monotonic() - started
    assert (b"ddp_buckets" in listing) == with_tab
    return elapsed_s


@contextmanager
def _tensorboard(logdir: Path, *, with_tab: bool) -> Iterator[tuple[psutil.Process, str, Path]]:
    command = [
        sys.executable,
        "-c",
        _TENSORBOARD,
        with_tab,
        f"--logdir={logdir}",
        "--host=127.0.0.1",
        "--port=0",
        "--load_fast=false",
    ]
    with (
        tempfile.TemporaryDirectory() as cache_folder,
        redirect_stderr(io.StringIO()),
        serving(command, {"DDP_BUCKETS_CACHE": cache_folder}) as (process, url),
    ):
        yield psutil.Process(process.pid), url, Path(cache_folder)


SERVING_ROWS: dict[str, Callable[[Workspace], Iterator[Figure]]] = {
    "tab-1024": partial(many_ranks, "ranks-1024"),
    "tab-10000": partial(many_ranks, "ranks-10000"),
    "runs-200": many_runs,
}
