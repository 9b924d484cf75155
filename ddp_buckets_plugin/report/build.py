"""The report on one run."""

from collections.abc import Iterable

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.communication.summary import CommunicationResult, summarise_communication
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.memory.account import MemoryAccount, account_memory
from ddp_buckets_plugin.analysis.planning.balance import make_balance
from ddp_buckets_plugin.analysis.statistics import spread_of
from ddp_buckets_plugin.analysis.strategies.strategy import SET_SHAPES, Strategy
from ddp_buckets_plugin.findings.rule import Figures
from ddp_buckets_plugin.findings.table import find_all
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.report.settings import collect_settings
from ddp_buckets_plugin.report.verdict import write_verdict
from ddp_buckets_plugin.schema.report import RankReport, RunReport, RunSummary
from ddp_buckets_plugin.schema.statistics import Spread


def build_report(evidence: Evidence) -> RunReport:
    run = evidence.run
    report = RunReport(
        name=run.name,
        world_size=run.world_size,
        kind=None,
        problems=run.problems,
        window=run.window,
        windows=run.windows,
    )
    if evidence.strategy:
        report = _with_figures(report, evidence, evidence.strategy)
    elif run.side_evidence:
        memory = account_memory(evidence)
        report = replace(report, memory=memory.summary, gpus=memory.gpus)
    report = replace(report, findings=find_all(Figures(report, make_balance(evidence, report))))
    worst = report.findings[0] if report.findings else None
    summary = replace(
        report.summary,
        worst_severity=worst.severity if worst else None,
        worst_finding=worst.title if worst else None,
        problem_count=len(report.problems),
    )
    return replace(report, summary=summary, verdict=write_verdict(report, evidence.strategy))


def _with_figures(report: RunReport, evidence: Evidence, strategy: Strategy) -> RunReport:
    traces, reference = evidence.run.ranks, evidence.reference
    buckets = strategy.layout(reference.trace, reference.reduction, evidence.assumptions)
    if buckets.observed or reference.reduction.has_reducer:
        buckets = replace(buckets, rank=evidence.reference_rank)
    communication = summarise_communication(evidence)
    memory = account_memory(evidence)
    ranks = tuple(_rank_report(evidence, rank, communication, memory) for rank in traces)
    spread = _spread(ranks)
    return replace(
        report,
        kind=strategy.kind,
        backend=traces[evidence.reference_rank].header.backend,
        simulated=next((trace.header.simulated for trace in traces.values() if trace.header.simulated), None),
        problems=(*report.problems, *_evidence_problems(evidence), *evidence.matching.problems, *memory.problems),
        summary=RunSummary(
            rank_count=len(ranks),
            bucket_count=len(buckets.observed) or None,
            step_us=spread["step_us"].median if "step_us" in spread else None,
            exposed_us=communication.summary.exposed_us,
            peak_memory_bytes=int(spread["memory_bytes"].maximum) if "memory_bytes" in spread else None,
            memory_is_partial=any(rank.memory.scope == "tensors" for rank in ranks),
        ),
        steps=communication.steps,
        settings=collect_settings(evidence, buckets, ranks),
        buckets=buckets,
        communication=communication.summary,
        memory=memory.summary,
        rank_numbers=tuple(traces),
        spread=spread,
        ranks=ranks,
        gpus=memory.gpus,
    )


def _rank_report(
    evidence: Evidence, rank: int, communication: CommunicationResult, memory: MemoryAccount
) -> RankReport:
    trace, times, placement = evidence.run.ranks[rank], communication.ranks[rank], memory.placements[rank]
    return RankReport(
        rank=rank,
        file=trace.file,
        complete=trace.complete,
        host=placement.host,
        pid=placement.pid,
        gpu=placement.gpu,
        device_name=placement.device_name,
        batch_size=trace.batch_size,
        overlap_pct=times.overlap_pct,
        communication=times.operations,
        typical_step=times.typical_step,
        steps=times.steps,
        bucket_times=times.bucket_times,
        memory=memory.ranks[rank],
        unknown=times.unknown,
    )


def _spread(ranks: Iterable[RankReport]) -> dict[str, Spread]:
    ranks = list(ranks)
    steps = [rank.typical_step for rank in ranks if rank.typical_step]
    spreads = {
        "step_us": spread_of(step.duration_us for step in steps),
        "compute_us": spread_of(step.compute_us + step.overlapped_us for step in steps),
        "exposed_us": spread_of(step.exposed_us for step in steps),
        "wait_us": spread_of(step.wait_us for step in steps),
        "memory_bytes": spread_of(rank.memory.total_bytes for rank in ranks),
    }
    return {name: spread for name, spread in spreads.items() if spread}


def _evidence_problems(evidence: Evidence) -> list[Problem]:
    problems = []
    bare = [trace for trace in evidence.run.ranks.values() if trace.complete and not trace.has_shapes]
    if bare:
        recorded = all(trace.has_record for trace in bare)
        lacks = "the sizes of some collectives" if recorded else "parameters and some sizes"
        message = f"The profiler did not record tensor shapes, so {lacks} are unknown. {SET_SHAPES}"
        problems.append(ProblemKind.NO_SHAPES.at(bare[0].file if len(bare) == 1 else None, message))
    reduction = evidence.reference.reduction
    if reason := reduction.unknown or reduction.omissions:
        problems.append(ProblemKind.LAYOUT_UNKNOWN.at(None, reason))
    return problems
