"""Start TensorBoard on the example runs that come with the package. Ctrl-C stops it."""

import argparse
import contextlib
import signal
import time
from pathlib import Path

from ddp_buckets_plugin.cli.options import number_in
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.numbers import NumberRange

EXAMPLES = Path(__file__).parents[1] / "examples"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=_port, help="0 picks any free port (default: the first free one from 6006)")
    parser.add_argument("--host", default="localhost", help="the address to listen on (default: localhost)")


def run(args: argparse.Namespace) -> int:
    from tensorboard import program

    tensorboard = program.TensorBoard()
    # The fast loader is a second process, and it only reads event files.
    flags = [f"--logdir={EXAMPLES}", f"--host={args.host}", "--load_fast=false"]
    tensorboard.configure(["tensorboard", *flags, *([] if args.port is None else [f"--port={args.port}"])])
    try:
        url = tensorboard.launch()
    except program.TensorBoardServerException as error:
        raise UsageError(f"{error.msg}. Choose another `--port` or `--host`.") from None
    # A shell that starts a command in the background has it ignore SIGINT, and then nothing gentle would stop it.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print(f"DDP Buckets is at {url}#ddp_buckets (Ctrl-C stops it)", flush=True)
        while True:
            time.sleep(3600)
    return 0


def _port(text: str) -> int:
    return int(number_in(NumberRange(highest=65535, whole=True), text))
