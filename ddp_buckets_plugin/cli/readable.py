"""Refusing input of which no trace could be read, with the causes."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.gaps import describe_problem
from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.schema.report import RunReport

_PROBLEMS_LISTED = 10


def require_readable(location: str, runs: Sequence[RunReport]) -> None:
    if any(run.ranks for run in runs):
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
