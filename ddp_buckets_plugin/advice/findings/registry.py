"""Every declared finding."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings import (
    buckets,
    capacity,
    communication,
    idle,
    memory,
    ranks,
    sharding,
    sync,
    traffic,
    transport,
)
from ddp_buckets_plugin.advice.findings.rule import Figures, FindingRule
from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.schema.changes import Change
from ddp_buckets_plugin.schema.report import SEVERITIES, Finding, RunReport, is_from_first_release

RULES = {
    rule.id: rule
    for module in (sync, buckets, sharding, capacity, memory, communication, transport, traffic, ranks, idle)
    for rule in vars(module).values()
    if isinstance(rule, FindingRule)
}

_IN_FIRST_RELEASE = (
    *("oversized-parameter", "layout-mismatch", "buckets-rebuilt", "repeated-rebuild", "unused-parameter-search"),
    *("redundant-sync", "duplicate-gradients", "extra-context", "exposed-communication", "low-bandwidth"),
    *("straggler", "uneven-load"),
)


def find_all(figures: Figures) -> tuple[Finding, ...]:
    """Return the most severe first, and of those the largest gain. A wrong model comes before any cost."""

    def weight(one: Finding) -> tuple[float, ...]:
        return (
            SEVERITIES.index(one.severity),
            RULES[one.id] is sync.unsynced_gradients,
            RULES[one.id] is capacity.out_of_memory,
            one.change.gain_us if one.change else 0,
            one.cost_us_per_step or 0,
            one.cost_bytes or 0,
        )

    found = {rule.id: one for rule in RULES.values() if (one := rule.apply(figures))}
    repeats, found = list(_repeats(found)), {id: replace(one, covers=()) for id, one in found.items()}
    for kept, repeating in repeats:
        if kept in found and repeating in found:
            found[kept] = replace(found[kept], covers=(*found[kept].covers, found.pop(repeating).id))
    return tuple(sorted(found.values(), key=weight, reverse=True))


def _repeats(found: dict[str, Finding]) -> Iterator[tuple[str, str]]:
    """Name the pairs of findings that report the same time, the one that explains it better first."""
    named = [one for one in found.values() if RULES[one.id].advise.__module__ == traffic.__name__]
    if named and (exposed := found.get("exposed-communication")):
        is_most = 2 * sum(one.cost_us_per_step or 0 for one in named) >= (exposed.cost_us_per_step or 0)
        if is_most or "unbucketed-gradients" in found:
            yield max(named, key=lambda one: one.cost_us_per_step or 0).id, exposed.id
    late, stall = found.get("straggler"), found.get("periodic-stall")
    yield from ((one.id, id) for one in found.values() if one is not late for id in one.covers)
    if late:
        if stall and stall.ranks == late.ranks and 2 * (stall.cost_us_per_step or 0) >= (late.cost_us_per_step or 0):
            yield stall.id, late.id
        yield (late.id, "uneven-load") if "uneven-load" in late.covers else ("uneven-load", late.id)


def rank_changes(figures: Figures, findings: Sequence[Finding]) -> tuple[Change, ...]:
    """Return the changes of all findings and of the planner that are worth making, the largest gain first."""
    changes = {one.id: one for one in (*figures.planned, *(finding.change for finding in findings if finding.change))}
    least_us = LEAST_NOISE * (figures.report.summary.step_us or 0)
    return tuple(sorted((one for one in changes.values() if one.gain_us > least_us), key=lambda one: -one.gain_us))


def blind_spot(report: RunReport, finding_id: str) -> str | None:
    """Say why this run could not have raised the finding even if its cause were there."""
    if finding_id in RULES and finding_id not in _IN_FIRST_RELEASE and is_from_first_release(report):
        return "Its report was saved before this was looked for. Save it again."
    return RULES[finding_id].needs(report) if finding_id in RULES else None
