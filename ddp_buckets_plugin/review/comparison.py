"""What changed between two runs, in one word and one sentence, and how far the two can be compared."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.advice.evidence import damaged_files, missing_ranks
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE, OUTWEIGHING_FACTOR, SMALL_SHARE
from ddp_buckets_plugin.model.units import GIB, format_rate
from ddp_buckets_plugin.review.findings import FindingChanges, compare_findings
from ddp_buckets_plugin.review.headline import alarms, describe_changes, is_too_noisy, memory_metrics
from ddp_buckets_plugin.review.interference import caveat_on_time
from ddp_buckets_plugin.review.layouts import Alignment, align_layouts
from ddp_buckets_plugin.review.metrics import compare_metrics, notable_first, throughput_in, unjudged
from ddp_buckets_plugin.review.models import are_different_models, trained_elements, trains_as_much
from ddp_buckets_plugin.review.settings import WORK, changed_settings, is_same_work, known_only_for, value_of
from ddp_buckets_plugin.review.throughput import compare_throughput, steady_steps
from ddp_buckets_plugin.schema.comparison import Comparison, MetricChange, Outcome, SettingChange
from ddp_buckets_plugin.schema.findings import at_least
from ddp_buckets_plugin.schema.report import RunReport

_OPENINGS: dict[Outcome, str] = {
    "better": "Better",
    "worse": "Worse",
    "mixed": "Mixed",
    "same": "No measurable change",
    "unclear": "No clear winner",
}
_SETTING_CAVEATS = {
    "device": "The devices differ, so a change in time may come from the hardware alone.",
    "backend": "The backends differ, and gloo's communication is timed on the host, NCCL's on the GPU.",
}


def compare_runs(base: RunReport, run: RunReport) -> Comparison:
    layouts = align_layouts(base.buckets.observed, run.buckets.observed)
    settings, findings = changed_settings(base, run), compare_findings(base, run)
    same_model = not are_different_models(base, run)
    same_work, sides = same_model and is_same_work(settings), on_shared_ranks(base, run)
    throughput = compare_throughput(*sides, same_model)
    metrics = compare_metrics(*sides, throughput, same_work=same_work, same_model=same_model)
    caveat = caveat_on_time(base, run, throughput, same_work) if same_model else None
    if caveat:
        metrics = tuple(unjudged(metric) if metric.unit in ("us", "per_s") else metric for metric in metrics)
    metrics = notable_first(metrics, same_model, throughput.is_unprofiled)
    outcome: Outcome = "unclear"
    if same_model:
        outcome = outcome_of(metrics, findings, is_tight=any(rank.memory.tight for rank in (*base.ranks, *run.ranks)))
        verdict = describe_changes(metrics, settings, findings, max(len(base.ranks), len(run.ranks)))
    else:
        verdict = _different_models(base, run)
    if caveat:
        outcome, verdict = "unclear" if outcome == "same" else outcome, f"{verdict}; but {caveat}"
    if same_model and (drift := _drift(base, run)):
        # A job that sends less because it is wrong is not better, and one that is mended is not worse.
        outcome, verdict = drift[0], f"{drift[1]}; apart from that, {verdict}"
    differences = (
        *_differences(base, run, layouts, settings),
        *findings.caveats,
        *_unexplained(base, run, metrics, settings),
    )
    return Comparison(
        base=base.name,
        run=run.name,
        outcome=outcome,
        verdict=f"{_OPENINGS[outcome]}: {verdict}.",
        same_model=same_model,
        base_sync=base.sync.status,
        run_sync=run.sync.status,
        context=_context(base, run),
        run_window=run.window,
        base_window=base.window,
        base_windows=base.windows,
        caveats=(*_own_caveats("base", base), *_own_caveats("run", run), *(differences if same_model else ())),
        settings=settings,
        metrics=metrics,
        layout_summary=layouts.summary,
        base_buckets=base.buckets.observed,
        run_buckets=run.buckets.observed,
        flows=layouts.flows,
        moved=layouts.moved,
        new_findings=findings.new,
        resolved_findings=findings.resolved,
    )


def _different_models(base: RunReport, run: RunReport) -> str:
    sizes = f", with {trained_elements(base):,} and {trained_elements(run):,} trained parameters"
    are_known = trained_elements(base) and trained_elements(run) and not trains_as_much(base, run)
    return f"these are different models{sizes if are_known else ''}, so their speed and memory are not judged"


def _drift(base: RunReport, run: RunReport) -> tuple[Outcome, str] | None:
    if (base.sync.status, run.sync.status) == ("synced", "diverging"):
        return "worse", "the replicas were in sync, and now drift apart"
    if (base.sync.status, run.sync.status) == ("diverging", "synced") and not run.sync.cause:
        return "better", "the replicas drifted apart, and are now in sync"
    return None


def outcome_of(metrics: Sequence[MetricChange], findings: FindingChanges, is_tight: bool) -> Outcome:
    """Every rule here treats better and worse alike, so that swapping the runs mirrors the outcome."""
    time, memory = throughput_in(metrics), memory_metrics(metrics)
    moves = {"worse": alarms(findings.new), "better": alarms(findings.resolved)}
    if time.verdict in moves:
        memory = [metric for metric in memory if is_tight or _is_trade_off(metric, time)]
        # What a finding costs in time is in the throughput already.
        moves = {way: [one for one in own if not (one.cost_us_per_step or one.change)] for way, own in moves.items()}
    is_critical = any(at_least(one, "critical") for own in moves.values() for one in own)
    if time.verdict in ("changed", "unknown") and not is_critical:
        return "unclear"
    verdicts = {metric.verdict for metric in (time, *memory)}
    ways = {way for way, own in moves.items() if own or way in verdicts}
    # A slight change in speed against a clear one in memory is no trade-off: memory decides.
    if len(ways) > 1 and not any(moves.values()) and _factor(time) < SMALL_SHARE < _factor(*memory):
        ways = ways & {metric.verdict for metric in memory}
    if ways:
        return "mixed" if len(ways) > 1 else "worse" if "worse" in ways else "better"
    return "unclear" if "changed" in verdicts or is_too_noisy(time) else "same"


def _is_trade_off(memory: MetricChange, time: MetricChange) -> bool:
    """With room to spare, nobody weighs a few percent of memory, or some MiB against a far larger change in speed."""
    is_dwarfed = abs(memory.change or 0) < GIB and OUTWEIGHING_FACTOR * _factor(memory) < _factor(time)
    return _factor(memory) >= NOTABLE_SHARE and not is_dwarfed


def _factor(*metrics: MetricChange) -> float:
    """Return the largest relative change, in a form that is the same whichever run is the base."""
    return max((abs(math.log(one.run / one.base)) for one in metrics if one.base and one.run), default=0.0)


def on_shared_ranks(base: RunReport, run: RunReport) -> tuple[RunReport, RunReport]:
    """A rank that only one side has a trace of would pass for a change."""
    shared = {rank.rank for rank in base.ranks} & {rank.rank for rank in run.ranks}
    if base.world_size != run.world_size or not shared:
        return base, run
    before, after = (replace(one, ranks=tuple(r for r in one.ranks if r.rank in shared)) for one in (base, run))
    return before, after


def _context(base: RunReport, run: RunReport) -> tuple[SettingChange, ...]:
    def facts(report: RunReport) -> dict[str, str | None]:
        hosts = sorted({rank.host for rank in report.ranks if rank.host})
        fit = next((series.fit for series in report.communication.bandwidth if series.fit), None)
        steady = [step.number for step in report.steps if step.steady]
        return {
            "Host": f"{hosts[0]} and {len(hosts) - 1:,} more" if hosts[1:] else next(iter(hosts), None),
            "Link": f"{report.backend or 'bus'} at {format_rate(fit.busbw_bytes_per_s)}" if fit else None,
            "Torch": value_of(report, "torch_version"),
            "Steps": f"{len(steady):,} steady, {steady[0]} to {steady[-1]}" if steady else None,
            "Commit": report.commit and report.commit[:12],
        }

    before, after = facts(base), facts(run)
    rows = (SettingChange(name=name, base=before[name], run=after[name]) for name in before)
    return tuple(row for row in rows if row.base or row.run or row.name != "Commit")


def _differences(
    base: RunReport, run: RunReport, layouts: Alignment, settings: Sequence[SettingChange]
) -> Iterator[str]:
    for side, report, other in (("base", base, run), ("run", run, base)):
        if names := known_only_for(report, other):
            yield f"Known only for the {side}, so not compared: {', '.join(f'`{name}`' for name in names)}."
    if layouts.caveat and base.uses_ddp and run.uses_ddp:
        yield layouts.caveat
    if work := [f"`{change.name}`" for change in settings if change.name in WORK]:
        yield f"A step is not the same work ({', '.join(work)}), so throughput is the fairer figure."
    yield from (_SETTING_CAVEATS[change.name] for change in settings if change.name in _SETTING_CAVEATS)
    is_named = any(one.name == "strategy" for one in settings)
    if base.traced and run.traced and base.uses_ddp != run.uses_ddp and not is_named:
        yield f"Only the {'base' if base.uses_ddp else 'run'} shows DistributedDataParallel."
    if not layouts.caveat and layouts.flows and _has_stacks(base) != _has_stacks(run):
        yield f"Only the {'base' if _has_stacks(base) else 'run'} has `with_stack=True`, which slows profiled steps."


def _unexplained(
    base: RunReport, run: RunReport, metrics: Sequence[MetricChange], settings: Sequence[SettingChange]
) -> Iterator[str]:
    is_blind = None in (base.summary.cpu_wait_pct, run.summary.cpu_wait_pct) and not (base.simulated or run.simulated)
    if is_blind and not settings and throughput_in(metrics).verdict in ("better", "worse"):
        yield "No setting is seen to differ, and a busier machine would look the same. `ddp-buckets run` records that."


def _own_caveats(side: str, report: RunReport) -> Iterator[str]:
    if report.simulated:
        yield f"The {side} is simulated: {report.simulated.rstrip('.')}."
    for reason in (damaged_files(report), missing_ranks(report)):
        if reason:
            yield f"The {side} is incomplete. {reason}"
    if report.buckets.cap.source == "given":
        yield f"The {side}'s cap was given, not measured: {report.buckets.cap.assumed_mb:g} MiB."
    if report.steps and not steady_steps(report):
        yield f"The {side} has no timed steady step, so time is not compared. Profile later steps."


def _has_stacks(report: RunReport) -> bool:
    return any(parameter.module for bucket in report.buckets.observed for parameter in bucket.parameters)
