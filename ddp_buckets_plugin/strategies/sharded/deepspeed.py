"""DeepSpeed's ZeRO. Stage 3 has autograd functions of its own; stages 1 and 2 are known by what they send."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import Collective, group_size
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BucketContents, Reduction, Shards, Split
from ddp_buckets_plugin.model.tensor import size_in_bytes, total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.strategies.filling import Padding, Sending, parameter_gradients, round_up
from ddp_buckets_plugin.strategies.passes import calls_between, pass_starts_us
from ddp_buckets_plugin.strategies.sharded.units import (
    gathered_elements,
    gradient_dtype,
    sharded_strategy,
    uses,
    with_units,
)
from ddp_buckets_plugin.strategies.sharded.unlabelled import (
    data_ranks,
    find_buckets,
    limit_note,
    open_calls,
)
from ddp_buckets_plugin.strategies.strategy import passes_and_traffic

_DEFAULT_BUCKET_ELEMENTS = 500_000_000
_RULE = "A bucket is sent just before a gradient would take it past `reduce_bucket_size`."
_STAGES: dict[int, tuple[Split, ...]] = {
    1: ("optimizer state",),
    2: ("gradients", "optimizer state"),
    3: ("parameters", "gradients", "optimizer state"),
}


def _updated_parameters(trace: Trace) -> list[Collective]:
    """Return the all-gathers between the first optimizer step that follows a backward pass and the next pass."""
    hooks_us = trace.gradients.start_us
    update = next((one for one in trace.updates if len(hooks_us) and one.start_us > hooks_us[0]), None)
    if update is None:
        return []
    end_us = min(hooks_us[hooks_us > update.end_us][:1], default=math.inf)
    calls = (trace.collectives[index] for index in calls_between(trace, update.end_us, end_us))
    return [call for call in calls if call.operation == "all_gather" and len(call.shape or ()) == 1]


def _recognises(trace: Trace) -> bool:
    if uses(trace, "deepspeed3", "deepspeed"):
        return True
    if not uses(trace, "flattening") or any(call.operation == "reduce_scatter" for call in trace.collectives):
        return False
    # Each rank all-reduces the gradients' norm and updates its slice of each group of parameters. The groups are then
    # gathered, each padded to a multiple of twice the rank count.
    if not (gathers := _updated_parameters(trace)) or not any(call.elements == 1 for call in trace.collectives):
        return False
    ranks = group_size(gathers[0]) or trace.header.world_size or 1
    whole = sum(gathered_elements(call, ranks) or 0 for call in gathers)
    backward = passes_and_traffic(trace).passes[-1:]
    trained = sum(tensor.elements for one in backward for tensor in parameter_gradients(trace, one).values())
    return 0 < trained <= whole and whole % (2 * ranks) == 0


def _has_hooks(trace: Trace) -> bool:
    """Only with a hook on each gradient does it copy them into a bucket, or send one, while the pass runs."""
    return trace.marks.fills_in_hooks or any(call.caller == "AccumulateGrad" for call in trace.collectives)


def _lower_stage(trace: Trace, base: Reduction, sent: Sequence[Sequence[Sending]]) -> int | None:
    """Stage 2 reduces in every backward pass, and stage 1 only in the last before an update. None if both fit."""
    if not _has_hooks(trace):
        return 1
    updates_us = [update.start_us for update in trace.updates]
    updates = (bisect_left(updates_us, start_us) for start_us in pass_starts_us(trace, base.passes))
    # Whether each pass sent anything, leaving out the last pass before each update.
    sends = [
        bool(own)
        for (update, own), (following, _) in pairwise(zip(updates, sent, strict=True))
        if update == following < len(updates_us)
    ]
    return None if not sends else 2 if any(sends) else 1


def _recover(trace: Trace) -> Reduction:
    base = passes_and_traffic(trace)
    ranks, dtype = data_ranks(trace, base), gradient_dtype(trace, base)
    is_third = "deepspeed3" in trace.marks.libraries
    padding = Padding(lambda tensor: round_up(tensor.elements, ranks or 1)) if is_third else Padding()
    base, sent = find_buckets(trace, base, padding)
    known_stage = 3 if is_third else _lower_stage(trace, base, sent)
    stage = known_stage or 2
    gathers = dict.fromkeys(open_calls(trace, base, "all_gather"))
    shards = Shards(
        name=f"DeepSpeed ZeRO {known_stage or '1 or 2'}",
        noun="bucket",
        ranks=ranks,
        splits=_STAGES[stage],
        rule=f"{_RULE} Each gradient is padded to a multiple of the rank count." if stage == 3 else _RULE,
    )
    reduction = with_units(trace, base, sent, gathers, {}, shards)
    assert reduction.shards
    trained = total_if_known(one.elements for one in max(sent, key=len, default=[])) or None
    whole = trained
    if stage < 3 and (updated := _updated_parameters(trace)):
        whole = sum(gathered_elements(call, ranks or 1) or 0 for call in updated)
    share = whole and ranks and whole // ranks
    note, is_default = _limit(reduction.buckets)
    notes = [note] if note and (is_third or _has_hooks(trace)) else []
    if known_stage is None:
        notes.append(Reason.ZERO_STAGE_UNKNOWN)
    shards = replace(
        reduction.shards,
        parameter_bytes=size_in_bytes(share if stage == 3 else whole, dtype),
        gradient_bytes=size_in_bytes(trained if stage == 1 else share, dtype),
        updated_bytes=size_in_bytes(share, "float32"),
        updated_dtype="float32",
        master_bytes=size_in_bytes(share, "float32") or 0,
        is_fitted=not is_default,
        notes=tuple(notes),
    )
    return replace(reduction, shards=shards)


def _limit(buckets: Sequence[BucketContents]) -> tuple[str | None, bool]:
    """Return a note on the `reduce_bucket_size` that gives these buckets, and whether the default does."""
    sizes = [[slot.tensor.elements for slot in bucket.slots] for bucket in buckets]
    if not sizes or not all(sizes):
        return None, False
    low = max((sum(own) for own in sizes if len(own) > 1), default=1) - 1
    high = min((sum(own) + following[0] for own, following in pairwise(sizes)), default=math.inf) - 1
    return limit_note("reduce_bucket_size", low, high, _DEFAULT_BUCKET_ELEMENTS)


DEEPSPEED = sharded_strategy(name="deepspeed", id="deepspeed", recognises=_recognises, recover=_recover)
