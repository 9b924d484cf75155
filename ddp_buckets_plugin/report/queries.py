"""The answers to the tab's questions about one run. The server and the HTML export both ask here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.run import LARGEST_SETTING, Assumptions
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.memory import Gpu
from ddp_buckets_plugin.schema.plan import CapChoice, PlannedStrategy, WhatIf
from ddp_buckets_plugin.schema.report import RankReport, RunReport

if TYPE_CHECKING:
    from ddp_buckets_plugin.job.evidence import Evidence

#: A request's arguments. An empty one counts as left out.
Params = Mapping[str, str]
MAX_RANKS = 32
#: Findings can name many ranks, and must leave room for the other outliers.
_RANKS_PER_FINDING = 2
_LAST_ARRIVERS = 3
_MOST_CAUSES = 1000
_DAMAGED_RANKS = 3
_MEASURES: tuple[Callable[[RankReport], float | None], ...] = (
    lambda rank: rank.memory.total_bytes,
    lambda rank: rank.memory.at_peak.bytes if rank.memory.at_peak else None,
    lambda rank: rank.typical_step.wait_us if rank.typical_step else None,
    lambda rank: rank.typical_step.compute_us if rank.typical_step else None,
    lambda rank: rank.typical_step.duration_us if rank.typical_step else None,
    lambda rank: rank.typical_step.exposed_us if rank.typical_step else None,
)


class RefusedValueError(UsageError):
    """Says which parameter is at fault, so that the tab can put the message at its field."""

    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message)
        self.parameter = parameter


class AnalysedRun(Struct, frozen=True):
    evidence: Evidence
    report: RunReport


def answer(route: str, analysed: AnalysedRun, params: Params) -> Struct:
    """Raises UsageError for an argument that is malformed or names something that the run lacks."""
    if route == "run":
        return answer_run(analysed.report, params)
    if not analysed.evidence.run.ranks:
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
        "balance": lambda: thin_balance(make_balance(run.evidence, run.report), switch(params, "thin")),
        "plan": lambda: make_plan(run.evidence, run.report, _what_if(params)),
    }
    return answers[route]()


def answer_run(report: RunReport, params: Params) -> RunReport:
    # A rank that the run lacks is no error: a link may carry one over from another run or window.
    return thin_report(report, integer(params, "rank"))


def assumptions_in(params: Params) -> Assumptions:
    return Assumptions(
        bucket_cap_mb=_number(params, "bucket_cap_mb", lambda mb: Assumptions(bucket_cap_mb=mb)),
        link_gbit=_number(params, "link_gbit", lambda gbit: Assumptions(link_gbit=gbit)),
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


def _number(params: Params, name: str, check: Callable[[float], object]) -> float | None:
    """``check`` raises UsageError for a number that the analysis does not take."""
    text = params.get(name)
    if not text:
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= LARGEST_SETTING:
        raise RefusedValueError(f"`{name}` must be a number from 0 to {LARGEST_SETTING:,.0f}, not {text!r}.", name)
    try:
        check(number)
    except UsageError as error:
        raise RefusedValueError(str(error), name) from None
    return number


def _rank(run: AnalysedRun, params: Params) -> int:
    rank = asked_rank(run.report, params)
    return run.evidence.reference_rank if rank is None else rank


def _what_if(params: Params) -> WhatIf:
    from ddp_buckets_plugin.whatif.planner import MOST_RANKS, check_what_if

    def check_link(gbit: float) -> None:
        if gbit == 0:
            raise UsageError("`link` must be above 0 Gbit/s.")
        check_what_if(WhatIf(link_gbit=gbit))

    cap: CapChoice | None = "default"
    if params.get("cap") != "default":
        cap = _number(params, "cap", lambda mb: check_what_if(WhatIf(bucket_cap_mb=mb)))
    return WhatIf(
        bucket_cap_mb=cap,
        torch_version=params.get("torch") or None,
        bucket_views=switch(params, "views"),
        compress=switch(params, "compress"),
        link_gbit=_number(params, "link", check_link),
        batch_size=_count(params, "batch", "the batch size", LARGEST_SETTING),
        ranks=_count(params, "ranks", "the number of ranks", MOST_RANKS),
        strategy=cast("PlannedStrategy | None", params.get("strategy") or None),
        ranks_per_host=_count(params, "host_ranks", "the number of ranks", MOST_RANKS),
        host_link_gbit=_number(params, "host_link", check_link),
        network_gbit=_number(params, "network", check_link),
        memory_gib=_number(params, "memory", lambda gib: check_what_if(WhatIf(memory_gib=gib))),
    )


def _count(params: Params, name: str, subject: str, most: float) -> int | None:
    def check(count: float) -> None:
        if not (1 <= count <= most and count.is_integer()):
            raise UsageError(f"{subject} must be a whole number from 1 to {most:,.0f}, not {count:g}")

    count = _number(params, name, check)
    return None if count is None else int(count)


def thin_report(report: RunReport, asked_rank: int | None = None) -> RunReport:
    """Keep the outliers, an even sample and the asked rank. ``spread`` and ``rank_numbers`` still cover all."""
    if report.buckets.observed or report.sharding:
        report = replace(report, units=())  # They are the buckets once more.
    if len(report.ranks) > MAX_RANKS:
        kept = set(notable_ranks(report))
        kept.update(_sample([rank.rank for rank in report.ranks if rank.rank not in kept], MAX_RANKS - len(kept)))
        ranks = tuple(rank for rank in report.ranks if rank.rank in kept or rank.rank == asked_rank)
        report = replace(report, ranks=ranks, gpus=_gpus_of(ranks, report.gpus))
    chosen = report.buckets.rank if asked_rank is None else asked_rank
    return replace(report, ranks=_with_few_causes(report.ranks, chosen))


def thin_balance(balance: Balance, wanted: bool | None) -> Balance:
    """Keep the ranks whose batch changes most, and of equals the slowest. ``code`` still has every rank's batch."""

    def interest(share: RankShare) -> tuple[int, float]:
        return abs((share.suggested_batch_size or 0) - (share.batch_size or 0)), share.compute_ms or 0

    if not wanted or len(balance.ranks) <= MAX_RANKS:
        return balance
    return replace(balance, ranks=tuple(sorted(balance.ranks, key=interest, reverse=True)[:MAX_RANKS]))


def _with_few_causes(ranks: tuple[RankReport, ...], chosen: int | None) -> tuple[RankReport, ...]:
    """With many ranks or steps, only the chosen rank keeps the causes of each single step."""
    if sum(len(step.causes) for rank in ranks for step in rank.steps) <= _MOST_CAUSES:
        return ranks
    return tuple(
        rank
        if rank.rank == (ranks[0].rank if chosen is None else chosen)
        else replace(rank, steps=tuple(replace(step, causes=()) for step in rank.steps))
        for rank in ranks
    )


def notable_ranks(report: RunReport) -> tuple[int, ...]:
    """The most telling first. A finding may name a rank that has no trace, and so nothing to show."""
    traced = {rank.rank for rank in report.ranks}
    return tuple(rank for rank in dict.fromkeys(_outliers(report)) if rank in traced)[:MAX_RANKS]


def _outliers(report: RunReport) -> Iterator[int]:
    if report.buckets.rank is not None:
        yield report.buckets.rank
    for finding in report.findings:
        if len(finding.ranks) < len(report.ranks):
            yield from finding.ranks[:_RANKS_PER_FINDING]
    for measure in _MEASURES:
        values = {rank.rank: value for rank in report.ranks if (value := measure(rank)) is not None}
        if values:
            yield max(values, key=values.__getitem__)
            yield min(values, key=values.__getitem__)
    yield from (straggler.rank for straggler in report.communication.last_arrivers[:_LAST_ARRIVERS])
    yield from [rank.rank for rank in report.ranks if not rank.complete][:_DAMAGED_RANKS]


def _sample(ranks: Sequence[int], count: int) -> list[int]:
    return [ranks[position * len(ranks) // count] for position in range(count)]


def _gpus_of(ranks: Sequence[RankReport], gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """The GPUs on which these ranks run or hold a context."""
    numbers = {rank.rank for rank in ranks}
    homes = {(rank.host, rank.gpu) for rank in ranks}
    kept = [
        gpu
        for gpu in gpus
        if any(process.rank in numbers for process in gpu.processes or ())
        or ((gpu.host, gpu.index) in homes and gpu.host is not None)
    ]
    return tuple(kept or gpus[:MAX_RANKS])


def report_of(run: AnalysedRun | RunReport) -> RunReport:
    return run.report if isinstance(run, AnalysedRun) else run
