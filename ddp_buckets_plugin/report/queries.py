"""The answers to the tab's questions about one run. The server and the HTML export both ask here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.ending import MOST_RANKS
from ddp_buckets_plugin.model.numbers import LARGEST_SETTING, NumberRange
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.report.thinning import thin_balance, thin_report
from ddp_buckets_plugin.schema.plan import CapChoice, PlannedStrategy, WhatIf
from ddp_buckets_plugin.schema.report import RunReport

if TYPE_CHECKING:
    from ddp_buckets_plugin.job.evidence import Evidence
    from ddp_buckets_plugin.whatif.analysis import Analysis

#: A request's arguments. An empty one counts as left out.
Params = Mapping[str, str]
#: The arguments that make up a what-if.
WHAT_IF_KEYS = (
    *("cap", "torch", "views", "compress", "link"),
    *("batch", "passes", "length", "checkpointing", "autocast", "keep", "expandable", "memory"),
    *("ranks", "strategy", "host_ranks", "host_link", "network"),
)


class RefusedValueError(UsageError):
    """Says which parameter is at fault, so that the tab can put the message at its field."""

    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message)
        self.parameter = parameter


class AnalysedRun(Struct, frozen=True):
    analysis: Analysis
    report: RunReport

    @property
    def evidence(self) -> Evidence:
        return self.analysis.evidence


_Side = TypeVar("_Side", bound=AnalysedRun | RunReport)


def answer(route: str, analysed: AnalysedRun, params: Params) -> Struct:
    """Raises UsageError for an argument that is malformed or names something that the run lacks."""
    if route == "run":
        return answer_run(analysed.report, params)
    if not analysed.evidence.run.ranks and route != "plan":
        raise UsageError(f"{analysed.report.name} has no trace that could be read.")
    return _answer_from_traces(route, analysed, params)


def _answer_from_traces(route: str, run: AnalysedRun, params: Params) -> Struct:
    # Whoever shows only a cached report imports this module too, and needs none of these.
    from ddp_buckets_plugin.advice.plans.balance import make_balance
    from ddp_buckets_plugin.advice.plans.plan import make_plan
    from ddp_buckets_plugin.questions.memory.curve import memory_curve
    from ddp_buckets_plugin.questions.time.arrivals import arrival_map
    from ddp_buckets_plugin.questions.time.timeline import ranks_timeline, step_timeline

    answers: dict[str, Callable[[], Struct]] = {
        "timeline": lambda: step_timeline(run.evidence, _rank(run, params), integer(params, "step")),
        "ranks_timeline": lambda: ranks_timeline(run.evidence, integer(params, "step")),
        "arrivals": lambda: arrival_map(run.evidence),
        "memory_curve": lambda: memory_curve(run.evidence, _rank(run, params)),
        "balance": lambda: thin_balance(make_balance(run.analysis), switch(params, "thin")),
        "plan": lambda: make_plan(run.analysis, _what_if(params)),
    }
    return answers[route]()


def answer_run(report: RunReport, params: Params) -> RunReport:
    # A rank that the run lacks is no error: a link may carry one over from another run or window.
    return thin_report(report, integer(params, "rank"))


def assumptions_in(params: Params, prefix: str = "") -> Assumptions:
    return Assumptions(
        bucket_cap_mb=_number(
            params, f"{prefix}bucket_cap_mb", NumberRange(), lambda mb: Assumptions(bucket_cap_mb=mb)
        ),
        link_gbit=_number(params, f"{prefix}link_gbit", NumberRange(), lambda gbit: Assumptions(link_gbit=gbit)),
    )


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


def _number(params: Params, name: str, allowed: NumberRange, check: Callable[[float], object] = float) -> float | None:
    """``check`` raises UsageError for a number that the analysis does not take."""
    text = params.get(name)
    if not text:
        return None
    try:
        check(number := allowed.parse(text))
    except UsageError as error:
        raise RefusedValueError(str(error), name) from None
    except ValueError as error:
        raise RefusedValueError(f"`{name}` must be {error}.", name) from None
    return number


def _rank(run: AnalysedRun, params: Params) -> int:
    rank = asked_rank(run.report, params)
    return run.evidence.reference_rank if rank is None else rank


def _what_if(params: Params) -> WhatIf:
    from ddp_buckets_plugin.whatif.settings import check_what_if

    def check_link(gbit: float) -> None:
        check_what_if(WhatIf(link_gbit=gbit))

    cap: CapChoice | None = "default"
    if params.get("cap") != "default":
        cap = _number(params, "cap", NumberRange(), lambda mb: check_what_if(WhatIf(bucket_cap_mb=mb)))
    return WhatIf(
        bucket_cap_mb=cap,
        torch_version=params.get("torch") or None,
        bucket_views=switch(params, "views"),
        compress=switch(params, "compress"),
        link_gbit=_number(params, "link", NumberRange(above=True), check_link),
        batch_size=_count(params, "batch", LARGEST_SETTING),
        accumulation=_count(params, "passes", LARGEST_SETTING),
        length=_count(params, "length", LARGEST_SETTING),
        checkpointing=switch(params, "checkpointing"),
        autocast=switch(params, "autocast"),
        keep_gradients=switch(params, "keep"),
        expandable_segments=switch(params, "expandable"),
        ranks=_count(params, "ranks", MOST_RANKS),
        strategy=cast("PlannedStrategy | None", params.get("strategy") or None),
        ranks_per_host=_count(params, "host_ranks", MOST_RANKS),
        host_link_gbit=_number(params, "host_link", NumberRange(above=True), check_link),
        network_gbit=_number(params, "network", NumberRange(above=True), check_link),
        memory_gib=_number(params, "memory", NumberRange(), lambda gib: check_what_if(WhatIf(memory_gib=gib))),
    )


def _count(params: Params, name: str, most: float) -> int | None:
    count = _number(params, name, NumberRange(1, most, whole=True))
    return None if count is None else int(count)


def report_of(run: AnalysedRun | RunReport) -> RunReport:
    return run.report if isinstance(run, AnalysedRun) else run


def name_as_base(report: RunReport) -> str:
    """Return a name for a run that is compared with itself."""
    return f"{report.name} ({f'window {report.window.index}' if report.window and report.windows[1:] else 'base'})"


def renamed(run: _Side, name: str) -> _Side:
    return (
        replace(run, report=replace(run.report, name=name)) if isinstance(run, AnalysedRun) else replace(run, name=name)
    )
