"""Split the global batch over unequal GPUs.

From each rank's measured speed and memory it gives the batch sizes that even out the time and fit each card, the
expected gain, and the loss weights that keep the gradient right.
"""

import argparse

from ddp_buckets_plugin.advice.plans.balance import make_balance
from ddp_buckets_plugin.cli.options import add_load_arguments, add_run_arguments, load_readable_run
from ddp_buckets_plugin.cli.output import print_advice, print_json
from ddp_buckets_plugin.render.advice import balance_document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    analysed = load_readable_run(args)
    balance = make_balance(analysed.analysis)
    if args.json:
        print_json(balance)
    else:
        print_advice(balance_document(balance, analysed.report), balance.code)
    return 0
