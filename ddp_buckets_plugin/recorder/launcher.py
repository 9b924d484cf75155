"""Profile and record a training script that was not changed. The script runs as Python itself would run it."""

import argparse
import builtins
import importlib.machinery
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder.recording import process_recorder
from ddp_buckets_plugin.recorder.startup import StartupWatch
from ddp_buckets_plugin.recorder.window import ProfilingSchedule, StepBoundaries, WindowOptions


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    recorder = process_recorder()
    options = WindowOptions(args.logdir, args.skip, args.steps, args.with_stack, not args.no_memory)
    window = ProfilingSchedule(options, recorder)
    boundaries = StepBoundaries(window.begin, window.step)
    startup = StartupWatch(recorder.contexts)

    def before_forward(ddp: DistributedDataParallel) -> None:
        startup.stop(own_device=recorder.model_device)
        boundaries.before_forward(ddp)

    recorder.on_forward = before_forward
    recorder.contexts.poll("start")
    if args.watch_startup:
        startup.start()
    try:
        (_run_module if args.module else _run_script)(*args.command)
    finally:
        startup.stop(own_device=recorder.model_device)
        window.finish()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m ddp_buckets_plugin.run", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--logdir", required=True, help="the run's folder, where each rank writes its trace")
    parser.add_argument("--skip", type=_at_least(0), default=2, help="optimizer steps before the window (default: 2)")
    parser.add_argument("--steps", type=_at_least(1), default=5, help="optimizer steps in the window (default: 5)")
    parser.add_argument("--with-stack", action="store_true", help="record Python stacks, which slows the window")
    parser.add_argument("--no-memory", action="store_true", help="leave out the allocator's events")
    parser.add_argument(
        "--watch-startup", action="store_true", help="name the line that makes each CUDA context; slows start-up"
    )
    parser.add_argument("--module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    args = parser.parse_args(argv)
    if args.command[:1] == ["--"]:
        del args.command[0]
    if not args.command:
        parser.error("name the script to run")
    if not args.module and not Path(args.command[0]).is_file():
        parser.error(f"there is no script {args.command[0]}")
    if "://" in args.logdir:
        parser.error("the profiler writes only to local folders: record locally, and copy the folder afterwards")
    args.logdir = Path(args.logdir).absolute()  # The script may change directory.
    try:
        args.logdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {args.logdir}: {error.strerror}")
    return args


def _at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return count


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
