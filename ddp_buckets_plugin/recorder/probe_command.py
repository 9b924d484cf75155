"""Time all-reduce and send/recv between the ranks of a torchrun job, over a range of message sizes.

It prints a table, and leaves a run that the tab shows. In the folder of a training run, its result becomes the
yardstick for that run's transfers.
"""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ddp_buckets_plugin.errors import DdpBucketsError, UsageError
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.recorder.probe_table import format_results

_LAUNCH = "torchrun --nproc-per-node 2 -m ddp_buckets_plugin.probe --logdir DIR"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _check(args)
        # Imported late, so that help and usage errors need no torch.
        from ddp_buckets_plugin.recorder.probe_job import ProbeOptions, run_probe

        options = ProbeOptions(
            logdir=args.logdir,
            largest_bytes=None if args.max_mib is None else int(args.max_mib * MIB),
            rounds=args.rounds,
            compare_buffers=args.compare_buffers,
        )
        outcome = run_probe(options, args.backend)
    except DdpBucketsError as error:
        print(f"probe: {error}", file=sys.stderr)
        return 2
    if outcome:
        print(format_results(outcome.results))
        print(f"Wrote {outcome.results_file}, and a run for the tab in {outcome.run_folder}.", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m ddp_buckets_plugin.probe", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--logdir", type=Path, required=True, help="a new folder, or that of a training run")
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl where there are GPUs")
    parser.add_argument(
        "--max-mib",
        type=float,
        metavar="N",
        help="the largest message (default: 256 on nccl and 64 on gloo, or less on a slow link)",
    )
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="timed calls of each size (default: 5)")
    parser.add_argument(
        "--compare-buffers", action="store_true", help="also send zeros, and memory that was never written"
    )
    return parser


def _check(args: argparse.Namespace) -> None:
    if args.rounds < 1:
        raise UsageError("--rounds must be at least 1.")
    if args.max_mib is not None and not (math.isfinite(args.max_mib) and args.max_mib * MIB >= 4):
        raise UsageError("--max-mib must be a size above 0.")
    if os.environ.get("WORLD_SIZE", "1") == "1":
        raise UsageError(f"A link needs at least two ranks. Start the probe as you start training: {_LAUNCH}")
    if find_spec("torch") is None:
        raise UsageError("The probe needs torch. Run it in the environment that you train in.")
