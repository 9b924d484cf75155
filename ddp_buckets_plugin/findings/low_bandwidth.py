"""``low-bandwidth``: transfers that are much slower than the yardstick at their own sizes."""

from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.communication import Bandwidth, Yardstick
from ddp_buckets_plugin.schema.report import Finding, RunReport

#: Training shares the device and its memory with compute, so it falls somewhat short of an idle link. A nominal speed
#: is further off still: TCP reaches about 60% of it, and a link whose directions share the rate gives half.
_SHARE_OF_MEASURED_PCT = 50
_SHARE_OF_NOMINAL_PCT = 40
#: Shares of the step.
_WORTH_SAYING = 0.01
_WORTH_WARNING = 0.05


def low_bandwidth(report: RunReport, step_us: float) -> Finding | None:
    slow = [series for series in report.communication.bandwidth if _is_slow(series, step_us)]
    worst = max(slow, key=lambda series: series.lost_us_per_step or 0, default=None)
    if worst is None or worst.yardstick is None or worst.lost_us_per_step is None:
        return None
    judged = [point for point in worst.points if not point.warmup and point.expected_busbw_bytes_per_s]
    point = max(judged, key=lambda point: point.calls * point.time_us)
    doubts = _doubts(worst, worst.yardstick)
    # Time on the link that compute hides costs nothing.
    cost_us = min(worst.lost_us_per_step, report.communication.exposed_us or 0.0)
    sentences = [
        f"Messages of {format_bytes(point.size_bytes)} reach a bus bandwidth of "
        f"{format_rate(point.busbw_bytes_per_s)}, against {format_rate(point.expected_busbw_bytes_per_s or 0)} "
        f"at that size for {worst.yardstick.label}.",
        f"The transfers take {format_time(worst.lost_us_per_step)} longer in each step than they would at that speed.",
        *(doubts or ["Warm-up and waiting for other ranks are not counted."]),
    ]
    return Finding(
        id="low-bandwidth",
        severity="warning" if cost_us >= _WORTH_WARNING * step_us and not doubts else "info",
        title=f"`{worst.name}` reaches {worst.yardstick_pct:.2g}% of the link's speed",
        detail=" ".join(sentences),
        fix=_fix(worst, worst.yardstick),
        view="communication",
        cost_us_per_step=cost_us,
    )


def _is_slow(series: Bandwidth, step_us: float) -> bool:
    if series.yardstick is None or series.yardstick_pct is None:
        return False
    limit_pct = _SHARE_OF_NOMINAL_PCT if series.yardstick.source == "nominal" else _SHARE_OF_MEASURED_PCT
    return series.yardstick_pct < limit_pct and (series.lost_us_per_step or 0) >= _WORTH_SAYING * step_us


def _doubts(series: Bandwidth, yardstick: Yardstick) -> list[str]:
    doubts = []
    if series.lower_bound:
        doubts.append("Ranks are missing, so the time may be spent waiting for one of them and not on the link.")
    if yardstick.world_size not in (None, series.group_size):
        doubts.append(
            f"The yardstick ran on {yardstick.world_size} ranks and these calls on {series.group_size}, "
            "so they may not have crossed the same links."
        )
    return doubts


def _fix(series: Bandwidth, yardstick: Yardstick) -> str:
    transport = (
        "Check that `GLOO_SOCKET_IFNAME` names the fast interface; on GPUs, use the NCCL backend."
        if series.name.startswith("gloo")
        else "Run with `NCCL_DEBUG=INFO`: `via NET/Socket` in the log means that NCCL fell back to TCP."
    )
    if yardstick.source == "nominal":
        return (
            f"{transport} To measure the idle link, run `torchrun ... -m ddp_buckets_plugin.probe` on the same ranks."
        )
    return (
        f"{transport} Compare the hosts and environment with the yardstick's, and look for other traffic on the link."
    )
