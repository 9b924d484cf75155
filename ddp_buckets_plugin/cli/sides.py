"""The run and the base that ``compare`` and ``check`` take: each a run's folder, or a saved report."""

import argparse

from msgspec.structs import replace

from ddp_buckets_plugin.cli.options import assumptions_from, load_options
from ddp_buckets_plugin.cli.readable import require_readable
from ddp_buckets_plugin.render.responses import report_of
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.runs.loading import LoadOptions, load_run
from ddp_buckets_plugin.runs.saved import is_saved_report, load_saved_run
from ddp_buckets_plugin.schema.report import RunReport

Side = AnalysedRun | RunReport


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
