"""The sentence that says what changed between two runs, and to what that is owed."""

from collections.abc import Sequence

from ddp_buckets_plugin.advice.causes import CAUSE_WORDS
from ddp_buckets_plugin.model.causes import COMMUNICATION, Cause
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, format_time
from ddp_buckets_plugin.review.findings import FindingChanges
from ddp_buckets_plugin.review.metrics import has_moved, throughput_in
from ddp_buckets_plugin.review.settings import CHOSEN
from ddp_buckets_plugin.schema.comparison import MetricChange, SettingChange
from ddp_buckets_plugin.schema.findings import Finding, at_least

_MOST_NAMED = 2
#: The settings that can move each cause, the strongest lever first.
_SENDING = (
    *("no_sync", "accumulation", "strategy", "trained_parameters", "comm_hook", "param_dtype", "reshard_after_forward"),
    *("sync_batch_norm", "broadcast_buffers", "model_split", "world_size", "backend"),
)
_LEVERS = {
    "transfer": (*_SENDING, "bucket_cap_mb", "batch_size"),
    "waiting": ("length", "sync_batch_norm", "loader_workers"),
    "input": ("loader_workers", "batch_size", "input_shape"),
    "launch": ("compiled", "batch_size"),
}
_OTHER_LEVERS = ("device", *CHOSEN, "input_shape", *_SENDING, "optimizer", "bucket_cap_mb")
_SWITCH_NAMES = {"checkpointing": "checkpointing", "compiled": "`torch.compile`", "sync_batch_norm": "SyncBatchNorm"}
_SETTING_NAMES = {
    "model_split": "the split",
    "trained_parameters": "the trained parameters",
    **{
        name: f"the {name.replace('_', ' ')}"
        for name in ("strategy", "world_size", "precision", "length", "batch_size")
    },
}


def describe_changes(
    metrics: Sequence[MetricChange], settings: Sequence[SettingChange], findings: FindingChanges, rank_count: int
) -> str:
    """Return the sentence without its opening and its full stop."""
    time, memory = throughput_in(metrics), memory_metrics(metrics)
    reason = _main_reason(metrics, rank_count) if has_moved(time) else None
    effects = [_time_phrase(metrics)]
    if reason:
        effects[0] += f", most of all in {CAUSE_WORDS[reason.cause] if reason.cause else 'evaluation and stalls'}"
    if any(one.notable for one in memory) or (memory and not has_moved(time)):
        effects.insert(1 if has_moved(time) or not any(map(has_moved, memory)) else 0, _memory_phrase(memory))
    sentence = (", and " if reason else " and ").join(effects)
    sentence += _settings_clause(settings, reason.cause if reason else None)
    buckets = next((metric for metric in metrics if metric.id == "buckets"), None)
    if buckets and buckets.change and not any(one.name in CHOSEN for one in settings):
        sentence += f"; {counted(int(buckets.base or 0), 'bucket')} became {buckets.run:,.0f}"
    for own, verb in ((findings.new, "appeared"), (findings.resolved, "went away")):
        if ids := list(dict.fromkeys(f"`{finding.id}`" for finding in alarms(own))):
            sentence += f"; {_some(ids, 'more finding', len(ids))} {verb}"
    return sentence


def _main_reason(metrics: Sequence[MetricChange], rank_count: int) -> MetricChange | None:
    """Return the row that explains most of the change in throughput. One within its noise explains nothing."""
    rate, by_id = throughput_in(metrics), {metric.id: metric for metric in metrics}

    def agrees(metric: MetricChange) -> bool:
        return metric.notable and (metric.change or 0) * (rate.change or 0) < 0

    causes = [metric for metric in metrics if metric.cause and agrees(metric)]
    stalls, step = by_id.get("stalls"), by_id["step_time"]
    if stalls and agrees(stalls) and 2 * abs(stalls.change or 0) > abs(step.change or 0):
        return stalls
    if causes and causes[0].cause == "waiting":
        # While one rank stands still, all others wait as long, so its idle time is the cause of their waiting.
        idle = next((one for one in causes if one.cause not in ("compute", *COMMUNICATION)), None)
        if idle and abs(idle.change or 0) * 2 * (rank_count - 1) >= abs(causes[0].change or 0):
            return idle
    return next(iter(causes), None)


def is_too_noisy(metric: MetricChange) -> bool:
    """Whether even a dominant change is within the noise, which then says more about the noise than about the runs."""
    low, high = sorted((metric.base or 0, metric.run or 0))
    return metric.verdict == "within_noise" and high > (1 + DOMINANT_SHARE) * low


def _time_phrase(metrics: Sequence[MetricChange]) -> str:
    rate, step = throughput_in(metrics), next(metric for metric in metrics if metric.id == "step_time")
    if rate.base is None or rate.run is None:
        return "step times cannot be compared"
    if rate.verdict == "same" and not step.change:
        return f"a step still takes {format_time(step.run or 0)}"
    figures = f"{format_count(rate.base)} to {format_count(rate.run)} {rate.label.lower()}"
    if is_too_noisy(rate):
        return f"steps vary too much to compare their speed ({figures})"
    if not has_moved(rate):
        return f"throughput is within noise ({figures})"
    caveat = ", noise unknown" if rate.noise is None else ""
    direction = "higher" if rate.run > rate.base else "lower"
    return f"throughput is {abs(rate.change_pct or 0):,.0f}% {direction} ({figures}{caveat})"


def memory_metrics(metrics: Sequence[MetricChange]) -> list[MetricChange]:
    """Return the total and the peak where they compare, or failing both, the gradients."""
    known = {metric.id: metric for metric in metrics if metric.change is not None}
    totals = [known[id] for id in ("memory", "peak_allocated") if id in known]
    return totals or [metric for id, metric in known.items() if id == "gradient_memory"]


def alarms(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if at_least(finding, "warning")]


def _memory_phrase(metrics: Sequence[MetricChange]) -> str:
    def name(metric: MetricChange) -> str:
        return {"peak_allocated": "peak memory", "gradient_memory": "gradient memory"}.get(metric.id, "memory in use")

    def amount(change: float) -> str:
        return f"{format_bytes(abs(change))} {'higher' if change > 0 else 'lower'}"

    moved = [metric for metric in metrics if metric.notable] or list(filter(has_moved, metrics))
    if not moved:
        return f"{name(metrics[-1])} is {'about ' if metrics[-1].change else ''}the same"
    first, last = moved[0].change or 0, moved[-1].change or 0
    return f"{name(moved[0])} is {amount(first)}" + (f" (the peak {amount(last)})" if first * last < 0 else "")


def _settings_clause(settings: Sequence[SettingChange], cause: Cause | None) -> str:
    if not settings:
        return ""
    levers = (*_LEVERS.get(cause, ()), *_OTHER_LEVERS) if cause else (*_OTHER_LEVERS, "gradient_as_bucket_view")
    credited = sorted((one for one in settings if one.name in levers), key=lambda one: levers.index(one.name))
    named = _some([_setting_phrase(one) for one in credited or settings], "more setting", len(settings))
    return f", after {named}" if credited or not cause else f"; {named}, which hardly explains that"


def _setting_phrase(change: SettingChange) -> str:
    if change.name in _SWITCH_NAMES:
        return f"{_SWITCH_NAMES[change.name]} was turned {'on' if change.run == 'True' else 'off'}"
    values = (value or "unset" for value in (change.base, change.run))
    before, after = (f"({value})" if ", " in value else value for value in values)
    return f"{_SETTING_NAMES.get(change.name, f'`{change.name}`')} went from {before} to {after}"


def _some(phrases: list[str], noun: str, count: int) -> str:
    named = phrases[:_MOST_NAMED]
    return " and ".join(named) + (f" (and {counted(count - len(named), noun)})" if count > len(named) else "")
