"""How fast this run sent its buckets, and how fast it copied them."""

import numpy as np

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.analysis.planning.kernels import launching_span
from ddp_buckets_plugin.analysis.planning.passes import steady_passes
from ddp_buckets_plugin.model.columns import NO_INDEX
from ddp_buckets_plugin.model.link import LinkSample
from ddp_buckets_plugin.model.reduction import BackwardPass
from ddp_buckets_plugin.model.trace import ReducerAction, Trace


def measure_transfers(evidence: Evidence, shared_link: bool) -> list[LinkSample]:
    """Return the steady buckets' transfers without their waiting. Those that shared the link count as one."""
    rank = evidence.reference_rank
    trace, transfer_us = evidence.run.traces[rank], evidence.matching.transfer_us[rank]
    # Without shapes only the record has the sizes, and it also tells that no hook shrank them.
    unhooked = trace.record is not None and not any(wrapper.comm_hook for wrapper in trace.record.wrappers)
    spans = [
        (end_us - float(transfer_us[position]), end_us, size_bytes)
        for backward in steady_passes(trace, evidence.reductions[rank]).values()
        for bucket, carriers in zip(backward.buckets, backward.sent_by, strict=True)
        if (size_bytes := bucket.wire_bytes or (bucket.size_bytes if unhooked else None))
        for position in carriers
        if (end_us := trace.collectives[position].end_us) is not None and transfer_us[position] > 0
    ]
    if not shared_link or not spans:
        return [LinkSample(size_bytes, end_us - start_us) for start_us, end_us, size_bytes in spans]
    starts_us, ends_us, sizes = np.array(spans).T
    busy = Intervals.union(starts_us, ends_us)
    totals = np.bincount(np.searchsorted(busy.start_us, starts_us, side="right") - 1, weights=sizes)
    return [LinkSample(int(size), float(time)) for size, time in zip(totals, busy.end_us - busy.start_us, strict=True)]


def measure_copying(evidence: Evidence) -> float | None:
    """Return the time per byte of a copy between gradients and buckets, on the device that holds them."""
    trace, reduction = evidence.run.traces[evidence.reference_rank], evidence.reductions[evidence.reference_rank]
    passes = [backward for backward in steady_passes(trace, reduction).values() if backward.buckets]
    for action in (ReducerAction.COPY_BACK, ReducerAction.COPY_IN):
        rates = [rate for backward in passes if (rate := _copy_us_per_byte(trace, backward, action))]
        if rates:
            return float(np.median(rates))
    return None


def _copy_us_per_byte(trace: Trace, backward: BackwardPass, action: ReducerAction) -> float | None:
    events, step = trace.reducer, trace.steps[backward.step]
    chosen = (events.action == action) & (events.start_us >= step.start_us) & (events.start_us < step.end_us)
    chosen &= events.tensor != NO_INDEX
    sizes = np.array([tensor.size_bytes or 0 for tensor in trace.tensors], np.int64)
    size_bytes = int(sizes[events.tensor[chosen]].sum())
    if not size_bytes:
        return None
    calls = Intervals.union(events.start_us[chosen], events.end_us[chosen])
    if not trace.has_kernels:
        return calls.length_us / size_bytes
    kernels = trace.compute
    launched = launching_span(kernels, calls) != NO_INDEX
    return float((kernels.end_us[launched] - kernels.start_us[launched]).sum()) / size_bytes
