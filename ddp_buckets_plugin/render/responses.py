"""The server's answers, worked out ahead for an exported page: the most wanted first, until its room is used up."""

from collections.abc import Iterator, Sequence
from itertools import permutations

from msgspec import Struct

from ddp_buckets_plugin.analysis.comparison import compare_runs
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.render.json_text import encode_json
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.report.queries import answer, answer_run
from ddp_buckets_plugin.schema.plan import CapPoint, Plan
from ddp_buckets_plugin.schema.report import RunReport

#: For the details of all runs in a page. Each run's own report comes on top, thinned as it is for the tab.
PAGE_ROOM_BYTES = 8 * MIB

#: Bounds the time, where answers are small.
_MOST_DETAILS = 400
_MOST_COMPARISONS = 60


def run_responses(run: AnalysedRun | RunReport, room_bytes: int) -> list[bytes]:
    """A saved report has no traces behind it, and so no details."""
    report = report_of(run)
    responses = [_response("run", {"run": report.name}, answer_run(report, {}))]
    if isinstance(run, AnalysedRun) and report.ranks:
        responses += _within(room_bytes, _MOST_DETAILS, _details(run))
    return responses


def comparison_responses(reports: Sequence[RunReport], room_bytes: int) -> list[bytes]:
    """Compare every run with the first, then with the second, and so on."""
    responses = (
        _response("compare", {"run": run.name, "base": base.name}, compare_runs(base, run))
        for base, run in permutations(reports, 2)
    )
    return _within(room_bytes, _MOST_COMPARISONS, responses)


def report_of(run: AnalysedRun | RunReport) -> RunReport:
    return run.report if isinstance(run, AnalysedRun) else run


def _within(room_bytes: int, most: int, responses: Iterator[bytes]) -> list[bytes]:
    kept: list[bytes] = []
    for response in responses:
        kept.append(response)
        room_bytes -= len(response)
        if room_bytes <= 0 or len(kept) == most:
            break
    return kept


def _details(run: AnalysedRun) -> Iterator[bytes]:
    def ask(route: str, params: dict[str, str]) -> Struct | None:
        try:
            return answer(route, run, params)
        except UsageError:
            # The run cannot give it, and the page says that it is left out.
            return None

    plan = ask("plan", {})
    if plan:
        yield _response("plan", {"run": run.report.name}, plan)
    for route, params in _requests(run, plan.curve if isinstance(plan, Plan) else ()):
        if body := ask(route, params):
            yield _response(route, {"run": run.report.name, **params}, body)


def _requests(run: AnalysedRun, curve: Sequence[CapPoint]) -> Iterator[tuple[str, dict[str, str]]]:
    reference = run.evidence.reference_rank
    shown = sorted((rank.rank for rank in answer_run(run.report, {}).ranks), key=lambda rank: rank != reference)
    ranks, steps = list(map(str, shown)), [str(step.number) for step in run.report.steps]
    caps = dict.fromkeys(["default", *(f"{point.bucket_cap_mb:g}" for point in curve)] if curve else [])
    yield from ((route, {}) for route in ("timeline", "memory_curve", "arrivals", "ranks_timeline", "balance"))
    yield from (("plan", {"cap": cap}) for cap in caps)
    yield from ((route, {"rank": rank}) for rank in ranks for route in ("timeline", "memory_curve"))
    yield from ((route, {"step": step}) for step in steps for route in ("timeline", "ranks_timeline"))
    yield from (("timeline", {"rank": rank, "step": step}) for rank in ranks for step in steps)


def _response(route: str, params: dict[str, str], body: Struct) -> bytes:
    return encode_json({"route": route, "params": params, "body": body})
