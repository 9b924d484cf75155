"""The report on one run, built once from its facts and the advice on them."""

import math
from collections.abc import Sequence

from msgspec import structs
from msgspec.structs import replace

from ddp_buckets_plugin.advice.answers import answer_all, choose_lead, write_verdict
from ddp_buckets_plugin.advice.bandwidth import describe_bandwidth
from ddp_buckets_plugin.advice.causes import describe_step_time
from ddp_buckets_plugin.advice.ending import describe_ending
from ddp_buckets_plugin.advice.findings.registry import find_all, rank_changes
from ddp_buckets_plugin.advice.history import describe_history
from ddp_buckets_plugin.advice.layout import describe_layout, describe_parallelism, describe_shards
from ddp_buckets_plugin.advice.memory.account import describe_memory, describe_rank_memory
from ddp_buckets_plugin.advice.sync import describe_sync
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.causes import COMMUNICATION
from ddp_buckets_plugin.model.limits import STALL_SHARE
from ddp_buckets_plugin.model.statistics import Spread, spread_of
from ddp_buckets_plugin.model.units import name_ranks
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.report.settings import collect_settings, describe_model
from ddp_buckets_plugin.report.thinning import notable_ranks
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.report import Model, RunReport, RunSummary
from ddp_buckets_plugin.whatif.analysis import Analysis


def build_report(analysis: Analysis) -> RunReport:
    facts, evidence = analysis.facts, analysis.evidence
    findings = find_all(analysis)
    changes = rank_changes(analysis, findings)
    lead = choose_lead(facts, findings, changes)
    record = evidence.reference.trace.record if facts.traced else None
    headers = [own.header for own in evidence.run.ranks.values()]
    bandwidth = tuple(map(describe_bandwidth, facts.communication.bandwidth))
    return RunReport(
        name=facts.name,
        world_size=facts.world_size,
        traced=facts.traced,
        backend=facts.backend,
        strategy=facts.strategy,
        parallelism=describe_parallelism(facts),
        problems=facts.problems,
        steps=facts.steps,
        ending=describe_ending(facts.ending),
        sync=describe_sync(facts),
        buckets=describe_layout(facts),
        sharding=facts.sharding and describe_shards(facts.sharding),
        communication=replace(facts.communication, bandwidth=bandwidth),
        memory=describe_memory(facts),
        logs=facts.logs,
        history=describe_history(facts, findings),
        ranks=tuple(replace(rank, memory=describe_rank_memory(rank.memory)) for rank in facts.ranks),
        gpus=facts.gpus,
        verdict=write_verdict(facts, lead),
        commit=record.commit if record else None,
        simulated=next((header.simulated for header in headers if header.simulated), None),
        record_gaps=_record_gaps(evidence),
        findings=findings,
        changes=changes,
        answers=answer_all(facts, findings, lead, changes),
        summary=_summary(facts, findings),
        window=evidence.run.window,
        windows=evidence.run.windows,
        settings=collect_settings(facts) if facts.traced else {},
        model=describe_model(facts) if facts.traced else Model(),
        slow_steps=_slow_steps(facts),
        rank_numbers=tuple(rank.rank for rank in facts.ranks),
        notable_ranks=notable_ranks(facts, findings),
        spread=_spread(facts.ranks),
    )


def _summary(facts: Facts, findings: Sequence[Finding]) -> RunSummary:
    worst, window = next(iter(findings), None), facts.evidence.run.window
    records = [own.usage.record for own in facts.evidence.run.ranks.values() if own.usage.record]
    totals = [rank.memory.total_bytes or 0 for rank in facts.ranks]
    if not facts.traced:
        totals += [gpu.held_bytes for gpu in facts.gpus]
    step_us = (worst and worst.change and worst.change.step_us) or facts.pace.mean_step_us
    if worst and worst.id == "slowing-down" and facts.history and facts.history.slowdown:
        step_us = facts.history.slowdown.to_us
    return RunSummary(
        **structs.asdict(facts.pace),
        step_words=describe_step_time(facts.pace, facts.communication.on_gpu),
        rank_count=len(facts.ranks),
        bucket_count=len(facts.buckets.observed) or None,
        exposed_us=facts.communication.exposed_us,
        peak_memory_bytes=max(totals, default=0) or None,
        memory_is_partial=any(rank.memory.scope == "tensors" for rank in facts.ranks),
        worst_severity=worst.severity if worst else None,
        worst_finding=worst.title if worst else None,
        worst_cost_pct=100 * (worst.cost_us_per_step or 0) / step_us if worst and step_us else None,
        problem_count=len(facts.problems),
        sync=facts.sync.status if facts.has_replicas else None,
        cpu_wait_pct=max((one.cpu_wait_pct for one in records if one.cpu_wait_pct is not None), default=None),
        untraced=facts.is_untraced,
        ending=facts.ending.status,
        finding_ids=tuple(finding.id for finding in findings),
        window=window.name if window else None,
    )


def _slow_steps(facts: Facts) -> tuple[int, ...]:
    limit_us = (1 + STALL_SHARE) * (facts.pace.step_us or math.inf)
    stalled = set(facts.delays.stall.steps if facts.delays and facts.delays.stall else ())
    steady = (step for step in facts.steps if step.steady)
    return tuple(step.number for step in steady if step.number in stalled or (step.duration_us or 0) > limit_us)


def _spread(ranks: Sequence[RankReport]) -> dict[str, Spread]:
    steps = [rank.typical_step for rank in ranks if rank.typical_step]
    spreads = {
        "step_us": spread_of(step.duration_us for step in steps),
        "compute_us": spread_of(step.time_of("compute") for step in steps),
        "exposed_us": spread_of(step.time_of(*COMMUNICATION) for step in steps),
        "wait_us": spread_of(step.wait_us for step in steps),
        "memory_bytes": spread_of(rank.memory.total_bytes for rank in ranks),
    }
    return {name: spread for name, spread in spreads.items() if spread}


def _record_gaps(evidence: Evidence) -> tuple[str, ...]:
    """Each once, with the ranks that have it unless all do."""
    ranks: dict[str, list[int]] = {}
    for rank, own in evidence.run.ranks.items():
        if own.usage.record:
            for gap in own.usage.record.gaps:
                ranks.setdefault(gap, []).append(rank)
    everyone = list(evidence.run.ranks)
    return tuple(gap if own == everyone else f"On {name_ranks(own)}: {gap}" for gap, own in ranks.items())
