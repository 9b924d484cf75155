"""What changed between two runs, in one word and one sentence, and how far the two can be compared.

A setting that is known for only one run has not been seen to change.
"""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.advice.evidence import damaged_files, missing_ranks
from ddp_buckets_plugin.model.units import format_rate
from ddp_buckets_plugin.review.findings import FindingChanges, compare_findings
from ddp_buckets_plugin.review.headline import alarms, describe_changes, is_too_noisy, memory_metrics
from ddp_buckets_plugin.review.interference import caveat_on_time
from ddp_buckets_plugin.review.layouts import Alignment, align_layouts
from ddp_buckets_plugin.review.metrics import compare_metrics, throughput_in, unjudged
from ddp_buckets_plugin.review.throughput import steady_steps
from ddp_buckets_plugin.schema.buckets import Cap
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
_DIFFERENT_WORK = "so a step is not the same work, and throughput is the fairer figure."
_SETTING_CAVEATS = {
    "world_size": f"The world sizes differ, {_DIFFERENT_WORK}",
    "model_split": f"The model is split differently, {_DIFFERENT_WORK}",
    "batch_size": f"The batch sizes differ, {_DIFFERENT_WORK}",
    "accumulation": f"The numbers of accumulation passes differ, {_DIFFERENT_WORK}",
    "input_shape": f"The samples differ in shape, {_DIFFERENT_WORK}",
    "device": "The devices differ, so a change in time may come from the hardware alone.",
    "backend": "The backends differ, and gloo's communication is timed on the host, NCCL's on the GPU.",
}


def compare_runs(base: RunReport, run: RunReport) -> Comparison:
    layouts = align_layouts(base.buckets.observed, run.buckets.observed)
    settings = changed_settings(base, run)
    findings = compare_findings(base, run)
    same_model = not layouts.different_models
    same_work = same_model and is_same_work(settings)
    metrics = compare_metrics(*on_shared_ranks(base, run), same_work=same_work, same_model=same_model)
    caveat = caveat_on_time(base, run, same_work) if same_model else None
    if caveat:
        metrics = tuple(unjudged(metric) if metric.unit in ("us", "per_s") else metric for metric in metrics)
    outcome, drift = outcome_of(metrics, findings, layouts.different_models), _drift(base, run)
    verdict = describe_changes(metrics, settings, findings.new, findings.resolved, layouts.different_models)
    if caveat:
        outcome, verdict = "unclear" if outcome == "same" else outcome, f"{verdict} But {caveat}."
    if drift:
        # A job that sends less because it is wrong is not better, and one that is mended is not worse.
        outcome, sentence = drift
        verdict = f"{sentence} Apart from that, {verdict}"
    return Comparison(
        base=base.name,
        run=run.name,
        outcome=outcome,
        verdict=f"{_OPENINGS[outcome]}: {verdict}",
        base_sync=base.sync.status,
        run_sync=run.sync.status,
        context=_context(base, run),
        base_window=base.window,
        base_windows=base.windows,
        caveats=(
            *caveats_of(base, run, layouts, settings),
            *findings.caveats,
            *_unexplained(base, run, metrics, settings),
        ),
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


def _drift(base: RunReport, run: RunReport) -> tuple[Outcome, str] | None:
    if (base.sync.status, run.sync.status) == ("synced", "diverging"):
        return "worse", "the replicas were in sync, and now drift apart."
    if (base.sync.status, run.sync.status) == ("diverging", "synced"):
        return "better", "the replicas drifted apart, and are now in sync."
    return None


def outcome_of(metrics: Sequence[MetricChange], findings: FindingChanges, different_models: bool) -> Outcome:
    """Every rule here treats better and worse alike, so that swapping the runs mirrors the outcome."""
    time = throughput_in(metrics)
    verdicts = {metric.verdict for metric in (time, *memory_metrics(metrics))}
    moves = {"worse": findings.new, "better": findings.resolved}
    critical = {way for way, own in moves.items() if any(at_least(one, "critical") for one in own)}
    if different_models or (time.verdict in ("changed", "unknown") and not critical):
        return "unclear"
    ways = (verdicts & moves.keys()) | {way for way, own in moves.items() if alarms(own)}
    if ways:
        return "mixed" if len(ways) > 1 else "worse" if "worse" in ways else "better"
    return "unclear" if "changed" in verdicts or is_too_noisy(time) else "same"


def on_shared_ranks(base: RunReport, run: RunReport) -> tuple[RunReport, RunReport]:
    """A rank that only one side has a trace of would pass for a change."""
    shared = {rank.rank for rank in base.ranks} & {rank.rank for rank in run.ranks}
    if base.world_size != run.world_size or not shared:
        return base, run
    before, after = (replace(one, ranks=tuple(r for r in one.ranks if r.rank in shared)) for one in (base, run))
    return before, after


def is_same_work(settings: Sequence[SettingChange]) -> bool:
    return not {"world_size", "model_split", "batch_size", "accumulation", "input_shape"} & {
        each.name for each in settings
    }


def _context(base: RunReport, run: RunReport) -> tuple[SettingChange, ...]:
    def facts(report: RunReport) -> dict[str, str | None]:
        hosts = sorted({rank.host for rank in report.ranks if rank.host})
        fit = next((series.fit for series in report.communication.bandwidth if series.fit), None)
        steady = [step.number for step in report.steps if step.steady]
        return {
            "Host": f"{hosts[0]} and {len(hosts) - 1:,} more" if hosts[1:] else next(iter(hosts), None),
            "Link": f"{report.backend or 'bus'} at {format_rate(fit.busbw_bytes_per_s)}" if fit else None,
            "Torch": _value(report, "torch_version"),
            "Steps": f"{len(steady):,} steady, {steady[0]} to {steady[-1]}" if steady else None,
            "Commit": report.commit and report.commit[:12],
        }

    before, after = facts(base), facts(run)
    rows = (SettingChange(name=name, base=before[name], run=after[name]) for name in before)
    return tuple(row for row in rows if row.base or row.run or row.name != "Commit")


def caveats_of(base: RunReport, run: RunReport, layouts: Alignment, settings: Sequence[SettingChange]) -> Iterator[str]:
    for side, report, other in (("base", base, run), ("run", run, base)):
        yield from _own_caveats(side, report)
        if names := known_only_for(report, other):
            yield f"Known only for the {side}, so not compared: {', '.join(f'`{name}`' for name in names)}."
    if layouts.caveat:
        yield layouts.caveat
    if not layouts.different_models:
        yield from (_SETTING_CAVEATS[change.name] for change in settings if change.name in _SETTING_CAVEATS)
    if base.traced and run.traced and base.uses_ddp != run.uses_ddp:
        yield f"Only the {'base' if base.uses_ddp else 'run'} uses DistributedDataParallel."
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


def changed_settings(base: RunReport, run: RunReport) -> tuple[SettingChange, ...]:
    changes = (
        SettingChange(name=name, base=_value(base, name), run=_value(run, name))
        for name in base.settings | run.settings
        if _is_known(base, name) and _is_known(run, name)
    )
    return tuple(
        change for change in changes if change.base != change.run and not _may_be_equal(change.name, base, run)
    )


def known_only_for(report: RunReport, other: RunReport) -> list[str]:
    return [name for name in report.settings if not _is_known(other, name)]


def _value(report: RunReport, name: str) -> str | None:
    if setting := report.settings.get(name):
        return setting.value
    return "not compressing" if name == "comm_hook" and _compresses(report) is False else None


def _is_known(report: RunReport, name: str) -> bool:
    """The recorder lists the environment variables that were set, so in a recorded run the others are known unset."""
    if _value(report, name) is not None:
        return True
    return name.isupper() and any(setting.source == "recorded" for setting in report.settings.values())


def _may_be_equal(name: str, base: RunReport, run: RunReport) -> bool:
    """Whether two different texts can describe one setting."""
    if name in ("batch_size", "device") and missing_ranks(base) != missing_ranks(run):
        field = "device_name" if name == "device" else name
        own, other = ({getattr(rank, field) for rank in report.ranks} for report in (base, run))
        return own <= other or other <= own
    if name == "comm_hook":
        # Only a record names the hook. A plain trace shows no more than whether it compresses.
        named = all(name in each.settings and each.settings[name].source == "recorded" for each in (base, run))
        return not named and {_compresses(base), _compresses(run)} != {True, False}
    return name == "bucket_cap_mb" and _cap_may_be_equal(base, run)


def _compresses(report: RunReport) -> bool | None:
    sent = [bucket for bucket in report.buckets.observed if bucket.parameters and bucket.wire_bytes]
    return any(bucket.wire_bytes != bucket.bytes for bucket in sent) if sent and report.uses_ddp else None


def _cap_may_be_equal(base: RunReport, run: RunReport) -> bool:
    """A cap that was read off the layout is a range, and differs only where the two ranges cannot meet."""
    first, second = base.buckets.cap, run.buckets.cap
    if {first.source, second.source} <= {"recorded", "given"}:
        return False
    sizes = [[bucket.bytes for bucket in report.buckets.observed] for report in (base, run)]
    if sizes[0] == sizes[1]:
        return True
    return first.first_limit_bytes == second.first_limit_bytes and _reaches(first, second) and _reaches(second, first)


def _reaches(cap: Cap, other: Cap) -> bool:
    high_mb, low_mb = math.inf if cap.high_mb is None else cap.high_mb, other.low_mb or 0.0
    return high_mb > low_mb if other.source == "inferred" else high_mb >= low_mb
