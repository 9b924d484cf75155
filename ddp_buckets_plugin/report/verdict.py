"""A run in a few short sentences: what it sends, and what most needs a look."""

from ddp_buckets_plugin.findings.exposed_communication import WORTH_WARNING
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.report import Finding, RunReport

_AGREEMENTS = {
    "exact": "exactly as predicted",
    "consistent": "consistent with DDP's rule",
    "mismatch": "not as predicted",
}


def write_verdict(report: RunReport) -> str:
    if report.kind is None:
        return "No trace in this run could be read."
    headline = report.memory.headline
    told = {"layout-mismatch", "extra-context"} if headline else {"layout-mismatch"}
    titles = (f"{one.title}." for one in report.findings if one.id not in told and _stands_out(one, report))
    return " ".join(filter(None, (_what_is_sent(report), headline, next(titles, None))))


def _stands_out(finding: Finding, report: RunReport) -> bool:
    if finding.severity != "info":
        return True
    # It is only a note where its cause is in doubt, but the time is lost all the same.
    least_us = WORTH_WARNING * (report.summary.step_us or float("inf"))
    return finding.id == "exposed-communication" and (finding.cost_us_per_step or 0) >= least_us


def _what_is_sent(report: RunReport) -> str:
    if report.kind == "single_process":
        step = f", {format_time(report.summary.step_us)} per step" if report.summary.step_us else ""
        return f"One process without DDP{step}: there are no buckets."
    if report.kind == "data_parallel":
        return "One process drives several GPUs with `nn.DataParallel`, which has no buckets."
    if report.kind == "other_distributed":
        calls = max((sum(row.calls for row in rank.communication) for rank in report.ranks), default=0)
        return f"A distributed job without DDP: {counted(calls, 'collective')} in the window, and no buckets."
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
    return f"{sent}, {_AGREEMENTS.get(buckets.agreement) or f'{format_bytes(buckets.total_bytes)} in all'}."


def _is_one_call(bucket: Bucket) -> bool:
    """Whether it is sent whole or cast to 16 bits. A hook that sends less, as PowerSGD does, takes several rounds."""
    return not bucket.bytes or bucket.bytes in [(bucket.wire_bytes or 0) * ratio for ratio in (1, 2, 4)]
