"""``DistributedDataParallel`` as a strategy."""

from ddp_buckets_plugin.analysis.strategies.ddp.holdings import ddp_holdings
from ddp_buckets_plugin.analysis.strategies.ddp.layout import ddp_layout
from ddp_buckets_plugin.analysis.strategies.ddp.recovery import recover_reduction, uses_ddp
from ddp_buckets_plugin.analysis.strategies.strategy import Strategy
from ddp_buckets_plugin.model.units import counted, format_bytes
from ddp_buckets_plugin.schema.buckets import AGREEMENT_WORDS, Bucket
from ddp_buckets_plugin.schema.report import RunReport


def _opening(report: RunReport) -> str:
    buckets = report.buckets
    if not buckets.observed:
        roles = {role.role for rank in report.ranks for row in rank.communication for role in row.roles}
        if "gradient_outside_buckets" in roles and "bucket" not in roles:
            return "A DDP job that all-reduces its gradients without buckets."
        return "A DDP job, but this window does not show steady buckets."
    count = len(buckets.observed)
    repeated = buckets.rebuilds.repeated or (buckets.syncs_per_step or 1) > 1
    one_call_each = not repeated and all(map(_is_one_call, buckets.observed))
    sent = f"{counted(count, 'all-reduce')} per step" if one_call_each else counted(count, "bucket")
    if buckets.total_bytes is None:
        return f"{sent}, of unknown size."
    return f"{sent}, {AGREEMENT_WORDS.get(buckets.agreement) or f'{format_bytes(buckets.total_bytes)} in all'}."


def _is_one_call(bucket: Bucket) -> bool:
    """Whether it is sent whole or cast to 16 bits. A hook that sends less, as PowerSGD does, takes several rounds."""
    return not bucket.bytes or bucket.bytes in [(bucket.wire_bytes or 0) * ratio for ratio in (1, 2, 4)]


DDP = Strategy(
    name="ddp",
    kind="ddp",
    recognises=uses_ddp,
    opening=_opening,
    recover=recover_reduction,
    holdings=ddp_holdings,
    layout=ddp_layout,
    splits_batch_over="rank",
    replayable=True,
)
