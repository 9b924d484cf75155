"""The written report on a logdir's runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from ddp_buckets_plugin.advice.causes import gain_sentence
from ddp_buckets_plugin.advice.evidence import describe_problem
from ddp_buckets_plugin.advice.layout import name_buckets
from ddp_buckets_plugin.model.causes import CAUSES, COMMUNICATION
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, format_rate, format_time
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
    Tone,
    first_of,
    known_columns,
    shortened,
    shown,
)
from ddp_buckets_plugin.render.memory_sections import failure_section, gpus_section, memory_section, peak_section
from ddp_buckets_plugin.render.rank_table import Measure, by_rank
from ddp_buckets_plugin.schema.buckets import Bucket, Buckets, Parameter
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES, BucketTimes, OperationStats, StepTimes
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.findings import SEVERITIES, Finding, Severity
from ddp_buckets_plugin.schema.report import Report, RunReport

_SEVERITY_TONES: dict[Severity, Tone] = {"info": "info", "warning": "warning", "critical": "bad"}
_MOST_RUNS = 60
_MOST_ITEMS = 12
_FIELD_LABELS = {"name": "parameter names", "wait_us": "waiting", "view_saving_bytes": "saving from bucket views"}
_UNIT_SUFFIXES = ("_bytes_per_s", "_us", "_pct")
_MOST_ROWS = 40
_BAR_WIDTH = 12
_LONGEST_NAME = 40
_STATS_TITLES = (
    "Calls",
    "Total Size",
    "Avg Size",
    "Total Latency",
    "Avg Latency",
    "Data Transfer Time",
    "Avg Data Transfer Time",
)
_AGREEMENT_TONES: dict[str, Tone] = {"exact": "good", "mismatch": "bad"}


def report_documents(report: Report) -> Iterator[Document]:
    """With several runs, list them first and put the worst at the top, as a long comment is cut from the end."""
    runs = sorted(report.runs, key=_trouble, reverse=True)
    if len(runs) > 1:
        yield _run_list(runs)
    yield from map(run_document, runs)


def run_document(run: RunReport) -> Document:
    opening: list[Block] = [Sentence(run.verdict, "strong")]
    if run.traced and run.buckets.summary != run.verdict:
        opening.append(Sentence(run.buckets.summary))
    opening.append(Sentence(_facts(run), "quiet"))
    if run.summary.sync and run.sync.status != "diverging":
        tag = Cell("In sync:", "good") if run.sync.status == "synced" else Cell("Sync not checked:", "warning")
        opening.append(Item(Sentence(run.sync.summary), tag))
    if run.simulated:
        opening.insert(0, Item(Sentence(run.simulated), Cell("Simulated:", "warning")))
    return Document(
        f"Run {run.name}",
        [
            Section(None, opening),
            problems_section(run),
            changes_section(run),
            Section("Findings", finding_items(run.findings)),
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


def changes_section(run: RunReport) -> Section:
    items: list[Block] = [
        Item(
            Sentence(gain_sentence(change, run.summary.mean_step_us)),
            Cell(f"{place}.", "strong"),
            [],
            None if any(finding.change == change for finding in run.findings) else change.code,
        )
        for place, change in enumerate(run.changes, 1)
    ]
    return Section("What to change first", items)


def split_section(run: RunReport) -> Section:
    columns = [Column("Axis", "text"), *map(Column, ("Calls", "Sent", "Exposed Transfer", "Waiting"))]
    rows = [
        [one.axis, format_count(one.calls), shown(one.sent_bytes, format_bytes)]
        + [shown(time_us, format_time) for time_us in (one.transfer_us, one.waiting_us)]
        for one in run.parallelism.traffic
    ]
    return Section("Traffic of each axis, for a rank in the mean step", [Table(columns, rows)] if rows else [])


def problems_section(run: RunReport) -> Section:
    problems, more = first_of(run.problems, _MOST_ITEMS, "problems")
    items = [Item(Sentence(describe_problem(problem)), Cell(f"[{problem.id}]", "warning")) for problem in problems]
    return Section("Problems with the evidence", [*items, *more])


def gaps_section(run: RunReport) -> Section:
    gaps, more = first_of(run.record_gaps, _MOST_ITEMS, "gaps")
    return Section("Not recorded", [*(Item(Sentence(gap)) for gap in gaps), *more], folded=True)


def finding_items(findings: Sequence[Finding], explained: bool = True) -> list[Block]:
    listed, more = first_of(findings, _MOST_ITEMS, "findings")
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
        return "There is no trace: this rests on the logs, snapshots and captures in the run's folder."
    if not run.ranks:
        return "No trace could be read."
    facts = [_rank_count(run) + (" rank" if (run.world_size or len(run.ranks)) == 1 else " ranks")]
    if run.parallelism.summary:
        facts.append(run.parallelism.summary.lower())
    if run.backend:
        facts.append(run.backend.replace("nccl", "NCCL"))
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
    reasons, more = first_of(list(fields), _MOST_ITEMS, "reasons")
    return [*(Item(Sentence(reason), Cell(", ".join(fields[reason]) + ":", "strong")) for reason in reasons), *more]


def _field_label(field: str) -> str:
    for suffix in _UNIT_SUFFIXES:
        field = field.removesuffix(suffix)
    return field.replace("_", " ")


def operations_section(run: RunReport) -> Section:
    rank = _speaking_rank(run)
    if rank is None or not rank.communication:
        return Section(None, [])
    operations, more = first_of(rank.communication, _MOST_ROWS, "operations")
    columns = [Column("Name", "text"), *map(Column, _STATS_TITLES), Column("Bus Bandwidth", spare=1)]
    blocks: list[Block] = [Table(columns, [_operation_row(each) for each in operations]), *more]
    heaviest = max(operations, key=lambda each: each.total_bytes or 0)
    if heaviest.calls > 1 and heaviest.total_bytes and heaviest.avg_bytes is not None:
        arithmetic = f"{heaviest.total_bytes:,} over {counted(heaviest.calls, 'call')}"
        early = " The window includes calls from before the rebuild." if run.buckets.first_iteration else ""
        average = f"Avg Size of `{heaviest.name}` is {heaviest.avg_bytes:,} bytes: {arithmetic}.{early}"
        blocks.append(Sentence(average, "quiet"))
    if any(each.lower_bound and each.transfer_us is not None for each in operations):
        blocks.append(Sentence("≤ With ranks missing, a transfer time may still hold waiting for them.", "quiet"))
    blocks += [Sentence(f"`{each.name}`: {note}", "quiet") for each in operations for note in each.notes]
    if rank.unmatched_kernels:
        kernels = counted(rank.unmatched_kernels, "communication kernel")
        blocks.append(Sentence(f"The table leaves out {kernels} whose call is not in the trace.", "quiet"))
    blocks += [
        Sentence(" ".join([each.summary, *each.notes]))
        for each in run.communication.bandwidth[:_MOST_ROWS]
        if each.yardstick
    ]
    return Section(f"Communication Operations Stats, rank {rank.rank}", blocks, folded=True)


def buckets_section(run: RunReport) -> Section:
    sharding = run.sharding
    layout, noun = run.buckets, run.buckets.noun
    if not layout.observed:
        return Section(None, [])
    rank = _speaking_rank(run)
    largest_bytes = max(bucket.bytes or 0 for bucket in layout.observed)
    # For a script's own calls, the prediction is of the buckets that DDP would make.
    predicted = layout.predicted if run.uses_ddp or sharding else ()
    members = list(zip_longest(layout.observed, predicted, rank.bucket_times if rank else ()))
    listed, more = first_of(members, _MOST_ROWS, f"{noun}s")
    columns = [
        Column("#"),
        Column("Module", "text"),
        Column("Size"),
        Column("", "bar", spare=3),
        Column("Observed bytes"),
        Column("Predicted"),
        Column("Sent", spare=1),
        Column("Transfer", spare=1),
        Column("Wait", spare=4),
        Column("Exposed", spare=2),
        Column("Largest parameter", "text"),
    ]
    rows = [_bucket_row(index, *member, largest_bytes) for index, member in enumerate(listed)]
    blocks: list[Block] = [Sentence(_layout_facts(layout, noun)), known_columns(columns, rows), *more]
    if words := layout.agreement_words:
        blocks.append(Sentence(f"The observed layout is {words}.", _AGREEMENT_TONES.get(layout.agreement)))
    if sharding:
        blocks.append(Sentence(" ".join(filter(None, (sharding.summary, sharding.rule, sharding.shares)))))
    if layout.first_iteration:
        blocks.append(Sentence(f"Before the rebuild: {name_buckets(layout.first_iteration)}."))
    blocks += [Sentence(note, "quiet") for note in layout.notes]
    return Section(f"{noun.capitalize()}s", blocks, folded=True)


def parameter_name(parameter: Parameter) -> str:
    if parameter.name:
        return shortened(parameter.name, _LONGEST_NAME)
    owner = f"{parameter.module.rpartition('/')[2]} " if parameter.module else ""
    return shortened(f"{owner}[{'×'.join(map(str, parameter.shape))}]", _LONGEST_NAME)


def _speaking_rank(run: RunReport) -> RankReport | None:
    """Return the rank that the layout was read from, or else the first whole one."""
    return min(run.ranks, key=lambda rank: (rank.rank != run.buckets.rank, not rank.complete), default=None)


def _operation_row(stats: OperationStats) -> list[str]:
    at_most, at_least = ("≤", "≥") if stats.lower_bound else ("", "")
    return [
        stats.name,
        f"{stats.calls:,}",
        *(shown(size, format_bytes) for size in (stats.total_bytes, stats.avg_bytes)),
        *(shown(time, format_time) for time in (stats.total_latency_us, stats.avg_latency_us)),
        *(shown(time, lambda us: at_most + format_time(us)) for time in (stats.transfer_us, stats.avg_transfer_us)),
        shown(stats.busbw_bytes_per_s, lambda rate: at_least + format_rate(rate)),
    ]


def _layout_facts(layout: Buckets, noun: str) -> str:
    facts = counted(len(layout.observed), noun)
    if layout.wrappers > 1:
        facts += f" of {layout.wrappers} wrappers"
    if layout.total_bytes is not None:
        facts += f", {format_bytes(layout.total_bytes)} in all"
    return facts + (f"; {layout.cap.description}." if layout.cap.description else ".")


def _bucket_row(
    index: int, observed: Bucket | None, predicted: Bucket | None, times: BucketTimes | None, largest_bytes: int
) -> list[str | Cell]:
    if observed is None:
        return [str(index), "", "", "", "none", Cell(_exact(predicted), "bad"), "", "", "", "", _largest(predicted)]
    spans = (times.transfer_us, times.wait_us, times.exposed_us) if times else (None, None, None)
    compressed = observed.wire_bytes not in (None, 0, observed.bytes)
    return [
        str(index),
        shortened(observed.name or "", _LONGEST_NAME),
        shown(observed.bytes, format_bytes),
        Cell("█" * round(_BAR_WIDTH * observed.bytes / largest_bytes) or "▏", "info") if observed.bytes else "",
        _exact(observed),
        _prediction(observed, predicted),
        shown(observed.wire_bytes, format_bytes) if compressed else "",
        *(shown(span, format_time) for span in spans),
        _largest(observed),
    ]


def _exact(bucket: Bucket | None) -> str:
    return shown(bucket.bytes, "{:,}".format) if bucket else "none"


def _prediction(observed: Bucket, predicted: Bucket | None) -> str | Cell:
    if observed.as_predicted is None:
        return _exact(predicted) if predicted else UNKNOWN
    return Cell("same", "good") if observed.as_predicted else Cell(_exact(predicted), "bad")


def _largest(bucket: Bucket | None) -> str:
    if bucket is None or not bucket.parameters:
        return UNKNOWN
    others = len(bucket.parameters) - 1
    largest = max(bucket.parameters, key=lambda parameter: parameter.bytes or 0)
    return parameter_name(largest) + (f" +{others:,}" if others else "")


def time_section(run: RunReport) -> Section:
    blocks = by_rank(run, _TIMES, Column("Device", "text", spare=1), _device)
    if blocks and any(rank.communication for rank in run.ranks):
        adds_up = "Compute, Transfer, Waiting and Idle add up to the step. Communication behind compute is left out."
        blocks.append(Sentence(adds_up, "quiet"))
    if (rank := _speaking_rank(run)) and rank.typical_step:
        blocks += _cause_blocks(rank.rank, rank.typical_step)
    if run.summary.unprofiled_step_us:
        blocks.append(Sentence(f"Without the profiler a step takes {format_time(run.summary.unprofiled_step_us)}."))
    return Section("Time in the mean step", blocks, folded=True)


def _cause_blocks(rank: int, step: StepTimes) -> list[Block]:
    longest, more = first_of(sorted(step.causes, key=lambda one: -one.us), _MOST_ITEMS, "causes")
    columns = [
        Column(f"Cause on rank {rank}", "text"),
        Column("Phase", "text"),
        Column("Time"),
        Column("Share"),
        Column("Where", "text", spare=1),
    ]
    rows = [
        [
            CAUSE_NAMES[one.cause],
            one.phase or "",
            format_time(one.us),
            f"{one.us / step.duration_us:.0%}",
            shortened(one.where or "", _LONGEST_NAME),
        ]
        for one in longest
    ]
    return [known_columns(columns, rows), *more] if rows else []


def _device(rank: RankReport) -> str:
    return " ".join(filter(None, [None if rank.gpu is None else f"GPU {rank.gpu}", rank.device_name]))


def _of_step(value: Callable[[StepTimes], float | None]) -> Callable[[RankReport], float | None]:
    return lambda rank: value(rank.typical_step) if rank.typical_step else None


_IDLE = [cause for cause in CAUSES if cause not in ("compute", *COMMUNICATION)]
_TIMES: tuple[Measure, ...] = (
    (Column("Step"), format_time, _of_step(lambda step: step.duration_us)),
    (Column("Compute"), format_time, _of_step(lambda step: step.time_of("compute"))),
    (Column("Transfer"), format_time, _of_step(lambda step: step.time_of("transfer"))),
    (Column("Waiting"), format_time, _of_step(lambda step: None if step.wait_us is None else step.time_of("waiting"))),
    (Column("Idle"), format_time, _of_step(lambda step: step.time_of(*_IDLE))),
    (Column("Overlap"), "{:.1f}%".format, lambda rank: rank.overlap_pct),
)
