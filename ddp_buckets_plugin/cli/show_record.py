"""Print the recorder's record in a trace, as JSON.

The record is stored as protobuf, which cannot be read by eye. This shows all that it gives away about the job.
"""

import argparse
from pathlib import Path

from ddp_buckets_plugin.cli.output import print_json
from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.readers.traces.reader import read_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="one rank's trace file on this machine, plain or gzipped")


def run(args: argparse.Namespace) -> int:
    try:
        with Path(args.trace).open("rb") as stream:
            trace = read_trace(stream, args.trace)
    except OSError as error:
        raise InputError(f"Cannot read {args.trace}: {error.strerror}. Name one trace file.") from error
    if trace is None:
        raise InputError(f"{args.trace} is not a PyTorch profiler trace.")
    if isinstance(trace, Problem):
        raise InputError(trace.message)
    if trace.record is None:
        damage = next((problem.message for problem in trace.problems if problem.id == "bad-record"), None)
        raise InputError(
            damage
            or f"{args.trace} has no record. Call `ddp_buckets_plugin.recorder.record(model)` in the training script, "
            "or start it with `ddp-buckets run`."
        )
    print_json(trace.record)
    return 0
