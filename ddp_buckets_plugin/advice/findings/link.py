"""Findings about the link: transfers that are slower than it allows, and NCCL's fallback to sockets."""

from ddp_buckets_plugin.advice.findings.rule import Advice, finding, removing, warning_if
from ddp_buckets_plugin.job.step_table import of
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE, SAME_RATE_SHARE
from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.communication import Bandwidth, Yardstick
from ddp_buckets_plugin.schema.logs import Logs
from ddp_buckets_plugin.whatif.analysis import Analysis

#: Training shares the device and its memory with compute, so it falls somewhat short of an idle link.
_SHARE_OF_MEASURED_PCT = 50
#: A link whose two directions share its nominal speed gives each half of it. Only clearly less than that is slow.
_SHARE_OF_NOMINAL_PCT = 100 * SAME_RATE_SHARE / 2


@finding(
    "low-bandwidth",
    "communication",
    "info",
    "warning",
    needs=("link_speed",),
    since=10,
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
        fix=_link_fix(worst, worst.yardstick, facts.logs),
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


def _link_fix(series: Bandwidth, reference: Yardstick, logs: Logs) -> str:
    if series.name.startswith("gloo"):
        transport = "Check that `GLOO_SOCKET_IFNAME` names the fast interface; on GPUs, use the NCCL backend. "
    elif logs.uses_sockets is None:
        transport = (
            "Run with `NCCL_DEBUG=INFO`: `via NET/Socket` in the log means that NCCL fell back to TCP, "
            "and with that log in the run's folder we say why. "
        )
    else:
        transport = "First see the finding `slow-transport`. " if logs.uses_sockets else ""
    if reference.source == "nominal":
        return f"{transport}To measure the idle link, run `torchrun ... -m ddp_buckets_plugin.probe` on the same ranks."
    return f"{transport}Compare the hosts and their variables with those of the link test, and look for other traffic."


@finding(
    "slow-transport",
    "communication",
    "info",
    "warning",
    needs=("nccl_lines",),
    since=10,
    page="memory.md#slow-transport",
)
def slow_transport(analysis: Analysis) -> Advice | None:
    """NCCL fell back to TCP sockets."""
    facts, logs = analysis.facts, analysis.facts.logs
    if not logs.uses_sockets:
        return None
    # The log of one host among several has fewer ranks than the job.
    is_one_host = logs.hosts == 1 and len(logs.socket_ranks) == facts.world_size
    remedies = filter(None, (_within_a_host(logs, is_one_host), None if is_one_host else _between_hosts(logs)))
    reasons, fixes = zip(*remedies, strict=True)
    exposed_us = facts.table.mean_us(of("transfer")) if facts.table and facts.communication.trains else None
    is_hidden = exposed_us is not None and facts.share_of_step(exposed_us) < NOTABLE_SHARE
    # Otherwise the hosts may have nothing faster, and no gain can be promised.
    is_own_doing = is_one_host or "NCCL_IB_DISABLE" in logs.obstacles or _names_no_device(logs)
    change = removing(facts, "Take NCCL off TCP sockets", of("transfer"), exposed_us, sure=False)
    sentences = (
        "Its log shows `NET/Socket`, which copies every message through the operating system.",
        *reasons,
        "In the traced steps that costs little." if is_hidden else "",
    )
    return Advice(
        severity=warning_if(not is_hidden),
        ranks=logs.socket_ranks,
        title="NCCL sends data through TCP sockets",
        detail=" ".join(filter(None, sentences)),
        fix=" ".join(fixes),
        change=change if is_own_doing else None,
    )


def _within_a_host(logs: Logs, is_one_host: bool) -> tuple[str, str] | None:
    """Return the reason and the fix. NCCL turns to shared memory only where the GPUs cannot reach each other."""
    if "NCCL_SHM_DISABLE" in logs.obstacles and (is_one_host or "P2P" not in logs.transports):
        names = (f"`{name}`" for name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE") if name in logs.obstacles)
        return (
            "The job's environment disables the faster ways between the GPUs of one host.",
            f"Unset {' and '.join(names)}. In a container, raise `--shm-size` instead.",
        )
    if is_one_host:
        return (
            "All ranks name one host, so they likely do not share `/dev/shm`.",
            "Run the ranks of a host in one container, or start their containers with `--ipc=host`.",
        )
    return None


def _names_no_device(logs: Logs) -> bool:
    return {"NCCL_IB_HCA", "NET/IB"} <= set(logs.obstacles)


def _between_hosts(logs: Logs) -> tuple[str, str]:
    """Return the reason and the fix. Not every NCCL logs that `NCCL_NET` is set, or that `libibverbs` is missing."""
    if "NCCL_IB_DISABLE" in logs.obstacles:
        return "`NCCL_IB_DISABLE` is set.", "Unset `NCCL_IB_DISABLE`, if the hosts have InfiniBand or RoCE."
    if _names_no_device(logs):
        why = "It found no InfiniBand or RoCE device among those that `NCCL_IB_HCA` allows."
        return why, "Unset `NCCL_IB_HCA`, or name in it the devices that `ibv_devinfo` lists in the job's container."
    why, how = "", "unset `NCCL_NET` if it asks for sockets, and install `libibverbs` or EFA's plugin"
    if "NET/IB" in logs.obstacles:
        why, how = "It found no InfiniBand or RoCE device.", "make it available"
    otherwise = (
        "nothing is faster than TCP on" if "NCCL_SOCKET_IFNAME" in logs.obstacles else "set `NCCL_SOCKET_IFNAME` to"
    )
    return why, (
        f"If the hosts have InfiniBand, RoCE or EFA, {how} in the job's container: `ibv_devinfo` should list an active "
        f"port there. If not, {otherwise} their fastest interface."
    )
