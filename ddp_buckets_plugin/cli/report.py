"""Report on every run below a logdir: buckets, communication, memory and findings."""

import argparse
from collections.abc import Iterable

from ddp_buckets_plugin.cli import options, output
from ddp_buckets_plugin.cli.options import require_readable
from ddp_buckets_plugin.loading.runs import LoadOptions, Request, analyse, find_runs, load_report, local_source
from ddp_buckets_plugin.model.run import WindowChoice
from ddp_buckets_plugin.render.csv_tables import TABLE_NAMES, table_csv
from ddp_buckets_plugin.render.run_document import report_documents
from ddp_buckets_plugin.report.queries import AnalysedRun
from ddp_buckets_plugin.schema.report import Report, RunReport

#: Of more runs, the worst are printed in full. Hundreds would fill the terminal, and take seconds to lay out.
_MOST_IN_TERMINAL = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help=options.LOGDIR_HELP)
    formats = output.add_format_arguments(parser)
    formats.add_argument("--csv", choices=TABLE_NAMES, metavar="TABLE", help=f"print one of: {', '.join(TABLE_NAMES)}")
    options.add_assumption_arguments(parser)
    options.add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    load_options = options.load_options(args, options.assumptions_from(args))
    report = load_report(args.logdir, load_options)
    require_readable(args.logdir, report.runs)
    if args.json:
        output.print_json(report)
    elif args.csv:
        output.print_bytes(table_csv(report.runs, args.csv))
    elif args.html is not None:
        from ddp_buckets_plugin.render.html_page import runs_page

        output.write_page(args.html, runs_page(_with_traces(args.logdir, report, load_options), len(report.runs)))
    else:
        output.print_documents(report_documents(report, None if args.markdown else _MOST_IN_TERMINAL), args.markdown)
    return 0


def _with_traces(logdir: str, report: Report, load_options: LoadOptions) -> Iterable[AnalysedRun | RunReport]:
    files = {each.name: each for each in find_runs(logdir, load_options.use_cache)}
    with local_source(load_options) as source:
        for each in report.runs:
            if each.ranks and each.name in files:
                request = Request(files[each.name], WindowChoice(load_options.window), load_options.assumptions)
                yield analyse(request, source, each).analysed
            else:
                yield each
