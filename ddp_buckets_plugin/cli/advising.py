"""What ``plan`` and ``balance`` share: each takes one run, and prints advice with the lines that apply it."""

import argparse

from ddp_buckets_plugin.cli.inputs import require_readable
from ddp_buckets_plugin.cli.options import load_options
from ddp_buckets_plugin.cli.output import print_documents
from ddp_buckets_plugin.loading.runs import load_run
from ddp_buckets_plugin.render.advice import pasteable
from ddp_buckets_plugin.render.document import Document
from ddp_buckets_plugin.report.analysed import AnalysedRun


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="one run's folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def load_readable_run(args: argparse.Namespace) -> AnalysedRun:
    analysed = load_run(args.run, load_options(args))
    require_readable(args.run, [analysed.report])
    return analysed


def print_advice(document: Document, code: str | None) -> None:
    print_documents([document], as_markdown=False)
    if code:
        print(pasteable(code))
