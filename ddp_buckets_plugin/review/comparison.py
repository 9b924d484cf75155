"""What changed between two runs, in one word and one sentence, and how far the two can be compared.

A setting that is known for only one run has not been seen to change, and a finding that can no longer be seen has not
gone.
"""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct

from ddp_buckets_plugin.findings.rule import damaged_files, missing_ranks
from ddp_buckets_plugin.findings.table import blind_spot
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.review.layouts import Alignment, align_layouts
from ddp_buckets_plugin.review.metrics import CAUSE_PREFIX, compare_metrics, steady_steps_us
from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.comparison import Comparison, MetricChange, Outcome, SettingChange
from ddp_buckets_plugin.schema.report import Finding, RunReport, at_least

_OPENINGS: dict[Outcome, str] = {
    "better": "Better",
    "worse": "Worse",
    "mixed": "Mixed",
    "same": "No measurable change",
    "unclear": "No clear winner",
}
_MOST_NAMED = 2
#: A difference this large that is still within the noise says more about the noise than about the runs.
_TOO_NOISY_PCT = 20
_DIFFERENT_WORK = "so a step is not the same work, and the time per sample is the fairer figure."
_SETTING_CAVEATS = {
    "world_size": f"The world sizes differ, {_DIFFERENT_WORK}",
    "batch_size": f"The batch sizes differ, {_DIFFERENT_WORK}",
    "device": "The devices differ, so a change in time may come from the hardware alone.",
    "backend": "The backends differ, and gloo's communication is timed on the host, NCCL's on the GPU.",
}


class FindingChanges(Struct, frozen=True, kw_only=True):
    #: With those that became more severe.
    new: tuple[Finding, ...]
    resolved: tuple[Finding, ...]
    caveats: tuple[str, ...]


def compare_runs(base: RunReport, run: RunReport) -> Comparison:
    layouts = align_layouts(base.buckets.observed, run.buckets.observed)
    settings = changed_settings(base, run)
    findings = compare_findings(base, run)
    same_work = not layouts.different_models and not {"world_size", "batch_size"} & {each.name for each in settings}
    metrics = compare_metrics(base, run, same_work=same_work, same_model=not layouts.different_models)
    outcome, drift = outcome_of(metrics, findings), _drift(base, run)
    verdict = _changes_sentence(metrics, settings, findings, layouts.different_models)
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
        caveats=(*caveats_of(base, run, layouts, settings), *findings.caveats),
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


def outcome_of(metrics: Sequence[MetricChange], findings: FindingChanges) -> Outcome:
    verdicts = {metric.verdict for metric in (_time(metrics), *_memory(metrics))}
    if _alarms(findings.new):
        verdicts.add("worse")
    if _alarms(findings.resolved):
        verdicts.add("better")
    if {"better", "worse"} <= verdicts:
        return "mixed"
    if "worse" in verdicts:
        return "worse"
    if verdicts & {"changed", "unknown"}:
        return "unclear"
    if "better" in verdicts:
        return "better"
    return "unclear" if _too_noisy(_time(metrics)) else "same"


def _changes_sentence(
    metrics: Sequence[MetricChange],
    settings: Sequence[SettingChange],
    findings: FindingChanges,
    different_models: bool,
) -> str:
    time, memory = _time(metrics), _memory(metrics)
    effects = [_time_phrase(time) + _cause_phrase(time, metrics)]
    if memory:
        leads = any(map(_moved, memory)) and not _moved(time)
        effects.insert(0 if leads else 1, _memory_phrase(memory))
    sentence = " and ".join(effects)
    if different_models:
        sentence += ", with a different model"
    elif settings:
        sentence += f", after {_some([_setting_phrase(change) for change in settings], 'more setting')}"
    buckets = next((metric for metric in metrics if metric.id == "buckets"), None)
    if buckets and buckets.change and not different_models:
        sentence += f"; {counted(int(buckets.base or 0), 'bucket')} became {buckets.run:,.0f}"
    if ids := _alarms(findings.new):
        sentence += f"; {_some(ids, 'more finding')} appeared"
    if ids := _alarms(findings.resolved):
        sentence += f"; {_some(ids, 'more finding')} went away"
    return f"{sentence}."


def _time(metrics: Sequence[MetricChange]) -> MetricChange:
    by_id = {metric.id: metric for metric in metrics}
    per_sample = by_id.get("sample_time")
    return per_sample if per_sample and per_sample.change is not None else by_id["step_time"]


def _memory(metrics: Sequence[MetricChange]) -> list[MetricChange]:
    """Return the total and the peak where they compare, or failing both, the gradients."""
    known = {metric.id: metric for metric in metrics if metric.change is not None}
    totals = [metric for id, metric in known.items() if id in ("memory", "peak_allocated")]
    return totals or [metric for id, metric in known.items() if id == "gradient_memory"]


def _moved(metric: MetricChange) -> bool:
    return metric.verdict in ("better", "worse", "changed")


def _too_noisy(metric: MetricChange) -> bool:
    return metric.verdict == "within_noise" and abs(metric.change_pct or 0) > _TOO_NOISY_PCT


def _alarms(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(f"`{finding.id}`" for finding in findings if at_least(finding, "warning")))


def _time_phrase(metric: MetricChange) -> str:
    subject = "a sample" if metric.id == "sample_time" else "a step"
    if metric.base is None or metric.run is None:
        return "step times cannot be compared"
    if metric.verdict == "same":
        return f"{subject} still takes {format_time(metric.run)}"
    times = f"{format_time(metric.base)} to {format_time(metric.run)}"
    if _too_noisy(metric):
        return f"steps vary too much to compare their time ({times})"
    if metric.verdict == "within_noise":
        return f"{metric.label.lower()} is within noise ({times})"
    direction = "more" if metric.run > metric.base else "less"
    doubt = ", noise unknown" if metric.noise is None else ""
    return f"{subject} takes {abs(metric.change_pct or 0):,.0f}% {direction} time ({times}{doubt})"


def _cause_phrase(time: MetricChange, metrics: Sequence[MetricChange]) -> str:
    """Credit the cause that moved most in the direction of the step. Waiting is only the echo of another cause."""
    if not _moved(time) or time.id != "step_time":
        return ""
    causes = (one for one in metrics if one.id.startswith(CAUSE_PREFIX) and one.id != f"{CAUSE_PREFIX}waiting")
    along = [one for one in causes if (one.change or 0) * (time.change or 0) > 0]
    most = max(along, key=lambda one: abs(one.change or 0), default=None)
    return f", most of all in {most.label.partition(': ')[2]}" if most else ""


def _memory_phrase(metrics: Sequence[MetricChange]) -> str:
    def name(metric: MetricChange) -> str:
        other_names = {"peak_allocated": "peak memory", "gradient_memory": "gradient memory"}
        return other_names.get(metric.id) or metric.label.lower().replace("gpu", "GPU")

    def amount(change: float | None) -> str:
        return f"{format_bytes(abs(change or 0))} {'higher' if (change or 0) > 0 else 'lower'}"

    moved = list(filter(_moved, metrics))
    if not moved:
        return f"{name(metrics[-1])} is {'about ' if metrics[-1].change else ''}the same"
    first, last = amount(moved[0].change), amount(moved[-1].change)
    return f"{name(moved[0])} is {first}" + (f" (the peak {last})" if last != first else "")


def _setting_phrase(change: SettingChange) -> str:
    values = ((value or "unset").replace(" to ", "–") for value in (change.base, change.run))
    before, after = (f"({value})" if ", " in value else value for value in values)
    return f"`{change.name}` went from {before} to {after}"


def _some(phrases: list[str], noun: str) -> str:
    if len(phrases) > _MOST_NAMED:
        rest = counted(len(phrases) - _MOST_NAMED, noun)
        return f"{', '.join(phrases[:_MOST_NAMED])} (and {rest})"
    return " and ".join(phrases)


def caveats_of(base: RunReport, run: RunReport, layouts: Alignment, settings: Sequence[SettingChange]) -> Iterator[str]:
    for side, report, other in (("base", base, run), ("run", run, base)):
        yield from _own_caveats(side, report)
        if names := known_only_for(report, other):
            yield f"Known only for the {side}, so not compared: {', '.join(f'`{name}`' for name in names)}."
    if layouts.caveat:
        yield layouts.caveat
    if not layouts.different_models:
        yield from (_SETTING_CAVEATS[change.name] for change in settings if change.name in _SETTING_CAVEATS)
    if base.kind and run.kind and (base.kind == "ddp") != (run.kind == "ddp"):
        yield f"Only the {'base' if base.kind == 'ddp' else 'run'} uses DistributedDataParallel."
    if not layouts.caveat and layouts.flows and _has_stacks(base) != _has_stacks(run):
        yield f"Only the {'base' if _has_stacks(base) else 'run'} has `with_stack=True`, which slows profiled steps."


def _own_caveats(side: str, report: RunReport) -> Iterator[str]:
    if report.simulated:
        yield f"The {side} is simulated: {report.simulated.rstrip('.')}."
    for reason in (damaged_files(report), missing_ranks(report)):
        if reason:
            yield f"The {side} is incomplete. {reason}"
    if report.steps and not steady_steps_us(report):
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
    if name == "comm_hook":
        # Only a record names the hook. A plain trace shows no more than whether it compresses.
        named = all(name in each.settings and each.settings[name].source == "recorded" for each in (base, run))
        return not named and {_compresses(base), _compresses(run)} != {True, False}
    return name == "bucket_cap_mb" and _cap_may_be_equal(base, run)


def _compresses(report: RunReport) -> bool | None:
    sent = [bucket for bucket in report.buckets.observed if bucket.parameters and bucket.wire_bytes]
    return any(bucket.wire_bytes != bucket.bytes for bucket in sent) if sent else None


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


def compare_findings(base: RunReport, run: RunReport) -> FindingChanges:
    new = [
        finding
        for finding in run.findings
        if not any(old.id == finding.id and at_least(old, finding.severity) for old in base.findings)
    ]
    still_there = {finding.id for finding in run.findings}
    absent = [finding for finding in base.findings if finding.id not in still_there]
    unseen_now = {finding.id: why for finding in absent if (why := blind_spot(run, finding.id))}
    unseen_before = {finding.id: why for finding in new if (why := blind_spot(base, finding.id))}
    return FindingChanges(
        new=tuple(new),
        resolved=tuple(finding for finding in absent if finding.id not in unseen_now),
        caveats=(
            *(f"The run cannot show whether the base's `{id}` is gone. {why}" for id, why in unseen_now.items()),
            *(f"The base cannot show whether it had `{id}` too. {why}" for id, why in unseen_before.items()),
        ),
    )
