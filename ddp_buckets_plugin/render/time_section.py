"""The written report's account of the mean step, by rank and by cause."""

from collections.abc import Callable

from ddp_buckets_plugin.model.causes import CAUSES, COMMUNICATION
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.render.document import (
    LONGEST_NAME,
    MOST_ITEMS,
    Block,
    Column,
    Section,
    Sentence,
    first_of,
    known_columns,
    shortened,
)
from ddp_buckets_plugin.render.rank_table import Measure, by_rank, speaking_rank
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES, StepTimes
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.report import RunReport


def time_section(run: RunReport) -> Section:
    blocks = by_rank(run, _TIMES, Column("Device", "text", spare=1), _device)
    if blocks and any(rank.communication for rank in run.ranks):
        adds_up = "Compute, Transfer, Waiting and Idle add up to the step. Communication behind compute is left out."
        blocks.append(Sentence(adds_up, "quiet"))
    if (rank := speaking_rank(run)) and rank.typical_step:
        blocks += _cause_blocks(rank.rank, rank.typical_step)
    if run.summary.unprofiled_step_us:
        blocks.append(Sentence(f"Without the profiler a step takes {format_time(run.summary.unprofiled_step_us)}."))
    return Section("Time in the mean step", blocks, folded=True)


def _cause_blocks(rank: int, step: StepTimes) -> list[Block]:
    longest, more = first_of(sorted(step.causes, key=lambda one: -one.us), MOST_ITEMS, "causes")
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
            shortened(one.where or "", LONGEST_NAME),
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
