"""The sections on each rank's time and memory. With many ranks they show the spread and the outliers."""

from collections.abc import Callable, Sequence

from ddp_buckets_plugin.analysis.statistics import spread_of
from ddp_buckets_plugin.model.units import format_bytes, format_time
from ddp_buckets_plugin.render.document import (
    UNKNOWN,
    Block,
    Cell,
    Column,
    Section,
    Sentence,
    first_of,
    known_columns,
    shown,
)
from ddp_buckets_plugin.review.metrics import SCOPES, fullest_rank
from ddp_buckets_plugin.schema.memory import Gpu, GpuProcess
from ddp_buckets_plugin.schema.report import RankReport, RunReport

_MOST_RANKS = 16
_MOST_OUTLIERS = 8
_MOST_PROCESSES = 4

#: A column, how to write its values, and its value for a rank.
_Measure = tuple[Column, Callable[[float], str], Callable[[RankReport], float | None]]


def _of_step(field: str) -> Callable[[RankReport], float | None]:
    return lambda rank: getattr(rank.typical_step, field, None)


_TIMES: tuple[_Measure, ...] = (
    (Column("Step"), format_time, _of_step("duration_us")),
    (Column("Compute"), format_time, _of_step("compute_us")),
    (Column("Overlapped"), format_time, _of_step("overlapped_us")),
    (Column("Exposed"), format_time, _of_step("exposed_us")),
    (Column("Other"), format_time, _of_step("other_us")),
    (Column("Waiting"), format_time, _of_step("wait_us")),
    (Column("Overlap"), "{:.1f}%".format, lambda rank: rank.overlap_pct),
)
_SIZES: tuple[_Measure, ...] = (
    (Column("Parameters"), format_bytes, lambda rank: rank.memory.parameter_bytes),
    (Column("Gradients"), format_bytes, lambda rank: rank.memory.gradient_bytes),
    (Column("Buckets"), format_bytes, lambda rank: rank.memory.bucket_bytes or None),
    (Column("Optimizer", spare=1), format_bytes, lambda rank: rank.memory.optimizer_bytes),
    (Column("Peak allocated"), format_bytes, lambda rank: rank.memory.peak_allocated_bytes),
    (Column("Peak reserved", spare=2), format_bytes, lambda rank: rank.memory.peak_reserved_bytes),
    (Column("Total"), format_bytes, lambda rank: rank.memory.total_bytes),
)


def time_section(run: RunReport) -> Section:
    blocks = _by_rank(run, _TIMES, Column("Device", "text", spare=1), _device)
    return Section("Time in a typical step", blocks, folded=True)


def memory_section(run: RunReport) -> Section:
    blocks = _by_rank(run, _SIZES, Column("Extra contexts", "text", spare=3), _extra_contexts)
    if scope := fullest_rank(run).scope:
        blocks.append(Sentence(f"Total covers {SCOPES[scope]}.", "quiet"))
    if blocks and run.memory.summary:
        blocks.insert(0, Sentence(run.memory.summary))
    notes = dict.fromkeys([*run.memory.notes, *(note for rank in run.ranks[:1] for note in rank.memory.notes)])
    blocks += [Sentence(note, "quiet") for note in list(notes)[:_MOST_OUTLIERS]]
    return Section("Memory", blocks, folded=True)


def gpus_section(run: RunReport) -> Section:
    gpus = [gpu for gpu in run.gpus if gpu.processes]
    return Section("Processes on each GPU", _gpu_table(gpus) if gpus else [], folded=True)


def _by_rank(
    run: RunReport, measures: Sequence[_Measure], last: Column, describe: Callable[[RankReport], str | Cell]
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
    if len(rows) <= _MOST_RANKS:
        return [known_columns(columns, [first, *others])]
    summary: list[list[str | Cell]] = []
    for statistic in ("minimum", "median", "maximum"):
        values = [getattr(spread, statistic, None) for spread in spreads]
        cells = [shown(value, write) for value, (_, write, _) in zip(values, measures, strict=True)]
        summary.append([Cell(statistic, "quiet"), *cells, ""])
    return [
        known_columns(columns, summary + [rows[rank] for rank in _outliers(run, measures)]),
        Sentence(f"The spread over {len(rows):,} ranks, and those farthest from the median.", "quiet"),
    ]


def _outliers(run: RunReport, measures: Sequence[_Measure]) -> list[int]:
    """Return the ranks that findings single out, and the farthest from the median in each measure."""
    chosen = [rank for finding in run.findings if len(finding.ranks) <= 2 for rank in finding.ranks]
    for _, _, value in measures:
        known = {rank.rank: figure for rank in run.ranks if (figure := value(rank)) is not None}
        spread = spread_of(known.values())
        if spread and spread.minimum < spread.maximum:
            chosen.append(max((abs(figure - spread.median), rank) for rank, figure in known.items())[1])
    present = {rank.rank for rank in run.ranks}
    return sorted([rank for rank in dict.fromkeys(chosen) if rank in present][:_MOST_OUTLIERS])


def _device(rank: RankReport) -> str:
    return " ".join(filter(None, [None if rank.gpu is None else f"GPU {rank.gpu}", rank.device_name]))


def _extra_contexts(rank: RankReport) -> str | Cell:
    contexts = rank.memory.extra_contexts
    if not contexts:
        return UNKNOWN if contexts is None else "none"
    gpus = ", ".join(f"GPU {shown(context.gpu, str)}" for context in contexts)
    return Cell(gpus, None if all(context.working for context in contexts) else "bad")


def _gpu_table(gpus: Sequence[Gpu]) -> list[Block]:
    crowded_first = sorted(gpus, key=lambda gpu: -len(gpu.processes or ())) if len(gpus) > _MOST_RANKS else gpus
    listed, more = first_of(crowded_first, _MOST_RANKS, "GPUs")
    several_hosts = len({gpu.host for gpu in gpus}) > 1
    columns = [Column("Host", "text"), Column("GPU"), Column("In use"), Column("Capacity"), Column("Held by", "text")]
    rows = [
        [
            (gpu.host or UNKNOWN) if several_hosts else "",
            shown(gpu.index, str),
            shown(gpu.used_bytes, format_bytes),
            shown(gpu.total_bytes, format_bytes),
            _holders(gpu.processes or ()),
        ]
        for gpu in listed
    ]
    return [known_columns(columns, rows), *more]


def _holders(processes: Sequence[GpuProcess]) -> str:
    holders = [
        (f"pid {shown(each.pid, str)}" if each.rank is None else f"rank {each.rank}")
        + f": {shown(each.bytes, format_bytes)}{' (extra context)' if each.extra else ''}"
        for each in processes[:_MOST_PROCESSES]
    ]
    rest = len(processes) - len(holders)
    return "; ".join(holders) + (f"; {rest} more" if rest else "")
