"""Megatron-Core's gradient buffers, with and without its distributed optimizer."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Shards
from ddp_buckets_plugin.model.tensor import size_in_bytes, total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.strategies.filling import Padding, Sending, round_up
from ddp_buckets_plugin.strategies.sharded.units import gradient_dtype, sharded_strategy, uses, with_units
from ddp_buckets_plugin.strategies.sharded.unlabelled import (
    data_ranks,
    find_buckets,
    limit_note,
    open_calls,
)
from ddp_buckets_plugin.strategies.strategy import passes_and_traffic

_RULE = "Parameters fill the gradient buffer from last to first, and a bucket closes on reaching `bucket_size`."
_PADDED = " Each parameter starts at a multiple of 64 elements, and each bucket is padded to one of {:,}."
_ALIGNMENT = 64
#: With ``pad_buckets_for_high_nccl_busbw``.
_WIDE_PADDING = 1 << 16


def _recognises(trace: Trace) -> bool:
    return uses(trace, "megatron") and len(trace.gradients.start_us) > 0


def _recover(trace: Trace) -> Reduction:
    base = passes_and_traffic(trace)
    ranks, dtype = data_ranks(trace, base) or 1, gradient_dtype(trace, base)
    scattered = [trace.collectives[index].elements or 1 for index in open_calls(trace, base, "reduce_scatter")]
    padding = Padding()
    if scattered:
        is_wide = all(elements % _WIDE_PADDING == 0 for elements in scattered)
        padding = Padding(
            lambda one: round_up(one.elements, _ALIGNMENT), math.lcm(ranks, _WIDE_PADDING if is_wide else 128)
        )
    base, sent = find_buckets(trace, base, padding, once_per_update=True)
    units = {one.key: one for own in sent for one in own}
    shards = Shards(
        name="Megatron-Core",
        noun="bucket",
        ranks=ranks,
        splits=("optimizer state",) if scattered else (),
        rule=_RULE + _PADDED.format(padding.multiple) if scattered else _RULE,
    )
    reduction = with_units(trace, base, sent, _gathers(trace, base, list(units.values())), {}, shards)
    assert reduction.shards
    whole = total_if_known(one.elements for one in units.values()) or None
    updated_bytes = size_in_bytes(whole and whole // (ranks if scattered else 1), "float32")
    note, is_default = _limit(reduction.buckets, padding, ranks)
    shards = replace(
        reduction.shards,
        parameter_bytes=size_in_bytes(whole, dtype),
        gradient_bytes=0,
        buffer_bytes=total_if_known(unit.size_bytes for unit in reduction.buckets) or None,
        updated_bytes=updated_bytes,
        updated_dtype="float32",
        master_bytes=0 if dtype == "float32" else updated_bytes or 0,
        is_fitted=not is_default,
        notes=(note,) if note else (),
    )
    return replace(reduction, shards=shards)


def _gathers(trace: Trace, base: Reduction, units: Sequence[Sending]) -> dict[int, Hashable]:
    """The updated parameters come back bucket by bucket, and buckets of one size take turns."""
    counts, seen = Counter(one.elements for one in units), Counter[int | None]()
    gathers: dict[int, Hashable] = {}
    for index in open_calls(trace, base, "all_gather"):
        if counts[elements := trace.collectives[index].output_elements]:
            gathers[index] = elements, seen[elements] % counts[elements]
            seen[elements] += 1
    return gathers


def _limit(buckets: Sequence[BucketContents], padding: Padding, ranks: int) -> tuple[str | None, bool]:
    """Return a note on the `bucket_size` that gives these buckets, and whether the default does."""
    sizes = [[padding.each(slot.tensor) for slot in bucket.slots] for bucket in buckets]
    if not sizes or not all(sizes):
        return None, False
    if len(sizes) == 1:
        return "Without `overlap_grad_reduce`, and after the first pipeline stage, the buffer is one bucket.", True
    # Which parameter came last is not known, so the largest stands in. The padding before it does not count.
    low = max(max(sum(own) - max(own) for own in sizes) - (_ALIGNMENT - 1) * (padding.multiple > 1), 0)
    high = min(map(sum, sizes[:-1]))
    return limit_note("bucket_size", low, high, max(40_000_000, 1_000_000 * ranks))


MEGATRON = sharded_strategy(name="megatron", id="megatron", recognises=_recognises, recover=_recover)
