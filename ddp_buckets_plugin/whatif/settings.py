"""A what-if's settings: which are allowed, and which the run itself had."""

from collections import Counter
from typing import get_args

from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.ending import MOST_RANKS
from ddp_buckets_plugin.model.numbers import LARGEST_SETTING
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.run import SLOWEST_LINK_GBIT
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.plan import PlannedStrategy, WhatIf
from ddp_buckets_plugin.strategies.ddp.prediction import rebucket
from ddp_buckets_plugin.strategies.ddp.rule import (
    DEFAULT_CAP_BYTES,
    FIRST_LIMIT_BYTES,
    always_limits_first_bucket,
    limits_for,
    names_release,
)
from ddp_buckets_plugin.whatif.replay import BucketSizes

BUCKET_SETTINGS = ("bucket_cap_mb", "torch_version", "bucket_views", "compress")
#: Those that change what a rank computes or holds, whatever its link.
JOB_SETTINGS = (
    "batch_size",
    "accumulation",
    "length",
    "checkpointing",
    "autocast",
    "keep_gradients",
    "expandable_segments",
)
_SCALE_SETTINGS = ("ranks", "strategy", "ranks_per_host", "host_link_gbit", "network_gbit")
_LAST_WITH_FIRST_LIMIT = "2.3"
#: Undoes the rounding of a cap such as 0.1 MiB to whole bytes.
_CAP_DECIMALS = 5


def asks_about_scale(what_if: WhatIf) -> bool:
    return any(getattr(what_if, name) is not None for name in _SCALE_SETTINGS)


def check_what_if(what_if: WhatIf) -> None:
    cap = what_if.bucket_cap_mb
    if cap is not None and cap != "default" and not 0 <= cap <= LARGEST_SETTING:
        raise UsageError(f"the cap must be `default` or from 0 to {LARGEST_SETTING:,.0f} MiB, not {cap:g}")
    for gbit in (what_if.link_gbit, what_if.host_link_gbit, what_if.network_gbit):
        if gbit is not None and not SLOWEST_LINK_GBIT <= gbit <= LARGEST_SETTING:
            raise UsageError(f"the link's speed must be from 1 kbit/s to {LARGEST_SETTING:,.0f} Gbit/s, not {gbit:g}")
    for ranks in (what_if.ranks, what_if.ranks_per_host):
        if ranks is not None and not 1 <= ranks <= MOST_RANKS:
            raise UsageError(f"the number of ranks must be from 1 to {MOST_RANKS:,}, not {ranks}")
    if what_if.memory_gib is not None and not 0 < what_if.memory_gib <= LARGEST_SETTING:
        raise UsageError(f"the memory must be above 0 and up to {LARGEST_SETTING:,.0f} GiB, not {what_if.memory_gib:g}")
    if what_if.strategy not in (None, *get_args(PlannedStrategy)):
        raise UsageError(f"the strategy must be one of {', '.join(get_args(PlannedStrategy))}, not {what_if.strategy}")
    counts = {"batch size": what_if.batch_size, "number of passes": what_if.accumulation, "length": what_if.length}
    for noun, count in counts.items():
        if count is not None and not 1 <= count <= LARGEST_SETTING:
            raise UsageError(f"the {noun} must be from 1 to {LARGEST_SETTING:,.0f}, not {count}")
    if what_if.torch_version is not None:
        always_limits_first_bucket(what_if.torch_version)


def current_settings(trace: Trace, reduction: Reduction, cap: Cap) -> WhatIf:
    """Return the run's settings, apart from the link's speed."""
    recorded = trace.record.torch_version if trace.record else ""
    own = WhatIf(torch_version=recorded if names_release(recorded) else None)
    if not reduction.has_reducer:
        return own
    own = replace(own, bucket_views=reduction.bucket_views, compress=compresses(reduction))
    with_cap = _with_cap(own, cap)
    # No single cap stands for a list of caps, for wrappers that differ, or for a layout that the rule does not explain.
    planned = rebucket(reduction, limits_of(with_cap)) or []
    explained = Counter(each.bucket.bytes for each in planned) == Counter(each.size_bytes for each in reduction.buckets)
    return with_cap if explained or (planned and not reduction.buckets) else own


def compresses(reduction: Reduction) -> bool | None:
    """Whether the buckets are sent in 16 bits. None if they are sent neither so nor as they are."""
    sent = [bucket for bucket in reduction.buckets if bucket.wire_bytes and bucket.size_bytes]
    layout, wire_bytes = BucketSizes.of(sent), [bucket.wire_bytes for bucket in sent]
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


def changes_between(current: WhatIf, settings: WhatIf) -> WhatIf:
    """Return the what-if that leads from one to the other."""
    named = {name: getattr(settings, name) for name in settings.__struct_fields__}
    return WhatIf(**{name: value for name, value in named.items() if value != getattr(current, name)})
