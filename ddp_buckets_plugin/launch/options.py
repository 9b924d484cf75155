"""The flags of both launchers, and the environment that carries them to every process of the job."""

import argparse
import json
import os
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from ddp_buckets_plugin.errors import UsageError

#: Ten steps to settle, nine to be timed, and one to warm the profiler up.
STEADY_SKIP = 20
#: Of the environment, DeepSpeed's launcher takes to other hosts only a few prefixes, and PYTHON is one.
OPTIONS_VARIABLE, NOTES_VARIABLE = "PYTHON_DDP_BUCKETS_OPTIONS", "PYTHON_DDP_BUCKETS_NOTES"
#: Set by a rank, for its descendants.
RANK_VARIABLE = "DDP_BUCKETS_INSIDE_RANK"


class LaunchOptions(NamedTuple):
    logdir: str
    #: None for steady steps, or early ones if the job ends sooner.
    skip: int | None
    steps: int
    with_stack: bool
    profile_memory: bool
    watch_startup: bool
    #: Whether the launcher says at the end what each rank did, so that the ranks need not.
    is_summarised: bool = False


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--logdir", required=True, metavar="DIR", help="the run's folder, where each rank writes its trace"
    )
    parser.add_argument(
        "--skip",
        type=_at_least(0),
        metavar="N",
        help=f"optimizer steps before the window (default: {STEADY_SKIP}, or 2 in a job that ends sooner)",
    )
    parser.add_argument(
        "--steps", type=_at_least(1), default=5, metavar="N", help="optimizer steps in the window (default: 5)"
    )
    parser.add_argument("--with-stack", action="store_true", help="record Python stacks, which slows the window")
    parser.add_argument("--no-memory", action="store_true", help="leave out the allocator's events")
    parser.add_argument(
        "--watch-startup", action="store_true", help="name the line that makes each CUDA context; slows start-up"
    )


def launch_options(args: argparse.Namespace) -> LaunchOptions:
    """Also make the run's folder. Raises UsageError if that cannot be done."""
    if "://" in args.logdir:
        raise UsageError("the profiler writes only to local folders: record locally, and copy the folder afterwards")
    logdir = Path(args.logdir).absolute()  # The script may change directory.
    try:
        logdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {logdir}: {error.strerror}") from error
    return LaunchOptions(str(logdir), args.skip, args.steps, args.with_stack, not args.no_memory, args.watch_startup)


def follow_descendants(environment: MutableMapping[str, str], options: LaunchOptions, notes_folder: str) -> None:
    """Make every Python process that inherits ``environment`` run ``boot/sitecustomize.py``."""
    boot = str(Path(__file__).absolute().with_name("boot"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))
    # Quoted, since launchers paste the value into a remote shell's command line.
    environment[OPTIONS_VARIABLE] = quote(json.dumps(options._asdict()))
    environment[NOTES_VARIABLE] = notes_folder
    environment.pop(RANK_VARIABLE, None)


def inherited_options() -> LaunchOptions:
    return LaunchOptions(**json.loads(unquote(os.environ[OPTIONS_VARIABLE])))


def _at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return count
