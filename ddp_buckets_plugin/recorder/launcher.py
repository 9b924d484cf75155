"""Profile and record a training script that was not changed. The script runs as Python itself would run it."""

import argparse
import builtins
import importlib.machinery
import os
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.launch.options import LaunchOptions, add_launch_arguments, launch_options
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.boundaries import StepBoundaries
from ddp_buckets_plugin.recorder.gaps import tell
from ddp_buckets_plugin.recorder.out_of_memory import OutOfMemoryWatch
from ddp_buckets_plugin.recorder.recording import process_recorder
from ddp_buckets_plugin.recorder.startup import StartupWatch
from ddp_buckets_plugin.recorder.window import ProfilingSchedule


def main(argv: Sequence[str] | None = None) -> None:
    args, options = _parse(argv)
    recorder = process_recorder()
    window = ProfilingSchedule(options, recorder, on_change=lambda: None)
    startup = StartupWatch(recorder.contexts)
    memory = OutOfMemoryWatch(
        lambda: Path(options.logdir, f"oom-rank{dist.get_rank() if dist.is_initialized() else 0}.pickle")
    )

    def step_ended() -> None:
        startup.stop(own_device=recorder.model_device)
        memory.step_ended()
        recorder.step_times.step_ended()
        window.step()

    boundaries = StepBoundaries(window.begin, step_ended, window.stop_if_stalled)

    def before_forward(ddp: DistributedDataParallel) -> None:
        startup.stop(own_device=recorder.model_device)
        boundaries.before_forward(ddp)

    boundaries.install()
    internals.before_profiler_starts(window.give_way)
    memory.notice_scripts_history()
    memory.install()
    recorder.on_forward, recorder.leading_optimizer = before_forward, None
    recorder.contexts.poll("start")
    if options.watch_startup:
        startup.start()
    pid = os.getpid()
    try:
        (_run_module if args.module else _run_script)(*args.command)
    finally:
        startup.stop(own_device=recorder.model_device)
        if os.getpid() == pid:
            window.finish()
            memory.finish()
            _explain(window)


def _explain(window: ProfilingSchedule) -> None:
    if window.trace or window.obstacle:
        return
    if not window.steps_done:
        tell("the script ended without completing a training step, so there is no trace.")
    else:
        tell(
            f"the script ended after {counted(window.steps_done, 'step')}, before the window, so there is no trace. "
            f"Pass --skip {window.steps_done - 1} or less."
        )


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
