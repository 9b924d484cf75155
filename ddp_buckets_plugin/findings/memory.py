"""Findings about memory: contexts on other GPUs, and gradients that are stored twice."""

from ddp_buckets_plugin.findings.contexts import extra_context_finding
from ddp_buckets_plugin.model.naming import name_ranks
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.schema.memory import Memory
from ddp_buckets_plugin.schema.report import Finding, RunReport

_USE_VIEWS = "Pass `gradient_as_bucket_view=True` to `DistributedDataParallel`"


def memory_findings(report: RunReport) -> list[Finding]:
    return [finding for finding in (extra_context_finding(report), _duplicate_gradients(report)) if finding]


def _duplicate_gradients(report: RunReport) -> Finding | None:
    memory = report.memory
    if report.kind != "ddp" or not memory.duplicate_gradient_bytes:
        return None
    size = format_bytes(memory.duplicate_gradient_bytes)
    saving_bytes = memory.view_saving_bytes if memory.view_peak_saving_bytes is None else memory.view_peak_saving_bytes
    tight = [rank.rank for rank in report.ranks if rank.memory.tight]
    detail = f"DDP copies each gradient into a bucket and back, so every rank holds both. {_saving(memory, size)}"
    if tight:
        detail += f" Memory is tight on {name_ranks(tight)}."
    if memory.view_saving_bytes:
        fix = f"{_USE_VIEWS}. Code that calls `detach_()` on a gradient has to change."
    else:
        fix = f"{_USE_VIEWS} and call `zero_grad(set_to_none=False)`; the first without the second saves nothing here."
    return Finding(
        id="duplicate-gradients",
        severity="warning" if tight and saving_bytes else "info",
        ranks=tuple(rank.rank for rank in report.ranks),
        title=f"Gradients are stored twice: {size} per rank",
        detail=detail,
        fix=fix,
        view="memory",
        cost_bytes=saving_bytes,
    )


def _saving(memory: Memory, size: str) -> str:
    if not memory.view_saving_bytes:
        return (
            "Bucket views alone would save nothing: this run accumulates under `no_sync`, and after the default "
            f"`zero_grad` those passes allocate their own gradients. With `set_to_none=False` they would save {size}."
        )
    peak_bytes = memory.view_peak_saving_bytes
    if peak_bytes is None:
        return f"Bucket views would save {size} after the backward pass, and at most that at the peak."
    if peak_bytes == 0:
        return f"Bucket views would save {size} after the backward pass, but nothing at the peak, which comes earlier."
    if peak_bytes == memory.view_saving_bytes:
        return f"Bucket views would lower the peak by {size}."
    return f"Bucket views would save {size} after the backward pass, and lower the peak by {format_bytes(peak_bytes)}."
