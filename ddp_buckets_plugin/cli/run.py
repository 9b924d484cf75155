"""Profile and record any training job, without changing it.

COMMAND is what you would have typed: python, torchrun, accelerate launch, deepspeed, srun or a shell script. It keeps
its output, its signals and its exit status. Each process that becomes a rank writes one trace.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.launch.job import end_as, run_job
from ddp_buckets_plugin.launch.notes import Note, python_releases, ranks_among, read_notes, remove_bystanders_traces
from ddp_buckets_plugin.launch.options import add_launch_arguments, follow_descendants, launch_options
from ddp_buckets_plugin.model.units import name_numbers, name_ranks
from ddp_buckets_plugin.render.safe_text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("Name the job's command, as in `ddp-buckets run --logdir logs/baseline -- python train.py`.")
    options = launch_options(args)._replace(is_summarised=True)
    try:
        # In the run's folder, which is the likeliest to be shared with the job's other hosts.
        notes_folder = tempfile.mkdtemp(prefix=".ddp-buckets-", dir=options.logdir)
    except OSError as error:
        raise UsageError(f"Cannot write to {options.logdir}: {error.strerror}.") from error
    environment = dict(os.environ)
    follow_descendants(environment, options, notes_folder)
    try:
        status = run_job(command, environment, notes_folder)
        # Nothing that happens from here on may change the status.
        with contextlib.suppress(KeyboardInterrupt, OSError):
            notes, releases = read_notes(notes_folder), python_releases(notes_folder)
            shutil.rmtree(notes_folder, ignore_errors=True)
            remove_bystanders_traces(notes)
            for line in _summary(notes, releases):
                print("DDP Buckets:", plain(line), file=sys.stderr)
    finally:
        shutil.rmtree(notes_folder, ignore_errors=True)
    return end_as(status)


def _summary(notes: Sequence[Note], releases: Sequence[str]) -> Iterator[str]:
    yield from (
        f"a GPU ran out of memory. The allocator's snapshot is {_shown(snapshot)}"
        for snapshot in sorted({note.snapshot for note in notes if note.snapshot})
    )
    ranks = ranks_among(notes)
    if not ranks:
        yield f"nothing was recorded: {_why_no_rank(notes, releases)}"
        return
    written: dict[tuple[int, int], list[int]] = defaultdict(list)
    reasons: dict[str, list[int]] = defaultdict(list)
    for rank, note in ranks.items():
        (written[note.trace_first_step, note.trace_steps] if note.trace else reasons[note.why_no_trace()]).append(rank)
    traces = [Path(note.trace) for note in ranks.values() if note.trace]
    for (first, count), numbers in written.items():
        steps = name_numbers("step", range(first, first + count))
        what = "traces" if len(numbers) > 1 else "a trace"
        yield f"{name_ranks(numbers)} wrote {what} of {steps} to {_shown(traces[0].parent)}"
    yield from (f"{name_ranks(numbers)}: {reason}" for reason, numbers in reasons.items())
    if unseen := set(range(max(note.world_size for note in ranks.values()))) - ranks.keys():
        yield (
            f"nothing was heard of {name_ranks(unseen)}. Start every host's part of the job with `ddp-buckets run`, "
            "and gather the traces in one folder."
        )
    elif not reasons and len(written) == 1:
        yield _verdict(traces)
    if saved := traces or [Path(note.snapshot) for note in notes if note.snapshot]:
        folder = shlex.quote(_shown(saved[0].parent))
        yield f"open the tab with `tensorboard --logdir {folder}`, or read `ddp-buckets report {folder}`."


def _why_no_rank(notes: Sequence[Note], releases: Sequence[str]) -> str:
    if obstacle := next((note.obstacle for note in notes if note.obstacle), None):
        return obstacle
    if notes:
        return (
            "torch was imported, but no process joined a process group or built an optimizer. Ranks are followed only "
            "if they inherit the environment, and heard of only if they share the run's folder."
        )
    if any(tuple(map(int, release.split("."))) >= (3, 10) for release in releases):
        return "Python started, but no process that kept our `PYTHONPATH` imported torch."
    if releases:
        return f"the job runs Python {releases[0]}, and the recorder needs 3.10 or newer."
    return (
        "the command started no Python that read our `PYTHONPATH`. `python -I`, `-E` and `-S` ignore it, and a "
        "container or a batch queue needs `ddp-buckets run` inside it."
    )


def _verdict(traces: Sequence[Path]) -> str:
    try:
        from ddp_buckets_plugin.loading.runs import LoadOptions, load_run

        report = load_run(str(traces[0].parent), LoadOptions()).report
    except Exception as error:
        return f"the traces could not be read: {error}"
    if {rank.file for rank in report.ranks} != {trace.name for trace in traces}:
        return "the folder also holds another job's traces, so there is no verdict. Give each run a folder of its own."
    return report.verdict


def _shown(path: str | Path) -> str:
    with contextlib.suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)
