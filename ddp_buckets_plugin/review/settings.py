"""Which settings changed between two runs. One that is known for only one run has not been seen to change."""

import math
import re
from collections.abc import Sequence

from ddp_buckets_plugin.advice.evidence import missing_ranks
from ddp_buckets_plugin.review.models import trains_as_much
from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.comparison import SettingChange
from ddp_buckets_plugin.schema.report import RunReport

#: Those that people change on purpose. Others may follow from them, as the Trainer's `find_unused_parameters` does.
CHOSEN = (
    *("model_split", "strategy", "world_size", "trained_parameters", "checkpointing", "precision", "compiled"),
    *("length", "batch_size", "accumulation", "sync_batch_norm"),
)
#: Those that make a step another amount of work.
WORK = ("world_size", "model_split", "batch_size", "accumulation", "length", "input_shape")
#: The first setting of each pair follows from the second, so its change is not listed when both change.
_FOLLOWS_FROM = {"input_shape": "length", "param_dtype": "precision", "trained_parameters": "model_split"}


def is_same_work(settings: Sequence[SettingChange]) -> bool:
    return not any(each.name in WORK for each in settings)


def changed_settings(base: RunReport, run: RunReport) -> tuple[SettingChange, ...]:
    """Those that people choose come first."""
    changes = {
        name: SettingChange(name=name, base=value_of(base, name), run=value_of(run, name))
        for name in dict.fromkeys([*CHOSEN, *sorted(base.settings | run.settings)])
        if _is_known(base, name) and _is_known(run, name)
        if value_of(base, name) != value_of(run, name) and not _may_be_equal(name, base, run)
    }
    return tuple(change for name, change in changes.items() if _FOLLOWS_FROM.get(name) not in changes)


def known_only_for(report: RunReport, other: RunReport) -> list[str]:
    return [name for name in report.settings if not _is_known(other, name)]


def value_of(report: RunReport, name: str) -> str | None:
    if setting := report.settings.get(name):
        return setting.value
    return "not compressing" if name == "comm_hook" and _compresses(report) is False else None


def _is_known(report: RunReport, name: str) -> bool:
    """The recorder lists the environment variables that were set, so in a recorded run the others are known unset."""
    if value_of(report, name) is not None:
        return True
    return name.isupper() and any(setting.source == "recorded" for setting in report.settings.values())


def _may_be_equal(name: str, base: RunReport, run: RunReport) -> bool:
    """Whether two different texts can describe one setting."""
    if name in ("batch_size", "device") and missing_ranks(base) != missing_ranks(run):
        field = "device_name" if name == "device" else name
        own, other = ({getattr(rank, field) for rank in report.ranks} for report in (base, run))
        return own <= other or other <= own
    if name == "trained_parameters":
        return base.strategy != run.strategy and trains_as_much(base, run)
    if name == "optimizer" and base.settings[name].source != run.settings[name].source:
        # A trace has the optimizers' labels, and a record names the one inside ZeroRedundancyOptimizer.
        own, other = (set(re.findall(r"\w+", report.settings[name].value)) for report in (base, run))
        return own == other or "ZeroRedundancyOptimizer" in own | other
    if name == "precision":
        # A compiled graph shows in which type it multiplies, but not whether it had to cast.
        dtypes = {report.settings[name].value.split()[0] for report in (base, run)}
        return len(dtypes) == 1 and value_of(base, "compiled") != value_of(run, "compiled")
    if name == "comm_hook":
        # Only a record names the hook. A plain trace shows no more than whether it compresses.
        named = all(name in each.settings and each.settings[name].source == "recorded" for each in (base, run))
        return not named and {_compresses(base), _compresses(run)} != {True, False}
    return name == "bucket_cap_mb" and _cap_may_be_equal(base, run)


def _compresses(report: RunReport) -> bool | None:
    sent = [bucket for bucket in report.buckets.observed if bucket.parameters and bucket.wire_bytes]
    return any(bucket.is_compressed for bucket in sent) if sent and report.uses_ddp else None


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
