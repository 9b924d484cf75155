"""Gate a change in CI: exit 1 if a run fails a gate, or lacks the evidence to pass it.

A job that hung or crashed always fails. Apart from that, only the gates asked for apply.
"""

import argparse
from contextlib import suppress

from msgspec.structs import replace

from ddp_buckets_plugin.cli import options, output
from ddp_buckets_plugin.cli.options import load_base, load_judged_run
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.render.comparison_document import check_document
from ddp_buckets_plugin.report.queries import report_of
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.review.gates import (
    TRIGGERS,
    ending_gates,
    memory_gate,
    sent_gate,
    throughput_gate,
    trigger_gate,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run to judge: its folder, or its saved `report --json`")
    parser.add_argument("--base", metavar="RUN", help="the run to compare with, given in the same way")
    gates = parser.add_argument_group("gates")
    gates.add_argument(
        "--fail-on",
        type=_triggers,
        action="extend",
        default=[],
        metavar="ID_OR_SEVERITY",
        help=f"fail on this finding or problem, or on this severity and above; may be repeated: {', '.join(TRIGGERS)}",
    )
    for flag, text in (
        ("--max-throughput-drop", "samples (or tokens) a second fall by more than this"),
        ("--max-memory-regression", "the fullest rank's memory exceeds the base's by more than this"),
        ("--max-sent-increase", "a rank's bytes for each optimizer step rise by more than this"),
    ):
        gates.add_argument(flag, type=_percentage, metavar="PCT", help=f"fail if {text}")
    gates.add_argument("--allow-missing-ranks", action="store_true", help="judge by the ranks that were profiled")
    parser.add_argument("--markdown", action="store_true", help="print Markdown for a pull-request comment")
    options.add_assumption_arguments(parser)
    options.add_load_arguments(parser, with_base=True)


def run(args: argparse.Namespace) -> int:
    limits = {
        throughput_gate: args.max_throughput_drop,
        sent_gate: args.max_sent_increase,
        memory_gate: args.max_memory_regression,
    }
    limits = {gate: limit_pct for gate, limit_pct in limits.items() if limit_pct is not None}
    if not limits and not args.fail_on:
        raise UsageError("No gate was asked for. Pass --fail-on, or a limit such as --max-throughput-drop.")
    if limits and args.base is None:
        raise UsageError("A regression is measured against a base. Pass --base with a run's folder or a saved report.")

    report = report_of(load_judged_run(args))
    if args.window is not None:
        # A later window that is cut short takes nothing from the one that was asked for.
        report = replace(report, problems=tuple(each for each in report.problems if each.id != "incomplete-window"))
    results = ending_gates(report)
    results += [trigger_gate(report, trigger, args.allow_missing_ranks) for trigger in dict.fromkeys(args.fail_on)]
    comparison = None
    if args.base is not None:
        base = report_of(load_base(args, report))
        results += [gate(base, report, limit_pct, args.allow_missing_ranks) for gate, limit_pct in limits.items()]
        comparison = compare_runs(base, report)
    # A reader that stops early must not turn a failure into a pass.
    with suppress(BrokenPipeError):
        output.print_documents([check_document(report, results, comparison)], args.markdown)
    return 0 if all(result.status == "pass" for result in results) else 1


def _triggers(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in TRIGGERS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is no severity or id. Choose from: {', '.join(TRIGGERS)}")
    return names


def _percentage(text: str) -> float:
    return options.non_negative_number(text.removesuffix("%"))
