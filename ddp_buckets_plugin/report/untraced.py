"""The report on a run that has no trace, but a crash log, an allocator snapshot or a capture of the GPUs."""

from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.roster import Roster
from ddp_buckets_plugin.model.statistics import spread_of
from ddp_buckets_plugin.model.units import counted, format_bytes, name_gpu
from ddp_buckets_plugin.questions.memory.account import MemoryAccount, account_memory
from ddp_buckets_plugin.schema.memory import Gpu
from ddp_buckets_plugin.schema.report import RankReport, RunReport, RunSummary
from ddp_buckets_plugin.schema.sync import Sync

_NO_TRACE = "The run has no trace, so nothing is known of its steps."


def with_side_evidence(report: RunReport, evidence: Evidence) -> RunReport:
    account = account_memory(evidence)
    if not (account.ranks or account.gpus or account.summary.out_of_memory):
        return report
    ranks = tuple(_rank_report(rank, account) for rank in account.ranks)
    spread = spread_of(rank.memory.total_bytes for rank in ranks)
    held = [*(_used_bytes(gpu) for gpu in account.gpus), *(rank.memory.total_bytes or 0 for rank in ranks)]
    memory = account.summary if ranks else replace(account.summary, summary=_describe(account.gpus), unknown={})
    return replace(
        report,
        world_size=Roster(evidence.run).world_size,
        sync=Sync(summary=_NO_TRACE),
        problems=(*report.problems, *account.problems),
        summary=RunSummary(rank_count=len(ranks), peak_memory_bytes=max(held, default=0) or None, untraced=True),
        memory=memory,
        rank_numbers=tuple(account.ranks),
        spread={"memory_bytes": spread} if spread else {},
        ranks=ranks,
        gpus=account.gpus,
    )


def untraced_verdict(report: RunReport) -> str:
    if not report.summary.untraced:
        return "No trace in this run could be read."
    worst = next((finding for finding in report.findings if finding.severity != "info"), None)
    return f"{worst.title}." if worst else report.memory.peak_summary or report.memory.summary


def _rank_report(rank: int, account: MemoryAccount) -> RankReport:
    memory, placement = account.ranks[rank], account.placements[rank]
    assert memory.snapshot
    return RankReport(
        rank=rank,
        file=memory.snapshot.file,
        complete=True,
        host=placement.host,
        pid=placement.pid,
        gpu=placement.gpu,
        device_name=placement.device_name,
        batch_size=None,
        overlap_pct=None,
        communication=(),
        typical_step=None,
        steps=(),
        bucket_times=(),
        memory=memory,
        unknown=dict.fromkeys(("overlap_pct", "typical_step"), _NO_TRACE),
    )


def _used_bytes(gpu: Gpu) -> int:
    return gpu.used_bytes or sum(process.bytes or 0 for process in gpu.processes or ())


def _describe(gpus: tuple[Gpu, ...]) -> str:
    if not gpus:
        return "The log does not say what was on the GPU."
    fullest = max(gpus, key=_used_bytes)
    capacity = f" of {format_bytes(fullest.total_bytes)}" if fullest.total_bytes else ""
    which = f", the fullest of {counted(len(gpus), 'GPU')}," if len(gpus) > 1 else ""
    return f"{name_gpu(fullest.index, fullest.host)}{which} had {format_bytes(_used_bytes(fullest))}{capacity} in use."
