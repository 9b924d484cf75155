"""Findings about traffic that is no bucket: gradients sent by hand, buffers, small calls and ``SyncBatchNorm``."""

from ddp_buckets_plugin.advice.findings.rule import Advice, finding, priced, removing, warning_if
from ddp_buckets_plugin.advice.framework_lines import code_for
from ddp_buckets_plugin.advice.frameworks import argument_code
from ddp_buckets_plugin.advice.layout import name_buckets
from ddp_buckets_plugin.advice.plans.bucket_settings import describe_step, lines_to_paste
from ddp_buckets_plugin.model.causes import Key
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE, SMALL_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.questions.communication.traffic import SideTraffic
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.findings import Change, Severity
from ddp_buckets_plugin.whatif.analysis import Analysis

KEEP_BROADCAST = (
    "Keep the broadcast: the job writes to a tensor of a buffer's shape, and without it the ranks would drift apart. "
    "Rank 0's update overwrites the others', so all-reduce the update if it should learn from every rank's samples."
)
_SEND_TOGETHER = """import torch
stacked = torch.stack(values)
torch.distributed.all_reduce(stacked)
values = stacked.unbind()"""


def _severity(facts: Facts, cost_us: float | None) -> Severity:
    """Without every rank's trace, the time may be waiting."""
    return warning_if(facts.share_of_step(cost_us) >= NOTABLE_SHARE and not facts.lacks_ranks)


def _without(facts: Facts, action: str, own: SideTraffic, share: float = 1.0) -> Change | None:
    """Replay the steps with ``share`` of these calls' time gone."""

    def is_theirs(key: Key) -> bool:
        return key.cause != "waiting" and key.is_at(*own.roles)

    cost_us = (own.exposed_us or 0.0) + own.idle_us + own.wait_us
    return removing(facts, action, is_theirs, share * cost_us, not facts.lacks_ranks)


def _taking(own: SideTraffic) -> str:
    return f" That takes {format_time(own.exposed_us)} a step." if own.exposed_us else ""


def sends_by_hand(facts: Facts) -> bool:
    """Whether the script all-reduces whole gradients. One that scatters them shards its optimizer."""
    return facts.strategy == "manual" and facts.sharding is None


@finding(
    "unbucketed-gradients",
    "plan",
    "info",
    "warning",
    needs=("calls", "call_sizes"),
    since=10,
    page="sync.md#traffic-that-is-no-bucket",
)
def unbucketed_gradients(analysis: Analysis) -> Advice | None:
    """The script all-reduces its gradients by hand, which DDP would join and overlap."""
    facts = analysis.facts
    if not sends_by_hand(facts) or facts.sync.reason == "averaged":
        return None
    sentences = ["They start only after the backward pass, so no compute hides them."]
    if (facts.ranks[0].overlap_pct or 0) > 100 * NOTABLE_SHARE:
        sentences = ["Each call pays the link's latency."]
    if buckets := facts.buckets.predicted:
        sentences.append(f"DDP would send {name_buckets(buckets)} while the backward pass still runs.")
    planner, cost_us, change, code = analysis.planner, None, None, None
    if planner.knows_parameters:
        code = f"{lines_to_paste(planner.current, planner)}\n# Remove the loop that all-reduces the gradients."
    estimate = planner.estimate(planner.current) if planner.knows_parameters else None
    if estimate and planner.step_us:
        sentences.append(describe_step(estimate, planner.step_us))
        cost_us = max(estimate.gain_us, 0.0)
        change = priced("Let DDP send the gradients", estimate, cost_us) if cost_us else None
    is_sure = estimate is not None and estimate.gain_us > (estimate.uncertainty_us or 0.0)
    calls = len(facts.evidence.reference.reduction.buckets)
    return Advice(
        severity=_severity(facts, cost_us) if is_sure else "info",
        title=f"Gradients are all-reduced by hand, in {counted(calls, 'call')} a step",
        detail=" ".join(sentences),
        fix="Wrap the model in `DistributedDataParallel`, and remove the loop that averages the gradients.",
        code=code,
        cost_us_per_step=cost_us,
        change=change,
    )


@finding(
    "buffer-broadcast",
    "communication",
    "info",
    "warning",
    needs=("calls", "call_sizes"),
    since=10,
    page="sync.md#traffic-that-is-no-bucket",
)
def buffer_broadcast(analysis: Analysis) -> Advice | None:
    """DDP broadcasts large module buffers before every forward pass."""
    facts = analysis.facts
    if (own := facts.side_traffic.get("buffers")) is None:
        return None
    title = f"DDP broadcasts {format_bytes(own.size_bytes)} of buffers in every step"
    detail = f"Before each forward pass, rank 0 sends all of the module's buffers to the others.{_taking(own)}"
    if written := facts.evidence.reference.trace.writes_buffers:
        return Advice(severity="info", title=title, detail=detail, fix=KEEP_BROADCAST, cost_us_per_step=own.exposed_us)
    return Advice(
        severity=_severity(facts, own.exposed_us),
        title=title,
        detail=detail,
        fix=(
            "Check that no code writes to the buffers, since a trace does not show every write. If they are constant, "
            "as masks and position tables are, pass `broadcast_buffers=False` to `DistributedDataParallel`; from torch "
            "2.13 it prefers `forward_sync_buffers=False`. BatchNorm's statistics will then differ between ranks."
        ),
        code=argument_code(facts, broadcast_buffers="False"),
        cost_us_per_step=own.exposed_us,
        change=None if written is None else _without(facts, "Stop broadcasting constant buffers", own),
    )


@finding(
    "small-collectives",
    "communication",
    "info",
    "warning",
    needs=("calls", "call_sizes"),
    since=10,
    page="sync.md#traffic-that-is-no-bucket",
)
def small_collectives(analysis: Analysis) -> Advice | None:
    """Many small tensors, such as metrics, are sent one by one in every step."""
    facts = analysis.facts
    if (own := facts.side_traffic.get("small")) is None:
        return None
    return Advice(
        severity=_severity(facts, own.exposed_us),
        title=f"{own.calls:,.0f} small collectives are sent one by one in every step",
        detail=(
            f"Together they carry only {format_bytes(own.size_bytes)}, but each pays the link's latency and makes "
            f"the ranks wait for each other.{_taking(own)}"
        ),
        fix=(
            "If these are metrics that the script averages, stack them and send them in one call, "
            "or log them less often."
        ),
        code=code_for(facts, "metrics", _SEND_TOGETHER),
        cost_us_per_step=own.exposed_us,
        change=_without(facts, "Send the small tensors in one call", own, 1 - 1 / own.calls),
    )


@finding(
    "sync-batch-norm",
    "communication",
    "info",
    "warning",
    needs=("calls",),
    since=10,
    page="sync.md#traffic-that-is-no-bucket",
)
def sync_batch_norm(analysis: Analysis) -> Advice | None:
    """`SyncBatchNorm` stops every rank at each of its layers, in both passes."""
    facts = analysis.facts
    if (own := facts.side_traffic.get("sync_batch_norm")) is None:
        return None
    cost_us = None if own.exposed_us is None else own.exposed_us + own.idle_us + own.wait_us
    detail = f"Each layer exchanges its statistics in the forward pass and again in the backward pass.{_taking(own)}"
    if own.idle_us:
        detail += f" The GPU also idles for {format_time(own.idle_us)}, as the layers wait for it and launch kernels."
    if facts.share_of_step(own.wait_us) >= SMALL_SHARE:
        detail += f" Every rank waits there for another, for {format_time(own.wait_us)} or more."
    return Advice(
        severity=_severity(facts, cost_us),
        title=f"`SyncBatchNorm` makes {own.calls:,.0f} collectives in every step",
        detail=detail,
        fix=(
            "If each rank's batch is large enough for statistics of its own, which is usual from about 16 samples, "
            "leave out `convert_sync_batchnorm`, or Lightning's `sync_batchnorm=True`. "
            "Check that the model's accuracy holds."
        ),
        cost_us_per_step=cost_us,
        change=_without(facts, "Use plain BatchNorm", own),
    )
