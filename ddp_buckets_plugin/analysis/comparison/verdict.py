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
#: The first of these that is known speaks for memory.
_MEMORY_IDS = ("peak_allocated", "memory", "gradient_memory")
_MEMORY_NAMES = {"peak_allocated": "peak memory", "memory": "memory", "gradient_memory": "gradient memory"}
_MOST_NAMED = 2


def outcome_of(metrics: Sequence[MetricChange], findings: FindingChanges) -> Outcome:
    time, memory = _time(metrics), _memory(metrics)
    verdicts = {time.verdict, memory.verdict if memory else "same"}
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
    return "better" if "better" in verdicts else "same"


def verdict_sentence(
    outcome: Outcome,
    metrics: Sequence[MetricChange],
    settings: Sequence[SettingChange],
    findings: FindingChanges,
    different_models: bool,
) -> str:
    effects = [_time_phrase(_time(metrics))]
    if memory := _memory(metrics):
        effects.append(_memory_phrase(memory))
    sentence = " and ".join(effects)
    if different_models:
        sentence += ", with a different model"
    elif settings:
        sentence += f", after {_some([_setting_phrase(change) for change in settings], 'more setting')}"
    if ids := _alarms(findings.new):
        sentence += f"; {_some(ids, 'more finding')} appeared"
    if ids := _alarms(findings.resolved):
        sentence += f"; {_some(ids, 'more finding')} went away"
    return f"{_OPENINGS[outcome]}: {sentence}."


def _time(metrics: Sequence[MetricChange]) -> MetricChange:
    by_id = {metric.id: metric for metric in metrics}
    per_sample = by_id.get("sample_time")
    return per_sample if per_sample and per_sample.change is not None else by_id["step_time"]


def _memory(metrics: Sequence[MetricChange]) -> MetricChange | None:
    """Prefer a figure that moved: a context outside the allocator, say, leaves the allocator's peak as it was."""
    known = [metric for id in _MEMORY_IDS for metric in metrics if metric.id == id and metric.change is not None]
    moved = [metric for metric in known if metric.verdict not in ("same", "within_noise")]
    return next(iter(moved or known), None)


def _alarms(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(f"`{finding.id}`" for finding in findings if at_least(finding, "warning")))


def _time_phrase(metric: MetricChange) -> str:
    subject = "a sample" if metric.id == "sample_time" else "a step"
    if metric.base is None or metric.run is None:
        return "step times cannot be compared"
    if metric.verdict == "same":
        return f"{subject} still takes {format_time(metric.run)}"
    times = f"{format_time(metric.base)} to {format_time(metric.run)}"
    if metric.verdict == "within_noise":
        return f"the time of {subject} is within noise ({times})"
    direction = "more" if metric.run > metric.base else "less"
    doubt = ", noise unknown" if metric.noise is None else ""
    return f"{subject} takes {abs(metric.change_pct or 0):,.0f}% {direction} time ({times}{doubt})"


def _memory_phrase(metric: MetricChange) -> str:
    name = _MEMORY_NAMES[metric.id]
    if not metric.change or metric.verdict == "within_noise":
        return f"{name} is {'about ' if metric.change else ''}the same"
    return f"{name} is {format_bytes(abs(metric.change))} {'higher' if metric.change > 0 else 'lower'} per rank"


def _setting_phrase(change: SettingChange) -> str:
    return f"`{change.name}` went from {change.base or 'unset'} to {change.run or 'unset'}"


def _some(phrases: list[str], noun: str) -> str:
    if len(phrases) > _MOST_NAMED:
        rest = counted(len(phrases) - _MOST_NAMED, noun)
        return f"{', '.join(phrases[:_MOST_NAMED])} (and {rest})"
    return " and ".join(phrases)
