"""The documents of `plan` and `balance`."""

from collections.abc import Iterable, Sequence

from ddp_buckets_plugin.advice.causes import gain_sentence
from ddp_buckets_plugin.advice.evidence import damaged_files
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, format_time
from ddp_buckets_plugin.render.document import (
    Block,
    Cell,
    Column,
    Document,
    Item,
    Section,
    Sentence,
    first_of,
    known_columns,
    shown,
)
from ddp_buckets_plugin.render.rank_table import MOST_LISTED_RANKS
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.plan import CapPoint, FitTable, Plan, Scale, ScalePoint, WhatIf
from ddp_buckets_plugin.schema.report import RunReport

_MOST_BUCKETS = 40


def plan_document(plan: Plan, run: RunReport) -> Document:
    # It needs numpy, which a report from the cache does without.
    from ddp_buckets_plugin.whatif.settings import JOB_SETTINGS

    table, is_about_job = plan.table, any(getattr(plan.what_if, name) is not None for name in JOB_SETTINGS)
    leads = bool(table and table.leads)
    opening: list[Block] = [Sentence(plan.summary, "strong")]
    if run.sync.cause and not plan.scale:
        opening.insert(0, Sentence(run.verdict, "strong"))
    elif run.changes and not (plan.scale or is_about_job or leads):
        opening.insert(0, Sentence(gain_sentence(run.changes[0], run.summary.mean_step_us), "strong"))
    if plan.scale:
        opening += [Sentence(one) for one in (plan.scale.hiding_summary, plan.scale.fit_summary) if one]
    elif plan.recommendation and not is_about_job:
        opening.append(Sentence(plan.recommendation.text, "good"))
    if plan.fit and plan.fit.summary:
        opening.append(Sentence(plan.fit.summary))
    sections = [Section(None, opening), *(_scale_sections(plan.scale, run.world_size or 1) if plan.scale else ())]
    if table and (leads or table.gains):
        # What was asked for comes first, and so does the state that a crash's options follow from.
        is_first = leads and run.traced and plan.what_if == WhatIf()
        sections.insert(0 if is_first else len(sections), Section("Settings that fit", _option_blocks(table)))
    reasons = [reason for reason in plan.unknown.values() if not plan.scale or reason != plan.scale.fit_summary]
    details = [] if is_about_job or plan.scale else _bucket_sections(plan)
    caveats = Section(None, caveat_blocks(run) if run.traced or plan.current == WhatIf() else [])
    return Document(
        f"Plan for {run.name}",
        [caveats, *sections, unknown_section(reasons, plan.summary), *details, notes_section(plan.notes)],
    )


def plan_code(plan: Plan) -> str | None:
    """Return the lines for what was asked, or else for the first of the settings that fit where those are shown."""
    table = plan.table
    is_offered = table and table.options and (table.leads or table.gains)
    is_wanted = plan.what_if == WhatIf() or (plan.fit and plan.fit.fits is False)
    if table and is_offered and is_wanted and (first := table.options[0]).code:
        return f"# {first.label}.\n{first.code}"
    return plan.code


def _option_blocks(table: FitTable) -> list[Block]:
    has_tokens = any(option.tokens_per_s for option in table.options)
    columns = [
        Column("Settings", "text"),
        Column("Reserved"),
        Column("State", spare=1),
        Column("Step", spare=2),
        Column("Tokens/s" if has_tokens else "Samples/s"),
        Column("", "text"),
    ]
    rows = [
        [
            option.label,
            shown(option.reserved_bytes, format_bytes),
            shown(option.state_bytes, format_bytes),
            shown(option.step_ms, _format_ms),
            shown(option.tokens_per_s if has_tokens else option.samples_per_s, format_count),
            "this run" if option.what_if == WhatIf() else "more samples a step" if option.adds_samples else "",
        ]
        for option in table.options
    ]
    return [Sentence(table.summary, "strong"), *([known_columns(columns, rows)] if rows else [])]


def _scale_sections(scale: Scale, own_ranks: int) -> list[Section]:
    """The ranks go from the run's own number to the one that was asked for."""
    least, most = sorted((own_ranks, scale.ranks))
    points = (point for curve in scale.curves if curve.strategy == scale.strategy for point in curve.points)
    chosen = [point for point in points if least <= point.ranks <= most and least < most]
    rivals = [(curve.label, point) for curve in scale.curves for point in curve.points if point.ranks == scale.ranks]
    return [
        Section(
            f"By strategy, on {counted(scale.ranks, 'rank')}",
            _scale_blocks("Strategy", rivals if len(rivals) > 1 else []),
        ),
        Section("By ranks", _scale_blocks("Ranks", [(f"{point.ranks:,}", point) for point in chosen])),
    ]


def _scale_blocks(title: str, points: Sequence[tuple[str, ScalePoint]]) -> list[Block]:
    columns = [
        Column(title, "text"),
        Column("Step"),
        Column("Range", spare=1),
        Column("Exposed"),
        Column("Samples/s"),
        Column("Peak"),
        Column("State", spare=2),
        Column("Largest batch", spare=1),
    ]
    rows = [
        [
            name,
            shown(point.step_ms, _format_ms),
            shown(point.step_range_ms, lambda ends: " to ".join(map(_format_ms, ends))),
            shown(point.exposed_ms, _format_ms),
            shown(point.samples_per_s, format_count),
            shown(point.peak_bytes, format_bytes),
            shown(point.state_bytes, format_bytes),
            shown(point.max_batch_size, "{:,}".format),
        ]
        for name, point in points
        if point.step_ms or point.peak_bytes or point.state_bytes
    ]
    return [known_columns(columns, rows)] if rows else []


def _bucket_sections(plan: Plan) -> list[Section]:
    return [Section("Buckets, in launch order", _bucket_blocks(plan)), Section("By cap", _curve_blocks(plan))]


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
            shown(point.step_change_ms, lambda change_ms: ("+" if change_ms > 0 else "") + _format_ms(change_ms)),
            shown(point.uncertainty_ms, _format_ms),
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


def balance_document(balance: Balance, run: RunReport) -> Document:
    return Document(
        f"Batch split for {run.name}",
        [
            Section(None, [*caveat_blocks(run), Sentence(balance.summary, "strong")]),
            Section(None, _share_blocks(balance, "GPU" if run.strategy == "data_parallel" else "Rank")),
            unknown_section(balance.unknown.values(), balance.summary),
            notes_section(balance.notes),
        ],
    )


def _share_blocks(balance: Balance, title: str) -> list[Block]:
    if balance.keep is None:
        return []
    slowest_first = sorted(balance.ranks, key=lambda share: -(share.compute_ms or 0))
    shares, more = first_of(slowest_first, MOST_LISTED_RANKS, "ranks, none of them slower,")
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


def caveat_blocks(run: RunReport) -> list[Block]:
    """What a reader must know about the files before taking advice that rests on them."""
    caveats = {"Simulated:": run.simulated, "Damaged:": damaged_files(run) if run.problems else None}
    return [Item(Sentence(text), Cell(tag, "warning")) for tag, text in caveats.items() if text]


def unknown_section(reasons: Iterable[str], summary: str) -> Section:
    """Give each reason once, and none that the summary has given already."""
    return Section("Not known", [Item(Sentence(reason)) for reason in dict.fromkeys(reasons) if reason != summary])


def notes_section(notes: Sequence[str]) -> Section:
    return Section("Notes", [Item(Sentence(note, "quiet")) for note in notes])


def pasteable(code: str) -> str:
    """Code is printed apart from its document, whose lines wrap."""
    return "\n".join(["", "To apply it:", *(f"    {plain(line)}" for line in code.splitlines())])
