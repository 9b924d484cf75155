"""Findings about how a job shards its state, and what each library offers against exposed communication."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.rule import Advice, finding, priced
from ddp_buckets_plugin.advice.fsdp_options import OPTION_NAMES, Option, option_code
from ddp_buckets_plugin.model.causes import Key, Place
from ddp_buckets_plugin.model.limits import MOST, NOTABLE_BYTES
from ddp_buckets_plugin.model.reduction import UNIT_ROLES, Role
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.buckets import Buckets, Sharding
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.whatif.analysis import Analysis

#: The fullest rank's share over an even one.
_UNEVEN = 1.5
_LARGER_BATCH = "A larger batch on each rank sends less for each sample."


@finding("oversized-unit", "buckets", "info", needs=("fsdp_units",), since=3, page="strategies.md#findings")
def oversized_unit(analysis: Analysis) -> Advice | None:
    """One FSDP unit holds most of the model, so every rank gathers nearly all of it at once."""
    facts, sharding = analysis.facts, analysis.facts.sharding
    if (
        facts.strategy not in OPTION_NAMES
        or not facts.buckets.total_bytes
        or not sharding
        or "parameters" not in sharding.splits
    ):
        return None
    units, total_bytes = facts.buckets.observed, facts.buckets.total_bytes
    unit = max(units, key=lambda unit: unit.bytes or 0)
    size_bytes = unit.bytes or 0
    # Smaller units help only if no single parameter makes up this one. FSDP1 does not show its parameters.
    is_seen = facts.strategy == "fsdp2" and unit.as_predicted
    can_split = 2 * max(one.bytes or 0 for one in unit.parameters) <= size_bytes if is_seen else len(units) == 1
    if not can_split or size_bytes < max(MOST * total_bytes, NOTABLE_BYTES):
        return None
    return Advice(
        severity="info",
        title=f"One unit holds {size_bytes / total_bytes:.0%} of the parameters",
        detail=(
            f"FSDP gathers a unit as a whole. Every rank therefore holds all {format_bytes(size_bytes)} of it through "
            "the backward pass, with gradients of the same size, and no compute can hide its transfers."
        ),
        fix=OPTION_NAMES[facts.strategy]["split_units"],
        code=option_code(facts, "split_units"),
        cost_bytes=size_bytes,
    )


@finding("uneven-shards", "buckets", "info", needs=("zero_shares",), since=2, page="strategies.md#findings")
def uneven_shards(analysis: Analysis) -> Advice | None:
    """`ZeroRedundancyOptimizer` gives one rank far more than its share of the parameters to update."""
    sharding = analysis.facts.sharding
    if not sharding or not sharding.owned_bytes:
        return None
    owned = sharding.owned_bytes
    most, even = max(owned), sum(owned) / len(owned)
    if most < _UNEVEN * even or most - even < NOTABLE_BYTES:
        return None
    rank = owned.index(most)
    return Advice(
        severity="info",
        ranks=(rank,) if len(owned) == analysis.facts.world_size else (),
        title=f"Rank {rank} updates {most / sum(owned):.0%} of the parameters",
        detail=(
            f"`ZeroRedundancyOptimizer` never splits a parameter, so that rank keeps the state for "
            f"{format_bytes(most)} of them, where an even share is {format_bytes(even)}. The others wait for its "
            "update in every step."
        ),
        fix="FSDP2's `fully_shard`, from torch 2.6, splits every parameter, and so gives all ranks an equal share.",
        cost_bytes=round(most - even),
    )


def less_traffic(facts: Facts, sharding: Sharding) -> tuple[str, str | None] | None:
    """Return the advice for a job without DDP, and its code. None if other calls than its units' take longest."""
    by_role: Counter[Role] = Counter()
    for role in (role for row in facts.ranks[0].communication for role in row.roles):
        by_role["unit_reduce" if role.role in UNIT_ROLES else role.role] += round(role.total_latency_us or 0)
    if next((role for role, _ in by_role.most_common(1)), None) != "unit_reduce" or facts.strategy == "manual":
        return None
    if facts.strategy not in OPTION_NAMES:
        return " ".join([*_remedies(facts, sharding), _LARGER_BATCH]), None
    remedies = dict(_fsdp_remedies(facts, sharding))
    code = "\n".join(filter(None, (option_code(facts, option) for option in remedies)))
    return " ".join([*remedies.values(), _LARGER_BATCH]), code or None


def keep_gathered(facts: Facts) -> Change | None:
    """Replay an FSDP job's steps without the all-gathers of the backward pass."""
    sharding, table, options = facts.sharding, facts.table, OPTION_NAMES.get(facts.strategy)
    if not (options and sharding and table and sharding.regathered_bytes and sharding.replicas == 1):
        return None

    def is_regathering(key: Key) -> bool:
        return key == Key("transfer", "backward", Place("unit_gather"))

    action = f"Keep the parameters gathered with {options['keep_gathered']}"
    change = priced(action, table.without(is_regathering), table.mean_us(is_regathering), sure=not facts.lacks_ranks)
    return replace(change, code=option_code(facts, "keep_gathered"))


def _fsdp_remedies(facts: Facts, sharding: Sharding) -> Iterator[tuple[Option, str]]:
    """Offer only what the job does not do already."""
    layout, names = facts.buckets, OPTION_NAMES[facts.strategy]
    if sharding.regathered_bytes and sharding.replicas == 1:
        size = format_bytes(sharding.regathered_bytes)
        yield (
            "keep_gathered",
            f"With {names['keep_gathered']} the backward pass need not gather {size} again, but each rank holds all "
            "parameters until then.",
        )
    if (layout.syncs_per_step or 1) > 1:
        yield (
            "accumulate",
            f"Using {names['accumulate']} for all but the last micro-batch reduces the gradients once instead of "
            f"{layout.syncs_per_step} times, but each rank holds them whole in between.",
        )
    if any(unit.dtype == "float32" for unit in layout.observed):
        yield "16_bits", f"Where the model can train in 16 bits, {names['16_bits']} halves what is sent."


def _remedies(facts: Facts, sharding: Sharding) -> Iterator[str]:
    layout = facts.buckets
    if facts.strategy == "deepspeed":
        yield from _deepspeed_remedies(facts.ranks[0], sharding, layout)
    elif facts.strategy == "megatron" and len(layout.observed) == 1:
        yield (
            "Set `overlap_grad_reduce=True`, and a `bucket_size` below the number of parameters, to send during the "
            "backward pass. Run all but the last micro-batch under `model.no_sync()`."
        )


def _deepspeed_remedies(rank: RankReport, sharding: Sharding, layout: Buckets) -> Iterator[str]:
    if (layout.syncs_per_step or 1) > 1:
        whole = "parameters and gradients" if "parameters" in sharding.splits else "gradients"
        yield (
            f"ZeRO stage 1 would reduce the gradients once in a step instead of {layout.syncs_per_step} times, but "
            f"each rank would hold all {whole}."
        )
    if len(layout.observed) == 1:
        yield "Lower `reduce_bucket_size` and set `overlap_comm`, so that gradients leave during the backward pass."
    # Without a GPU it has no second stream to send on.
    elif rank.device_name and rank.overlap_pct is not None and round(rank.overlap_pct) == 0:
        yield "No compute hides the transfers, as when `overlap_comm` is off: set it in `zero_optimization`."
