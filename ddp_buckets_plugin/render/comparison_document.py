"""The written comparison of two runs, and the outcome of a check."""

from collections.abc import Sequence
from itertools import zip_longest

from ddp_buckets_plugin.model.units import counted, format_bytes
from ddp_buckets_plugin.render.communication_sections import parameter_name
from ddp_buckets_plugin.render.document import (
    UNKNOWN,
    Block,
    Cell,
    Column,
    Document,
    Item,
    Section,
    Sentence,
    Table,
    first_of,
    known_columns,
    shown,
)
from ddp_buckets_plugin.render.run_document import finding_items, problems_section
from ddp_buckets_plugin.review.gates import GateResult
from ddp_buckets_plugin.review.headline import alarms
from ddp_buckets_plugin.review.metrics import format_quantity
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.comparison import Comparison, MetricChange, MetricVerdict
from ddp_buckets_plugin.schema.report import RunReport

_MOST_ROWS = 30
_MOST_BUCKETS = 10
#: A part that grew from next to nothing has no telling percentage.
_MOST_PCT = 1000
_MOST_MOVED = 10
_MOST_REASONS = 10
_VERDICTS: dict[MetricVerdict, Cell] = {
    "better": Cell("better", "good"),
    "worse": Cell("worse", "bad"),
    "same": Cell("same", "quiet"),
    "changed": Cell("changed"),
    "within_noise": Cell("within noise", "quiet"),
    "unknown": Cell("unknown", "quiet"),
}
_STATUSES = {
    "pass": Cell("PASS", "good"),
    "fail": Cell("FAIL", "bad"),
    "undecided": Cell("CANNOT TELL", "warning"),
}


def comparison_document(comparison: Comparison) -> Document:
    """What moved, and then, folded, all the rest."""
    notable, rest = ([one for one in comparison.metrics if one.notable == is_notable] for is_notable in (True, False))
    appeared, gone = (
        [one for one in alarms(own) if comparison.same_model or one.severity == "critical"]
        for own in (comparison.new_findings, comparison.resolved_findings)
    )
    others_new = [one for one in comparison.new_findings if one not in appeared]
    others_gone = [one for one in comparison.resolved_findings if one not in gone]
    return Document(
        f"Run {comparison.run} against base {comparison.base}",
        [
            Section(None, [Sentence(comparison.verdict, "strong")]),
            Section("Settings that changed", _settings(comparison)),
            Section("What moved", _metrics(notable)),
            Section("Findings that appeared", finding_items(appeared)),
            Section("Findings that went away", finding_items(gone, explained=False)),
            _caveats(comparison),
            Section("The other figures", _metrics(rest), folded=True),
            Section("Other findings that appeared", finding_items(others_new), folded=True),
            Section("Other findings that went away", finding_items(others_gone, explained=False), folded=True),
            Section("Buckets", _layouts(comparison), folded=True),
            Section("Parameters that moved", _moved(comparison), folded=True),
            _context(comparison),
        ],
    )


def without_folded(document: Document) -> Document:
    """A terminal cannot fold, so it names what it leaves out."""
    titles = [
        section.title.lower() for section in document.sections if section.folded and section.title and section.blocks
    ]
    rest = Section(None, [Sentence(f"`--all` adds: {'; '.join(titles)}.", "quiet")] if titles else [])
    return Document(document.title, [*(section for section in document.sections if not section.folded), rest])


def check_document(run: RunReport, results: Sequence[GateResult], comparison: Comparison | None) -> Document:
    items: list[Block] = []
    for result in results:
        details = [Sentence(reason) for reason in result.reasons[:_MOST_REASONS]]
        if rest := result.reasons[_MOST_REASONS:]:
            details.append(Sentence(f"And {len(rest):,} more.", "quiet"))
        items.append(Item(Sentence(f"`{result.gate}`"), _STATUSES[result.status], details))
    failed = sum(result.status != "pass" for result in results)
    outcome = Sentence(f"Failed: {failed} of {counted(len(results), 'gate')} did not pass.", "bad")
    sections = [Section(None, [outcome if failed else Sentence("Passed every gate.", "good")]), Section(None, items)]
    if comparison:
        sections.append(Section(None, [Sentence(comparison.verdict, "strong")]))
        sections += [
            _caveats(comparison),
            Section("Settings that changed", _settings(comparison)),
            _context(comparison),
        ]
    title = f"Check of {run.name}" + (" (simulated)" if run.simulated else "")
    return Document(title, [*sections, problems_section(run)])


def _caveats(comparison: Comparison) -> Section:
    caveats, more = first_of(comparison.caveats, _MOST_ROWS, "caveats")
    return Section("How far the runs compare", [*(Item(Sentence(caveat)) for caveat in caveats), *more])


def _context(comparison: Comparison) -> Section:
    rows = [[each.name, each.base or UNKNOWN, each.run or UNKNOWN] for each in comparison.context]
    return Section(
        "How they were measured", [Table([Column(title, "text") for title in ("", "Base", "Run")], rows)], folded=True
    )


def _settings(comparison: Comparison) -> list[Block]:
    if not comparison.settings:
        return [Sentence("None of those that are known for both runs.", "quiet")]
    changes, more = first_of(comparison.settings, _MOST_ROWS, "settings")
    columns = [Column(title, "text") for title in ("Setting", "Base", "Run")]
    return [Table(columns, [[each.name, each.base or "unset", each.run or "unset"] for each in changes]), *more]


def _metrics(metrics: Sequence[MetricChange]) -> list[Block]:
    if not metrics:
        return []
    columns = [Column("", "text"), Column("Base"), Column("Run"), Column("Change"), Column("%", spare=1)]
    columns += [Column("Noise"), Column("", "text")]
    labels: dict[str, list[str]] = {}
    for metric in metrics:
        if metric.note:
            labels.setdefault(metric.note, []).append(metric.label)
    notes = [Sentence(f"{'; '.join(names)}: {note}", "quiet") for note, names in labels.items()]
    return [known_columns(columns, [_metric_row(metric) for metric in metrics]), *notes]


def _metric_row(metric: MetricChange) -> list[str | Cell]:
    def amount(value: float) -> str:
        return f"{value:.1f} pt" if metric.unit == "pct" else format_quantity(value, metric.unit)

    return [
        metric.label,
        *(shown(value, lambda known: format_quantity(known, metric.unit)) for value in (metric.base, metric.run)),
        f"{'+' if metric.change > 0 else '-'}{amount(abs(metric.change))}" if metric.change else "",
        f"{metric.change_pct:+,.1f}%" if 0 < abs(metric.change_pct or 0) < _MOST_PCT else "",
        f"±{amount(metric.noise)}" if metric.noise and metric.change else "",
        _VERDICTS[metric.verdict],
    ]


def _layouts(comparison: Comparison) -> list[Block]:
    summary = Sentence(comparison.layout_summary)
    sizes = [[bucket.bytes for bucket in side] for side in (comparison.base_buckets, comparison.run_buckets)]
    if sizes[0] == sizes[1] and not comparison.moved:
        return [summary] if sizes[0] else []
    growth = [abs((new or 0) - (old or 0)) for old, new in zip_longest(*sizes)]
    changed = sorted(
        enumerate(zip_longest(comparison.base_buckets, comparison.run_buckets)), key=lambda row: -growth[row[0]]
    )
    pairs, more = first_of(changed, _MOST_BUCKETS, "buckets")
    columns = [Column("#"), Column("Base"), Column("Run"), Column("The run's bucket holds", "text")]
    rows = [[str(index), _size(old), _size(new), _origins(comparison, index)] for index, (old, new) in sorted(pairs)]
    return [summary, known_columns(columns, rows), *more]


def _size(bucket: Bucket | None) -> str:
    return shown(bucket.bytes, format_bytes) if bucket else ""


def _origins(comparison: Comparison, run_bucket: int) -> str:
    whole: list[str] = []
    partial: list[str] = []
    for flow in comparison.flows:
        if flow.run_bucket == run_bucket:
            is_whole = flow.parameter_count == len(comparison.base_buckets[flow.base_bucket].parameters)
            (whole if is_whole else partial).append(str(flow.base_bucket))
    groups = (("base", whole), ("part of base", partial))
    return " + ".join(f"{label} {', '.join(numbers)}" for label, numbers in groups if numbers)


def _moved(comparison: Comparison) -> list[Block]:
    if not comparison.moved:
        return []
    by_size = sorted(comparison.moved, key=lambda move: -(move.parameter.bytes or 0))
    moves, more = first_of(by_size, _MOST_MOVED, "parameters")
    rows = [
        [
            parameter_name(move.parameter),
            shown(move.parameter.bytes, format_bytes),
            str(move.base_bucket),
            str(move.run_bucket),
        ]
        for move in moves
    ]
    return [Table([Column("Parameter", "text"), Column("Size"), Column("From bucket"), Column("To")], rows), *more]
