"""What commands take: runs as folders or saved reports, the options for reading them, and numbers."""

import argparse
import math
import shutil
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.advice.evidence import describe_problem
from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.loading.saved import is_saved_report, load_saved_run
from ddp_buckets_plugin.model.numbers import NumberRange
from ddp_buckets_plugin.model.run import Assumptions, Limits
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.report.queries import AnalysedRun, name_as_base, renamed, report_of
from ddp_buckets_plugin.schema.report import RunReport
from ddp_buckets_plugin.schema.status import Progress

LOGDIR_HELP = "a folder of profiler traces, or a folder of such folders"
Side = AnalysedRun | RunReport
_PROBLEMS_LISTED = 10


def number_in(allowed: NumberRange, text: str) -> float:
    try:
        return allowed.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected {error}") from None


def non_negative_number(text: str) -> float:
    return number_in(NumberRange(), text)


def non_negative_integer(text: str) -> int:
    return int(number_in(NumberRange(whole=True), text))


def positive_number(text: str) -> float:
    return number_in(NumberRange(above=True), text)


def positive_integer(text: str) -> int:
    return int(number_in(NumberRange(1, whole=True), text))


def add_load_arguments(parser: argparse.ArgumentParser, with_base: bool = False) -> None:
    reading = parser.add_argument_group("reading")
    reading.add_argument("--no-cache", action="store_true", help="neither read nor write the cache of parsed traces")
    reading.add_argument(
        "--window",
        type=non_negative_integer,
        metavar="N",
        help="the profiling window, counted from 0 (default: the latest complete one)",
    )
    if with_base:
        reading.add_argument("--base-window", type=non_negative_integer, metavar="N", help="the same for the base")
    reading.add_argument("--jobs", type=positive_integer, metavar="N", help="processes that read traces")

    usual = Limits()
    limits = parser.add_argument_group("limits", "A file past one of these gets an over-limit problem.")
    for flag, kind, default, subject in (
        ("--max-trace-gib", positive_number, usual.trace_bytes / GIB, "JSON in one trace"),
        ("--max-event-mib", positive_number, usual.event_bytes / MIB, "size of one event"),
        ("--max-nesting", positive_integer, usual.nesting, "depth of nested JSON"),
    ):
        limits.add_argument(flag, type=kind, default=default, metavar="N", help=f"{subject} (default: {default:g})")
    limits.add_argument(
        "--max-side-file-mib",
        type=positive_number,
        metavar="N",
        help="size of a file that is no trace (default: 16; 2,048 for a snapshot; a trace's limit for a log)",
    )


def add_assumption_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bucket-cap-mb",
        type=non_negative_number,
        metavar="N",
        help="the bucket_cap_mb that the job passed to DDP, for a run that did not record it",
    )
    parser.add_argument(
        "--link-gbit", type=positive_number, metavar="N", help="the link's nominal speed, to judge bandwidth against"
    )


def assumptions_from(args: argparse.Namespace) -> Assumptions:
    return Assumptions(bucket_cap_mb=args.bucket_cap_mb, link_gbit=args.link_gbit)


def load_options(args: argparse.Namespace, assumptions: Assumptions | None = None) -> LoadOptions:
    return LoadOptions(
        assumptions=assumptions or Assumptions(),
        window=args.window,
        limits=Limits(
            trace_bytes=math.ceil(args.max_trace_gib * GIB),
            event_bytes=math.ceil(args.max_event_mib * MIB),
            nesting=args.max_nesting,
        ).with_side_files(args.max_side_file_mib and math.ceil(args.max_side_file_mib * MIB)),
        use_cache=not args.no_cache,
        jobs=args.jobs,
        on_progress=_show_progress if sys.stderr.isatty() else None,
    )


def _show_progress(progress: Progress) -> None:
    """Keep one line up to date, with the cursor at its start, and clear it after the last file."""
    line = ""
    if progress.files_done < progress.files_total:
        line = plain(f"Read {progress.files_done} of {progress.files_total} files  {' '.join(progress.reading)}")
    print(f"\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="\r", file=sys.stderr, flush=True)


def load_judged_run(args: argparse.Namespace) -> Side:
    return _load(args.run, load_options(args, assumptions_from(args)), None)


def load_base(args: argparse.Namespace, run: RunReport) -> Side:
    """The assumptions are statements about the run, and do not apply to its base."""
    base = _load(args.base, replace(load_options(args), window=args.base_window), run.name)
    if report_of(base).name != run.name:
        return base
    return renamed(base, name_as_base(report_of(base)) if args.base in (args.run, run.name) else args.base)


def _load(location: str, options: LoadOptions, name: str | None) -> Side:
    side = load_saved_run(location, name) if is_saved_report(location) else load_run(location, options)
    require_readable(location, [report_of(side)])
    return side


def require_readable(location: str, runs: Sequence[RunReport]) -> None:
    if any(run.ranks or run.summary.untraced for run in runs):
        return
    causes = [
        (f"{run.name}: " if len(runs) > 1 else "") + describe_problem(problem)
        for run in runs
        for problem in run.problems
    ]
    if len(causes) > _PROBLEMS_LISTED:
        causes[_PROBLEMS_LISTED:] = [f"And {len(causes) - _PROBLEMS_LISTED:,} more."]
    if any(problem.id == "over-limit" for run in runs for problem in run.problems):
        causes.append("To raise a limit, pass --max-trace-gib, --max-event-mib or --max-nesting.")
    raise InputError(f"No trace in {location} could be read.", *causes)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="one run's folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def load_readable_run(args: argparse.Namespace) -> AnalysedRun:
    analysed = load_run(args.run, load_options(args))
    require_readable(args.run, [analysed.report])
    return analysed
