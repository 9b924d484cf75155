"""The sentence that says what changed between two runs, and to what that is owed."""

from collections.abc import Sequence

from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, format_time
from ddp_buckets_plugin.review.metrics import throughput_in
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES
from ddp_buckets_plugin.schema.comparison import MetricChange, SettingChange
from ddp_buckets_plugin.schema.findings import Finding, at_least

_MOST_NAMED = 2
#: A difference by this factor that is still within the noise says more about the noise than about the runs.
_TOO_NOISY = 1.2
#: The settings that can move each cause, the strongest lever first.
_SENDING = (
    *("no_sync", "accumulation", "strategy", "comm_hook", "param_dtype", "reshard_after_forward"),
    *("broadcast_buffers", "model_split", "world_size", "backend"),
)
_LEVERS = {
    "transfer": (*_SENDING, "bucket_cap_mb", "batch_size"),
    "input": ("loader_workers", "batch_size", "input_shape"),
    "launch": ("compiled", "batch_size"),
}
_OTHER_LEVERS = ("device", "compiled", "input_shape", "batch_size", *_SENDING, "optimizer", "bucket_cap_mb")


def describe_changes(
    metrics: Sequence[MetricChange],
    settings: Sequence[SettingChange],
    new: Sequence[Finding],
    resolved: Sequence[Finding],
    different_models: bool,
) -> str:
    time, memory = throughput_in(metrics), memory_metrics(metrics)
    cause = _main_cause(metrics) if _moved(time) and not different_models else None
    effects = [_time_phrase(metrics) + (f", most of all in {CAUSE_NAMES[cause]}" if cause else "")]
    if memory:
        leads = any(map(_moved, memory)) and not _moved(time)
        effects.insert(0 if leads else 1, _memory_phrase(memory))
    sentence = (", and " if cause else " and ").join(effects)
    if different_models:
        sentence += ", with a different model"
    elif settings:
        levers = (*_LEVERS.get(cause, ()), *_OTHER_LEVERS) if cause else _OTHER_LEVERS
        ordered = sorted(settings, key=lambda one: levers.index(one.name) if one.name in levers else len(levers))
        credited = [one for one in ordered if one.name in levers or not cause]
        named = _some([_setting_phrase(one) for one in credited or ordered], "more setting", len(settings))
        sentence += f", after {named}" if credited else f"; {named}, which hardly explains that"
    buckets = next((metric for metric in metrics if metric.id == "buckets"), None)
    if buckets and buckets.change and not different_models:
        sentence += f"; {counted(int(buckets.base or 0), 'bucket')} became {buckets.run:,.0f}"
    if ids := alarms(new):
        sentence += f"; {_some(ids, 'more finding', len(ids))} appeared"
    if ids := alarms(resolved):
        sentence += f"; {_some(ids, 'more finding', len(ids))} went away"
    return f"{sentence}."


def _main_cause(metrics: Sequence[MetricChange]) -> Cause | None:
    """Return the cause that moved most for each unit of work. Waiting is only the echo of another cause."""
    rate, causes = throughput_in(metrics), [one for one in metrics if one.cause]
    if not (causes and rate.base and rate.run):
        return None
    base_work, run_work = (sum(getattr(one, side) for one in causes) * getattr(rate, side) for side in ("base", "run"))

    def moved(one: MetricChange) -> float:
        return float(((one.base or 0) / base_work - (one.run or 0) / run_work) * (rate.change or 0))

    most = max((one for one in causes if one.cause != "waiting"), key=moved, default=None)
    return most.cause if most and moved(most) > 0 else None


def is_too_noisy(metric: MetricChange) -> bool:
    low, high = sorted((metric.base or 0, metric.run or 0))
    return metric.verdict == "within_noise" and high > _TOO_NOISY * low


def _time_phrase(metrics: Sequence[MetricChange]) -> str:
    rate, step = throughput_in(metrics), metrics[0]
    if rate.base is None or rate.run is None:
        return "step times cannot be compared"
    if rate.verdict == "same":
        return f"a step still takes {format_time(step.run or 0)}"
    figures = f"{format_count(rate.base)} to {format_count(rate.run)} {rate.label.lower()}"
    if is_too_noisy(rate):
        return f"steps vary too much to compare their speed ({figures})"
    if rate.verdict == "within_noise":
        return f"throughput is within noise ({figures})"
    caveat = ", noise unknown" if rate.noise is None else ""
    direction = "higher" if rate.run > rate.base else "lower"
    return f"throughput is {abs(rate.change_pct or 0):,.0f}% {direction} ({figures}{caveat})"


def memory_metrics(metrics: Sequence[MetricChange]) -> list[MetricChange]:
    """Return the total and the peak where they compare, or failing both, the gradients."""
    known = {metric.id: metric for metric in metrics if metric.change is not None}
    totals = [metric for id, metric in known.items() if id in ("memory", "peak_allocated")]
    return totals or [metric for id, metric in known.items() if id == "gradient_memory"]


def _moved(metric: MetricChange) -> bool:
    return metric.verdict in ("better", "worse", "changed")


def alarms(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(f"`{finding.id}`" for finding in findings if at_least(finding, "warning")))


def _memory_phrase(metrics: Sequence[MetricChange]) -> str:
    def name(metric: MetricChange) -> str:
        return {"peak_allocated": "peak memory", "gradient_memory": "gradient memory"}.get(metric.id, "memory in use")

    def amount(change: float | None) -> str:
        return f"{format_bytes(abs(change or 0))} {'higher' if (change or 0) > 0 else 'lower'}"

    moved = list(filter(_moved, metrics))
    if not moved:
        return f"{name(metrics[-1])} is {'about ' if metrics[-1].change else ''}the same"
    first, last = amount(moved[0].change), amount(moved[-1].change)
    return f"{name(moved[0])} is {first}" + (f" (the peak {last})" if last != first else "")


def _setting_phrase(change: SettingChange) -> str:
    values = (value or "unset" for value in (change.base, change.run))
    before, after = (f"({value})" if ", " in value else value for value in values)
    return f"`{change.name}` went from {before} to {after}"


def _some(phrases: list[str], noun: str, count: int) -> str:
    named = phrases[:_MOST_NAMED]
    if count > len(named):
        return f"{', '.join(named)} (and {counted(count - len(named), noun)})"
    return " and ".join(named)
