"""What a job sends and how it shards its state, in sentences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, listed, sentence_case
from ddp_buckets_plugin.schema.buckets import Agreement, Bucket, Buckets, Cap, Parameter, Sharding
from ddp_buckets_plugin.schema.parallelism import Parallelism
from ddp_buckets_plugin.strategies.ddp.rule import FIRST_LIMIT_BYTES

if TYPE_CHECKING:
    from ddp_buckets_plugin.questions.facts import Facts

_MOST_LISTED = 8
_AGREEMENT_WORDS: dict[Agreement, str] = {
    "exact": "exactly as predicted",
    "consistent": "consistent with {}'s rule",
    "mismatch": "not as predicted",
}


def describe_layout(facts: Facts) -> Buckets:
    buckets = facts.buckets
    return replace(
        buckets,
        summary=_what_is_sent(facts) + _whose(facts),
        agreement_words=_agreement_words(facts),
        observed=with_reasons(buckets.observed),
        predicted=with_reasons(buckets.predicted),
        cap=replace(buckets.cap, description=describe_cap(buckets.cap)),
        notes=(*buckets.notes, *_cap_notes(buckets, facts.evidence.assumptions)),
    )


def describe_parallelism(facts: Facts) -> Parallelism:
    return replace(
        facts.parallelism, summary=name_split(facts.parallelism) if facts.evidence.split.has_model_axis else None
    )


def name_split(split: Parallelism) -> str:
    sizes = {"data": split.data, "tensor": split.tensor, "pipeline": split.pipeline}
    return sentence_case(" × ".join(f"{axis} parallel {size:,}" for axis, size in sizes.items() if size and size > 1))


def with_reasons(buckets: Iterable[Bucket]) -> tuple[Bucket, ...]:
    return tuple(replace(bucket, reason=_why_closed(bucket)) if bucket.closed_by else bucket for bucket in buckets)


def _why_closed(bucket: Bucket) -> str:
    if bucket.limit_bytes is None:
        return "A sparse gradient always gets a bucket of its own."
    limit = format_bytes(bucket.limit_bytes)
    if bucket.closed_by == "end":
        return f"No parameters were left, so it stayed under the {limit} limit."
    limit = f"the first bucket's {limit} limit" if bucket.closed_by == "first_limit" else f"the {limit} limit"
    last = bucket.parameters[-1]
    closer = f"{parameter_label(last)} ({format_bytes(last.bytes or 0)})"
    if len(bucket.parameters) == 1:
        return f"It holds only {closer}, which reaches {limit} alone and is never split."
    reached = "to" if bucket.bytes == bucket.limit_bytes else "past"
    return f"It held {format_bytes((bucket.bytes or 0) - (last.bytes or 0))} until {closer} took it {reached} {limit}."


def describe_cap(cap: Cap) -> str | None:
    if cap.source is None:
        return None
    first = f", first bucket {format_bytes(cap.first_limit_bytes)}" if cap.first_limit_bytes else ""
    if cap.source == "inferred":
        low, high = (format_bytes((bound_mb or 0) * MIB) for bound_mb in (cap.low_mb, cap.high_mb))
        bounds = (
            f"above {low}" if cap.high_mb is None else f"about {high}" if low == high else f"between {low} and {high}"
        )
        return f"cap {bounds}{first} (inferred)"
    if len(cap.limits_bytes) > 2 or cap.first_limit_bytes not in (None, FIRST_LIMIT_BYTES):
        return f"caps {', '.join(map(format_bytes, cap.limits_bytes))} (recorded)"
    origin = {"recorded": "recorded", "given": "given by you", "default": "DDP's default"}[cap.source]
    return f"cap {format_bytes(cap.limits_bytes[-1])}{first} ({origin})"


def _cap_notes(buckets: Buckets, assumptions: Assumptions) -> Iterator[str]:
    if buckets.cap.source == "inferred":
        yield (
            "DDP's default does not give this layout, so the cap was inferred from it and "
            f"{format_bytes(buckets.cap.limits_bytes[-1])} is assumed. The match is a consistency check, not a "
            "prediction; give the job's `bucket_cap_mb` to make it one."
        )
    if assumptions.bucket_cap_mb is not None and buckets.cap.source == "recorded":
        yield "The recorded cap is used rather than the one that you gave. The planner shows other caps."
    for number, cap in buckets.wrapper_caps.items():
        yield f"Wrapper {number} has its own setting: {describe_cap(cap)}."


def describe_shards(sharding: Sharding) -> Sharding:
    return replace(
        sharding, summary=what_is_sharded(sharding), shares=_shares(sharding) if sharding.owned_bytes else None
    )


def _agreement_words(facts: Facts) -> str | None:
    """A match with the prediction reassures, so it is said only if no gradient is unaccounted for."""
    agreement, sync = facts.buckets.agreement, facts.sync
    if agreement == "unknown" or (agreement != "mismatch" and (sync.has_loose_gradients or sync.cause)):
        return None
    return _AGREEMENT_WORDS[agreement].format("DDP" if facts.uses_ddp else "the library")


def _what_is_sent(facts: Facts) -> str:
    buckets, sharding = facts.buckets, facts.sharding
    if not facts.traced:
        return "The run has no trace, so its buckets are not known."
    if facts.evidence.reference.trace.is_gpu_only:
        return "The trace has no operators, so the job's buckets are not known."
    if facts.parallelism.data == 1 and facts.evidence.split.has_model_axis and not buckets.observed:
        return f"{name_split(facts.parallelism)}. With one replica, no gradients are sent, and there are no buckets."
    if facts.uses_ddp:
        return _under_ddp(facts)
    if sharding and buckets.observed:
        size = f" of {format_bytes(buckets.total_bytes)} in all" if buckets.total_bytes else ""
        agreement = f", {words}" if (words := _agreement_words(facts)) else ""
        return f"{sharding.name} sends {counted(len(buckets.observed), buckets.noun)}{size}{agreement}."
    if sharding:
        return what_is_sharded(sharding)
    if facts.strategy == "manual":
        calls = len(facts.evidence.reference.reduction.buckets)
        return f"The script averages its gradients by hand, in {counted(calls, 'call')} per step."
    if facts.strategy == "data_parallel":
        return "One process drives several GPUs with `nn.DataParallel`, which has no buckets."
    if facts.strategy not in (None, "none"):
        return "A sharded job, but the trace of the rank that speaks for it does not show its units."
    if calls := max((sum(row.calls for row in rank.communication) for rank in facts.ranks), default=0):
        return f"A distributed job without DDP: {counted(calls, 'collective')} in the window, and no buckets."
    if (facts.world_size or 1) > 1 or facts.strategy is None:
        return "A distributed job without DDP: no collective in the window, and no buckets."
    return "One process without DDP: there are no buckets."


def _whose(facts: Facts) -> str:
    split = facts.evidence.split
    if not (split.has_model_axis and facts.buckets.observed):
        return ""
    return f" That is for rank {facts.evidence.reference_rank}'s part of the model."


def _under_ddp(facts: Facts) -> str:
    buckets = facts.buckets
    if not buckets.observed:
        roles = {role.role for rank in facts.ranks for row in rank.communication for role in row.roles}
        if "gradient_outside_buckets" in roles and "bucket" not in roles:
            return "A DDP job that all-reduces its gradients without buckets."
        return "A DDP job, but this window does not show steady buckets."
    count = len(buckets.observed)
    repeated = buckets.rebuilds.repeated or buckets.rebuilds.nested or (buckets.syncs_per_step or 1) > 1
    one_call_each = not repeated and all(map(_is_one_call, buckets.observed))
    sent = f"{counted(count, 'all-reduce')} per step" if one_call_each else counted(count, "bucket")
    words = _agreement_words(facts)
    if one_call_each and (others := _other_all_reduces(facts)):
        agreement = f", {words}," if words else ""
        return f"{counted(count, 'bucket')}{agreement} and {counted(others, 'other all-reduce')} per step."
    if buckets.total_bytes is None:
        return f"{sent}, of unknown size."
    return f"{sent}, {words or f'{format_bytes(buckets.total_bytes)} in all'}."


def _other_all_reduces(facts: Facts) -> int:
    """Return how many more all-reduces than its buckets a step has."""
    rank = next((rank for rank in facts.ranks if rank.rank == facts.buckets.rank), facts.ranks[0])
    rows = (row for row in rank.communication if "allreduce" in row.name.replace("_", ""))
    calls = sum(role.calls for row in rows for role in row.roles if role.role != "bucket")
    return round(calls / max(len(facts.steps), 1))


def _is_one_call(bucket: Bucket) -> bool:
    """Whether it is sent whole or cast to 16 bits. A hook that sends less, as PowerSGD does, takes several rounds."""
    return not bucket.bytes or bucket.bytes in [(bucket.wire_bytes or 0) * ratio for ratio in (1, 2, 4)]


def _shares(sharding: Sharding) -> str:
    least, most = format_bytes(min(sharding.owned_bytes)), format_bytes(max(sharding.owned_bytes))
    each = f"Each rank updates {most if least == most else f'{least} to {most}'} of the parameters"
    if sharding.owned_bytes == sharding.predicted_owned_bytes:
        return f"{each}, exactly as predicted."
    return f"{each}. The prediction differs, since a trace shows neither the groups nor frozen parameters."


def what_is_sharded(sharding: Sharding) -> str:
    if not sharding.splits:
        return f"{sharding.name} averages the gradients, and shards nothing."
    what = listed(sharding.splits)
    over = counted(sharding.ranks, "rank") if sharding.ranks else "the ranks"
    copies = f", in each of {sharding.replicas:,} replicas" if (sharding.replicas or 1) > 1 else ""
    return f"{sharding.name} shards the {what} over {over}{copies}."


def parameter_label(parameter: Parameter) -> str:
    """Name a parameter in a sentence by the best that is known of it."""
    if parameter.name:
        return f"`{parameter.name}`"
    shape = "×".join(map(str, parameter.shape)) or "scalar"
    if len(parameter.shape) == 1:
        shape += "-element"
    owner = f" of `{parameter.module.rpartition('/')[2]}`" if parameter.module else ""
    return f"the {shape} parameter{owner}"


def name_buckets(buckets: Sequence[Bucket]) -> str:
    sizes = ", ".join(format_bytes(bucket.bytes) if bucket.bytes else "unknown" for bucket in buckets[:_MOST_LISTED])
    return f"{counted(len(buckets), 'bucket')} ({sizes}{', …' if len(buckets) > _MOST_LISTED else ''})"
