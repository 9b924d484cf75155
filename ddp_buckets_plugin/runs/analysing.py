"""From a run's files to its report, by way of the cache.

Importing the readers and analyses takes longer than showing a cached report, so they load only on a miss.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import DdpBucketsError, InputError
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.runs.cache import cache_key
from ddp_buckets_plugin.runs.files import RunFiles
from ddp_buckets_plugin.runs.packing import pack
from ddp_buckets_plugin.runs.source import Source
from ddp_buckets_plugin.schema.report import RunReport

logger = logging.getLogger(__name__)


class NoTracesError(InputError):
    """Files that began like traces turned out to be something else."""


class AnalysisError(DdpBucketsError):
    """A fault of ours, which costs one run."""


class Request(Struct, frozen=True):
    files: RunFiles
    window: int | None = None
    assumptions: Assumptions = Assumptions()


class Outcome(Struct, frozen=True):
    analysed: AnalysedRun
    #: Whether a file failed for a reason that may pass.
    passing_failure: bool


def cached_report(request: Request, source: Source) -> RunReport | None:
    return source.cache.get(_key(request, source), RunReport)


def analyse(request: Request, source: Source, report: RunReport | None = None) -> Outcome:
    """Read and analyse a run. ``report`` is its cached report, if there is one."""
    from ddp_buckets_plugin.analysis.evidence import gather_evidence
    from ddp_buckets_plugin.report.build import build_report
    from ddp_buckets_plugin.runs.assembly import Assembly

    assembly = Assembly(request.files, source)
    run = assembly.assemble(request.window)
    if run is None:
        raise NoTracesError(f"No file in {request.files.name} is a profiler trace.")
    with _blamed_on(run.name):
        evidence = gather_evidence(run, request.assumptions)
        if report is None or assembly.passing_failure:
            report = build_report(evidence)
            if not assembly.passing_failure:
                source.cache.put(_key(request, source), pack(report))
    return Outcome(AnalysedRun(evidence, report), assembly.passing_failure)


def reanalyse(analysed: AnalysedRun, assumptions: Assumptions) -> AnalysedRun:
    """Report on a run that is already in memory, under other assumptions."""
    from ddp_buckets_plugin.report.build import build_report

    evidence = replace(analysed.evidence, assumptions=assumptions)
    with _blamed_on(evidence.run.name):
        return AnalysedRun(evidence, build_report(evidence))


@contextmanager
def _blamed_on(run_name: str) -> Iterator[None]:
    try:
        yield
    except DdpBucketsError:
        raise
    except Exception as error:
        logger.exception("The analysis of %r failed", run_name)
        raise AnalysisError(f"The analysis of {run_name} failed: {type(error).__name__}: {error}") from error


def _key(request: Request, source: Source) -> str:
    return cache_key("report", request, source.limits)
