"""Time and memory of two runs, each difference judged against its noise."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.comparison.noise import LEAST_NOISE, noise_between
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.model.units import format_bytes, format_time
from ddp_buckets_plugin.schema.communication import StepTimes
from ddp_buckets_plugin.schema.comparison import MetricChange, MetricVerdict
from ddp_buckets_plugin.schema.memory import RankMemory
from ddp_buckets_plugin.schema.report import RunReport

Unit = Literal["us", "bytes", "pct", "count"]

SCOPES = {"gpu": "the whole GPU", "allocator": "the allocator", "tensors": "only the tensors that are known"}


def compare_metrics(base: RunReport, run: RunReport, *, same_work: bool, same_model: bool) -> tuple[MetricChange, ...]:
    """Better and worse mean something only for the same work; time per sample needs only the same model."""
    metrics = [
        step_change(base, run),
        _part_of_step("compute", "Compute", base, run, lambda step: step.compute_us + step.overlapped_us),
        _part_of_step("exposed", "Exposed communication", base, run, lambda step: step.exposed_us),
        _part_of_step("wait", "Waiting for other ranks", base, run, lambda step: step.wait_us),
        _overlap_change(base, run),
        *memory_changes(base, run),
        _largest("optimizer_memory", "Optimizer state", base, run, lambda memory: memory.optimizer_bytes),
        _unjudged(_change("sent", "Sent in buckets", "bytes", _sent_bytes(base), _sent_bytes(run))),
        _unjudged(_change("buckets", "Buckets", "count", base.summary.bucket_count, run.summary.bucket_count)),
    ]
    if not same_work:
        metrics = [_unjudged(metric) for metric in metrics]
        if same_model:
            metrics.insert(1, _timed("sample_time", "Time per sample", *map(_sample_times_us, (base, run))))
    return tuple(each for each in metrics if each.id == "step_time" or (each.base, each.run) != (None, None))


def step_change(base: RunReport, run: RunReport) -> MetricChange:
    return _timed("step_time", "Step time", steady_steps_us(base), steady_steps_us(run))


def steady_steps_us(report: RunReport) -> list[float]:
    return [step.duration_us for step in report.steps if step.steady and step.duration_us is not None]


def memory_changes(base: RunReport, run: RunReport) -> tuple[MetricChange, MetricChange, MetricChange]:
    """Return the fullest rank's total, its allocator's peak, and its gradients and buckets."""
    peak = _largest("peak_allocated", "Peak allocated", base, run, lambda each: each.peak_allocated_bytes, LEAST_NOISE)
    gradients = _largest("gradient_memory", "Gradients and buckets", base, run, _gradient_bytes)
    return _total_change(base, run), peak, gradients


def memory_scope(report: RunReport) -> str | None:
    """Return what the fullest rank's total covers."""
    known = [rank.memory for rank in report.ranks if rank.memory.total_bytes is not None]
    return max(known, key=lambda memory: memory.total_bytes or 0).scope if known else None


def format_quantity(value: float, unit: Unit) -> str:
    if unit == "us":
        return format_time(value)
    if unit == "bytes":
        return format_bytes(value)
    return f"{value:.1f}%" if unit == "pct" else f"{value:,.0f}"


def _change(
    id: str, label: str, unit: Unit, base: float | None, run: float | None, noise: float | None = None
) -> MetricChange:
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


def _verdict(change: float | None, noise: float | None) -> MetricVerdict:
    if change is None:
        return "unknown"
    if change == 0:
        return "same"
    if noise is not None and abs(change) <= noise:
        return "within_noise"
    return "worse" if change > 0 else "better"


def _unjudged(metric: MetricChange) -> MetricChange:
    return replace(metric, verdict="changed") if metric.verdict in ("better", "worse") else metric


def _timed(id: str, label: str, base: list[float], run: list[float], least_noise: float = 0.0) -> MetricChange:
    noise = noise_between(base, run)
    metric = _change(id, label, "us", median_of(base), median_of(run), noise and max(noise, least_noise))
    if not metric.change or noise is not None:
        return metric
    return replace(_unjudged(metric), note="One steady step does not show the noise.")


def _part_of_step(
    id: str, label: str, base: RunReport, run: RunReport, part: Callable[[StepTimes], float | None]
) -> MetricChange:
    # A part that doubles from next to nothing is no news.
    least_noise = LEAST_NOISE * (median_of(steady_steps_us(base)) or 0.0)
    return _timed(id, label, _by_steady_step(base, part), _by_steady_step(run, part), least_noise)


def _by_steady_step(report: RunReport, part: Callable[[StepTimes], float | None]) -> list[float]:
    """Return the median over ranks for each steady step."""
    by_step: dict[int | None, list[float | None]] = defaultdict(list)
    for rank in report.ranks:
        for step in rank.steps:
            by_step[step.step].append(part(step))
    medians = (median_of(by_step[step.number]) for step in report.steps if step.steady)
    return [median for median in medians if median is not None]


def _overlap_change(base: RunReport, run: RunReport) -> MetricChange:
    before, after = (_by_steady_step(report, lambda step: step.overlap_pct) for report in (base, run))
    # More overlap is not always better: a slower backward pass hides more.
    return _unjudged(
        _change("overlap", "Overlap", "pct", median_of(before), median_of(after), noise_between(before, after))
    )


def _sample_times_us(report: RunReport) -> list[float]:
    sizes = [rank.batch_size for rank in report.ranks if rank.batch_size]
    if not sizes:
        return []
    global_batch = sum(sizes) / len(sizes) * (report.world_size or 1)
    return [step_us / global_batch for step_us in steady_steps_us(report)]


def _largest(
    id: str,
    label: str,
    base: RunReport,
    run: RunReport,
    size: Callable[[RankMemory], int | None],
    noise_share: float | None = None,
) -> MetricChange:
    before, after = (_maximum(size(rank.memory) for rank in report.ranks) for report in (base, run))
    noise = noise_share * before if noise_share and before is not None else None
    return _change(id, label, "bytes", before, after, noise)


def _maximum(sizes: Iterable[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def _gradient_bytes(memory: RankMemory) -> int | None:
    return None if memory.gradient_bytes is None else memory.gradient_bytes + (memory.bucket_bytes or 0)


def _sent_bytes(report: RunReport) -> int | None:
    """Return what one step sends, which a compressing hook lowers and a redundant sync multiplies."""
    sizes = [bucket.wire_bytes for bucket in report.buckets.observed]
    if not sizes or None in sizes:
        return None
    return sum(filter(None, sizes)) * (report.buckets.syncs_per_step or 1)


def _total_change(base: RunReport, run: RunReport) -> MetricChange:
    before, after = memory_scope(base), memory_scope(run)
    noise_share = None if before == "tensors" else LEAST_NOISE
    metric = _largest("memory", "Memory, fullest rank", base, run, lambda memory: memory.total_bytes, noise_share)
    if before is None or after is None:
        return metric
    if before == after:
        return replace(metric, note=f"Covers {SCOPES[before]}.")
    note = f"Not comparable: the base's figure covers {SCOPES[before]}, the run's {SCOPES[after]}."
    return replace(metric, change=None, change_pct=None, noise=None, verdict="unknown", note=note)
