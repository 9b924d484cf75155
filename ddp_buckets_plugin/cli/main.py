"""The ``ddp-buckets`` command: picks a subcommand and turns its errors into an exit status."""

import argparse
import atexit
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from ddp_buckets_plugin.errors import DdpBucketsError
from ddp_buckets_plugin.render.safe_text import plain, tolerate_narrow_encodings

COMMANDS = ("demo", "run", "report", "plan", "balance", "compare", "check", "index", "show-record")

_BAD_INPUT = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # Nothing here multiplies matrices, and OpenBLAS would start a spinning thread per core when numpy loads. But a
    # training job would inherit the limit.
    if words[:1] != ["run"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if argv is None:
        # Imports and reading make many objects and few cycles, and what is left at exit needs no search for any.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    _replace_closed_streams()
    tolerate_narrow_encodings()
    try:
        return _run(words, is_own_process=argv is None)
    except BrokenPipeError:
        return 0
    except KeyboardInterrupt:
        print("ddp-buckets: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (DdpBucketsError, OSError) as error:
        lines = error.args if isinstance(error, DdpBucketsError) else [error]
        print("ddp-buckets:", "\n  ".join(plain(str(line)) for line in lines), file=sys.stderr)
        return _BAD_INPUT
    except Exception:
        # Python's own status would be 1, which tells CI that the run under test regressed.
        traceback.print_exc()
        return _BAD_INPUT
    finally:
        _flush_stdout()


def _run(words: list[str], is_own_process: bool) -> int:
    try:
        args = _parser(words).parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    if is_own_process:
        gc.freeze()  # What has been imported stays, and no collection need walk it.
    return int(args.run_command(args))


def _parser(words: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddp-buckets",
        description="Gradient buckets, communication and per-rank memory from PyTorch profiler traces.",
        epilog="Exit status: 0 done, 1 a check failed, 2 bad usage or nothing readable.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=_version() if "--version" in words else "")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    first = words[0] if words else None
    for name in COMMANDS:
        if first not in (name, "-h", "--help"):
            commands.add_parser(name)
            continue
        module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
        description = (module.__doc__ or "").strip()
        summary = description.partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def _version() -> str:
    from importlib.metadata import version

    return f"%(prog)s {version('ddp-buckets-plugin')}"


def _replace_closed_streams() -> None:
    """After ``>&-`` Python has no such stream. The null device takes its descriptor, here and in the workers."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_WRONLY)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


def _flush_stdout() -> None:
    """Flush now, since a failure at exit would print a complaint and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
