"""One figure of two runs, and what its difference amounts to."""

from typing import Literal

from msgspec.structs import replace

from ddp_buckets_plugin.model.units import format_bytes, format_time
from ddp_buckets_plugin.schema.comparison import MetricChange, MetricVerdict

Unit = Literal["us", "bytes", "pct", "count"]


def metric_change(
    id: str, label: str, unit: Unit, base: float | None, run: float | None, noise: float | None = None
) -> MetricChange:
    """Less is better."""
    change = None if base is None or run is None else run - base
    return MetricChange(
        id=id,
        label=label,
        unit=unit,
        base=base,
        run=run,
        change=change,
        change_pct=100 * change / base if change is not None and base and unit != "pct" else None,
        noise=noise,
        verdict=_verdict(change, noise),
        note=f"Unknown for the {'base' if base is None else 'run'}." if change is None else None,
    )


def unjudged(metric: MetricChange) -> MetricChange:
    return replace(metric, verdict="changed") if metric.verdict in ("better", "worse") else metric


def format_quantity(value: float, unit: Unit) -> str:
    if unit == "us":
        return format_time(value)
    if unit == "bytes":
        return format_bytes(value)
    return f"{value:.1f}%" if unit == "pct" else f"{value:,.0f}"


def _verdict(change: float | None, noise: float | None) -> MetricVerdict:
    if change is None:
        return "unknown"
    if change == 0:
        return "same"
    if noise is not None and abs(change) <= noise:
        return "within_noise"
    return "worse" if change > 0 else "better"
