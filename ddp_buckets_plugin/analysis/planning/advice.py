"""The sweep over caps, and the cap to recommend."""

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.planning.planner import Estimate, Planner
from ddp_buckets_plugin.analysis.planning.wording import cap_label, describe_change, lines_to_paste
from ddp_buckets_plugin.model.units import MIB, counted, format_time
from ddp_buckets_plugin.schema.plan import CapPoint, Recommendation, WhatIf

_CAPS_MB = (1, 2, 4, 6, 10, 15, 25, 35, 50, 75, 100, 150, 250, 500, 1000)
_SMALL_CAPS_MB = (0.25, 0.5)
_SMALL_MODEL_BYTES = 8 * MIB
#: Among caps this close to the best, as a share of the step, fewer calls win: each has a cost on the host too.
_TIE = 0.005
#: The share of its uncertainty that counts against a cap. Most doubts move all caps alike, so the whole would
#: favour whichever changes least.
_CAUTION = 0.25


def in_ms(estimate: Estimate | None) -> tuple[float | None, float | None]:
    return (None, None) if estimate is None else (estimate.change_us / 1e3, estimate.uncertainty_us / 1e3)


def sweep(planner: Planner, settings: WhatIf, total_bytes: int) -> tuple[CapPoint, ...]:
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


def recommend(planner: Planner, settings: WhatIf, curve: tuple[CapPoint, ...]) -> Recommendation | None:
    """Weigh the best cap against the run's own, with the other settings of the what-if on both sides."""
    own = replace(settings, bucket_cap_mb=planner.current.bucket_cap_mb)
    step_us = planner.step_us or 0.0
    gains = [
        (point, gain)
        for point in curve
        if (gain := planner.estimate(replace(settings, bucket_cap_mb=point.bucket_cap_mb), against=own))
    ]
    if not gains:
        return None
    sure = [(point, gain) for point, gain in gains if -gain.change_us > max(gain.uncertainty_us, planner.noise_us)]
    if not sure:
        return _keep(planner, own, min((gain for _, gain in gains), key=lambda gain: gain.change_us))
    best_us = min(_cautious_us(gain) for _, gain in sure)
    close = [(point, gain) for point, gain in sure if _cautious_us(gain) <= best_us + _TIE * step_us]
    point, gain = min(close, key=lambda pair: (pair[0].bucket_count, _cautious_us(pair[1]), -pair[0].bucket_cap_mb))
    return Recommendation(
        keep=False,
        bucket_cap_mb=point.bucket_cap_mb,
        step_change_ms=point.step_change_ms,
        uncertainty_ms=point.uncertainty_ms,
        text=(
            f"Use `bucket_cap_mb={point.bucket_cap_mb:g}`: with {counted(point.bucket_count, 'bucket')} the step "
            f"would be {describe_change(gain, step_us)} than with {cap_label(own.bucket_cap_mb, planner)}."
        ),
        code=lines_to_paste(replace(settings, bucket_cap_mb=point.bucket_cap_mb), planner),
    )


def _cautious_us(estimate: Estimate) -> float:
    return estimate.change_us + _CAUTION * estimate.uncertainty_us


def _keep(planner: Planner, own: WhatIf, best: Estimate) -> Recommendation:
    change_ms, uncertainty_ms = in_ms(planner.estimate(own))
    noise_us = max(best.uncertainty_us, planner.noise_us)
    reason = (
        f"another would gain at most {format_time(-best.change_us)} a step, which is within the noise "
        f"(± {format_time(noise_us)})"
        if best.change_us <= -1
        else "no other would shorten the step"
    )
    return Recommendation(
        keep=True,
        bucket_cap_mb=None if own.bucket_cap_mb == "default" else own.bucket_cap_mb,
        step_change_ms=change_ms,
        uncertainty_ms=uncertainty_ms,
        text=f"Keep {cap_label(own.bucket_cap_mb, planner)}: {reason}.",
        code=None,
    )
