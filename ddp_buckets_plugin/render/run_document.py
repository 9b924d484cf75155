"""The written report on a logdir's runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from ddp_buckets_plugin.advice.causes import gain_sentence
from ddp_buckets_plugin.advice.evidence import describe_problem
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, format_time
from ddp_buckets_plugin.render.communication_sections import buckets_section, operations_section
from ddp_buckets_plugin.render.document import (
    MOST_ITEMS,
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
from ddp_buckets_plugin.render.ending_section import waits_section
from ddp_buckets_plugin.render.memory_sections import failure_section, gpus_section, memory_section, peak_section
from ddp_buckets_plugin.render.time_section import time_section
from ddp_buckets_plugin.schema.findings import SEVERITIES, Finding, Severity
from ddp_buckets_plugin.schema.report import Report, RunReport

_SEVERITY_TONES: dict[Severity, Tone] = {"info": "info", "warning": "warning", "critical": "bad"}
_MOST_RUNS = 60
_FIELD_LABELS = {"name": "parameter names", "wait_us": "waiting", "view_saving_bytes": "saving from bucket views"}
_UNIT_SUFFIXES = ("_bytes_per_s", "_us", "_pct")


def report_documents(report: Report, most_in_full: int | None = None) -> Iterator[Document]:
    """With several runs, list them first and put the worst at the top, as a long comment is cut from the end."""
    runs = sorted(report.runs, key=_trouble, reverse=True)
    if len(runs) > 1:
        yield _run_list(runs)
    yield from map(run_document, runs[:most_in_full])
    if most_in_full and (rest := runs[most_in_full:]):
        hint = Sentence("They are in the list above. To read one in full, give its own folder to `ddp-buckets report`.")
        yield Document(counted(len(rest), "more run"), [Section(None, [hint])])


def run_document(run: RunReport) -> Document:
    opening: list[Block] = [Sentence(run.verdict, "strong")]
    if run.traced and run.buckets.summary != run.verdict and not run.ending.cause:
        opening.append(Sentence(run.buckets.summary))
    opening.append(Sentence(_facts(run), "quiet"))
    if run.summary.sync and not run.sync.cause:
        tag = Cell("In sync:", "good") if run.sync.status == "synced" else Cell("Sync not checked:", "warning")
        opening.append(Item(Sentence(run.sync.summary), tag))
    if run.history:
        opening.append(Item(Sentence(f"{run.history.summary} {run.history.detail}"), Cell("History:", "strong")))
    if run.simulated:
        opening.insert(0, Item(Sentence(run.simulated), Cell("Simulated:", "warning")))
    leading = list(takewhile(lambda finding: finding.view == "overview", run.findings))
    has_ended = run.ending.has_failed or run.ending.status == "finished"
    findings = Section("Findings", finding_items(run.findings[len(leading) :]))
    has_fault = any(finding.severity == "critical" and not finding.change for finding in run.findings)
    return Document(
        f"Run {run.name}",
        [
            Section(None, opening),
            Section("How it ended" if has_ended else "Where it waits", finding_items(leading)),
            waits_section(run.ending),
            problems_section(run),
            *((findings, changes_section(run, "after that")) if has_fault else (changes_section(run), findings)),
            split_section(run),
            operations_section(run),
            buckets_section(run),
            time_section(run),
            memory_section(run),
            peak_section(run),
            failure_section(run),
            gpus_section(run),
            gaps_section(run),
            Section("Not known", _unknowns(run), folded=True),
        ],
    )


def changes_section(run: RunReport, when: str = "first") -> Section:
    items: list[Block] = [
        Item(
            Sentence(gain_sentence(change, run.summary.mean_step_us)),
            Cell(f"{place}.", "strong"),
            [],
            None if any(finding.change == change for finding in run.findings) else change.code,
        )
        for place, change in enumerate(run.changes, 1)
    ]
    return Section(f"What to change {when}", items)


def split_section(run: RunReport) -> Section:
    columns = [Column("Axis", "text"), *map(Column, ("Calls", "Sent", "Exposed Transfer", "Waiting"))]
    rows = [
        [one.axis, format_count(one.calls), shown(one.sent_bytes, format_bytes)]
        + [shown(time_us, format_time) for time_us in (one.transfer_us, one.waiting_us)]
        for one in run.parallelism.traffic
    ]
    return Section("Traffic of each axis, for a rank in the mean step", [Table(columns, rows)] if rows else [])


def problems_section(run: RunReport) -> Section:
    problems, more = first_of(run.problems, MOST_ITEMS, "problems")
    items = [Item(Sentence(describe_problem(problem)), Cell(f"[{problem.id}]", "warning")) for problem in problems]
    return Section("Problems with the evidence", [*items, *more])


def gaps_section(run: RunReport) -> Section:
    gaps, more = first_of(run.record_gaps, MOST_ITEMS, "gaps")
    return Section("Not recorded", [*(Item(Sentence(gap)) for gap in gaps), *more], folded=True)


def finding_items(findings: Sequence[Finding], explained: bool = True) -> list[Block]:
    listed, more = first_of(findings, MOST_ITEMS, "findings")
    items = [
        Item(
            Sentence(finding.title, "strong"),
            Cell(f"[{finding.severity}: {finding.id}]", _SEVERITY_TONES[finding.severity]),
            [Sentence(finding.detail), Sentence(f"→ {finding.fix}")] if explained else [],
            finding.code if explained else None,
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
            shown(run.summary.bucket_count, str) if run.summary.bucket_count or run.uses_ddp else "",
            shown(run.summary.mean_step_us, format_time),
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
    if run.summary.untraced:
        return shown(run.world_size or present or None, "{:,}".format)
    return f"{present:,}" if run.world_size in (None, present) else f"{present:,} of {run.world_size:,}"


def _facts(run: RunReport) -> str:
    if run.summary.untraced:
        return "There is no trace: this rests on the logs, dumps, snapshots and captures in the run's folder."
    if not run.ranks:
        return "No trace could be read."
    facts = [_rank_count(run) + (" rank" if (run.world_size or len(run.ranks)) == 1 else " ranks")]
    if run.parallelism.summary:
        facts.append(run.parallelism.summary.lower())
    if run.backend:
        facts.append(run.backend.replace("nccl", "NCCL"))
    if run.ending.status != "unknown" and not run.ending.cause:
        facts.append(run.ending.status)
    if run.logs.transports:
        facts.append(f"through {', '.join(run.logs.transports)}")
    if run.steps:
        steady = sum(step.steady for step in run.steps)
        facts.append(counted(len(run.steps), "step") + ("" if steady == len(run.steps) else f" ({steady} steady)"))
    if run.summary.step_words:
        facts.append(run.summary.step_words)
    if run.summary.samples_per_s:
        facts.append(f"{format_count(run.summary.samples_per_s)} samples a second")
    if run.summary.elements_per_s:
        facts.append(f"{format_count(run.summary.elements_per_s)} input elements a second")
    if run.window and len(run.windows) > 1:
        facts.append(f"window {run.window.index} (0 to {len(run.windows) - 1}: choose with `--window`)")
    return " · ".join(facts)


def _unknowns(run: RunReport) -> list[Block]:
    """Give each reason once, with all the values that it withholds."""
    only_for_ddp = () if run.uses_ddp else ("buckets_equal", "view_saving_bytes")
    of_memory = {field: reason for field, reason in run.memory.unknown.items() if field not in only_for_ddp}
    sources = [run.buckets.unknown, run.communication.unknown, of_memory]
    if run.traced and run.parallelism.unknown:
        sources.append({"parallelism": run.parallelism.unknown})
    for rank in run.ranks:
        of_rank = dict(rank.memory.unknown)
        if rank.memory.at_peak and not run.communication.on_gpu:
            of_rank.pop("peak_reserved_bytes", None)  # The CPU has no caching allocator that could reserve any.
        sources += [rank.unknown, of_rank, *(operation.unknown for operation in rank.communication)]
    fields: dict[str, dict[str, None]] = defaultdict(dict)
    for unknown in sources:
        for field, reason in unknown.items():
            fields[reason][_FIELD_LABELS.get(field) or _field_label(field)] = None
    reasons, more = first_of(list(fields), MOST_ITEMS, "reasons")
    return [*(Item(Sentence(reason), Cell(", ".join(fields[reason]) + ":", "strong")) for reason in reasons), *more]


def _field_label(field: str) -> str:
    for suffix in _UNIT_SUFFIXES:
        field = field.removesuffix(suffix)
    return field.replace("_", " ")
