"""Findings about traffic that is no bucket: gradients sent by hand, buffers, small calls and ``SyncBatchNorm``."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from ddp_buckets_plugin.advice.findings.rule import Advice, Figures, finding, missing_ranks, replayed
from ddp_buckets_plugin.advice.frameworks import argument_code
from ddp_buckets_plugin.job.step_table import COMMUNICATION, Gain
from ddp_buckets_plugin.model.reduction import ROLE_LABELS, Role
from ddp_buckets_plugin.model.tensor import total_if_known
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, format_time
from ddp_buckets_plugin.schema.changes import Change
from ddp_buckets_plugin.schema.communication import RoleStats, SizeStats
from ddp_buckets_plugin.schema.report import RunReport, Severity

#: Shares of the step.
_WORTH_SAYING = 0.02
_WORTH_WARNING = 0.05
#: BatchNorm's statistics stay below this, and need their broadcast.
_LARGE_BUFFERS_BYTES = MIB
_MANY_CALLS = 10
#: Up to this size a call is nearly all latency on any link.
_SMALL_CALL_BYTES = 16 << 10
_SEND_TOGETHER = """import torch
stacked = torch.stack(values)
torch.distributed.all_reduce(stacked)
values = stacked.unbind()"""


class _PerStep(Struct, frozen=True):
    calls: float
    size_bytes: float | None
    #: On the rank that spends least in them, so that waiting for a late rank is not counted.
    time_us: float | None


def _per_step(report: RunReport, is_chosen: Callable[[RoleStats], Sequence[RoleStats | SizeStats]]) -> _PerStep | None:
    found = []
    for rank in report.ranks:
        parts = [part for row in rank.communication for role in row.roles for part in is_chosen(role)]
        if parts and rank.steps:
            size_bytes = total_if_known(part.total_bytes for part in parts)
            times_us = [part.transfer_us for part in parts if part.transfer_us is not None]
            steps = len(rank.steps)
            time_us = sum(times_us) / steps if times_us else None
            found.append(
                _PerStep(sum(part.calls for part in parts) / steps, size_bytes and size_bytes / steps, time_us)
            )
    return min(found, key=lambda own: own.time_us or math.inf, default=None)


def _severity(report: RunReport, cost_us: float | None) -> Severity:
    """Without every rank's trace, the time may be waiting."""
    costly = (cost_us or 0) >= _WORTH_WARNING * (report.summary.step_us or math.inf)
    return "warning" if costly and not missing_ranks(report) else "info"


def _without(figures: Figures, action: str, roles: Sequence[Role], share: float = 1.0) -> Change | None:
    """Replay the steps without these calls, of whose time ``share`` goes away."""
    if figures.ledger is None:
        return None
    labels = [ROLE_LABELS[role] for role in roles]
    gain = figures.ledger.gain_without(lambda key: key[0] in COMMUNICATION and key[2] in labels)
    return replayed(action, Gain(share * gain.us, share * gain.uncertainty_us), not missing_ranks(figures.report))


def _taking(own: _PerStep) -> str:
    return f" That takes {format_time(own.time_us)} a step." if own.time_us else ""


def _needs_calls(report: RunReport) -> str | None:
    return None if any(rank.steps for rank in report.ranks) else "Its traces have no timed step."


def _needs_sizes(report: RunReport) -> str | None:
    unsized = (
        any(row.total_bytes is None and "barrier" not in row.name for row in report.ranks[0].communication)
        if report.ranks
        else False
    )
    return _needs_calls(report) or ("Its calls have no sizes: profile with `record_shapes=True`." if unsized else None)


@finding(
    "unbucketed-gradients", "plan", "info", "warning", needs=_needs_sizes, page="sync.md#traffic-that-is-no-bucket"
)
def unbucketed_gradients(figures: Figures) -> Advice | None:
    """The script all-reduces its gradients by hand, which DDP would join and overlap."""
    report, plan = figures.report, figures.plan
    sent = [row for rank in report.ranks[:1] for row in rank.communication if "reduce_scatter" in row.name]
    if report.strategy != "manual" or sent:
        return None
    sentences = ["They start only after the backward pass, so no compute hides them."]
    if any(rank.overlap_pct and rank.overlap_pct > 100 * _WORTH_WARNING for rank in report.ranks[:1]):
        sentences = ["Each call pays the link's latency."]
    if buckets := report.buckets.predicted:
        sizes = ", ".join(format_bytes(bucket.bytes or 0) for bucket in buckets[:4]) + ", …" * (len(buckets) > 4)
        sentences.append(
            f"DDP would send {counted(len(buckets), 'bucket')} ({sizes}) while the backward pass still runs."
        )
    gain_us = -1e3 * plan.step_change_ms if plan and plan.step_change_ms is not None else None
    if plan and gain_us is not None:
        change = f"{format_time(abs(gain_us))} ± {format_time(1e3 * (plan.uncertainty_ms or 0))}"
        sentences.append(f"The step would be {change} {'shorter' if gain_us >= 0 else 'longer'}.")
    doubt_us = 1e3 * (plan.uncertainty_ms or 0) if plan else 0.0
    return Advice(
        severity=_severity(report, gain_us) if (gain_us or 0) > doubt_us else "info",
        title=f"Gradients are all-reduced by hand, in {counted(len(report.units), 'call')} a step",
        detail=" ".join(sentences),
        fix="Wrap the model in `DistributedDataParallel`, and remove the loop that averages the gradients.",
        code=f"{plan.code}\n# Remove the loop that all-reduces the gradients." if plan and plan.code else None,
        cost_us_per_step=None if gain_us is None else max(gain_us, 0.0),
        change=replayed("Let DDP send the gradients", Gain(gain_us, doubt_us)) if gain_us and gain_us > 0 else None,
    )


@finding(
    "buffer-broadcast", "communication", "info", "warning", needs=_needs_sizes, page="sync.md#traffic-that-is-no-bucket"
)
def buffer_broadcast(figures: Figures) -> Advice | None:
    """DDP broadcasts large module buffers before every forward pass."""
    report = figures.report
    own = _per_step(report, lambda role: [role] * (role.role == "buffers"))
    if own is None or (own.size_bytes or 0) < _LARGE_BUFFERS_BYTES:
        return None
    return Advice(
        severity=_severity(report, own.time_us),
        title=f"DDP broadcasts {format_bytes(own.size_bytes or 0)} of buffers in every step",
        detail=f"Before each forward pass, rank 0 sends all of the module's buffers to the others.{_taking(own)}",
        fix=(
            "If the buffers are constant, as masks and position tables are, pass `broadcast_buffers=False` to "
            "`DistributedDataParallel`; from torch 2.13 it prefers `forward_sync_buffers=False`. If the model has "
            "BatchNorm, its running statistics will then differ between ranks."
        ),
        code=argument_code(report, broadcast_buffers="False"),
        cost_us_per_step=own.time_us,
        change=_without(figures, "Stop broadcasting constant buffers", ["buffers"]),
    )


@finding(
    "small-collectives",
    "communication",
    "info",
    "warning",
    needs=_needs_sizes,
    page="sync.md#traffic-that-is-no-bucket",
)
def small_collectives(figures: Figures) -> Advice | None:
    """Many small tensors, such as metrics, are sent one by one in every step."""

    def small(role: RoleStats) -> list[SizeStats]:
        sizes = role.sizes if role.role in ("metric", "other") else ()
        return [size for size in sizes if 0 < (size.total_bytes or 0) <= _SMALL_CALL_BYTES * size.calls]

    report = figures.report
    own = _per_step(report, small)
    if own is None or own.calls < _MANY_CALLS or not report.communication.trains:
        return None
    alike = _per_step(report, lambda role: [role] * (role.role in ("metric", "other")))
    share = min((own.time_us or 0) / ((alike and alike.time_us) or math.inf), 1) * (1 - 1 / own.calls)
    return Advice(
        severity=_severity(report, own.time_us),
        title=f"{own.calls:,.0f} small collectives are sent one by one in every step",
        detail=(
            f"Together they carry only {format_bytes(own.size_bytes or 0)}, but each pays the link's latency and makes "
            f"the ranks wait for each other.{_taking(own)}"
        ),
        fix=(
            "If these are metrics that the script averages, stack them and send them in one call, "
            "or log them less often."
        ),
        code=_SEND_TOGETHER,
        cost_us_per_step=own.time_us,
        change=_without(figures, "Send the small tensors in one call", ["metric", "other"], share),
    )


@finding(
    "sync-batch-norm", "communication", "info", "warning", needs=_needs_calls, page="sync.md#traffic-that-is-no-bucket"
)
def sync_batch_norm(figures: Figures) -> Advice | None:
    """`SyncBatchNorm` stops every rank at each of its layers, in both passes."""
    report = figures.report
    own = _per_step(report, lambda role: [role] * (role.role == "sync_batch_norm"))
    if own is None or (own.time_us or 0) < _WORTH_SAYING * (report.summary.step_us or math.inf):
        return None
    return Advice(
        severity=_severity(report, own.time_us),
        title=f"`SyncBatchNorm` makes {own.calls:,.0f} collectives in every step",
        detail=f"Each layer exchanges its statistics in the forward pass and again in the backward pass.{_taking(own)}",
        fix=(
            "If each rank's batch is large enough for statistics of its own, which is usual from about 16 samples, "
            "leave out `convert_sync_batchnorm`. Check that the model's accuracy holds."
        ),
        cost_us_per_step=own.time_us,
        change=_without(figures, "Use plain BatchNorm", ["sync_batch_norm"]),
    )
