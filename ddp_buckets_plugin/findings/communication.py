"""Findings on the time that communication costs: exposed transfers, a slow link and a slow rank."""

from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.findings.exposed_communication import exposed_communication
from ddp_buckets_plugin.findings.low_bandwidth import low_bandwidth
from ddp_buckets_plugin.findings.straggler import straggler
from ddp_buckets_plugin.schema.report import Finding, RunReport


def communication_findings(report: RunReport) -> list[Finding]:
    step_us = median_of(rank.typical_step.duration_us for rank in report.ranks if rank.typical_step)
    if not step_us:
        return []
    found = (rule(report, step_us) for rule in (straggler, low_bandwidth, exposed_communication))
    return [finding for finding in found if finding]
