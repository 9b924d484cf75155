"""A run in a sentence or two."""

from ddp_buckets_plugin.model.units import counted, format_time
from ddp_buckets_plugin.schema.report import RunReport

_AGREEMENTS = {
    "exact": ", exactly as predicted",
    "consistent": ", consistent with DDP's rule",
    "mismatch": ", not as predicted",
    "unknown": "",
}


def write_verdict(report: RunReport) -> str:
    if report.kind is None:
        return "No trace in this run could be read."
    alarms = [finding for finding in report.findings if finding.severity != "info" and finding.id != "layout-mismatch"]
    second = report.memory.headline or (f"{alarms[0].title}." if alarms else "")
    return f"{_what_is_sent(report)} {second}".strip()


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
        return "A DDP job, but this window does not show steady buckets."
    count = len(buckets.observed)
    repeated = buckets.rebuilds.repeated or (buckets.syncs_per_step or 1) > 1
    one_call_each = not repeated and all(bucket.wire_bytes or not bucket.bytes for bucket in buckets.observed)
    sent = f"{counted(count, 'all-reduce')} per step" if one_call_each else counted(count, "bucket")
    if buckets.total_bytes is None:
        return f"{sent}, of unknown size."
    return f"{sent}{_AGREEMENTS[buckets.agreement]}."
