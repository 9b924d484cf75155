"""The report on one run: its figures, its settings, its findings and its verdict."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.registry import find_all, rank_changes
from ddp_buckets_plugin.advice.findings.rule import Figures
from ddp_buckets_plugin.advice.frameworks import framework_in
from ddp_buckets_plugin.advice.plans.balance import make_balance
from ddp_buckets_plugin.advice.plans.plan import make_plan, planned_changes
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.step_table import open_ledger
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.statistics import LEAST_NOISE, Spread, median_of, spread_of
from ddp_buckets_plugin.model.units import MIB, format_time, name_ranks
from ddp_buckets_plugin.questions.communication.summary import CommunicationResult, summarise_communication
from ddp_buckets_plugin.questions.memory.account import MemoryAccount, account_memory
from ddp_buckets_plugin.questions.sync import judge_sync
from ddp_buckets_plugin.questions.time.delays import with_cause
from ddp_buckets_plugin.questions.transport import summarise_logs
from ddp_buckets_plugin.report.answers import answer_all
from ddp_buckets_plugin.report.queries import notable_ranks
from ddp_buckets_plugin.report.untraced import untraced_verdict, with_side_evidence
from ddp_buckets_plugin.report.verdict import write_verdict
from ddp_buckets_plugin.report.work import settings_in_work, with_throughput
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.schema.memory import RankMemory, cpu_peak_bytes
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RankReport, RunReport, RunSummary, Setting
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.schema.sync import Sync
from ddp_buckets_plugin.strategies.sharded.units import describe_sharding
from ddp_buckets_plugin.strategies.strategy import SET_SHAPES, Strategy, describe_bucket

#: Variables that differ from rank to rank or from launch to launch, and so are no setting of the job.
_PER_PROCESS = ("RANK", "WORLD_SIZE", "VISIBLE_DEVICES", "SLURM_", "TORCHELASTIC_")
_MOST_VALUES_LISTED = 4


def build_report(evidence: Evidence) -> RunReport:
    run = evidence.run
    report = RunReport(
        name=run.name,
        world_size=run.world_size,
        kind=None,
        sync=Sync(summary="No trace of this run could be read."),
        problems=run.problems,
        window=run.window,
        windows=run.windows,
        logs=summarise_logs(run),
    )
    if evidence.strategy:
        report = _with_figures(report, evidence, evidence.strategy)
    elif run.side_evidence:
        report = with_side_evidence(report, evidence)
    figures = _figures_of(evidence, report)
    findings = find_all(figures)
    report = replace(figures.report, findings=findings, changes=rank_changes(figures, findings))
    worst, step_us = report.findings[0] if report.findings else None, report.summary.mean_step_us
    summary = replace(
        report.summary,
        worst_severity=worst.severity if worst else None,
        worst_finding=worst.title if worst else None,
        worst_cost_pct=100 * (worst.cost_us_per_step or 0) / step_us if worst and step_us else None,
        problem_count=len(report.problems),
    )
    verdict = write_verdict(report, evidence.strategy) if evidence.strategy else untraced_verdict(report)
    answers = answer_all(report, figures.ledger)
    return replace(report, summary=summary, verdict=verdict, answers=answers, notable_ranks=notable_ranks(report))


def _figures_of(evidence: Evidence, report: RunReport) -> Figures:
    ledger = open_ledger(evidence.run, report)
    if ledger:
        late = tuple(with_cause(one, ledger, report.communication.on_gpu) for one in report.communication.last_arrivers)
        mean_step_us = float(np.median(ledger.by_step(lambda _: True).mean(axis=1)))
        report = replace(
            report,
            communication=replace(report.communication, last_arrivers=late),
            summary=replace(report.summary, mean_step_us=round(mean_step_us, 3)),
        )
    if evidence.strategy:
        shown = settings_in_work(report, evidence.run, evidence.reference_rank)
        settings = {name: Setting(str(value), "derived") for name, value in shown if value is not None}
        report = replace(with_throughput(report, evidence.run), settings=report.settings | settings)
    # No setting can gain more than what is exposed, and planning takes time.
    is_exposed = (report.communication.exposed_us or 0) > LEAST_NOISE * (report.summary.step_us or 0)
    plan = make_plan(evidence, report, WhatIf()) if report.units and (is_exposed or report.kind != "ddp") else None
    planned = planned_changes(evidence, report, plan) if plan and report.kind == "ddp" else ()
    return Figures(report, make_balance(evidence, report), plan, planned, ledger)


def _with_figures(report: RunReport, evidence: Evidence, strategy: Strategy) -> RunReport:
    traces, reference = evidence.run.ranks, evidence.reference
    buckets = strategy.layout(reference.trace, reference.reduction, evidence.assumptions)
    if buckets.observed or reference.reduction.has_reducer:
        buckets = replace(buckets, rank=evidence.reference_rank)
    communication = summarise_communication(evidence)
    memory = account_memory(evidence)
    sharding = describe_sharding(reference.trace, reference.reduction)
    if sharding and sharding.layout.observed:
        sharding = replace(sharding, layout=replace(sharding.layout, rank=evidence.reference_rank))
    units = buckets.observed or (sharding.layout.observed if sharding else ())
    ranks = tuple(_rank_report(evidence, rank, communication, memory) for rank in traces)
    spread, sync = _spread(ranks), judge_sync(evidence)
    records = [own.usage.record for own in traces.values() if own.usage.record]
    return replace(
        report,
        kind=strategy.kind,
        strategy=strategy.id,
        commit=reference.trace.record.commit if reference.trace.record else None,
        sync=sync,
        units=units or tuple(map(describe_bucket, reference.reduction.buckets)),
        sharding=sharding,
        backend=traces[evidence.reference_rank].header.backend,
        simulated=next((trace.header.simulated for trace in traces.values() if trace.header.simulated), None),
        problems=(*report.problems, *_evidence_problems(evidence), *evidence.matching.problems, *memory.problems),
        record_gaps=_record_gaps(evidence),
        summary=RunSummary(
            rank_count=len(ranks),
            sharded_by=sharding.name if sharding and strategy.id != "manual" else None,
            sync=sync.status if (evidence.run.world_size or len(ranks)) > 1 or sync.status != "synced" else None,
            bucket_count=len(buckets.observed) or None,
            step_us=spread["step_us"].median if "step_us" in spread else None,
            unprofiled_step_us=median_of(record.unprofiled_step_us for record in records),
            cpu_wait_pct=max((one.cpu_wait_pct for one in records if one.cpu_wait_pct is not None), default=None),
            exposed_us=communication.summary.exposed_us,
            exposed_scope=_exposed_scope(communication.summary.exposed_rank, spread.get("exposed_us")),
            peak_memory_bytes=max((_peak_bytes(rank.memory) for rank in ranks), default=0) or None,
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
        unmatched_kernels=trace.stray_kernels,
        unknown=times.unknown,
    )


def _peak_bytes(memory: RankMemory) -> int:
    return cpu_peak_bytes(memory) or memory.total_bytes or 0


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


def _exposed_scope(rank: int | None, spread: Spread | None) -> str | None:
    if rank is None or spread is None:
        return None
    least, most = format_time(spread.minimum), format_time(spread.maximum)
    return f"on rank {rank}" + ("" if least == most else f" ({least} to {most} across ranks)")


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


def _record_gaps(evidence: Evidence) -> tuple[str, ...]:
    """Each once, with the ranks that have it unless all do."""
    ranks: dict[str, list[int]] = {}
    for rank, own in evidence.run.ranks.items():
        for gap in own.usage.record.gaps if own.usage.record else ():
            ranks.setdefault(gap, []).append(rank)
    everyone = list(evidence.run.ranks)
    return tuple(gap if own == everyone else f"On {name_ranks(own)}: {gap}" for gap, own in ranks.items())


def collect_settings(evidence: Evidence, buckets: Buckets, ranks: Iterable[RankReport]) -> dict[str, Setting]:
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    ranks = list(ranks)
    option_source: Source = "recorded" if trace.record and trace.record.wrappers else "derived"
    compressed = any(bucket.wire_bytes not in (None, bucket.bytes) for bucket in buckets.observed)
    found: list[tuple[str, object, Source]] = [
        ("backend", trace.header.backend, "measured"),
        ("world_size", evidence.run.world_size, "measured"),
        ("device", _distinct(rank.device_name for rank in ranks), "measured"),
        ("batch_size", _distinct(rank.batch_size for rank in ranks), option_source),
        ("optimizer", _distinct(phase.label for phase in trace.phases if phase.kind == "optimizer"), "measured"),
        ("compiled", trace.compiled if trace.phases else None, "measured"),
        ("framework", framework_in(trace), option_source),
        ("bucket_cap_mb", _cap(buckets), "derived"),
        ("gradient_as_bucket_view", reduction.bucket_views, option_source),
        ("find_unused_parameters", reduction.find_unused_parameters, option_source),
        ("static_graph", reduction.static_graph, option_source),
        ("comm_hook", "compressing" if compressed else None, "derived"),
    ]
    if trace.record:
        found += [(name, value, "recorded") for name, value in _recorded(trace.record).items()]
    return {name: Setting(str(value), source) for name, value, source in found if value is not None}


def _distinct(values: Iterable[object]) -> str | None:
    names = list(dict.fromkeys(str(value) for value in values if value is not None))
    more = ", …" if len(names) > _MOST_VALUES_LISTED else ""
    return ", ".join(names[:_MOST_VALUES_LISTED]) + more or None


def _cap(buckets: Buckets) -> str | None:
    cap = buckets.cap
    if buckets.agreement not in ("exact", "consistent"):
        return None
    if cap.source == "inferred":
        return f"above {cap.low_mb:.4g}" if cap.high_mb is None else f"{cap.low_mb:.4g} to {cap.high_mb:.4g}"
    return "default" if cap.source == "default" else f"{cap.assumed_mb:g}"


def _recorded(record: Record) -> dict[str, str | None]:
    caps = (
        f"[{', '.join(f'{limit / MIB:g}' for limit in wrapper.limits_bytes)}]"
        if wrapper.has_cap_list
        else "default"
        if wrapper.bucket_cap_mb is None
        else f"{wrapper.bucket_cap_mb:g}"
        for wrapper in record.wrappers
    )
    return {
        "torch_version": record.torch_version,
        "optimizer": record.optimizer,
        "bucket_cap_mb": _distinct(caps),
        "comm_hook": _distinct(wrapper.comm_hook or "none" for wrapper in record.wrappers),
        **{name: value for name, value in record.environment.items() if not any(part in name for part in _PER_PROCESS)},
    }
