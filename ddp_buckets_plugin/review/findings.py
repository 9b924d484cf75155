"""Which findings came and went between two runs. One that can no longer be seen has not gone."""

from msgspec import Struct

from ddp_buckets_plugin.advice.evidence import lacks, missing_ranks
from ddp_buckets_plugin.advice.findings.registry import RULES, SPECIAL_CASES
from ddp_buckets_plugin.schema.findings import Finding, at_least
from ddp_buckets_plugin.schema.report import RunReport


class FindingChanges(Struct, frozen=True, kw_only=True):
    #: With those that became more severe, and less.
    new: tuple[Finding, ...]
    resolved: tuple[Finding, ...]
    caveats: tuple[str, ...]


def compare_findings(base: RunReport, run: RunReport) -> FindingChanges:
    new, unseen_before = _only_in(run, base)
    resolved, unseen_now = _only_in(base, run)
    return FindingChanges(
        new=new,
        resolved=resolved,
        caveats=(
            *(f"The run cannot show whether the base's `{id}` is gone. {why}" for id, why in unseen_now.items()),
            *(f"The base cannot show whether it had `{id}` too. {why}" for id, why in unseen_before.items()),
        ),
    )


def _only_in(report: RunReport, other: RunReport) -> tuple[tuple[Finding, ...], dict[str, str]]:
    """Return the findings that the other lacks or has more mildly, and by id why it could not show the rest."""
    found, unseen = [], {}
    for finding in report.findings:
        same = [one for one in other.findings if _are_alike(one.id, finding.id)]
        if any(at_least(one, finding.severity) for one in same):
            continue
        # With ranks missing, findings about time are milder, or find other culprits.
        fewer_ranks = missing_ranks(other) if finding.cost_us_per_step and not missing_ranks(report) else None
        why = _by_other_rules(finding, report, other) or blind_spot(other, finding.id) or fewer_ranks
        if why := why or _assumed(finding, report, other):
            unseen[finding.id] = why
        else:
            found.append(finding)
    return tuple(found), unseen


def _assumed(finding: Finding, report: RunReport, other: RunReport) -> str | None:
    """Say which assumption, made for only one of the runs, the finding may rest on."""
    caps = {one.buckets.cap.assumed_mb if one.buckets.cap.source == "given" else None for one in (report, other)}
    if finding.id in ("layout-mismatch", "oversized-parameter", "exposed-communication") and len(caps) > 1:
        sizes = [[bucket.bytes for bucket in one.buckets.observed] for one in (report, other)]
        return "A cap was given for only one of them, and their buckets are equal." if sizes[0] == sizes[1] else None
    references = [
        {one.yardstick and one.yardstick.label for one in own.communication.bandwidth} for own in (report, other)
    ]
    if finding.id in ("low-bandwidth", "exposed-communication") and references[0] - {None} != references[1] - {None}:
        return "Their links are not judged by the same speed."
    return None


def _are_alike(one: str, other: str) -> bool:
    return one == other or one in SPECIAL_CASES.get(other, ()) or other in SPECIAL_CASES.get(one, ())


def _by_other_rules(finding: Finding, report: RunReport, other: RunReport) -> str | None:
    is_same_rule = finding.id in RULES and min(report.rules, other.rules) >= RULES[finding.id].since
    return None if is_same_rule else "One report was saved by a release with another rule for it. Save that again."


def blind_spot(report: RunReport, finding_id: str) -> str | None:
    """Say why this run could not have raised the finding even if its cause were there."""
    rule = RULES[finding_id]
    if report.rules < rule.since:
        return "Its report was saved by a release with another rule for this, or none. Save it again."
    return lacks(report, rule.needs)
