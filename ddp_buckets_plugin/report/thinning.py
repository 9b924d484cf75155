"""Which ranks to show of many, and a report cut down to them."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.causes import COMMUNICATION
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.communication import CauseTime, StepTimes
from ddp_buckets_plugin.schema.figures import Figures, RankReport
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.memory import Gpu
from ddp_buckets_plugin.schema.report import RunReport

MAX_RANKS = 32
#: Findings can name many ranks, and must leave room for the other outliers.
_RANKS_PER_FINDING = 2
_LAST_ARRIVERS = 3
_MOST_CAUSES = 1000
_DAMAGED_RANKS = 3
_MEASURES: tuple[Callable[[RankReport], float | None], ...] = (
    lambda rank: rank.memory.total_bytes,
    lambda rank: rank.memory.peak_allocated_bytes,
    lambda rank: rank.typical_step.wait_us if rank.typical_step else None,
    lambda rank: rank.typical_step.time_of("compute") if rank.typical_step else None,
    lambda rank: rank.typical_step.duration_us if rank.typical_step else None,
    lambda rank: rank.typical_step.time_of(*COMMUNICATION) if rank.typical_step else None,
)


def thin_report(report: RunReport, asked_rank: int | None = None) -> RunReport:
    """Keep the outliers, an even sample and the asked rank. ``spread`` and ``rank_numbers`` still cover all."""
    if len(report.ranks) > MAX_RANKS:
        kept = set(report.notable_ranks)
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
    """With many ranks or steps, only the chosen rank keeps the phases and places of each single step."""
    if sum(len(step.causes) for rank in ranks for step in rank.steps) <= _MOST_CAUSES:
        return ranks
    return tuple(
        rank
        if rank.rank == (ranks[0].rank if chosen is None else chosen)
        else replace(rank, steps=tuple(map(_without_places, rank.steps)))
        for rank in ranks
    )


def _without_places(step: StepTimes) -> StepTimes:
    causes = dict.fromkeys(one.cause for one in step.causes)
    return replace(step, causes=tuple(CauseTime(cause, None, round(step.time_of(cause), 3)) for cause in causes))


def notable_ranks(run: Figures, findings: Sequence[Finding]) -> tuple[int, ...]:
    """The most telling first. A finding may name a rank that has no trace, and so nothing to show."""
    traced = {rank.rank for rank in run.ranks}
    return tuple(rank for rank in dict.fromkeys(_outliers(run, findings)) if rank in traced)[:MAX_RANKS]


def _outliers(run: Figures, findings: Sequence[Finding]) -> Iterator[int]:
    if run.buckets.rank is not None:
        yield run.buckets.rank
    for finding in findings:
        if len(finding.ranks) < len(run.ranks):
            yield from finding.ranks[:_RANKS_PER_FINDING]
    for measure in _MEASURES:
        values = {rank.rank: value for rank in run.ranks if (value := measure(rank)) is not None}
        if values:
            yield max(values, key=values.__getitem__)
            yield min(values, key=values.__getitem__)
    yield from (straggler.rank for straggler in run.communication.last_arrivers[:_LAST_ARRIVERS])
    yield from [rank.rank for rank in run.ranks if not rank.complete][:_DAMAGED_RANKS]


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
