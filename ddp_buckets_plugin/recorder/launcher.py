"""Profile and record a training script that was not changed. The script runs as Python itself would run it."""

import argparse
import builtins
import contextlib
import importlib.machinery
import os
import runpy
import shutil
import sys
import tempfile
import types
from collections.abc import Sequence
from pathlib import Path

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.launch.notes import Note, read_notes, remove_bystanders_traces
from ddp_buckets_plugin.launch.options import (
    NOTES_VARIABLE,
    LaunchOptions,
    add_launch_arguments,
    follow_descendants,
    launch_options,
)
from ddp_buckets_plugin.recorder.gaps import tell
from ddp_buckets_plugin.recorder.hook import arm


def main(argv: Sequence[str] | None = None) -> None:
    args, options = _parse(argv)
    # Under `ddp-buckets run`, that command still wants to hear of the ranks.
    inherited = os.environ.get(NOTES_VARIABLE)
    notes_folder = inherited or tempfile.mkdtemp(prefix="ddp-buckets-")
    follow_descendants(os.environ, options, notes_folder)
    arm()
    pid = os.getpid()
    try:
        (_run_module if args.module else _run_script)(*args.command)
    finally:
        # There is no follower if the script never imported torch, or if it failed to start.
        following = sys.modules.get("ddp_buckets_plugin.recorder.following")
        if following and following.process_follower.cache_info().currsize:
            following.process_follower().finish()
        if os.getpid() == pid and not inherited:
            with contextlib.suppress(OSError):
                _conclude(read_notes(notes_folder))
            shutil.rmtree(notes_folder, ignore_errors=True)


def _conclude(notes: Sequence[Note]) -> None:
    """Ranks speak for themselves, be they this process or its children."""
    remove_bystanders_traces(notes)
    own = next((note for note in notes if note.pid == os.getpid()), Note())
    # A process that trains has told of any obstacle as it met it.
    if not any(note.rank is not None or note.trace for note in notes) and not (own.trains and own.obstacle):
        own.has_ended = True
        tell(own.why_no_trace())


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, LaunchOptions]:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m ddp_buckets_plugin.run", description=__doc__, allow_abbrev=False
    )
    add_launch_arguments(parser)
    parser.add_argument("--module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    args = parser.parse_args(argv)
    if args.command[:1] == ["--"]:
        del args.command[0]
    if not args.command:
        parser.error("name the script to run")
    if not args.module and not Path(args.command[0]).is_file():
        parser.error(f"there is no script {args.command[0]}")
    try:
        return args, launch_options(args)
    except UsageError as error:
        parser.error(str(error))


def _run_script(script: str, *arguments: str) -> None:
    """Not ``runpy.run_path``, which takes ``__main__`` away again before threads and exit handlers have run."""
    path = Path(script).absolute()
    module = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    vars(module).update(__file__=str(path), __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    sys.argv[:] = [script, *arguments]
    # `python -m` put the working directory where Python puts a script's own folder.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(path.resolve().parent)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))


def _run_module(name: str, *arguments: str) -> None:
    sys.argv[:] = [name, *arguments]
    runpy.run_module(name, run_name="__main__", alter_sys=True)
