"""A comparison in one word, and in one sentence."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.comparison.findings import FindingChanges, at_least
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.schema.comparison import MetricChange, Outcome, SettingChange
from ddp_buckets_plugin.schema.report import Finding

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


def verdict_sentence(
    outcome: Outcome,
    metrics: Sequence[MetricChange],
    settings: Sequence[SettingChange],
    findings: FindingChanges,
    different_models: bool,
) -> str:
    time, memory = _time(metrics), _memory(metrics)
    effects = [_time_phrase(time)]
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
    return f"{_OPENINGS[outcome]}: {sentence}."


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
