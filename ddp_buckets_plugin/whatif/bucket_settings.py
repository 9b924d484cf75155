"""What each cap and compression would do, and which of them gain more than the noise."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.plan import CapPoint, WhatIf
from ddp_buckets_plugin.whatif.hooks import hook_to_use
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.replay import BucketSizes

_CAPS_MB = (1, 2, 4, 6, 10, 15, 25, 35, 50, 75, 100, 150, 250, 500, 1000)
_SMALL_CAPS_MB = (0.25, 0.5)
_SMALL_MODEL_BYTES = 8 * MIB
#: Among caps this close to the best, as a share of the step, fewer calls win: each has a cost on the host too.
_TIE = 0.005


class BestCap(Struct, frozen=True):
    #: None when no cap beats the run's own by more than the noise.
    point: CapPoint | None
    #: Against the run's own cap: that of ``point``, or else the best of any cap.
    gain: Estimate


class BetterSetting(Struct, frozen=True):
    id: Literal["bucket-cap", "compression"]
    settings: WhatIf
    estimate: Estimate


def in_ms(estimate: Estimate | None) -> tuple[float | None, float | None]:
    return (None, None) if estimate is None else (estimate.change_us / 1e3, (estimate.uncertainty_us or 0.0) / 1e3)


def sweep_caps(planner: Planner, settings: WhatIf, total_bytes: int) -> tuple[CapPoint, ...]:
    """Return a point for each usual cap up to the first that holds the whole model, and for the run's own."""
    usual = (*(_SMALL_CAPS_MB if total_bytes < _SMALL_MODEL_BYTES else ()), *_CAPS_MB)
    caps = {float(cap) for cap, before in zip(usual, (0, *usual), strict=False) if before * MIB < total_bytes}
    if isinstance(planner.current.bucket_cap_mb, int | float):
        caps.add(planner.current.bucket_cap_mb)
    return tuple(_point(planner, settings, cap) for cap in sorted(caps))


def _point(planner: Planner, settings: WhatIf, cap_mb: float) -> CapPoint:
    candidate = replace(settings, bucket_cap_mb=cap_mb)
    change_ms, uncertainty_ms = in_ms(planner.estimate(candidate))
    count = len(planner.layout(candidate))
    return CapPoint(bucket_cap_mb=cap_mb, bucket_count=count, step_change_ms=change_ms, uncertainty_ms=uncertainty_ms)


def hook_change_bytes(planner: Planner, settings: WhatIf, layout: BucketSizes) -> int:
    """A compressing hook holds a copy of one bucket at a time."""
    shrunk = layout.compressed_bytes[layout.compressed_bytes < layout.size_bytes]
    return (bool(settings.compress) - bool(planner.current.compress)) * int(shrunk.max(initial=0))


def memory_change_of(planner: Planner, settings: WhatIf, layout: BucketSizes) -> int | None:
    """The buckets hold each gradient once whatever the cap, so only copies of them come or go."""
    current, total_bytes = planner.current, int(layout.size_bytes.sum())
    hook_bytes = hook_change_bytes(planner, settings, layout)
    if not planner.reduction.has_reducer:
        return hook_bytes + (0 if settings.bucket_views else total_bytes)
    if settings.bucket_views == current.bucket_views:
        return hook_bytes
    if current.bucket_views is None:
        return None
    if not settings.bucket_views:
        return hook_bytes + total_bytes
    saving_bytes = planner.facts.memory.view_saving_bytes
    return hook_bytes - (total_bytes if saving_bytes is None else saving_bytes)


def best_cap(planner: Planner, settings: WhatIf, curve: Sequence[CapPoint]) -> BestCap | None:
    """Weigh each cap against the run's own, with the other settings of the what-if on both sides."""
    own = replace(settings, bucket_cap_mb=planner.current.bucket_cap_mb)
    gains = [
        (point, gain)
        for point in curve
        if (gain := planner.estimate(replace(settings, bucket_cap_mb=point.bucket_cap_mb), against=own))
    ]
    if not gains:
        return None
    sure = [(point, gain) for point, gain in gains if gain.gain_us > max(gain.uncertainty_us or 0.0, planner.noise_us)]
    if not sure:
        return BestCap(None, min((gain for _, gain in gains), key=lambda gain: gain.change_us))
    limit_us = min(gain.change_us for _, gain in sure) + _TIE * (planner.step_us or 0.0)
    close = [(point, gain) for point, gain in sure if gain.change_us <= limit_us]
    return BestCap(*min(close, key=lambda pair: (pair[0].bucket_count, pair[1].change_us, -pair[0].bucket_cap_mb)))


def better_settings(planner: Planner) -> list[BetterSetting]:
    """Return another cap and compression, each if it gains beyond the noise, the larger gain first."""
    own = planner.current
    if not planner.knows_parameters or planner.why_no_time(own):
        return []
    found = []
    if own.compress is False and hook_to_use(planner) and (gain := planner.estimate(replace(own, compress=True))):
        # On the CPU, casting and summing 16-bit numbers costs more than the replay knows.
        error_us = (gain.uncertainty_us or 0.0) * (2 if planner.hardware.on_cpu else 1)
        if gain.gain_us > max(error_us, planner.noise_us):
            found.append(BetterSetting("compression", replace(own, compress=True), gain))
    if not planner.why_no_advice(own):
        best = best_cap(planner, own, sweep_caps(planner, own, int(planner.layout(own).size_bytes.sum())))
        if best and best.point:
            found.append(BetterSetting("bucket-cap", replace(own, bucket_cap_mb=best.point.bucket_cap_mb), best.gain))
    return sorted(found, key=lambda one: one.estimate.change_us)
