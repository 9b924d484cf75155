"""The answers to the tab's questions about one run. The server and the HTML export both ask here."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.run import LARGEST_SETTING, Assumptions
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.report.thinning import thin_report
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RunReport

#: A request's arguments. An empty one counts as left out.
Params = Mapping[str, str]


def answer(route: str, analysed: AnalysedRun, params: Params) -> Struct:
    """Raises UsageError for an argument that is malformed or names something that the run lacks."""
    if route == "run":
        return answer_run(analysed.report, params)
    if not analysed.evidence.run.ranks:
        raise UsageError(f"No trace of {analysed.report.name} could be read.")
    return _answer_from_traces(route, analysed, params)


def _answer_from_traces(route: str, run: AnalysedRun, params: Params) -> Struct:
    # Whoever shows only a cached report imports this module too, and needs none of these.
    from ddp_buckets_plugin.analysis.communication.arrivals import arrival_map
    from ddp_buckets_plugin.analysis.communication.timeline import ranks_timeline, step_timeline
    from ddp_buckets_plugin.analysis.memory.curve import memory_curve
    from ddp_buckets_plugin.analysis.planning.balance import make_balance
    from ddp_buckets_plugin.analysis.planning.plan import make_plan

    answers: dict[str, Callable[[], Struct]] = {
        "timeline": lambda: step_timeline(run.evidence, _rank(run, params), integer(params, "step")),
        "ranks_timeline": lambda: ranks_timeline(run.evidence, integer(params, "step")),
        "arrivals": lambda: arrival_map(run.evidence),
        "memory_curve": lambda: memory_curve(run.evidence, _rank(run, params)),
        "balance": lambda: make_balance(run.evidence, run.report),
        "plan": lambda: make_plan(run.evidence, run.report, _what_if(params)),
    }
    return answers[route]()


def answer_run(report: RunReport, params: Params) -> RunReport:
    # A rank that the run lacks is no error: a link may carry one over from another run or window.
    return thin_report(report, integer(params, "rank"))


def assumptions_in(params: Params) -> Assumptions:
    return Assumptions(bucket_cap_mb=_number(params, "bucket_cap_mb"), link_gbit=_number(params, "link_gbit"))


def asked_rank(report: RunReport, params: Params) -> int | None:
    rank = integer(params, "rank")
    if rank is not None and all(known.rank != rank for known in report.ranks):
        raise UsageError(f"{report.name} has no trace of rank {rank}.")
    return rank


def integer(params: Params, name: str) -> int | None:
    text = params.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(f"`{name}` must be a whole number, not {text!r}.") from None


def switch(params: Params, name: str) -> bool | None:
    text = params.get(name)
    if text and text not in ("0", "1"):
        raise UsageError(f"`{name}` must be 0 or 1, not {text!r}.")
    return text == "1" if text else None


def _number(params: Params, name: str) -> float | None:
    text = params.get(name)
    if not text:
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= LARGEST_SETTING:
        raise UsageError(f"`{name}` must be a number from 0 to {LARGEST_SETTING:,.0f}, not {text!r}.")
    return number


def _rank(run: AnalysedRun, params: Params) -> int:
    rank = asked_rank(run.report, params)
    return run.evidence.reference_rank if rank is None else rank


def _what_if(params: Params) -> WhatIf:
    cap: float | Literal["default"] | None = "default" if params.get("cap") == "default" else _number(params, "cap")
    link_gbit = _number(params, "link")
    if link_gbit == 0:
        raise UsageError("`link` must be above 0 Gbit/s.")
    return WhatIf(
        bucket_cap_mb=cap,
        torch_version=params.get("torch") or None,
        bucket_views=switch(params, "views"),
        compress=switch(params, "compress"),
        link_gbit=link_gbit,
    )
