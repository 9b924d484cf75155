"""What NCCL's lines in the job's logs say that its data travels through."""

from ddp_buckets_plugin.job.roster import Roster
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.crash import JobLog, NcclLog
from ddp_buckets_plugin.schema.logs import Logs

_SOCKETS = "NET/Socket"


def summarise_logs(run: Run, roster: Roster) -> Logs:
    logs = run.all_of(NcclLog)
    if not logs:
        return Logs(count=len(run.all_of(JobLog)))
    logs = tuple(log for log in logs if not roster.is_of_another_start(log.file))
    hosts = {host for log in logs for host in log.hosts}
    transports = {name for log in logs for name in log.transports}
    # NCCL chooses a network on one host too, and then sends nothing over it.
    if len(hosts) > 1 and not any(name.startswith("NET/") for name in transports):
        spans_hosts = [log for log in logs if len(log.hosts) > 1] or (logs if not transports else ())
        transports |= {f"NET/{name}" for log in spans_hosts for name in log.networks}
    members = (roster.of_pid(pid, host) for log in logs for host, pid in log.on_sockets)
    return Logs(
        count=len(run.all_of(JobLog)),
        transports=tuple(sorted(transports)),
        uses_sockets=_SOCKETS in transports if transports else None,
        socket_ranks=tuple(sorted({member.rank for member in members if member})),
        hosts=len(hosts),
        obstacles=tuple(sorted({name for log in logs for name in log.obstacles})),
    )
