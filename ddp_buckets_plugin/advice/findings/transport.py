"""The finding about NCCL's transport, from its lines in the job's log."""

from ddp_buckets_plugin.advice.findings.rule import Advice, Figures, finding
from ddp_buckets_plugin.schema.report import RunReport


def _needs_nccl_lines(report: RunReport) -> str | None:
    if report.logs.uses_sockets is not None:
        return None
    return "No log in its folder names NCCL's transport: run the job with `NCCL_DEBUG=INFO`."


@finding("slow-transport", "communication", "warning", needs=_needs_nccl_lines, page="memory.md#slow-transport")
def slow_transport(figures: Figures) -> Advice | None:
    """NCCL fell back to TCP sockets."""
    logs = figures.report.logs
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
