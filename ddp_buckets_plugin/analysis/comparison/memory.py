"""The memory of two runs, each by its fullest rank."""

from collections.abc import Callable

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.comparison.change import metric_change
from ddp_buckets_plugin.analysis.comparison.noise import LEAST_NOISE
from ddp_buckets_plugin.schema.comparison import MetricChange
from ddp_buckets_plugin.schema.memory import RankMemory
from ddp_buckets_plugin.schema.report import RunReport

SCOPES = {"gpu": "the whole GPU", "allocator": "the allocator", "tensors": "only the tensors that are known"}

_TOTAL_LABELS = {"gpu": "GPU memory", "allocator": "Allocator memory", "tensors": "Known tensor memory"}

_Size = Callable[[RankMemory], int | None]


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
    return _largest("peak_allocated", "Peak allocated", base, run, lambda each: each.peak_allocated_bytes, LEAST_NOISE)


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
    return metric_change(id, label, "bytes", before, after, noise_share * before if noise_share and before else None)


def _total_bytes(memory: RankMemory) -> int | None:
    return memory.total_bytes


def _gradient_bytes(memory: RankMemory) -> int | None:
    return None if memory.gradient_bytes is None else memory.gradient_bytes + (memory.bucket_bytes or 0)


def _known_tensors(memory: RankMemory) -> list[bool]:
    return [size is not None for size in (memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes)]
