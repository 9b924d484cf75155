"""Say what changed between two runs, and whether it is better."""

import argparse

from ddp_buckets_plugin.cli import options, output
from ddp_buckets_plugin.cli.options import load_base, load_judged_run
from ddp_buckets_plugin.render.comparison_document import comparison_document, without_folded
from ddp_buckets_plugin.render.html_page import comparison_page
from ddp_buckets_plugin.report.queries import report_of
from ddp_buckets_plugin.review.comparison import compare_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="the earlier run: its folder, or its saved `report --json`")
    parser.add_argument("run", metavar="RUN", help="the run to judge, given in the same way")
    output.add_format_arguments(parser)
    parser.add_argument("--all", action="store_true", help="also print the figures that did not move, and the buckets")
    options.add_assumption_arguments(parser)
    options.add_load_arguments(parser, with_base=True)


def run(args: argparse.Namespace) -> int:
    judged = load_judged_run(args)
    base = load_base(args, report_of(judged))
    if args.html is not None:
        output.write_page(args.html, comparison_page(base, judged))
        return 0
    comparison = compare_runs(report_of(base), report_of(judged))
    if args.json:
        output.print_json(comparison)
    else:
        document = comparison_document(comparison)
        output.print_documents([document if args.all or args.markdown else without_folded(document)], args.markdown)
    return 0
