"""The findings that appeared or went. One that merely cannot be seen any more has not gone."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.gaps import blind_spot
from ddp_buckets_plugin.schema.report import SEVERITIES, Finding, RunReport, Severity


class FindingChanges(Struct, frozen=True, kw_only=True):
    #: With those that became more severe.
    new: tuple[Finding, ...]
    resolved: tuple[Finding, ...]
    caveats: tuple[str, ...]


def at_least(finding: Finding, severity: Severity) -> bool:
    return SEVERITIES.index(finding.severity) >= SEVERITIES.index(severity)


def compare_findings(base: RunReport, run: RunReport) -> FindingChanges:
    new = [
        finding
        for finding in run.findings
        if not any(old.id == finding.id and at_least(old, finding.severity) for old in base.findings)
    ]
    still_there = {finding.id for finding in run.findings}
    absent = [finding for finding in base.findings if finding.id not in still_there]
    unseen_now = {finding.id: why for finding in absent if (why := blind_spot(run, finding.id))}
    unseen_before = {finding.id: why for finding in new if (why := blind_spot(base, finding.id))}
    return FindingChanges(
        new=tuple(new),
        resolved=tuple(finding for finding in absent if finding.id not in unseen_now),
        caveats=(
            *(f"The run cannot show whether the base's `{id}` is gone. {why}" for id, why in unseen_now.items()),
            *(f"The base cannot show whether it had `{id}` too. {why}" for id, why in unseen_before.items()),
        ),
    )
