"""A plan as a document."""

from ddp_buckets_plugin.model.units import format_bytes, format_time
from ddp_buckets_plugin.render.advice import caveat_blocks, notes_section, unknown_section
from ddp_buckets_plugin.render.document import (
    Block,
    Cell,
    Column,
    Document,
    Section,
    Sentence,
    first_of,
    known_columns,
    shown,
)
from ddp_buckets_plugin.schema.plan import CapPoint, Plan
from ddp_buckets_plugin.schema.report import RunReport

_MOST_BUCKETS = 40


def plan_document(plan: Plan, run: RunReport) -> Document:
    opening: list[Block] = [*caveat_blocks(run), Sentence(plan.summary, "strong")]
    if plan.recommendation:
        opening.append(Sentence(plan.recommendation.text, "good"))
    return Document(
        f"Plan for {run.name}",
        [
            Section(None, opening),
            unknown_section(plan.unknown.values(), plan.summary),
            Section("Buckets, in launch order", _bucket_blocks(plan)),
            Section("By cap", _curve_blocks(plan)),
            notes_section(plan.notes),
        ],
    )


def _bucket_blocks(plan: Plan) -> list[Block]:
    buckets, more = first_of(plan.buckets, _MOST_BUCKETS, "buckets")
    columns = [
        Column("#"),
        Column("Size"),
        Column("Bytes", spare=1),
        Column("Sent"),
        Column("Parameters"),
        Column("Why it closed", "text", spare=2),
    ]
    rows = [
        [
            str(position),
            shown(bucket.bytes, format_bytes),
            shown(bucket.bytes, "{:,}".format),
            "" if bucket.wire_bytes == bucket.bytes else shown(bucket.wire_bytes, format_bytes),
            f"{len(bucket.parameters):,}",
            bucket.reason or "",
        ]
        for position, bucket in enumerate(buckets)
    ]
    return [known_columns(columns, rows), *more] if rows else []


def _curve_blocks(plan: Plan) -> list[Block]:
    columns = [Column("Cap (MiB)"), Column("Buckets"), Column("Step"), Column("±"), Column("", "text")]
    rows = [
        [
            f"{point.bucket_cap_mb:g}",
            f"{point.bucket_count:,}",
            shown(
                point.step_change_ms, lambda change_ms: ("+" if change_ms > 0 else "") + format_time(change_ms * 1e3)
            ),
            shown(point.uncertainty_ms, lambda doubt_ms: format_time(doubt_ms * 1e3)),
            _mark(plan, point),
        ]
        for point in plan.curve
    ]
    return [known_columns(columns, rows)] if rows else []


def _mark(plan: Plan, point: CapPoint) -> str | Cell:
    if point.bucket_cap_mb == plan.current.bucket_cap_mb:
        return "this run"
    recommended = plan.recommendation and plan.recommendation.bucket_cap_mb == point.bucket_cap_mb
    return Cell("recommended", "good") if recommended else ""
