"""The written report's tables of operations and of buckets."""

from itertools import zip_longest

from ddp_buckets_plugin.advice.layout import name_buckets
from ddp_buckets_plugin.model.units import counted, format_bytes, format_rate, format_time
from ddp_buckets_plugin.render.document import (
    LONGEST_NAME,
    UNKNOWN,
    Block,
    Cell,
    Column,
    Section,
    Sentence,
    Table,
    Tone,
    first_of,
    known_columns,
    shortened,
    shown,
)
from ddp_buckets_plugin.render.rank_table import speaking_rank
from ddp_buckets_plugin.schema.buckets import Bucket, Buckets, Parameter
from ddp_buckets_plugin.schema.communication import BucketTimes, OperationStats
from ddp_buckets_plugin.schema.report import RunReport

_MOST_ROWS = 40
_MOST_BUCKETS = 12
_BAR_WIDTH = 12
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


def operations_section(run: RunReport) -> Section:
    rank = speaking_rank(run)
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
    rank = speaking_rank(run)
    largest_bytes = max(bucket.bytes or 0 for bucket in layout.observed)
    # For a script's own calls, the prediction is of the buckets that DDP would make.
    predicted = layout.predicted if run.uses_ddp or sharding else ()
    members = list(zip_longest(layout.observed, predicted, rank.bucket_times if rank else ()))
    telling = sorted(range(len(members)), key=lambda index: _interest(members[index][0]), reverse=True)
    listed, more = first_of(telling, _MOST_BUCKETS, f"{noun}s")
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
    rows = [_bucket_row(index, *members[index], largest_bytes) for index in sorted(listed)]
    blocks: list[Block] = [Sentence(_layout_facts(layout, noun)), known_columns(columns, rows), *more]
    if words := layout.agreement_words:
        blocks.append(Sentence(f"The observed layout is {words}.", _AGREEMENT_TONES.get(layout.agreement)))
    if sharding:
        blocks.append(Sentence(" ".join(filter(None, (sharding.summary, sharding.rule, sharding.shares)))))
    if layout.first_iteration:
        blocks.append(Sentence(f"Before the rebuild: {name_buckets(layout.first_iteration)}."))
    blocks += [Sentence(note, "quiet") for note in layout.notes]
    return Section(f"{noun.capitalize()}s", blocks, folded=True)


def _interest(observed: Bucket | None) -> tuple[bool, int]:
    """Of many buckets, those that are not as predicted are shown first, and then the largest."""
    return (observed.as_predicted is False, observed.bytes or 0) if observed else (True, 0)


def parameter_name(parameter: Parameter) -> str:
    if parameter.name:
        return shortened(parameter.name, LONGEST_NAME)
    owner = f"{parameter.module.rpartition('/')[2]} " if parameter.module else ""
    return shortened(f"{owner}[{'×'.join(map(str, parameter.shape))}]", LONGEST_NAME)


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
    return [
        str(index),
        shortened(observed.name or "", LONGEST_NAME),
        shown(observed.bytes, format_bytes),
        Cell("█" * round(_BAR_WIDTH * observed.bytes / largest_bytes) or "▏", "info") if observed.bytes else "",
        _exact(observed),
        _prediction(observed, predicted),
        shown(observed.wire_bytes, format_bytes) if observed.is_compressed else "",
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
