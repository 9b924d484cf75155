"""The figures of two runs side by side, each difference set against its noise. Memory is that of the fullest rank."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import Literal

from msgspec.structs import replace

from ddp_buckets_plugin.model.causes import CAUSES, COMMUNICATION
from ddp_buckets_plugin.model.limits import SMALL_SHARE
from ddp_buckets_plugin.model.statistics import LEAST_NOISE, median_of, noise_of
from ddp_buckets_plugin.model.units import format_bytes, format_count, format_time, sentence_case
from ddp_buckets_plugin.review.throughput import Speed, Throughput, steady_steps, work_by_step
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES, StepTimes
from ddp_buckets_plugin.schema.comparison import MetricChange, MetricVerdict
from ddp_buckets_plugin.schema.memory import RankMemory
from ddp_buckets_plugin.schema.report import RunReport

Unit = Literal["us", "bytes", "pct", "count", "per_s"]
SCOPES = {"gpu": "the whole GPU", "allocator": "the allocator", "tensors": "only the tensors that are known"}
_TOTAL_LABELS = {"gpu": "GPU memory", "allocator": "Allocator memory", "tensors": "Known tensor memory"}
MEASURE_NAMES = {"samples": "samples", "elements": "input elements", "steps": "steps"}
#: The ``RULES_VERSION`` since which a step is divided among the causes as it is today.
_CAUSES_SINCE = 2
_DETAILS = ("exposed", "wait", "overlap", "profiled_step_time", "unprofiled_step_time")
#: Between different models, all else differs as a matter of course.
_TOTALS = ("step_time", "memory", "peak_allocated", "unsynced")
_Part = Callable[[StepTimes], float | None]
_Size = Callable[[RankMemory], int | None]


def compare_metrics(
    base: RunReport, run: RunReport, throughput: Throughput, *, same_work: bool, same_model: bool
) -> tuple[MetricChange, ...]:
    """Better and worse mean something only for the same work; throughput needs only the same model."""
    total, peak = total_change(base, run), peak_change(base, run)
    of_work = [*throughput_changes(throughput), *_cause_changes(base, run, throughput)]
    of_a_step = [
        *_step_changes(base, run, throughput),
        *_communication_changes(base, run),
        *([] if (total.base, total.run) == (peak.base, peak.run) else [total]),
        peak,
        *tensor_changes(base, run),
        *_unsynced_change(base, run),
        unjudged(sent_change(base, run)),
        unjudged(metric_change("buckets", "Buckets", "count", base.summary.bucket_count, run.summary.bucket_count)),
    ]
    if not same_work:
        of_a_step = list(map(unjudged, of_a_step))
        if not same_model or throughput.measure == "steps":
            of_work = list(map(unjudged, of_work))
    always = ("step_time", "throughput")
    metrics = (of_work[0], of_a_step[0], *of_work[1:], *of_a_step[1:])
    return tuple(one for one in metrics if one.id in always or (one.base, one.run) != (None, None))


def has_moved(metric: MetricChange) -> bool:
    return metric.verdict in ("better", "worse", "changed")


def notable_first(metrics: Sequence[MetricChange], same_model: bool, is_unprofiled: bool) -> tuple[MetricChange, ...]:
    """Mark the rows that moved by enough to matter, and that repeat no other row."""
    step_us = max(sum(getattr(one, side) for one in metrics if one.cause) for side in ("base", "run"))
    # The causes are of the window, which explains the whole job only if it moved the same way.
    rate, window = throughput_in(metrics), sum(one.change or 0 for one in metrics if one.cause)
    explains = not is_unprofiled or (has_moved(rate) and window * (rate.change or 0) < 0)

    def is_notable(metric: MetricChange) -> bool:
        if metric.cause and not explains:
            return False
        if not has_moved(metric) or metric.id in _DETAILS or not (same_model or metric.id in _TOTALS):
            return False
        size = step_us if metric.cause else max(metric.base or 0, metric.run or 0)
        return metric.id in ("throughput", "step_time") or abs(metric.change or 0) >= SMALL_SHARE * size

    marked = (replace(metric, notable=is_notable(metric)) for metric in metrics)
    return tuple(sorted(marked, key=lambda metric: not metric.notable))


def throughput_changes(throughput: Throughput) -> list[MetricChange]:
    """Return the throughput and, if some steps stall, that of the training steps and the price of the stalls."""
    sides, noun = (throughput.base, throughput.run), MEASURE_NAMES[throughput.measure]

    def rate(id: str, label: str, value: Callable[[Speed], float], share: float | None) -> MetricChange:
        before, after = (value(side) if side else None for side in sides)
        noise = _noise_from_share(share, before, after)
        metric = metric_change(id, label, "per_s", before, after, noise)
        if metric.change and noise is None:
            return replace(unjudged(metric), note="One training step does not show the noise.")
        return replace(metric, verdict=_verdict(metric.change and -metric.change, noise))

    label = f"{noun.capitalize()} a second"
    metrics = [rate("throughput", label + _scope(throughput), lambda side: side.per_s, throughput.noise())]
    if any(side and side.stalls for side in sides):
        before, after = (side.stall_us_per_step if side else None for side in sides)
        stalls = metric_change("stalls", "Evaluation and stalls, for each step", "us", before, after)
        label, share = f"{label}, in training steps", throughput.noise("training_noise")
        metrics += [rate("training_throughput", label, lambda side: side.training_per_s, share), unjudged(stalls)]
    return metrics


def sent_change(base: RunReport, run: RunReport) -> MetricChange:
    sizes = [report.summary.sent_bytes_per_step for report in (base, run)]
    return metric_change("sent_per_step", "Sent for each optimizer step", "bytes", sizes[0], sizes[1])


def _unsynced_change(base: RunReport, run: RunReport) -> list[MetricChange]:
    before, after = base.sync.unsynced_bytes, run.sync.unsynced_bytes
    return [metric_change("unsynced", "Unsynced parameters", "bytes", before, after)] if before or after else []


def metric_change(
    id: str, label: str, unit: Unit, base: float | None, run: float | None, noise: float | None = None
) -> MetricChange:
    """Less is better."""
    # Times are stored to the nanosecond, and a difference below that is rounding.
    change = None if base is None or run is None else round(run - base, 2 if unit == "us" else 9)
    return MetricChange(
        id=id,
        label=label,
        unit=unit,
        base=base,
        run=run,
        change=change,
        change_pct=100 * change / base if change is not None and base and unit != "pct" else None,
        noise=noise,
        verdict=_verdict(change, noise),
        note=f"Unknown for the {'base' if base is None else 'run'}." if change is None else None,
    )


def unjudged(metric: MetricChange) -> MetricChange:
    return replace(metric, verdict="changed") if metric.verdict in ("better", "worse") else metric


def format_quantity(value: float, unit: Unit) -> str:
    if unit == "us":
        return format_time(value)
    if unit == "bytes":
        return format_bytes(value)
    if unit == "per_s":
        return format_count(value)
    return f"{value:.1f}%" if unit == "pct" else f"{value:,.0f}"


def _verdict(change: float | None, noise: float | None) -> MetricVerdict:
    if change is None:
        return "unknown"
    if change == 0:
        return "same"
    if noise is not None and abs(change) <= noise:
        return "within_noise"
    return "worse" if change > 0 else "better"


def _step_changes(base: RunReport, run: RunReport, throughput: Throughput) -> Iterator[MetricChange]:
    """The step time is of the same steps as the throughput, and has its noise, in which stalls do not count."""
    before, after = (side.mean_step_us if side else None for side in (throughput.base, throughput.run))
    noise_us = _noise_from_share(throughput.noise(), before, after)
    yield _judged(metric_change("step_time", f"Step time{_scope(throughput)}", "us", before, after, noise_us))
    before, after = base.summary.unprofiled_step_us, run.summary.unprofiled_step_us
    if throughput.is_unprofiled:
        yield unjudged(_timed("profiled_step_time", "Profiled step", base, run, lambda step: step.duration_us))
    elif before and after:
        yield unjudged(metric_change("unprofiled_step_time", "Step time without the profiler", "us", before, after))


def _scope(throughput: Throughput) -> str:
    return ", over the whole job" if throughput.is_unprofiled else ""


def _communication_changes(base: RunReport, run: RunReport) -> list[MetricChange]:
    overlaps = [median_of(rank.overlap_pct for rank in report.ranks) for report in (base, run)]
    noise_pct = _noise_between(*(_by_step(report, lambda step: step.overlap_pct) for report in (base, run)))
    return [
        _timed("exposed", "Exposed communication", base, run, lambda step: step.time_of(*COMMUNICATION)),
        _timed("wait", "Waiting, with what compute hides", base, run, lambda step: step.wait_us),
        # More overlap is not always better: a slower backward pass hides more.
        unjudged(metric_change("overlap", "Overlap", "pct", overlaps[0], overlaps[1], noise_pct)),
    ]


def _cause_changes(base: RunReport, run: RunReport, throughput: Throughput) -> list[MetricChange]:
    """Return the causes that take a noticeable share of either run's time, the largest change first.

    Where a step is not as much work in both, they are of an equal amount of work, and so add up to the throughput.
    """
    steps = [steady_steps(report) for report in (base, run)]
    if min(base.rules, run.rules) < _CAUSES_SINCE or not all(steps):
        return []
    known = [work_by_step(report, throughput.measure) for report in (base, run)]
    work = [[amounts.get(number, 1.0) for number in own] for amounts, own in zip(known, steps, strict=True)]
    amounts = [statistics.fmean(own) for own in work]
    if not all(amounts):
        return []
    scope = " in a profiled step" if throughput.is_unprofiled else " in a step"
    if not math.isclose(*amounts, rel_tol=LEAST_NOISE):
        amounts = [10 ** math.ceil(math.log10(max(amounts)))] * 2
        scope = ", profiled" if throughput.is_unprofiled else ""
        scope += f", for {amounts[0]:,} {MEASURE_NAMES[throughput.measure]}"

    def priced(part: Callable[[StepTimes], float]) -> Iterator[tuple[float, float | None]]:
        for own, done, amount in zip(steps, work, amounts, strict=True):
            times_us = [statistics.fmean(map(part, ranks)) for ranks in own.values()]
            cost_us = sum(times_us) / sum(done)
            noise_us = noise_of([us - cost_us * each for us, each in zip(times_us, done, strict=True)])
            yield cost_us * amount, noise_us and noise_us * amount / statistics.fmean(done)

    least_us, metrics = LEAST_NOISE * max(us for us, _ in priced(lambda step: step.duration_us)), []
    for cause in CAUSES:
        (before, first), (after, second) = priced(methodcaller("time_of", cause))
        noise_us = None if first is None or second is None else max(math.hypot(first, second), least_us)
        if max(before, after) > least_us:
            label = sentence_case(CAUSE_NAMES[cause]) + scope
            metrics.append(
                replace(_judged(metric_change(f"cause_{cause}", label, "us", before, after, noise_us)), cause=cause)
            )
    return sorted(metrics, key=lambda metric: -abs(metric.change or 0))


def _timed(id: str, label: str, base: RunReport, run: RunReport, part: _Part) -> MetricChange:
    sides = [_by_step(report, part) for report in (base, run)]
    before, after = (statistics.fmean(side) if side else None for side in sides)
    noise_us = _noise_between(*sides)
    # A part that doubles from next to nothing is no news.
    noise_us = None if noise_us is None else max(noise_us, _least_noise_us(base, run))
    return _judged(metric_change(id, label, "us", before, after, noise_us))


def _judged(metric: MetricChange) -> MetricChange:
    if metric.change and metric.noise is None:
        return replace(unjudged(metric), note="One steady step does not show the noise.")
    return metric


def _noise_from_share(share: float | None, before: float | None, after: float | None) -> float | None:
    """Take the share of the geometric mean, which is the same whichever run is the base."""
    return share * math.sqrt(before * after) if share and before and after else None


def _noise_between(base: Sequence[float], run: Sequence[float]) -> float | None:
    before, after = noise_of(base), noise_of(run)
    return None if before is None or after is None else math.hypot(before, after)


def _least_noise_us(base: RunReport, run: RunReport) -> float:
    return LEAST_NOISE * max(base.summary.step_us or 0.0, run.summary.step_us or 0.0)


def _by_step(report: RunReport, part: _Part) -> list[float]:
    """Return the mean over the ranks, for each steady step in which the part is known."""
    values = ([value for own in ranks if (value := part(own)) is not None] for ranks in steady_steps(report).values())
    return [statistics.fmean(known) for known in values if known]


def total_change(base: RunReport, run: RunReport) -> MetricChange:
    """Totals compare only where they cover the same things."""
    before, after = fullest_memory(base), fullest_memory(run)
    scope = before.scope or after.scope
    noise_share = None if scope == "tensors" else LEAST_NOISE
    label = _TOTAL_LABELS.get(scope or "", "Memory")
    metric = _largest("memory", label, base, run, lambda own: own.total_bytes, noise_share)
    if before.scope and after.scope and before.scope != after.scope:
        cause = f"the base's figure covers {SCOPES[before.scope]}, the run's {SCOPES[after.scope]}"
        return replace(_not_comparable(metric, cause), label="Memory")
    return _if_alike(metric, base, run)


def peak_change(base: RunReport, run: RunReport) -> MetricChange:
    metric = _largest("peak_allocated", "Peak allocated", base, run, lambda own: own.peak_allocated_bytes, LEAST_NOISE)
    return _if_alike(metric, base, run)


def _if_alike(metric: MetricChange, base: RunReport, run: RunReport) -> MetricChange:
    """On the CPU a figure includes the tensors that are known, so knowing fewer must not look like a saving."""
    before, after = fullest_memory(base), fullest_memory(run)
    is_counted = any(one.scope == "gpu" or one.peak_reserved_bytes for one in (before, after))
    if metric.change is None or is_counted or _known_tensors(before) == _known_tensors(after):
        return metric
    return _not_comparable(metric, "the two runs do not show the same kinds of tensor")


def _not_comparable(metric: MetricChange, cause: str) -> MetricChange:
    return replace(
        metric, change=None, change_pct=None, noise=None, verdict="unknown", note=f"Not comparable: {cause}."
    )


def tensor_changes(base: RunReport, run: RunReport) -> list[MetricChange]:
    return [
        _largest("gradient_memory", "Gradients and buckets", base, run, _gradient_bytes),
        _largest("optimizer_memory", "Optimizer state", base, run, lambda memory: memory.optimizer_bytes),
    ]


def fullest_memory(report: RunReport) -> RankMemory:
    return fullest.memory if (fullest := report.fullest) else RankMemory()


def _largest(
    id: str, label: str, base: RunReport, run: RunReport, size: _Size, noise_share: float | None = None
) -> MetricChange:
    before, after = (
        max((known for rank in report.ranks if (known := size(rank.memory)) is not None), default=None)
        for report in (base, run)
    )
    return metric_change(id, label, "bytes", before, after, noise_share and noise_share * max(before or 0, after or 0))


def _gradient_bytes(memory: RankMemory) -> int | None:
    return None if memory.gradient_bytes is None else memory.gradient_bytes + (memory.bucket_bytes or 0)


def _known_tensors(memory: RankMemory) -> list[bool]:
    return [size is not None for size in (memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes)]


def throughput_in(metrics: Sequence[MetricChange]) -> MetricChange:
    return next(metric for metric in metrics if metric.id == "throughput")
