"""Loading runs once, for the command line and for ``load()``."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from msgspec import Struct

from ddp_buckets_plugin.errors import InputError, UsageError
from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.runs.analysing import AnalysisError, NoTracesError, Request, analyse, cached_report
from ddp_buckets_plugin.runs.cache import Cache, cache_folder
from ddp_buckets_plugin.runs.digest import Digest, read_here
from ddp_buckets_plugin.runs.discovery import Scanner
from ddp_buckets_plugin.runs.files import RunFiles, StoredFile, first_names, printable
from ddp_buckets_plugin.runs.logdirs import Logdir
from ddp_buckets_plugin.runs.pool import WorkerPool, default_jobs
from ddp_buckets_plugin.runs.source import Source
from ddp_buckets_plugin.runs.storage import absolute
from ddp_buckets_plugin.schema.report import Report, RunReport, RunSummary
from ddp_buckets_plugin.schema.status import Progress

logger = logging.getLogger(__name__)

#: Files smaller than this in all are read sooner than a worker starts.
_WORTH_A_WORKER_BYTES = 2 * MIB


class LoadOptions(Struct, frozen=True, kw_only=True):
    assumptions: Assumptions = Assumptions()
    #: None for the latest complete one.
    window: int | None = None
    limits: Limits = Limits()
    use_cache: bool = True
    jobs: int | None = None
    #: Called for each run in turn.
    on_progress: Callable[[Progress], None] | None = None


def load_report(logdir: str, options: LoadOptions) -> Report:
    """Report on every run below ``logdir``. Raises InputError if there is none."""
    runs = find_runs(logdir)
    with local_source(options) as source:
        reports = [report_on(Request(run, options.window, options.assumptions), source) for run in runs]
    if not any(reports):
        raise _no_traces(logdir)
    return Report(runs=tuple(filter(None, reports)))


def load_run(folder: str, options: LoadOptions) -> AnalysedRun:
    """Analyse the run in ``folder``, or the only one below it."""
    runs = find_runs(folder)
    runs = [run for run in runs if run.location == absolute(folder)] or runs
    if len(runs) > 1:
        names = first_names([run.name for run in runs])
        raise UsageError(f"{printable(folder)} holds {len(runs)} runs ({names}). Give the folder of one of them.")
    request = Request(runs[0], options.window, options.assumptions)
    with local_source(options) as source:
        return analyse(request, source, cached_report(request, source)).analysed


def find_runs(logdir: str) -> Sequence[RunFiles]:
    """Raises InputError if there is none."""
    scan = Scanner([Logdir(absolute(logdir))]).scan()
    if not scan.runs:
        raise InputError(" ".join(scan.errors)) if scan.errors else _no_traces(logdir)
    for error in scan.errors:
        logger.warning("%r", error)
    return scan.runs


def report_on(request: Request, source: Source) -> RunReport | None:
    """A run whose analysis fails gets a report that says so; a folder that proves to hold no trace gets none."""
    try:
        return cached_report(request, source) or analyse(request, source).analysed.report
    except NoTracesError:
        return None
    except AnalysisError as error:
        return RunReport(
            name=request.files.name,
            world_size=None,
            kind=None,
            verdict=str(error),
            problems=(Problem("analysis-failed", None, str(error)),),
            summary=RunSummary(problem_count=1),
        )


@contextmanager
def local_source(options: LoadOptions) -> Iterator[Source]:
    """Digests from this machine. No worker outlives the block."""
    jobs = options.jobs or default_jobs()
    with closing(WorkerPool(jobs)) as pool:

        def reader(files: Sequence[StoredFile], limits: Limits) -> Generator[tuple[StoredFile, Digest], None, None]:
            # A worker pays for the imports again, which only reading side by side can earn back.
            is_small = sum(file.size_bytes for file in files) < _WORTH_A_WORKER_BYTES
            return (read_here if min(jobs, len(files)) == 1 or is_small else pool.read)(files, limits)

        cache = Cache(cache_folder() if options.use_cache else None)
        yield Source(cache=cache, reader=reader, limits=options.limits, jobs=jobs, on_progress=options.on_progress)


def _no_traces(logdir: str) -> InputError:
    return InputError(
        f"No profiler trace was found in {printable(logdir)}. Record one with `torch.profiler.profile` and "
        "`on_trace_ready=tensorboard_trace_handler(LOGDIR)`."
    )
