"""The server's answers, worked out ahead for an exported page: the most wanted first, until its room is used up."""

from collections.abc import Generator, Iterator, Sequence
from itertools import permutations, product

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.render.json_text import encode_json
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.report.queries import answer, answer_run
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.plan import Plan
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
    def ask(route: str, **params: str) -> Generator[bytes, None, Struct | None]:
        try:
            body = answer(route, run, params)
        except UsageError:
            # The run cannot give it, and the page says that it is left out.
            return None
        yield _response(route, {"run": run.report.name, **params}, body)
        return body

    for route in ("timeline", "memory_curve", "arrivals", "ranks_timeline", "balance"):
        yield from ask(route)
    plan = yield from ask("plan")
    if isinstance(plan, Plan) and plan.curve:
        for cap in dict.fromkeys(["default", *(f"{point.bucket_cap_mb:g}" for point in plan.curve)]):
            yield from ask("plan", cap=cap)
    ranks = [str(rank.rank) for rank in answer_run(run.report, {}).ranks]
    steps = [str(step.number) for step in run.report.steps]
    for rank, route in product(ranks, ("timeline", "memory_curve")):
        yield from ask(route, rank=rank)
    for step, route in product(steps, ("timeline", "ranks_timeline")):
        yield from ask(route, step=step)
    for rank, step in product(ranks, steps):
        yield from ask("timeline", rank=rank, step=step)


def _response(route: str, params: dict[str, str], body: Struct) -> bytes:
    return encode_json({"route": route, "params": params, "body": body})
