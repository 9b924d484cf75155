"""Every declared finding."""

from ddp_buckets_plugin.findings import buckets, communication, memory, ranks
from ddp_buckets_plugin.findings.rule import Figures, FindingRule
from ddp_buckets_plugin.schema.report import SEVERITIES, Finding, RunReport

RULES = {
    rule.id: rule
    for module in (buckets, memory, communication, ranks)
    for rule in vars(module).values()
    if isinstance(rule, FindingRule)
}


def find_all(figures: Figures) -> tuple[Finding, ...]:
    """Return the most severe first, and of those the costliest."""

    def weight(one: Finding) -> tuple[float, ...]:
        return SEVERITIES.index(one.severity), one.cost_us_per_step or 0, one.cost_bytes or 0

    return tuple(sorted(filter(None, (rule.apply(figures) for rule in RULES.values())), key=weight, reverse=True))


def blind_spot(report: RunReport, finding_id: str) -> str | None:
    """Say why this run could not have raised the finding even if its cause were there."""
    return RULES[finding_id].needs(report) if finding_id in RULES else None
