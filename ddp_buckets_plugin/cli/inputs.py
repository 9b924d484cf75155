"""The runs that commands take, as folders or saved reports, and the refusal of those that hold nothing readable."""

import argparse
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.cli.options import assumptions_from, load_options
from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.findings.coverage import describe_problem
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.loading.saved import is_saved_report, load_saved_run
from ddp_buckets_plugin.render.responses import report_of
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.schema.report import RunReport

Side = AnalysedRun | RunReport
_PROBLEMS_LISTED = 10


def load_judged_run(args: argparse.Namespace) -> Side:
    return _load(args.run, load_options(args, assumptions_from(args)), None)


def load_base(args: argparse.Namespace, run: RunReport) -> Side:
    """The window and the assumptions are statements about the run, and do not apply to its base."""
    base = _load(args.base, replace(load_options(args), window=None), run.name)
    if report_of(base).name != run.name:
        return base
    report = replace(report_of(base), name=args.base if args.base != run.name else f"{run.name} (base)")
    return replace(base, report=report) if isinstance(base, AnalysedRun) else report


def _load(location: str, options: LoadOptions, name: str | None) -> Side:
    side = load_saved_run(location, name) if is_saved_report(location) else load_run(location, options)
    require_readable(location, [report_of(side)])
    return side


def require_readable(location: str, runs: Sequence[RunReport]) -> None:
    if any(run.ranks for run in runs):
        return
    causes = [
        (f"{run.name}: " if len(runs) > 1 else "") + describe_problem(problem)
        for run in runs
        for problem in run.problems
    ]
    if len(causes) > _PROBLEMS_LISTED:
        causes[_PROBLEMS_LISTED:] = [f"And {len(causes) - _PROBLEMS_LISTED:,} more."]
    if any(problem.id == "over-limit" for run in runs for problem in run.problems):
        causes.append("To raise a limit, pass --max-trace-gib, --max-event-mib or --max-nesting.")
    raise InputError(f"No trace in {location} could be read.", *causes)
