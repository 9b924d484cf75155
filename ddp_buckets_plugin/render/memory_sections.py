"""The parts of a written report that explain the peak and a failed allocation."""

from ddp_buckets_plugin.model.units import format_bytes, name_gpu
from ddp_buckets_plugin.render.document import Block, Column, Section, Sentence, Table, known_columns, shortened
from ddp_buckets_plugin.schema.memory import PART_WORDS, PEAK_WORDS, BlockGroup
from ddp_buckets_plugin.schema.report import RunReport

_LONGEST_MAKER = 60


def peak_section(run: RunReport) -> Section:
    rank = max(run.ranks, key=lambda each: each.memory.at_peak.bytes if each.memory.at_peak else 0, default=None)
    if rank is None or not (peak := rank.memory.at_peak) or not peak.bytes:
        return Section(None, [])
    rows = [
        [PEAK_WORDS[part.category], format_bytes(part.bytes), f"{part.bytes / peak.bytes:.1%}"] for part in peak.parts
    ]
    blocks: list[Block] = [Table([Column("Alive at the peak", "text"), Column("Size"), Column("Share")], rows)]
    if run.memory.peak_summary and run.memory.peak_summary != run.verdict:
        blocks.insert(0, Sentence(run.memory.peak_summary))
    lines = rank.memory.snapshot.lines if rank.memory.snapshot else ()
    blocks += [_block_table(groups) for groups in dict.fromkeys((peak.blocks, lines)) if groups]
    if (room := run.memory.room) and room.max_batch_size:
        blocks.append(
            Sentence(f"The batch is {room.batch_size:,}, and the largest that fits is {room.max_batch_size:,}.")
        )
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
            PEAK_WORDS[group.category],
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
    rows = [[PART_WORDS[part.category], format_bytes(part.bytes), part.note] for part in failure.parts]
    sizes = {"free": failure.free_bytes, "requested": failure.requested_bytes}
    rows += [[name, format_bytes(size), ""] for name, size in sizes.items() if size is not None]
    table = Table([Column("Part", "text"), Column("Size"), Column("What it is", "text", spare=1)], rows)
    return Section(f"On {name_gpu(failure.gpu, failure.host)} as the allocation failed", [table], folded=True)
