"""The settings that differ between two runs. One that is known for only one of them has not been seen to change."""

import math

from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.comparison import SettingChange
from ddp_buckets_plugin.schema.report import RunReport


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
