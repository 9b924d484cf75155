"""Split the global batch over unequal GPUs.

From each rank's measured speed and memory it gives the batch sizes that even out the time and fit each card, the
expected gain, and the loss weights that keep the gradient right.
"""

import argparse

from ddp_buckets_plugin.analysis.planning.balance import make_balance
from ddp_buckets_plugin.cli.options import add_load_arguments, load_options
from ddp_buckets_plugin.cli.output import print_documents, print_json
from ddp_buckets_plugin.cli.sides import require_readable
from ddp_buckets_plugin.render.advice_text import pasteable
from ddp_buckets_plugin.render.balance_text import balance_document
from ddp_buckets_plugin.runs.loading import load_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="one run's folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    analysed = load_run(args.run, load_options(args))
    require_readable(args.run, [analysed.report])
    balance = make_balance(analysed.evidence, analysed.report)
    if args.json:
        print_json(balance)
        return 0
    print_documents([balance_document(balance, analysed.report)], as_markdown=False)
    if balance.code:
        print(pasteable(balance.code))
    return 0
