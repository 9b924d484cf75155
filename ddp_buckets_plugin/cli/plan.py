"""Predict the buckets, step time and memory under other settings, on other ranks or with another strategy.

Where memory is the limit it lists the settings that fit, also for a job that ran out of it.
Without --bucket-cap-mb it sweeps the caps and shows the one that it recommends. It also takes the trace of a single
GPU, to plan a job that does not exist yet.
"""

import argparse
from typing import get_args

from ddp_buckets_plugin.advice.plans.plan import make_recommended_plan
from ddp_buckets_plugin.cli.options import (
    add_load_arguments,
    add_run_arguments,
    load_readable_run,
    non_negative_number,
    positive_integer,
    positive_number,
)
from ddp_buckets_plugin.cli.output import print_advice, print_json
from ddp_buckets_plugin.render.advice import plan_code, plan_document
from ddp_buckets_plugin.schema.plan import CapChoice, PlannedStrategy, WhatIf
from ddp_buckets_plugin.whatif.settings import check_what_if

_SWITCHES = {
    "--checkpointing": "recompute each repeated layer in the backward pass",
    "--autocast": "compute in 16 bits; under FSDP2, its mixed precision",
    "--keep-gradients": "zero_grad(set_to_none=False), which bucket views need under no_sync",
    "--expandable-segments": "the allocator's expandable_segments",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    what_if = parser.add_argument_group("what if", "A setting that is left out stays as it was in the run.")
    what_if.add_argument("--bucket-cap-mb", type=_cap, metavar="N|default", help="`default` passes DDP no cap")
    what_if.add_argument("--torch-version", metavar="V", help="up to 2.3 the first bucket always closes at 1 MiB")
    what_if.add_argument("--bucket-views", action=argparse.BooleanOptionalAction, help="gradient_as_bucket_view")
    what_if.add_argument("--compress", action=argparse.BooleanOptionalAction, help="send gradients in 16 bits")
    what_if.add_argument("--link-gbit", type=positive_number, metavar="N", help="the link's speed in each direction")
    job = parser.add_argument_group("the job", "These combine with each other, and with all of the rest.")
    job.add_argument("--batch-size", type=positive_integer, metavar="N", help="samples on each rank in one pass")
    job.add_argument("--accumulation", type=positive_integer, metavar="N", help="passes in one optimizer step")
    job.add_argument("--length", type=positive_integer, metavar="N", help="the length of each sequence")
    for flag, meaning in _SWITCHES.items():
        job.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
    job.add_argument("--memory-gib", type=positive_number, metavar="N", help="the memory of each GPU")
    scale = parser.add_argument_group("at scale", "Each rank keeps its batch, unless --batch-size names another.")
    scale.add_argument("--ranks", type=positive_integer, metavar="N", help="the number of ranks")
    scale.add_argument("--strategy", choices=get_args(PlannedStrategy), help="how they share the model")
    scale.add_argument("--ranks-per-host", type=positive_integer, metavar="N", help="default: as in the run, or 8")
    scale.add_argument("--host-link-gbit", type=positive_number, metavar="N", help="the link within a host")
    scale.add_argument("--network-gbit", type=positive_number, metavar="N", help="all of a host's links to the others")
    add_load_arguments(parser)


def _cap(text: str) -> CapChoice:
    return "default" if text == "default" else non_negative_number(text)


def run(args: argparse.Namespace) -> int:
    what_if = WhatIf(**{name: getattr(args, name) for name in WhatIf.__struct_fields__})
    check_what_if(what_if)
    analysed = load_readable_run(args)
    plan = make_recommended_plan(analysed.analysis, what_if)
    if args.json:
        print_json(plan)
    else:
        print_advice(plan_document(plan, analysed.report), plan_code(plan))
    return 0
