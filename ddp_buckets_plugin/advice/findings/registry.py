"""Every declared finding."""

from collections.abc import Sequence

from ddp_buckets_plugin.advice.findings import (
    buckets,
    capacity,
    communication,
    ending,
    history,
    idle,
    link,
    memory,
    pipeline,
    ranks,
    sharding,
    stalls,
    sync,
    traffic,
)
from ddp_buckets_plugin.advice.findings.rule import FindingRule
from ddp_buckets_plugin.advice.plans.fit import without_checkpointing
from ddp_buckets_plugin.advice.plans.plan import planned_changes
from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.schema.findings import SEVERITIES, Change, Finding
from ddp_buckets_plugin.whatif.analysis import Analysis

RULES = {
    rule.id: rule
    for module in (
        sync,
        history,
        ending,
        buckets,
        sharding,
        capacity,
        memory,
        communication,
        link,
        traffic,
        pipeline,
        ranks,
        stalls,
        idle,
    )
    for rule in vars(module).values()
    if isinstance(rule, FindingRule)
}
#: A finding, and those that name one of its causes and are then reported in its place.
SPECIAL_CASES = {
    "straggler": ("uneven-load",),
    "exposed-communication": ("unbucketed-gradients", "repeated-rebuild"),
    "periodic-stall": ("shifting-straggler",),
}


def find_all(analysis: Analysis) -> tuple[Finding, ...]:
    """Return the most severe first. Among equals, a failure leads, then drifting replicas, then the largest gain."""

    def weight(one: Finding) -> tuple[float, ...]:
        return (
            SEVERITIES.index(one.severity),
            RULES[one.id] is capacity.out_of_memory and analysis.facts.ending.cause == "out_of_memory",
            RULES[one.id] in (ending.hang, ending.crash),
            RULES[one.id] is sync.unsynced_gradients,
            RULES[one.id] is capacity.out_of_memory,
            one.change.gain_us if one.change else 0,
            one.cost_us_per_step or 0,
            one.cost_bytes or 0,
        )

    return tuple(sorted(filter(None, (rule.apply(analysis) for rule in RULES.values())), key=weight, reverse=True))


def rank_changes(analysis: Analysis, findings: Sequence[Finding]) -> tuple[Change, ...]:
    """Return the changes of all findings and of the planner that are worth making, the largest gain first."""
    planned = (*planned_changes(analysis), *without_checkpointing(analysis))
    changes = {one.id: one for one in (*planned, *(one.change for one in findings if one.change))}
    worthwhile = (one for one in changes.values() if analysis.facts.share_of_step(one.gain_us) > LEAST_NOISE)
    return tuple(sorted(worthwhile, key=lambda one: -one.gain_us))
