"""The figures of two runs side by side, each difference set against its noise. Memory is that of the fullest rank."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ddp_buckets_plugin.model.causes import CAUSES, Cause
from ddp_buckets_plugin.model.statistics import LEAST_NOISE, median_of, noise_between
from ddp_buckets_plugin.model.units import format_bytes, format_count, format_time
from ddp_buckets_plugin.review.throughput import Throughput, compare_throughput
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES, StepTimes
from ddp_buckets_plugin.schema.comparison import MetricChange, MetricVerdict
from ddp_buckets_plugin.schema.memory import RankMemory, cpu_peak_bytes
from ddp_buckets_plugin.schema.report import RunReport, is_from_first_release

Unit = Literal["us", "bytes", "pct", "count", "per_s"]
SCOPES = {"gpu": "the whole GPU", "allocator": "the allocator", "tensors": "only the tensors that are known"}
_TOTAL_LABELS = {"gpu": "GPU memory", "allocator": "Allocator memory", "tensors": "Known tensor memory"}
MEASURE_NAMES = {"samples": "samples", "elements": "input elements", "steps": "steps"}
CAUSE_PREFIX = "cause_"
_Size = Callable[[RankMemory], int | None]


class _Series(NamedTuple):
    #: The figure that the run's own report shows; None without a steady step.
    typical: float | None
    #: For each steady step, the median over ranks.
    steps: list[float]
    #: Whose the typical figure is, where it is not the median over ranks.
    scope: str | None = None


def compare_metrics(base: RunReport, run: RunReport, *, same_work: bool, same_model: bool) -> tuple[MetricChange, ...]:
    """Better and worse mean something only for the same work; throughput needs only the same model."""
    metrics = [
        step_change(base, run),
        *_unprofiled_change(base, run),
        *part_changes(base, run),
        *cause_changes(base, run),
        total_change(base, run),
        peak_change(base, run),
        *tensor_changes(base, run),
        *_unsynced_change(base, run),
        unjudged(sent_change(base, run)),
        unjudged(metric_change("sent", "Sent in buckets", "bytes", _sent_bytes(base), _sent_bytes(run))),
        unjudged(metric_change("buckets", "Buckets", "count", base.summary.bucket_count, run.summary.bucket_count)),
    ]
    throughput = compare_throughput(base, run, same_model)
    paces = throughput_changes(throughput)
    if not same_work:
        metrics = [unjudged(metric) for metric in metrics]
        if same_model:
            metrics.insert(1, sample_change(base, run))
        if not same_model or throughput.measure == "steps":
            paces = [unjudged(metric) for metric in paces]
    always = ("step_time", "throughput")
    return tuple(
        one for one in (metrics[0], *paces, *metrics[1:]) if one.id in always or (one.base, one.run) != (None, None)
    )


def throughput_changes(throughput: Throughput) -> list[MetricChange]:
    """Return the throughput and, if some steps stall, that of the training steps and the price of the stalls."""
    sides, noun = (throughput.base, throughput.run), MEASURE_NAMES[throughput.measure]

    def rate(id: str, label: str, field: str, share: float | None) -> MetricChange:
        before, after = (getattr(side, field) if side else None for side in sides)
        noise = share * math.sqrt(before * after) if share and before and after else None
        metric = metric_change(id, label, "per_s", before, after, noise)
        if metric.change and noise is None:
            return replace(unjudged(metric), note="One training step does not show the noise.")
        return replace(metric, verdict=_verdict(metric.change and -metric.change, noise))

    metrics = [rate("throughput", f"{noun.capitalize()} a second", "per_s", throughput.noise())]
    if any(side and side.stalls for side in sides):
        before, after = (side.stall_us_per_step if side else None for side in sides)
        stalls = metric_change("stalls", "Evaluation and stalls, for each step", "us", before, after)
        label = f"{noun.capitalize()} a second, in training steps"
        metrics += [
            rate("training_throughput", label, "training_per_s", throughput.noise("training_noise")),
            unjudged(stalls),
        ]
    return metrics


def sent_change(base: RunReport, run: RunReport) -> MetricChange:
    sizes = [report.summary.sent_bytes_per_step for report in (base, run)]
    if any(is_from_first_release(report) for report in (base, run)):
        sizes = [_sent_bytes(report) for report in (base, run)]
    return metric_change("sent_per_step", "Sent for each optimizer step", "bytes", sizes[0], sizes[1])


def _unsynced_change(base: RunReport, run: RunReport) -> list[MetricChange]:
    before, after = base.sync.unsynced_bytes, run.sync.unsynced_bytes
    return [metric_change("unsynced", "Unsynced parameters", "bytes", before, after)] if before or after else []


def _sent_bytes(report: RunReport) -> int | None:
    """Return what one step sends, which a compressing hook lowers and a redundant sync multiplies."""
    sizes = [bucket.wire_bytes for bucket in report.buckets.observed]
    if not sizes or None in sizes:
        return None
    return sum(filter(None, sizes)) * (report.buckets.syncs_per_step or 1)


def metric_change(
    id: str, label: str, unit: Unit, base: float | None, run: float | None, noise: float | None = None
) -> MetricChange:
    """Less is better."""
    change = None if base is None or run is None else run - base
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


def step_change(base: RunReport, run: RunReport) -> MetricChange:
    return _timed("step_time", "Step time", _durations(base), _durations(run))


def _unprofiled_change(base: RunReport, run: RunReport) -> list[MetricChange]:
    before, after = base.summary.unprofiled_step_us, run.summary.unprofiled_step_us
    metric = metric_change("unprofiled_step_time", "Step time without the profiler", "us", before, after)
    return [unjudged(metric)] if before and after else []


def sample_change(base: RunReport, run: RunReport) -> MetricChange:
    return _timed("sample_time", "Time per sample", _per_sample(base), _per_sample(run))


def part_changes(base: RunReport, run: RunReport) -> list[MetricChange]:
    # A part that doubles from next to nothing is no news.
    least_noise = LEAST_NOISE * max(_durations(report).typical or 0.0 for report in (base, run))
    parts: tuple[tuple[str, str, Callable[[RunReport], _Series]], ...] = (
        (
            "compute",
            "Compute and overlapped",
            lambda report: _series(report, lambda step: step.compute_us + step.overlapped_us),
        ),
        ("exposed", "Exposed communication", _exposed),
        ("wait", "Waiting for other ranks", lambda report: _series(report, lambda step: step.wait_us)),
    )
    before, after = (_series(report, lambda step: step.overlap_pct) for report in (base, run))
    noise = noise_between(before.steps, after.steps)
    overlaps = [median_of(rank.overlap_pct for rank in report.ranks) for report in (base, run)]
    return [
        *(_timed(id, label, series(base), series(run), least_noise) for id, label, series in parts),
        # More overlap is not always better: a slower backward pass hides more.
        unjudged(metric_change("overlap", "Overlap", "pct", overlaps[0], overlaps[1], noise)),
    ]


def cause_changes(base: RunReport, run: RunReport) -> list[MetricChange]:
    """Return the causes that take a noticeable share of either run's mean step."""
    sides = [_causes(report) for report in (base, run)]
    least_us = LEAST_NOISE * max(base.summary.mean_step_us or 0.0, run.summary.mean_step_us or 0.0)
    changes = []
    for cause in CAUSES if all(sides) else ():
        before, after = (_Series(statistics.fmean(side[cause]), side[cause]) for side in sides)
        if max(before.typical or 0.0, after.typical or 0.0) > least_us:
            changes.append(
                _timed(f"{CAUSE_PREFIX}{cause}", f"Mean step: {CAUSE_NAMES[cause]}", before, after, least_us)
            )
    return changes


def _causes(report: RunReport) -> dict[Cause, list[float]]:
    """For each steady step, the mean over ranks. Empty for a report that was saved without causes."""
    steady = {step.number for step in report.steps if step.steady}
    totals_us: dict[tuple[int | None, Cause], float] = defaultdict(float)
    ranks: Counter[int | None] = Counter()
    for step in (step for rank in report.ranks for step in rank.steps if step.step in steady and step.causes):
        ranks[step.step] += 1
        for one in step.causes:
            totals_us[step.step, one.cause] += one.us
    return {cause: [totals_us[step, cause] / count for step, count in ranks.items()] for cause in CAUSES if ranks}


def steady_steps_us(report: RunReport) -> list[float]:
    return _durations(report).steps


def _timed(id: str, label: str, base: _Series, run: _Series, least_noise: float = 0.0) -> MetricChange:
    noise = noise_between(base.steps, run.steps)
    metric = metric_change(
        id, label, "us", base.typical, run.typical, None if noise is None else max(noise, least_noise)
    )
    if metric.change and noise is None:
        metric = replace(unjudged(metric), note="One steady step does not show the noise.")
    if base.scope and run.scope:
        whose = f"The base's is {base.scope}, and the run's {run.scope}."
        metric = replace(metric, note=" ".join(filter(None, (whose, metric.note))))
    return metric


def _series(report: RunReport, part: Callable[[StepTimes], float | None]) -> _Series:
    by_step: dict[int | None, list[float | None]] = defaultdict(list)
    for rank in report.ranks:
        for step in rank.steps:
            by_step[step.step].append(part(step))
    medians = (median_of(by_step[step.number]) for step in report.steps if step.steady)
    steps = [median for median in medians if median is not None]
    typical = median_of(part(rank.typical_step) for rank in report.ranks if rank.typical_step)
    return _Series(typical if steps else None, steps)


def _durations(report: RunReport) -> _Series:
    return _series(report, lambda step: step.duration_us)


def _exposed(report: RunReport) -> _Series:
    series = _series(report, lambda step: step.exposed_us)
    own = series._replace(typical=report.communication.exposed_us, scope=report.summary.exposed_scope)
    return own if series.steps else series


def _per_sample(report: RunReport) -> _Series:
    sizes = [rank.batch_size for rank in report.ranks if rank.batch_size]
    if not sizes:
        return _Series(None, [])
    counted = [step.samples for step in report.steps if step.steady and step.samples]
    global_batch = statistics.fmean(counted) if counted else sum(sizes) / len(sizes) * (report.world_size or 1)
    return _series(report, lambda step: step.duration_us / global_batch)


def total_change(base: RunReport, run: RunReport) -> MetricChange:
    """Totals compare only where they cover the same things."""
    before, after = fullest_rank(base), fullest_rank(run)
    scope = before.scope or after.scope
    noise_share = None if scope == "tensors" else LEAST_NOISE
    metric = _largest("memory", _TOTAL_LABELS.get(scope or "", "Memory"), base, run, _total_bytes, noise_share)
    if before.scope is None or after.scope is None:
        return metric
    if before.scope != after.scope:
        cause = f"the base's figure covers {SCOPES[before.scope]}, the run's {SCOPES[after.scope]}"
    elif scope == "tensors" and _known_tensors(before) != _known_tensors(after):
        cause = "the two runs do not show the same kinds of tensor"
    else:
        return metric
    unknown = replace(metric, change=None, change_pct=None, noise=None, verdict="unknown")
    return replace(unknown, label="Memory", note=f"Not comparable: {cause}.")


def peak_change(base: RunReport, run: RunReport) -> MetricChange:
    """On the CPU the profiler's counter lacks what is older than the window, which must not look like a saving."""
    before, after = fullest_rank(base), fullest_rank(run)
    is_whole = all(cpu_peak_bytes(memory) is not None for memory in (before, after))
    if is_whole and _known_tensors(before) == _known_tensors(after):
        return _largest("peak_allocated", "Peak allocated", base, run, cpu_peak_bytes, LEAST_NOISE)
    kept = {memory.uncounted_gradient_bytes > 0 for memory in (before, after)}

    def peak_bytes(memory: RankMemory) -> int | None:
        counted_bytes = memory.peak_allocated_bytes
        return counted_bytes and counted_bytes + memory.uncounted_gradient_bytes * (len(kept) > 1)

    label = "Peak allocated" + ", with all gradients" * (len(kept) > 1)
    return _largest("peak_allocated", label, base, run, peak_bytes, LEAST_NOISE)


def tensor_changes(base: RunReport, run: RunReport) -> list[MetricChange]:
    return [
        _largest("gradient_memory", "Gradients and buckets", base, run, _gradient_bytes),
        _largest("optimizer_memory", "Optimizer state", base, run, lambda memory: memory.optimizer_bytes),
    ]


def fullest_rank(report: RunReport) -> RankMemory:
    return max((rank.memory for rank in report.ranks), key=lambda each: each.total_bytes or 0, default=RankMemory())


def _largest(
    id: str, label: str, base: RunReport, run: RunReport, size: _Size, noise_share: float | None = None
) -> MetricChange:
    before, after = (
        max((known for rank in report.ranks if (known := size(rank.memory)) is not None), default=None)
        for report in (base, run)
    )
    return metric_change(
        id, label, "bytes", before, after, noise_share * max(before, after or 0) if noise_share and before else None
    )


def _total_bytes(memory: RankMemory) -> int | None:
    return memory.total_bytes


def _gradient_bytes(memory: RankMemory) -> int | None:
    return None if memory.gradient_bytes is None else memory.gradient_bytes + (memory.bucket_bytes or 0)


def _known_tensors(memory: RankMemory) -> list[bool]:
    return [size is not None for size in (memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes)]


def throughput_in(metrics: Sequence[MetricChange]) -> MetricChange:
    return next(metric for metric in metrics if metric.id == "throughput")
