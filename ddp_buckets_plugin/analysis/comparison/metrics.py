"""The table of figures in a comparison."""

from ddp_buckets_plugin.analysis.comparison.change import metric_change, unjudged
from ddp_buckets_plugin.analysis.comparison.memory import peak_change, tensor_changes, total_change
from ddp_buckets_plugin.analysis.comparison.timing import part_changes, sample_change, step_change
from ddp_buckets_plugin.schema.comparison import MetricChange
from ddp_buckets_plugin.schema.report import RunReport


def compare_metrics(base: RunReport, run: RunReport, *, same_work: bool, same_model: bool) -> tuple[MetricChange, ...]:
    """Better and worse mean something only for the same work; time per sample needs only the same model."""
    metrics = [
        step_change(base, run),
        *part_changes(base, run),
        total_change(base, run),
        peak_change(base, run),
        *tensor_changes(base, run),
        unjudged(metric_change("sent", "Sent in buckets", "bytes", _sent_bytes(base), _sent_bytes(run))),
        unjudged(metric_change("buckets", "Buckets", "count", base.summary.bucket_count, run.summary.bucket_count)),
    ]
    if not same_work:
        metrics = [unjudged(metric) for metric in metrics]
        if same_model:
            metrics.insert(1, sample_change(base, run))
    return tuple(each for each in metrics if each.id == "step_time" or (each.base, each.run) != (None, None))


def _sent_bytes(report: RunReport) -> int | None:
    """Return what one step sends, which a compressing hook lowers and a redundant sync multiplies."""
    sizes = [bucket.wire_bytes for bucket in report.buckets.observed]
    if not sizes or None in sizes:
        return None
    return sum(filter(None, sizes)) * (report.buckets.syncs_per_step or 1)
