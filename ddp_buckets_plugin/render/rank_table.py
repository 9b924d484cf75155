"""A table with a row for each rank or, with many ranks, their spread and the notable ones."""

from collections.abc import Callable, Sequence

from ddp_buckets_plugin.model.statistics import spread_of
from ddp_buckets_plugin.render.document import Block, Cell, Column, Sentence, known_columns, shown
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.report import RunReport

MOST_LISTED_RANKS = 16
_MOST_OUTLIERS = 8
#: A column, how to write its values, and its value for a rank.
Measure = tuple[Column, Callable[[float], str], Callable[[RankReport], float | None]]


def by_rank(
    run: RunReport, measures: Sequence[Measure], last: Column, describe: Callable[[RankReport], str | Cell]
) -> list[Block]:
    spreads = [spread_of(map(value, run.ranks)) for _, _, value in measures]
    if not any(spreads):
        return []
    rows: dict[int, list[str | Cell]] = {
        rank.rank: [
            str(rank.rank) if rank.complete else Cell(f"{rank.rank} (cut)", "warning"),
            *(shown(value(rank), write) for _, write, value in measures),
            describe(rank),
        ]
        for rank in run.ranks
    }
    columns = [Column("Rank"), *(column for column, _, _ in measures), last]
    first, *others = rows.values()
    if len(others) > 1 and all(row[1:] == first[1:] for row in others):
        return [known_columns(columns, [[f"all {len(rows):,}", *first[1:]]])]
    if len(rows) <= MOST_LISTED_RANKS:
        return [known_columns(columns, [first, *others])]
    summary: list[list[str | Cell]] = []
    for statistic in ("minimum", "median", "maximum"):
        values = [getattr(spread, statistic, None) for spread in spreads]
        cells = [shown(value, write) for value, (_, write, _) in zip(values, measures, strict=True)]
        summary.append([Cell(statistic, "quiet"), *cells, ""])
    return [
        known_columns(columns, summary + [rows[rank] for rank in sorted(run.notable_ranks[:_MOST_OUTLIERS])]),
        Sentence(f"The spread over {len(rows):,} ranks, and the outliers.", "quiet"),
    ]


def speaking_rank(run: RunReport) -> RankReport | None:
    """Return the rank that the layout was read from, or else the first whole one."""
    return min(run.ranks, key=lambda rank: (rank.rank != run.buckets.rank, not rank.complete), default=None)
