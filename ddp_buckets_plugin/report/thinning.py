"""Cutting a report on many ranks down to what a screen can show."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.schema.memory import Gpu
from ddp_buckets_plugin.schema.report import RankReport, RunReport

MAX_RANKS = 32
#: Findings can name every rank, and must leave room for the other outliers.
_RANKS_PER_FINDING = 2
_LAST_ARRIVERS = 3
_DAMAGED_RANKS = 3

_MEASURES: tuple[Callable[[RankReport], float | None], ...] = (
    lambda rank: rank.typical_step.duration_us if rank.typical_step else None,
    lambda rank: rank.typical_step.compute_us if rank.typical_step else None,
    lambda rank: rank.typical_step.exposed_us if rank.typical_step else None,
    lambda rank: rank.typical_step.wait_us if rank.typical_step else None,
    lambda rank: rank.memory.total_bytes,
)


def thin_report(report: RunReport, asked_rank: int | None = None) -> RunReport:
    """Keep the outliers, an even sample and the asked rank. ``spread`` and ``rank_numbers`` still cover all."""
    if len(report.ranks) <= MAX_RANKS:
        return report
    kept = set(list(dict.fromkeys(_outliers(report)))[:MAX_RANKS])
    kept.update(_sample([rank.rank for rank in report.ranks if rank.rank not in kept], MAX_RANKS - len(kept)))
    ranks = tuple(rank for rank in report.ranks if rank.rank in kept or rank.rank == asked_rank)
    return replace(report, ranks=ranks, gpus=_gpus_of(ranks, report.gpus))


def _outliers(report: RunReport) -> Iterator[int]:
    """The most telling first, with repeats."""
    if report.buckets.rank is not None:
        yield report.buckets.rank
    for measure in _MEASURES:
        values = {rank.rank: value for rank in report.ranks if (value := measure(rank)) is not None}
        if values:
            yield max(values, key=values.__getitem__)
            yield min(values, key=values.__getitem__)
    yield from (straggler.rank for straggler in report.communication.last_arrivers[:_LAST_ARRIVERS])
    yield from [rank.rank for rank in report.ranks if not rank.complete][:_DAMAGED_RANKS]
    for finding in report.findings:
        yield from finding.ranks[:_RANKS_PER_FINDING]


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
