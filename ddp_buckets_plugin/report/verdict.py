"""A run in a few short sentences: what it sends, and what most needs a look."""

from ddp_buckets_plugin.analysis.strategies.strategy import Strategy
from ddp_buckets_plugin.findings.communication import WORTH_WARNING
from ddp_buckets_plugin.schema.report import Finding, RunReport


def write_verdict(report: RunReport, strategy: Strategy | None) -> str:
    if strategy is None:
        return "No trace in this run could be read."
    headline = report.memory.headline
    told = {"layout-mismatch", "extra-context"} if headline else {"layout-mismatch"}
    titles = (f"{one.title}." for one in report.findings if one.id not in told and _stands_out(one, report))
    return " ".join(filter(None, (strategy.opening(report), headline, next(titles, None))))


def _stands_out(finding: Finding, report: RunReport) -> bool:
    if finding.severity != "info":
        return True
    # It is only a note where its cause is in doubt, but the time is lost all the same.
    least_us = WORTH_WARNING * (report.summary.step_us or float("inf"))
    return finding.id == "exposed-communication" and (finding.cost_us_per_step or 0) >= least_us
