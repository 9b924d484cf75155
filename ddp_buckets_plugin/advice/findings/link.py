"""Findings about the link: transfers that are slower than it allows, and NCCL's fallback to sockets."""

from ddp_buckets_plugin.advice.findings.rule import Advice, finding, removing, warning_if
from ddp_buckets_plugin.job.step_table import of
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE
from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.communication import Bandwidth, Yardstick
from ddp_buckets_plugin.whatif.analysis import Analysis

#: Training shares the device and its memory with compute, so it falls somewhat short of an idle link. A nominal speed
#: is further off still: TCP reaches about 60% of it, and a link whose directions share the rate gives half.
_SHARE_OF_MEASURED_PCT = 50
_SHARE_OF_NOMINAL_PCT = 40


@finding(
    "low-bandwidth",
    "communication",
    "info",
    "warning",
    needs=("link_speed",),
    since=3,
    page="communication.md#low-bandwidth",
)
def low_bandwidth(analysis: Analysis) -> Advice | None:
    """Transfers are much slower than the link test, or the link's nominal speed, for messages of that size."""
    facts, step_us = analysis.facts, analysis.facts.pace.step_us
    if not step_us:
        return None
    slow = [series for series in facts.communication.bandwidth if _is_slow(series, step_us)]
    worst = max(slow, key=lambda series: series.lost_us_per_step or 0, default=None)
    if worst is None or worst.yardstick is None or worst.lost_us_per_step is None:
        return None
    judged = [point for point in worst.points if not point.warmup and point.expected_busbw_bytes_per_s]
    point = max(judged, key=lambda point: point.calls * point.time_us)
    caveats = _caveats(worst, worst.yardstick)
    # Time on the link that compute hides costs nothing.
    cost_us = min(worst.lost_us_per_step, facts.table.mean_us(of("transfer")) if facts.table else 0.0)
    sentences = [
        f"Messages of {format_bytes(point.size_bytes)} reach a bus bandwidth of "
        f"{format_rate(point.busbw_bytes_per_s)}, against {format_rate(point.expected_busbw_bytes_per_s or 0)} "
        f"at that size for {worst.yardstick.label}.",
        f"The transfers take {format_time(worst.lost_us_per_step)} longer in each step than they would at that speed.",
        *(caveats or ["Warm-up and waiting for other ranks are not counted."]),
    ]
    return Advice(
        severity=warning_if(cost_us >= NOTABLE_SHARE * step_us and not caveats),
        title=f"`{worst.name}` reaches {worst.yardstick_pct:.2g}% of the link's speed",
        detail=" ".join(sentences),
        fix=_link_fix(worst, worst.yardstick),
        cost_us_per_step=cost_us,
        change=removing(facts, "Find out why the link is slow", of("transfer"), cost_us, sure=False),
    )


def _is_slow(series: Bandwidth, step_us: float) -> bool:
    if series.yardstick is None or series.yardstick_pct is None:
        return False
    limit_pct = _SHARE_OF_NOMINAL_PCT if series.yardstick.source == "nominal" else _SHARE_OF_MEASURED_PCT
    return series.yardstick_pct < limit_pct and (series.lost_us_per_step or 0) >= LEAST_NOISE * step_us


def _caveats(series: Bandwidth, reference: Yardstick) -> list[str]:
    caveats = []
    if series.lower_bound:
        caveats.append(
            "Some ranks have no trace, so the time may be spent waiting for one of them and not on the link."
        )
    if reference.world_size not in (None, series.group_size):
        caveats.append(
            f"The link test ran on {reference.world_size} ranks and these calls on {series.group_size}, "
            "so they may not have crossed the same links."
        )
    return caveats


def _link_fix(series: Bandwidth, reference: Yardstick) -> str:
    transport = (
        "Check that `GLOO_SOCKET_IFNAME` names the fast interface; on GPUs, use the NCCL backend."
        if series.name.startswith("gloo")
        else (
            "Run with `NCCL_DEBUG=INFO`: `via NET/Socket` in the log means that NCCL fell back to TCP, "
            "and with that log in the run's folder we say why."
        )
    )
    if reference.source == "nominal":
        return (
            f"{transport} To measure the idle link, run `torchrun ... -m ddp_buckets_plugin.probe` on the same ranks."
        )
    return f"{transport} Compare the hosts and their variables with those of the link test, and look for other traffic."


@finding("slow-transport", "communication", "warning", needs=("nccl_lines",), since=2, page="memory.md#slow-transport")
def slow_transport(analysis: Analysis) -> Advice | None:
    """NCCL fell back to TCP sockets."""
    logs = analysis.facts.logs
    if not logs.uses_sockets:
        return None
    local = [name for name in logs.obstacles if name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")]
    if logs.hosts == 1 and "NCCL_SHM_DISABLE" in local:
        why = "The job's environment disables the faster ways between the GPUs of one host."
        fix = f"Unset {' and '.join(f'`{name}`' for name in local)}. In a container, raise `--shm-size` instead."
    elif "NCCL_IB_DISABLE" in logs.obstacles:
        why, fix = "`NCCL_IB_DISABLE` is set.", "Unset `NCCL_IB_DISABLE`, if the hosts have InfiniBand or RoCE."
    else:
        why = "It found no InfiniBand or RoCE device." if "NET/IB" in logs.obstacles else ""
        fix = (
            "If the hosts have InfiniBand, RoCE or EFA, make it available in the job's container: `ibv_devinfo` should "
            "list an active port there. If not, point `NCCL_SOCKET_IFNAME` at the fastest interface."
        )
    return Advice(
        severity="warning",
        ranks=logs.socket_ranks,
        title="NCCL sends data through TCP sockets",
        detail=f"Its log shows `NET/Socket`, which copies every message through the operating system. {why}".strip(),
        fix=fix,
    )
