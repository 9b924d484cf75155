"""One HTML file with the tab's code and the server's answers: the most wanted first, until its room is full."""

import base64
import hashlib
import html
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from importlib import resources
from itertools import permutations, product

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.units import MIB, counted
from ddp_buckets_plugin.render.safe_text import encode_json, plain
from ddp_buckets_plugin.report.queries import WHAT_IF_KEYS, AnalysedRun, Params, answer, answer_run, report_of
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.plan import Plan
from ddp_buckets_plugin.schema.report import RunReport

#: What would end a script element early, or keep its real end from being seen.
_ENDS_SCRIPT = re.compile(r"<(?=/?script|!--)", re.IGNORECASE)
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title} - DDP Buckets</title>
</head>
<body>
<noscript>This report needs JavaScript. It makes no network request.</noscript>
<script type="application/json" id="ddp-buckets-data">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""
#: For the details of all runs in a page. Each run's own report comes on top, thinned as it is for the tab.
PAGE_ROOM_BYTES = 8 * MIB
#: Bounds the time, where answers are small.
_MOST_DETAILS = 400
_MOST_COMPARISONS = 60


def runs_page(runs: Iterable[AnalysedRun | RunReport], run_count: int, place: Params | None = None) -> bytes:
    """Takes the runs one at a time, so that only one run's traces need be in memory."""
    reports: list[RunReport] = []
    responses: list[bytes] = []
    for run in runs:
        reports.append(report_of(run))
        responses += run_responses(run, PAGE_ROOM_BYTES // run_count, place)
    responses += comparison_responses(reports, PAGE_ROOM_BYTES // 4)
    title = reports[0].name if len(reports) == 1 else counted(len(reports), "run")
    return _page(title, {"run": reports[0].name, "view": "overview", **(place or {})}, responses)


def comparison_page(base: AnalysedRun | RunReport, run: AnalysedRun | RunReport) -> bytes:
    before, after = report_of(base), report_of(run)
    responses = [response for side in (run, base) for response in run_responses(side, PAGE_ROOM_BYTES // 2)]
    responses += comparison_responses([before, after], PAGE_ROOM_BYTES)
    initial = {"run": after.name, "base": before.name, "view": "compare"}
    return _page(f"{after.name} against {before.name}", initial, responses)


def _page(title: str, initial: dict[str, str], responses: list[bytes]) -> bytes:
    data = b'{"initial":%b,"responses":[%b]}' % (encode_json(initial), b",".join(responses))
    script = _ENDS_SCRIPT.sub(r"\\x3C", _bundle()) + "\n;globalThis.ddpBucketsRender();\n"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    safe_data = data.replace(b"<", rb"\u003c").decode()
    return _PAGE.format(policy=policy, title=html.escape(plain(title)), data=safe_data, script=script).encode()


def _bundle() -> str:
    return (resources.files("ddp_buckets_plugin") / "static" / "index.js").read_text(encoding="utf-8")


def run_responses(run: AnalysedRun | RunReport, room_bytes: int, place: Params | None = None) -> list[bytes]:
    """A saved report has no traces behind it, and so no details."""
    report = report_of(run)
    responses = [_response("run", {"run": report.name}, answer_run(report, place or {}))]
    if isinstance(run, AnalysedRun):
        responses += _within(room_bytes, _MOST_DETAILS, _details(run, place or {}))
    return responses


def comparison_responses(reports: Sequence[RunReport], room_bytes: int) -> list[bytes]:
    """Compare every run with the first, then with the second, and so on."""
    responses = (
        _response("compare", {"run": run.name, "base": base.name}, compare_runs(base, run))
        for base, run in permutations(reports, 2)
    )
    return _within(room_bytes, _MOST_COMPARISONS, responses)


def _within(room_bytes: int, most: int, responses: Iterator[bytes]) -> list[bytes]:
    kept: list[bytes] = []
    for response in responses:
        kept.append(response)
        room_bytes -= len(response)
        if room_bytes <= 0 or len(kept) == most:
            break
    return kept


def _details(run: AnalysedRun, place: Params) -> Iterator[bytes]:
    def ask(route: str, **params: str) -> Generator[bytes, None, Struct | None]:
        try:
            body = answer(route, run, params)
        except UsageError:
            # The run cannot give it, and the page says that it is left out.
            return None
        yield _response(route, {"run": run.report.name, **params}, body)
        return body

    what_if = {key: place[key] for key in WHAT_IF_KEYS if key in place}
    plan = yield from ask("plan", **what_if)
    if what_if:
        yield from ask("plan")
    yield from ask("plan", **{"ranks": str(run.report.world_size or 1), **what_if})
    for route, keys in (("timeline", ("rank", "step")), ("memory_curve", ("rank",))):
        if chosen := {key: place[key] for key in keys if key in place}:
            yield from ask(route, **chosen)
    for route in ("timeline", "memory_curve", "arrivals", "ranks_timeline"):
        yield from ask(route)
    yield from ask("balance", thin="1")
    if isinstance(plan, Plan) and plan.curve:
        for cap in dict.fromkeys(["default", *(f"{point.bucket_cap_mb:g}" for point in plan.curve)]):
            yield from ask("plan", **{**what_if, "cap": cap})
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
