"""The run's own settings, and what a what-if makes of them."""

from collections import Counter

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.rebucket import rebucket
from ddp_buckets_plugin.analysis.buckets.rule import (
    DEFAULT_CAP_BYTES,
    FIRST_LIMIT_BYTES,
    always_limits_first_bucket,
    limits_for,
)
from ddp_buckets_plugin.analysis.planning.replay import Layout
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.run import LARGEST_SETTING
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RunReport

_LAST_WITH_FIRST_LIMIT = "2.3"
#: Undoes the rounding of a cap such as 0.1 MiB to whole bytes.
_CAP_DECIMALS = 5
_SLOWEST_LINK_GBIT = 1e-6


def check_what_if(what_if: WhatIf) -> None:
    cap, link_gbit = what_if.bucket_cap_mb, what_if.link_gbit
    if cap is not None and cap != "default" and not 0 <= cap <= LARGEST_SETTING:
        raise UsageError(f"the cap must be `default` or from 0 to {LARGEST_SETTING:,.0f} MiB, not {cap:g}")
    if link_gbit is not None and not _SLOWEST_LINK_GBIT <= link_gbit <= LARGEST_SETTING:
        raise UsageError(f"the link's speed must be from 1 kbit/s to {LARGEST_SETTING:,.0f} Gbit/s, not {link_gbit:g}")
    if what_if.torch_version is not None:
        always_limits_first_bucket(what_if.torch_version)


def current_settings(trace: Trace, reduction: Reduction, report: RunReport) -> WhatIf:
    """Return the run's settings, apart from the link's speed."""
    recorded = report.settings.get("torch_version")
    own = WhatIf(torch_version=recorded.value if recorded else None)
    if not reduction.is_ddp:
        return own
    own = replace(own, bucket_views=reduction.bucket_views, compress=compresses(reduction))
    with_cap = _with_cap(own, report.buckets.cap)
    # No single cap stands for a list of caps, for wrappers that differ, or for a layout that the rule does not explain.
    planned = rebucket(trace, reduction, limits_of(with_cap)) or []
    explained = Counter(each.bucket.bytes for each in planned) == Counter(each.size_bytes for each in reduction.buckets)
    return with_cap if explained or (planned and not reduction.buckets) else own


def compresses(reduction: Reduction) -> bool | None:
    """Whether the buckets are sent in 16 bits. None if they are sent neither so nor as they are."""
    sent = [bucket for bucket in reduction.buckets if bucket.wire_bytes and bucket.size_bytes]
    layout, wire_bytes = Layout.of(sent), [bucket.wire_bytes for bucket in sent]
    if wire_bytes == layout.size_bytes.tolist():
        return False
    return True if wire_bytes == layout.compressed_bytes.tolist() else None


def _with_cap(own: WhatIf, cap: Cap) -> WhatIf:
    if cap.assumed_mb is None:
        return own
    small_first = cap.first_limit_bytes == FIRST_LIMIT_BYTES
    if small_first and cap.assumed_mb * MIB == DEFAULT_CAP_BYTES:
        return replace(own, bucket_cap_mb="default")
    # Only torch up to 2.3 closes the first bucket at 1 MiB under a cap of the user's.
    version = own.torch_version or (_LAST_WITH_FIRST_LIMIT if small_first else None)
    return replace(own, bucket_cap_mb=round(cap.assumed_mb, _CAP_DECIMALS), torch_version=version)


def with_changes(current: WhatIf, what_if: WhatIf) -> WhatIf:
    asked = {name: getattr(what_if, name) for name in what_if.__struct_fields__}
    return replace(current, **{name: value for name, value in asked.items() if value is not None})


def limits_of(settings: WhatIf) -> tuple[int, ...]:
    cap = settings.bucket_cap_mb
    return limits_for(None if cap == "default" else cap, settings.torch_version)
