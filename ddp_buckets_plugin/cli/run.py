"""Profile and record any training job, without changing it.

COMMAND is what you would have typed: python, torchrun, accelerate launch, deepspeed, srun or a shell script. It keeps
its output, its signals and its exit status. Each process that becomes a rank writes one trace.
"""

import argparse
import contextlib
import os
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ddp_buckets_plugin.cli.ending_lines import WaitAnnouncer, ending_lines, read_ending
from ddp_buckets_plugin.cli.options import non_negative_integer, positive_integer
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import MIB, name_numbers, name_ranks
from ddp_buckets_plugin.recorder.gaps import tell
from ddp_buckets_plugin.recorder.launch.files import ranks_that_wrote
from ddp_buckets_plugin.recorder.launch.job import end_as, if_killed, run_job, until_signalled
from ddp_buckets_plugin.recorder.launch.notes import ranks_among
from ddp_buckets_plugin.recorder.launch.options import STEADY_SKIP, LaunchOptions, job_environment
from ddp_buckets_plugin.recorder.launch.outcome import Outcome, Results
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.schema.ending import Ending

_CANNOT_RUN, _NOT_FOUND = 126, 127
#: The job's allocation is held while we read its traces, so we read no more than takes a second or two.
_VERDICT_TRACES, _VERDICT_BYTES = 16, 24 * MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--logdir", required=True, metavar="DIR", help="the run's folder, where each rank writes its trace"
    )
    parser.add_argument(
        "--skip",
        type=non_negative_integer,
        metavar="N",
        help=f"optimizer steps before the window (default: {STEADY_SKIP}, or 2 in a job that ends sooner)",
    )
    parser.add_argument(
        "--steps", type=positive_integer, default=5, metavar="N", help="optimizer steps in the window (default: 5)"
    )
    parser.add_argument(
        "--budget-mib",
        type=positive_integer,
        default=1024,
        metavar="N",
        help="host memory that profiling may take on each rank; the window is shortened to fit (default: 1024)",
    )
    parser.add_argument("--every", type=positive_integer, metavar="N", help="profile another window every N steps")
    parser.add_argument("--no-history", action="store_true", help="keep no history of the steps outside the windows")
    parser.add_argument("--with-stack", action="store_true", help="record Python stacks, which slows the window")
    parser.add_argument("--no-memory", action="store_true", help="leave out the allocator's events")
    parser.add_argument(
        "--watch-startup", action="store_true", help="name the line that makes each CUDA context; slows start-up"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def launch_options(args: argparse.Namespace) -> LaunchOptions:
    if "://" in args.logdir:
        raise UsageError("The profiler writes only to local folders: record locally, and copy the folder afterwards.")
    if args.every is not None and args.every <= args.steps + 1:
        raise UsageError(f"`--every` must be above {args.steps + 1}, the steps of a window and of its warm-up.")
    return LaunchOptions(
        logdir=str(Path(args.logdir).absolute()),  # The script may change directory.
        skip=args.skip,
        steps=args.steps,
        budget_bytes=args.budget_mib * MIB,
        with_stack=args.with_stack,
        profile_memory=not args.no_memory,
        watch_startup=args.watch_startup,
        every=args.every,
        keeps_history=not args.no_history,
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("Name the job's command, as in `ddp-buckets run --logdir logs/baseline -- python train.py`.")
    options = launch_options(args)
    try:
        scratch = Path(tempfile.mkdtemp(prefix="ddp-buckets-")).absolute()
    except OSError as error:
        _say([f"the job runs without profiling, which needs a temporary folder: {error.strerror}."])
        return end_as(_run(command, os.environ)[0])
    results = Results(Path(options.logdir), scratch)
    meanwhile = partial(results.ending.following, on_written=WaitAnnouncer(_say).update)
    with if_killed(lambda: results.collect(None)):
        status, has_started = _run(command, job_environment(options, scratch), meanwhile, results.ending.signalled)
        outcome = results.collect(status)
    if has_started:
        _say(_summary(outcome, options.logdir))
        until_signalled(lambda: _say(_next_steps(outcome, options.logdir, status)))
    return end_as(status)


def _run(command: Sequence[str], environment: Mapping[str, str], *observers: Any) -> tuple[int, bool]:
    """Return the status, and whether the command could be started."""
    try:
        return run_job(command, environment, *observers), True
    except OSError as error:
        _say([f"cannot run {command[0]}: {error.strerror}."])
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN, False


def _say(lines: Iterable[str]) -> None:
    with contextlib.suppress(OSError):
        for line in lines:
            tell(plain(line))


def _summary(outcome: Outcome, logdir: str) -> Iterator[str]:
    if outcome.error:
        yield f"cannot write to {_shown(logdir)}: {outcome.error.strerror or outcome.error}."
    for snapshot in outcome.snapshots:
        yield f"a GPU ran out of memory. The allocator's snapshot is {_shown(snapshot)}"
    ranks, names = ranks_among(outcome.notes), {trace.name for trace in outcome.traces}
    written: dict[range, list[int]] = defaultdict(list)
    reasons: dict[str, list[int]] = defaultdict(list)
    for rank, note in ranks.items():
        traces = [trace for trace in note.traces if trace.name in names]
        for trace in traces:
            written[trace.steps].append(rank)
        if note.obstacle or not traces:
            reasons[note.why_no_trace()].append(rank)
    for steps, numbers in written.items():
        what = "traces" if len(numbers) > 1 else "a trace"
        yield f"{name_ranks(numbers)} wrote {what} of {name_numbers('step', steps)} to {_shown(logdir)}"
    yield from (f"{name_ranks(numbers)}: {reason}" for reason, numbers in reasons.items())
    if others := names - {trace.name for note in outcome.notes for trace in note.traces}:
        # Their launchers may not have removed the early traces yet, so a count of the files would be too high.
        whose = f" of {name_ranks(writers)}" if (writers := ranks_that_wrote(others)) else ""
        yield f"other hosts wrote traces{whose} to {_shown(logdir)}"
    elif not ranks:
        yield f"nothing was recorded: {_why_no_rank(outcome)}"
    elif unseen := set(range(max(note.world_size for note in ranks.values()))) - ranks.keys():
        yield (
            f"nothing was heard of {name_ranks(unseen)}. Start every host's part of the job with `ddp-buckets run`, "
            "and gather the traces in one folder."
        )


def _why_no_rank(outcome: Outcome) -> str:
    if obstacle := next((note.obstacle for note in outcome.notes if note.obstacle), None):
        return obstacle
    if outcome.notes:
        return (
            "torch was imported, but no process on this host joined a process group or built an optimizer. Ranks are "
            "followed only if they inherit the environment."
        )
    if any(tuple(map(int, release.split("."))) >= (3, 10) for release in outcome.releases):
        return "Python started, but no process that kept our `PYTHONPATH` imported torch."
    if outcome.releases:
        return f"the job runs Python {outcome.releases[0]}, and the recorder needs 3.10 or newer."
    return (
        "the command started no Python on this host that read our `PYTHONPATH`. `python -I`, `-E` and `-S` ignore it, "
        "and a container or a batch queue needs `ddp-buckets run` inside it."
    )


def _next_steps(outcome: Outcome, logdir: str, status: int) -> Iterator[str]:
    """The last lines are those that are read, so a failure comes last."""
    traces, ending = outcome.traces, read_ending(Path(logdir)) if outcome.has_record else Ending()
    # A process that trains alone has no rank.
    writers = len(ranks_that_wrote(trace.name for trace in traces)) or 1
    is_whole = traces and writers >= max((note.world_size for note in outcome.notes), default=1)
    is_small = len(traces) <= _VERDICT_TRACES and sum(map(_size_bytes, traces)) <= _VERDICT_BYTES
    if is_whole and is_small and not ending.has_failed:
        yield from _verdict(logdir, traces, has_finished=status == 0 and ending.status != "stopped")
    if traces or outcome.snapshots or ending.has_failed:
        folder = shlex.quote(_shown(logdir))
        yield f"open the tab with `tensorboard --logdir {folder}`, or read `ddp-buckets report {folder}`."
    if ending.cause == "out_of_memory" and outcome.snapshots and is_small:
        # Only the allocator's snapshot tells what filled the memory.
        yield from (ending_lines(ending)[0], *_verdict(logdir, traces, has_finished=False))
    elif ending.has_failed or ending.status == "stopped":
        yield from ending_lines(ending)


def _size_bytes(trace: Path) -> int:
    """Another host's launcher may have removed an early trace since it was listed."""
    with contextlib.suppress(OSError):
        return trace.stat().st_size
    return 0


def _verdict(logdir: str, traces: Sequence[Path], has_finished: bool) -> list[str]:
    """Of a job that did not finish, only a critical finding is told. Anything milder would read as an all-clear."""
    if set(Path(logdir).glob("*.pt.trace.json*")) - set(traces):
        return [
            "the folder also holds another job's traces, so there is no verdict. Give each run a folder of its own."
        ]
    try:
        from ddp_buckets_plugin.loading.runs import LoadOptions, load_run

        report = load_run(logdir, LoadOptions()).report
    except Exception as error:
        return [f"the traces could not be read: {error}"]
    return [report.verdict] if has_finished or report.summary.worst_severity == "critical" else []


def _shown(path: str | Path) -> str:
    with contextlib.suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)
