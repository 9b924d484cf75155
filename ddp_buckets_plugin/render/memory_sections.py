"""The parts of a written report on memory: by rank, at the peak, as an allocation failed, and by GPU."""

from collections.abc import Sequence

from ddp_buckets_plugin.model.units import format_bytes, name_gpu, name_ranks
from ddp_buckets_plugin.render.document import (
    UNKNOWN,
    Block,
    Cell,
    Column,
    Section,
    Sentence,
    Table,
    first_of,
    known_columns,
    shortened,
    shown,
)
from ddp_buckets_plugin.render.rank_table import MOST_LISTED_RANKS, Measure, by_rank
from ddp_buckets_plugin.review.metrics import SCOPES
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.memory import CATEGORY_WORDS, BlockGroup, Gpu, GpuProcess
from ddp_buckets_plugin.schema.report import RunReport

_LONGEST_MAKER = 60
_MOST_PROCESSES = 4


_SIZES: tuple[Measure, ...] = (
    (Column("Parameters"), format_bytes, lambda rank: rank.memory.parameter_bytes),
    (Column("Gradients"), format_bytes, lambda rank: rank.memory.gradient_bytes),
    (Column("Buckets"), format_bytes, lambda rank: rank.memory.bucket_bytes or None),
    (Column("Optimizer", spare=1), format_bytes, lambda rank: rank.memory.optimizer_bytes),
    (Column("Peak"), format_bytes, lambda rank: rank.memory.peak_allocated_bytes),
    (Column("Reserved", spare=2), format_bytes, lambda rank: rank.memory.peak_reserved_bytes),
    (Column("Total"), format_bytes, lambda rank: rank.memory.total_bytes),
)


def memory_section(run: RunReport) -> Section:
    blocks = by_rank(run, _SIZES, Column("Extra contexts", "text", spare=3), _extra_contexts)
    covered = {words: [each.rank for each in run.ranks if each.memory.scope == key] for key, words in SCOPES.items()}
    if scopes := [(words, ranks) for words, ranks in covered.items() if ranks]:
        named = (f"{words} on {name_ranks(ranks)}" if len(scopes) > 1 else words for words, ranks in scopes)
        blocks.append(Sentence(f"Total covers {'; '.join(named)}.", "quiet"))
    if any(rank.memory.at_peak for rank in run.ranks):
        peak = "The peak is one moment: it also holds activations and temporaries, and may come before some gradients."
        blocks.append(Sentence(peak, "quiet"))
    if blocks and run.memory.summary:
        blocks.insert(0, Sentence(run.memory.summary))
    notes = dict.fromkeys([*run.memory.notes, *(note for rank in run.ranks[:1] for note in rank.memory.notes)])
    blocks += [Sentence(note, "quiet") for note in notes]
    return Section("Memory", blocks, folded=True)


def _extra_contexts(rank: RankReport) -> str | Cell:
    contexts = rank.memory.extra_contexts
    if not contexts:
        return UNKNOWN if contexts is None else "none"
    gpus = ", ".join(f"GPU {shown(context.gpu, str)}" for context in contexts)
    return Cell(gpus, None if all(context.working for context in contexts) else "bad")


def peak_section(run: RunReport) -> Section:
    rank = run.highest_peak
    if rank is None or not (peak := rank.memory.at_peak) or not peak.bytes:
        return Section(None, [])
    rows = [
        [CATEGORY_WORDS[part.category], format_bytes(part.bytes), f"{part.bytes / peak.bytes:.1%}"]
        for part in peak.parts
    ]
    blocks: list[Block] = [Table([Column("Alive at the peak", "text"), Column("Size"), Column("Share")], rows)]
    if run.memory.peak_summary and run.memory.peak_summary != run.verdict:
        blocks.insert(0, Sentence(run.memory.peak_summary))
    lines = rank.memory.snapshot.lines if rank.memory.snapshot else ()
    blocks += [_block_table(groups) for groups in dict.fromkeys((peak.blocks, lines)) if groups]
    return Section(f"The peak, rank {rank.rank}", blocks, folded=True)


def _block_table(groups: tuple[BlockGroup, ...]) -> Table:
    columns = [
        Column("Largest blocks"),
        Column("Count", spare=1),
        Column("Kind", "text", spare=2),
        Column("Made by", "text"),
        Column("Where", "text"),
    ]
    rows = [
        [
            format_bytes(group.bytes),
            f"{group.count:,}",
            CATEGORY_WORDS[group.category],
            shortened(group.operator or "", _LONGEST_MAKER),
            shortened(group.line or group.module or "", _LONGEST_MAKER),
        ]
        for group in groups
    ]
    return known_columns(columns, rows)


def failure_section(run: RunReport) -> Section:
    failure = next((each for each in run.memory.out_of_memory if each.parts), None)
    if failure is None:
        return Section(None, [])
    rows = [[CATEGORY_WORDS[part.category], format_bytes(part.bytes), part.note or ""] for part in failure.parts]
    sizes = {"free": failure.free_bytes, "requested": failure.requested_bytes}
    rows += [[name, format_bytes(size), ""] for name, size in sizes.items() if size is not None]
    table = Table([Column("Part", "text"), Column("Size"), Column("What it is", "text", spare=1)], rows)
    return Section(f"On {name_gpu(failure.gpu, failure.host)} as the allocation failed", [table], folded=True)


def gpus_section(run: RunReport) -> Section:
    gpus = [gpu for gpu in run.gpus if gpu.processes]
    return Section("Processes on each GPU", _gpu_table(gpus) if gpus else [], folded=True)


def _gpu_table(gpus: Sequence[Gpu]) -> list[Block]:
    crowded_first = sorted(gpus, key=lambda gpu: -len(gpu.processes or ())) if len(gpus) > MOST_LISTED_RANKS else gpus
    listed, more = first_of(crowded_first, MOST_LISTED_RANKS, "GPUs")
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
