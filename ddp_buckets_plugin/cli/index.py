"""Fill the cache ahead of time, so that the tab and the other commands open at once.

Traces are read by local processes or, with --scheduler, by a Dask cluster that sees them under the same paths.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ddp_buckets_plugin.cli.options import LOGDIR_HELP, add_load_arguments, load_options
from ddp_buckets_plugin.errors import InputError, UsageError
from ddp_buckets_plugin.loading.cache import Cache, cache_folder
from ddp_buckets_plugin.loading.cluster import cluster_source
from ddp_buckets_plugin.loading.digest import DigestSource
from ddp_buckets_plugin.loading.logdir.files import RunFiles
from ddp_buckets_plugin.loading.runs import LoadOptions, Request, find_runs, local_source, report_on
from ddp_buckets_plugin.model.run import WindowChoice
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.render.safe_text import plain

#: The problems that mean a file is not in the cache, or only its refusal is.
_FAILURES = ("unreadable", "over-limit", "analysis-failed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help=LOGDIR_HELP)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://host:8786")
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = replace(load_options(args), on_progress=None)
    if not options.use_cache:
        raise UsageError("`index` fills the cache, so it cannot run with `--no-cache`.")
    runs = find_runs(args.logdir)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with _source(args.scheduler, options) as source, Progress(*columns, console=Console(stderr=True)) as bars:
        read = _read_files(runs, source, bars)
        requests = [Request(files, WindowChoice(options.window)) for files in runs]
        reports = [report_on(request, source) for request in bars.track(requests, description="Analysing runs")]
    found = [report for report in reports if report]
    for report in found:
        for problem in report.problems:
            if problem.id in _FAILURES:
                print(plain(f"{report.name}: {problem.message}"), file=sys.stderr)
    if not any(report.ranks or report.summary.untraced for report in found):
        raise InputError(f"No trace in {args.logdir} could be read.")
    total = sum(len(files.all) for files in runs)
    outcome = f"{counted(len(found), 'run')}: {counted(read, 'file')} read, {total - read:,} already in the cache"
    print(plain(f"Indexed {outcome} at {cache_folder()}"))
    return 0


def _source(scheduler: str | None, options: LoadOptions) -> AbstractContextManager[DigestSource]:
    return cluster_source(scheduler, Cache(cache_folder()), options.limits) if scheduler else local_source(options)


def _read_files(runs: Sequence[RunFiles], source: DigestSource, bars: Progress) -> int:
    """Read across runs, so that many small runs keep many workers busy. Return the number of files read."""
    files = [file for files in runs for file in files.all]
    unread = [file for file in files if source.cached_digest(file) is None]
    bar = bars.add_task("Reading files", total=len(files), completed=len(files) - len(unread))
    for _, digest, cached in source.read(unread, len(files)):
        if not cached and not digest.passing:
            raise InputError(f"Cannot write to the cache at {cache_folder()}. Move it with `DDP_BUCKETS_CACHE`.")
        bars.advance(bar)
    return len(unread)
