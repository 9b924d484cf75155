"""The settings and findings that differ between two runs.

A setting that is known for only one run has not been seen to change, and a finding that can no longer be seen has not
gone.
"""

import math

from msgspec import Struct

from ddp_buckets_plugin.findings.table import blind_spot
from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.comparison import SettingChange
from ddp_buckets_plugin.schema.report import Finding, RunReport, at_least


class FindingChanges(Struct, frozen=True, kw_only=True):
    #: With those that became more severe.
    new: tuple[Finding, ...]
    resolved: tuple[Finding, ...]
    caveats: tuple[str, ...]


def changed_settings(base: RunReport, run: RunReport) -> tuple[SettingChange, ...]:
    changes = (
        SettingChange(name=name, base=_value(base, name), run=_value(run, name))
        for name in base.settings | run.settings
        if _is_known(base, name) and _is_known(run, name)
    )
    return tuple(
        change for change in changes if change.base != change.run and not _may_be_equal(change.name, base, run)
    )


def known_only_for(report: RunReport, other: RunReport) -> list[str]:
    return [name for name in report.settings if not _is_known(other, name)]


def _value(report: RunReport, name: str) -> str | None:
    if setting := report.settings.get(name):
        return setting.value
    return "not compressing" if name == "comm_hook" and _compresses(report) is False else None


def _is_known(report: RunReport, name: str) -> bool:
    """The recorder lists the environment variables that were set, so in a recorded run the others are known unset."""
    if _value(report, name) is not None:
        return True
    return name.isupper() and any(setting.source == "recorded" for setting in report.settings.values())


def _may_be_equal(name: str, base: RunReport, run: RunReport) -> bool:
    """Whether two different texts can describe one setting."""
    if name == "comm_hook":
        # Only a record names the hook. A plain trace shows no more than whether it compresses.
        named = all(name in each.settings and each.settings[name].source == "recorded" for each in (base, run))
        return not named and {_compresses(base), _compresses(run)} != {True, False}
    return name == "bucket_cap_mb" and _cap_may_be_equal(base, run)


def _compresses(report: RunReport) -> bool | None:
    sent = [bucket for bucket in report.buckets.observed if bucket.parameters and bucket.wire_bytes]
    return any(bucket.wire_bytes != bucket.bytes for bucket in sent) if sent else None


def _cap_may_be_equal(base: RunReport, run: RunReport) -> bool:
    """A cap that was read off the layout is a range, and differs only where the two ranges cannot meet."""
    first, second = base.buckets.cap, run.buckets.cap
    if {first.source, second.source} <= {"recorded", "given"}:
        return False
    sizes = [[bucket.bytes for bucket in report.buckets.observed] for report in (base, run)]
    if sizes[0] == sizes[1]:
        return True
    return first.first_limit_bytes == second.first_limit_bytes and _reaches(first, second) and _reaches(second, first)


def _reaches(cap: Cap, other: Cap) -> bool:
    high_mb, low_mb = math.inf if cap.high_mb is None else cap.high_mb, other.low_mb or 0.0
    return high_mb > low_mb if other.source == "inferred" else high_mb >= low_mb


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
