"""Every declared finding."""

from ddp_buckets_plugin.findings import buckets, capacity, communication, memory, ranks, sync, traffic, transport
from ddp_buckets_plugin.findings.rule import Figures, FindingRule
from ddp_buckets_plugin.schema.report import SEVERITIES, Finding, RunReport

RULES = {
    rule.id: rule
    for module in (sync, buckets, capacity, memory, communication, transport, traffic, ranks)
    for rule in vars(module).values()
    if isinstance(rule, FindingRule)
}


def find_all(figures: Figures) -> tuple[Finding, ...]:
    """Return the most severe first, and of those the costliest. A wrong model comes before any cost."""

    def weight(one: Finding) -> tuple[float, ...]:
        return (
            SEVERITIES.index(one.severity),
            RULES[one.id] is sync.unsynced_gradients,
            RULES[one.id] is capacity.out_of_memory,
            one.cost_us_per_step or 0,
            one.cost_bytes or 0,
        )

    found = [one for rule in RULES.values() if (one := rule.apply(figures))]
    # Exposed time is not reported a second time where a finding names the traffic that makes up most of it.
    named_us = sum(one.cost_us_per_step or 0 for one in found if RULES[one.id].advise.__module__ == traffic.__name__)
    is_named = any(one.id == traffic.unbucketed_gradients.id for one in found)
    general = [one for one in found if one.id == communication.exposed_communication.id]
    repeated = [one for one in general if is_named or 2 * named_us >= (one.cost_us_per_step or 0)]
    return tuple(sorted((one for one in found if one not in repeated), key=weight, reverse=True))


def blind_spot(report: RunReport, finding_id: str) -> str | None:
    """Say why this run could not have raised the finding even if its cause were there."""
    return RULES[finding_id].needs(report) if finding_id in RULES else None
