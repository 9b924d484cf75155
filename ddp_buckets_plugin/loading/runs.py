"""From a logdir to reports, by way of the cache.

Importing the readers and analyses takes longer than showing a cached report, so they load only on a miss.
"""

import gc
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import DdpBucketsError, InputError, UsageError
from ddp_buckets_plugin.loading.cache import Cache, cache_folder, cache_key, pack
from ddp_buckets_plugin.loading.digest import Digest, DigestSource, read_here
from ddp_buckets_plugin.loading.logdir.discovery import Scanner
from ddp_buckets_plugin.loading.logdir.files import Logdir, RunFiles, StoredFile, first_names, printable
from ddp_buckets_plugin.loading.logdir.storage import absolute
from ddp_buckets_plugin.loading.workers import WorkerPool, default_jobs
from ddp_buckets_plugin.model.problem import ProblemKind
from ddp_buckets_plugin.model.run import Assumptions, Limits, WindowChoice
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.report.queries import AnalysedRun
from ddp_buckets_plugin.schema.report import Report, RunReport, RunSummary
from ddp_buckets_plugin.schema.status import Progress

logger = logging.getLogger(__name__)
#: If all files but the largest come to less than this, reading them here is faster than starting workers.
_WORTH_A_WORKER_BYTES = MIB


class LoadOptions(Struct, frozen=True, kw_only=True):
    assumptions: Assumptions = Assumptions()
    #: None for the latest complete one.
    window: int | None = None
    limits: Limits = Limits()
    use_cache: bool = True
    jobs: int | None = None
    #: Called for each run in turn.
    on_progress: Callable[[Progress], None] | None = None


class NoTracesError(InputError):
    """Files that began like traces turned out to be something else."""


class AnalysisError(DdpBucketsError):
    """A fault of ours, which costs one run."""


class Request(Struct, frozen=True):
    files: RunFiles
    window: WindowChoice = WindowChoice()
    assumptions: Assumptions = Assumptions()


class Loaded(Struct, frozen=True):
    analysed: AnalysedRun
    #: Whether a file failed for a reason that may pass.
    passing_failure: bool


def load_report(logdir: str, options: LoadOptions) -> Report:
    """Report on every run below ``logdir``. Raises InputError if there is none."""
    runs = find_runs(logdir, options.use_cache)
    with local_source(options) as source:
        reports = [report_on(Request(run, WindowChoice(options.window), options.assumptions), source) for run in runs]
    if not any(reports):
        raise _no_traces(logdir)
    return Report(runs=tuple(filter(None, reports)))


def load_run(folder: str, options: LoadOptions) -> AnalysedRun:
    """Analyse the run in ``folder``, or the only one below it."""
    runs = find_runs(folder, options.use_cache)
    runs = [run for run in runs if run.location == absolute(folder)] or runs
    if len(runs) > 1 and any(run.tentative for run in runs):
        with local_source(options) as source:
            runs = [run for run in runs if not run.tentative or report_on(Request(run), source)] or runs[:1]
    if len(runs) > 1:
        names = first_names([run.name for run in runs])
        raise UsageError(f"{printable(folder)} holds {len(runs)} runs ({names}). Give the folder of one of them.")
    request = Request(runs[0], WindowChoice(options.window), options.assumptions)
    with local_source(options) as source:
        return analyse(request, source, cached_report(request, source)).analysed


def find_runs(logdir: str, use_cache: bool = True) -> Sequence[RunFiles]:
    """Raises InputError if there is none."""
    scan = Scanner([Logdir(absolute(logdir))], Cache(cache_folder() if use_cache else None)).scan()
    if not scan.runs:
        raise InputError(" ".join(scan.errors)) if scan.errors else _no_traces(logdir)
    for error in scan.errors:
        logger.warning("%r", error)
    return scan.runs


def report_on(request: Request, source: DigestSource) -> RunReport | None:
    """A run whose analysis fails gets a report that says so; a folder that proves to hold no trace gets none."""
    try:
        return cached_report(request, source) or analyse(request, source).analysed.report
    except NoTracesError:
        return None
    except AnalysisError as error:
        return RunReport(
            name=request.files.name,
            world_size=None,
            traced=False,
            verdict=str(error),
            problems=(ProblemKind.ANALYSIS_FAILED.at(None, str(error)),),
            summary=RunSummary(problem_count=1),
        )


@contextmanager
def local_source(options: LoadOptions) -> Iterator[DigestSource]:
    """Digests from this machine. No worker outlives the block."""
    jobs = options.jobs or default_jobs()
    with closing(WorkerPool(jobs)) as pool:

        def digester(files: Sequence[StoredFile], limits: Limits) -> Generator[tuple[StoredFile, Digest], None, None]:
            # A worker pays for the imports again, which only reading side by side can earn back.
            is_small = sum(sorted(file.size_bytes for file in files)[:-1]) < _WORTH_A_WORKER_BYTES
            return (read_here if min(jobs, len(files)) == 1 or is_small else pool.read)(files, limits)

        cache = Cache(cache_folder() if options.use_cache else None)
        yield DigestSource(
            cache=cache, digester=digester, limits=options.limits, jobs=jobs, on_progress=options.on_progress
        )


def _no_traces(logdir: str) -> InputError:
    return InputError(
        f"No profiler trace was found in {printable(logdir)}. Record one with `torch.profiler.profile` and "
        "`on_trace_ready=tensorboard_trace_handler(LOGDIR)`. The log of a job that failed, the flight recorder's "
        "dumps, an allocator snapshot or saved `nvidia-smi` output would do too."
    )


def cached_report(request: Request, source: DigestSource) -> RunReport | None:
    return source.cache.get(_key(request, source), RunReport)


def analyse(request: Request, source: DigestSource, report: RunReport | None = None) -> Loaded:
    """Read and analyse a run. ``report`` is its cached report, if there is one."""
    gc.collect(1)  # An earlier run's analysis refers to itself, and would hold its arrays while this one is read.
    from ddp_buckets_plugin.loading.assembly import Assembly

    assembly = Assembly(request.files, source)
    run = assembly.assemble(request.window)
    if run is None:
        raise NoTracesError(f"No file in {request.files.name} is a profiler trace or tells of GPU memory.")
    # Imported only now, the analyses reuse the memory that reading has freed.
    from ddp_buckets_plugin.job.evidence import gather_evidence
    from ddp_buckets_plugin.report.build import build_report
    from ddp_buckets_plugin.whatif.analysis import Analysis

    with _blamed_on(run.name):
        analysis = Analysis(gather_evidence(run, request.assumptions))
        if run.ranks:
            # Nearly every question needs it, and the server must not read a file while a request waits.
            run.detail(analysis.evidence.reference_rank)
        if report is None or assembly.passing_failure:
            report = build_report(analysis)
            # That a job runs is true only while its launcher keeps saying so.
            if not assembly.passing_failure and report.ending.status != "running":
                source.cache.put(_key(request, source), pack(report))
    return Loaded(AnalysedRun(analysis, report), assembly.passing_failure)


def reanalyse(analysed: AnalysedRun, earlier: RunFiles, request: Request, source: DigestSource) -> Loaded:
    """Report on a run whose traces are already in memory, under other assumptions or with newer files beside them."""
    from ddp_buckets_plugin.loading.assembly import Assembly
    from ddp_buckets_plugin.report.build import build_report
    from ddp_buckets_plugin.whatif.analysis import Analysis

    assembly = Assembly(request.files, source)
    run = assembly.renew(analysed.evidence.run, earlier)
    analysis = Analysis(replace(analysed.evidence, run=run, assumptions=request.assumptions))
    with _blamed_on(analysed.report.name):
        return Loaded(AnalysedRun(analysis, build_report(analysis)), assembly.passing_failure)


@contextmanager
def _blamed_on(run_name: str) -> Iterator[None]:
    try:
        yield
    except DdpBucketsError:
        raise
    except Exception as error:
        logger.exception("The analysis of %r failed", run_name)
        raise AnalysisError(f"The analysis of {run_name} failed: {type(error).__name__}: {error}") from error


def _key(request: Request, source: DigestSource) -> str:
    return cache_key("report", request, source.limits)
