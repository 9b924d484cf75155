"""A batch split as a document."""

from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.render.advice import caveat_blocks, notes_section, unknown_section
from ddp_buckets_plugin.render.document import (
    Block,
    Column,
    Document,
    Section,
    Sentence,
    first_of,
    known_columns,
    shown,
)
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.report import RunReport

_MOST_RANKS = 16


def balance_document(balance: Balance, run: RunReport) -> Document:
    return Document(
        f"Batch split for {run.name}",
        [
            Section(None, [*caveat_blocks(run), Sentence(balance.summary, "strong")]),
            Section(None, _share_blocks(balance, "GPU" if run.kind == "data_parallel" else "Rank")),
            unknown_section(balance.unknown.values(), balance.summary),
            notes_section(balance.notes),
        ],
    )


def _share_blocks(balance: Balance, title: str) -> list[Block]:
    if balance.keep is None:
        return []
    slowest_first = sorted(balance.ranks, key=lambda share: -(share.compute_ms or 0))
    shares, more = first_of(slowest_first, _MOST_RANKS, "ranks, none of them slower,")
    columns = [
        Column(title),
        Column("Device", "text", spare=2),
        Column("Batch"),
        Column("Compute"),
        Column("Suggested"),
        Column("Compute then", spare=1),
        Column("Loss weight"),
        Column("Fits"),
        Column("Limit", "text"),
    ]
    return [known_columns(columns, [_row(share) for share in sorted(shares, key=lambda share: share.rank)]), *more]


def _row(share: RankShare) -> list[str]:
    return [
        str(share.rank),
        share.device or "",
        shown(share.batch_size, "{:,}".format),
        shown(share.compute_ms, _format_ms),
        shown(share.suggested_batch_size, "{:,}".format),
        shown(share.predicted_compute_ms, _format_ms),
        shown(share.loss_weight, "{:.4f}".format),
        shown(share.max_batch_size, "{:,}".format),
        share.limit or "",
    ]


def _format_ms(time_ms: float) -> str:
    return format_time(time_ms * 1e3)
