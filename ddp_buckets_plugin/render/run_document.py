"""The written report on a logdir's runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ddp_buckets_plugin.findings.coverage import describe_problem
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.render.document import (
    Block,
    Cell,
    Column,
    Document,
    Item,
    Section,
    Sentence,
    Table,
    Tone,
    first_of,
    shown,
)
from ddp_buckets_plugin.render.rank_sections import gpus_section, memory_section, time_section
from ddp_buckets_plugin.render.traffic_sections import buckets_section, operations_section
from ddp_buckets_plugin.schema.report import SEVERITIES, Finding, Report, RunReport, Severity

_SEVERITY_TONES: dict[Severity, Tone] = {"info": "info", "warning": "warning", "critical": "bad"}
_MOST_RUNS = 60
_MOST_ITEMS = 12
_FIELD_LABELS = {"name": "parameter names", "wait_us": "waiting", "view_peak_saving_bytes": "saving at the peak"}
_UNIT_SUFFIXES = ("_bytes_per_s", "_us", "_pct")


def report_documents(report: Report) -> Iterator[Document]:
    """With several runs, list them first and put the worst at the top, as a long comment is cut from the end."""
    runs = sorted(report.runs, key=_trouble, reverse=True)
    if len(runs) > 1:
        yield _run_list(runs)
    yield from map(run_document, runs)


def run_document(run: RunReport) -> Document:
    opening: list[Block] = [Sentence(run.verdict, "strong"), Sentence(_facts(run), "quiet")]
    if run.simulated:
        opening.insert(0, Item(Sentence(run.simulated), Cell("Simulated:", "warning")))
    return Document(
        f"Run {run.name}",
        [
            Section(None, opening),
            problems_section(run),
            Section("Findings", finding_items(run.findings)),
            operations_section(run),
            buckets_section(run),
            time_section(run),
            memory_section(run),
            gpus_section(run),
            Section("Not known", _unknowns(run), folded=True),
        ],
    )


def problems_section(run: RunReport) -> Section:
    problems, more = first_of(run.problems, _MOST_ITEMS, "problems")
    items = [Item(Sentence(describe_problem(problem)), Cell(f"[{problem.id}]", "warning")) for problem in problems]
    return Section("Problems with the evidence", [*items, *more])


def finding_items(findings: Sequence[Finding], explained: bool = True) -> list[Block]:
    listed, more = first_of(findings, _MOST_ITEMS, "findings")
    items = [
        Item(
            Sentence(finding.title, "strong"),
            Cell(f"[{finding.severity}: {finding.id}]", _SEVERITY_TONES[finding.severity]),
            [Sentence(finding.detail), Sentence(f"→ {finding.fix}")] if explained else [],
        )
        for finding in listed
    ]
    return [*items, *more]


def _trouble(run: RunReport) -> int:
    return SEVERITIES.index(run.summary.worst_severity) if run.summary.worst_severity else -1


def _run_list(runs: Sequence[RunReport]) -> Document:
    listed, more = first_of(runs, _MOST_RUNS, "runs")
    columns = [
        Column("Run", "text"),
        *map(Column, ("Ranks", "Buckets", "Step")),
        Column("Exposed", spare=1),
        Column("Memory"),
        Column("Worst finding", "text"),
    ]
    rows: list[list[str | Cell]] = [
        [
            run.name + (" (simulated)" if run.simulated else ""),
            _rank_count(run),
            shown(run.summary.bucket_count, str) if run.kind == "ddp" else "",
            shown(run.summary.step_us, format_time),
            shown(run.summary.exposed_us, format_time),
            ("≥ " if run.summary.memory_is_partial else "") + shown(run.summary.peak_memory_bytes, format_bytes),
            _worst(run),
        ]
        for run in listed
    ]
    return Document(counted(len(runs), "run"), [Section(None, [Table(columns, rows), *more])])


def _worst(run: RunReport) -> Cell:
    worst = next((each for each in run.findings if each.severity == run.summary.worst_severity), None)
    parts = [worst.id] if worst else []
    if run.problems:
        parts.append(counted(len(run.problems), "problem"))
    return Cell(", ".join(parts) or "none", _SEVERITY_TONES[worst.severity] if worst else None)


def _rank_count(run: RunReport) -> str:
    present = len(run.ranks)
    return f"{present:,}" if run.world_size in (None, present) else f"{present:,} of {run.world_size:,}"


def _facts(run: RunReport) -> str:
    if not run.ranks:
        return "No trace could be read."
    facts = [_rank_count(run) + (" rank" if (run.world_size or len(run.ranks)) == 1 else " ranks")]
    if run.backend:
        facts.append(run.backend.replace("nccl", "NCCL"))
    if run.steps:
        steady = sum(step.steady for step in run.steps)
        facts.append(counted(len(run.steps), "step") + ("" if steady == len(run.steps) else f" ({steady} steady)"))
    if run.summary.step_us is not None:
        facts.append(f"typical step {format_time(run.summary.step_us)}")
    if run.window and len(run.windows) > 1:
        facts.append(f"window {run.window.index} (0 to {len(run.windows) - 1}: choose with `--window`)")
    return " · ".join(facts)


def _unknowns(run: RunReport) -> list[Block]:
    """Give each reason once, with all the values that it withholds."""
    sources = [run.buckets.unknown, run.communication.unknown, run.memory.unknown]
    for rank in run.ranks:
        sources += [rank.unknown, rank.memory.unknown, *(operation.unknown for operation in rank.communication)]
    fields: dict[str, dict[str, None]] = defaultdict(dict)
    for unknown in sources:
        for field, reason in unknown.items():
            fields[reason][_FIELD_LABELS.get(field) or _field_label(field)] = None
    reasons, more = first_of(list(fields), _MOST_ITEMS, "reasons")
    return [*(Item(Sentence(reason), Cell(", ".join(fields[reason]) + ":", "strong")) for reason in reasons), *more]


def _field_label(field: str) -> str:
    for suffix in _UNIT_SUFFIXES:
        field = field.removesuffix(suffix)
    return field.replace("_", " ")
