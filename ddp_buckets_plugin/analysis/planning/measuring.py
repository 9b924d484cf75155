"""What the replay needs from a run: when gradients were ready, how fast they were sent, and how fast copied."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.analysis.link import Link, measured_link, nominal_link
from ddp_buckets_plugin.analysis.planning.passes import PassTimes, launching_span, pass_times, steady_passes
from ddp_buckets_plugin.analysis.planning.replay import BucketSizes, Conditions, MeasuredPasses
from ddp_buckets_plugin.model.collective import bus_factor
from ddp_buckets_plugin.model.columns import NO_INDEX
from ddp_buckets_plugin.model.link import LinkSample
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.trace import ReducerAction, Trace
from ddp_buckets_plugin.schema.plan import WhatIf

#: A quantity to take at the bad end of what the run allows.
Doubt = Literal["rate", "latency", "contention"]
#: The size of the job that a trace of one process is planned for. From 8 on, a ring's traffic hardly grows.
_ASSUMED_RANKS = 8
#: Gloo has two worker threads; NCCL has one stream.
_GLOO_CHANNELS = 2
#: High but common latencies, for the uncertainty alone.
_HIGH_GLOO_LATENCY_US = 3000.0
_HIGH_NCCL_LATENCY_US = 200.0
#: Without every rank's trace, a transfer's time may still hold waiting.
_RATE_DOUBT_WITH_RANKS_MISSING = 0.3
#: A compressing hook reads and writes a bucket twice, each time three quarters of the bytes that a copy does.
_COPIES_TO_COMPRESS = 1.5
#: The CPU time of sending, receiving and summing a byte over TCP, in copies of it. A trace does not show this; it
#: was fitted with benchmarks/planner.py, where the ranks leave no core idle.
_COPIES_TO_SEND = 24
#: The shares by which a fitted latency and that CPU time may be off.
_LATENCY_DOUBT = 0.25
_CONTENTION_DOUBT = 0.5


class Hardware(Struct, frozen=True, kw_only=True):
    ranks: int
    ranks_missing: bool
    #: None when no transfer was timed.
    link: Link | None
    #: What the user says of the link, else the bus bandwidth that it reached.
    link_gbit: float | None
    copy_us_per_byte: float | None
    on_gloo: bool
    on_cpu: bool

    def conditions(self, settings: WhatIf, doubt: Doubt | None = None) -> Conditions:
        """Needs a measured link or a link speed in ``settings``."""
        link_gbit = settings.link_gbit or 1.0
        link = self.link or nominal_link(link_gbit, bus_factor("all_reduce", self.ranks))
        us_per_byte = link.us_per_byte_of("all_reduce", self.ranks)
        # A new link is taken to reach the same share of its speed as the measured one.
        speedup = link_gbit / self.link_gbit if self.link and self.link_gbit else 1.0
        latency_us = link.latency_us or 0.0
        if doubt == "latency":
            high_us = _HIGH_GLOO_LATENCY_US if self.on_gloo else _HIGH_NCCL_LATENCY_US
            latency_us = max((1 + _LATENCY_DOUBT) * latency_us, high_us)
        copy_us = self.copy_us_per_byte or 0.0
        # A transfer that shares a core with the backward pass gets at most half of it.
        contention_us = min(_COPIES_TO_SEND * copy_us, us_per_byte / 2) if self.on_cpu and self.link else 0.0
        contention_us *= 1 + _CONTENTION_DOUBT * (doubt == "contention")
        return Conditions(
            latency_us=latency_us,
            us_per_byte=max(contention_us, us_per_byte / speedup) * (1 + link.rate_doubt * (doubt == "rate")),
            channels=_GLOO_CHANNELS if self.on_gloo else 1,
            compress=bool(settings.compress),
            copy_us_per_byte=copy_us * ((not settings.bucket_views) + _COPIES_TO_COMPRESS * bool(settings.compress)),
            contention_us_per_byte=contention_us,
        )


def measure_passes(evidence: Evidence) -> list[MeasuredPasses]:
    """Return the passes that can be replayed, grouped by the wrappers that they reduce."""
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction)
    layout = BucketSizes.of(reduction.buckets)
    others = [
        other.steady_passes
        for rank, other in evidence.run.ranks.items()
        if reduction.has_reducer
        and rank != evidence.reference_rank
        and other.complete
        and other.has_kernels == trace.has_kernels
    ]
    groups = defaultdict(list)
    for key, backward in passes.items():
        own = pass_times(trace, backward)
        if own is not None and _has_steady_order(backward, reduction, layout):
            groups[_wrappers(backward)].append(_latest(own, [found[key] for found in others if key in found]))
    counts = Counter(_wrappers(backward) for backward in passes.values())
    step_count = len({step for step, _ in passes})
    return [_stacked(wrappers, counts[wrappers] / step_count, rows) for wrappers, rows in groups.items()]


def _wrappers(backward: BackwardPass) -> tuple[int, ...]:
    return tuple(sorted({bucket.wrapper for bucket in backward.buckets})) or (0,)


def _has_steady_order(backward: BackwardPass, reduction: Reduction, layout: BucketSizes) -> bool:
    """A layout names gradients by their place in the ready order, which a dynamic graph changes from pass to pass."""
    if not reduction.has_reducer:
        places = [slot.ready for slot in reduction.parameters if slot.ready is not None]
        return backward.end_gradient - backward.first_gradient == max(places, default=-1) + 1
    expected = layout.last_gradient[layout.positions_of(_wrappers(backward))]
    return bool(len(expected)) and np.array_equal(BucketSizes.of(backward.buckets).last_gradient, expected)


def _latest(own: PassTimes, others: Sequence[PassTimes]) -> PassTimes:
    """Ranks leave an all-reduce together, so the last bucket's arrival puts them on one clock."""
    ready_us, end_us = own.ready_us, own.end_us
    for other in others:
        shift_us = own.arrived_us - other.arrived_us
        if len(other.ready_us) == len(ready_us) and not np.isnan(shift_us):
            ready_us, end_us = np.maximum(ready_us, other.ready_us + shift_us), max(end_us, other.end_us + shift_us)
    return PassTimes(ready_us, own.forward_start_us, own.start_us, end_us, own.arrived_us)


def _stacked(wrappers: tuple[int, ...], per_step: float, rows: Sequence[PassTimes]) -> MeasuredPasses:
    origin_us = np.array([row.forward_start_us for row in rows])
    gradient_count = min(len(row.ready_us) for row in rows)
    return MeasuredPasses(
        wrappers=wrappers,
        per_step=per_step,
        ready_us=np.array([row.ready_us[:gradient_count] for row in rows]) - origin_us[:, None],
        start_us=np.array([row.start_us for row in rows]) - origin_us,
        end_us=np.array([row.end_us for row in rows]) - origin_us,
        arrived_us=np.array([row.arrived_us for row in rows]) - origin_us,
    )


def measure_hardware(evidence: Evidence, has_other_ranks: bool) -> Hardware:
    run, trace = evidence.run, evidence.reference.trace
    ranks = run.world_size if has_other_ranks and run.world_size else _ASSUMED_RANKS
    ranks_missing = has_other_ranks and sum(each.complete for each in run.ranks.values()) < ranks
    on_gloo = has_other_ranks and (trace.header.backend == "gloo" or not trace.has_kernels)
    samples = _measure_transfers(evidence, shared_link=on_gloo) if has_other_ranks else []
    link = measured_link(samples, bus_factor("all_reduce", ranks))
    if link and ranks_missing:
        link = replace(link, rate_doubt=max(link.rate_doubt, _RATE_DOUBT_WITH_RANKS_MISSING))
    return Hardware(
        ranks=ranks,
        ranks_missing=ranks_missing,
        link=link,
        link_gbit=evidence.assumptions.link_gbit or (link.bus_gbit if link else None),
        copy_us_per_byte=_measure_copying(evidence),
        on_gloo=on_gloo,
        on_cpu=not trace.has_kernels,
    )


def _measure_transfers(evidence: Evidence, shared_link: bool) -> list[LinkSample]:
    """Return the steady buckets' transfers without their waiting. Those that shared the link count as one."""
    matching, trace = evidence.matching, evidence.reference.trace
    transfer_us = matching.transfer_us[matching.calls.rows[evidence.reference_rank]]
    # Without shapes only the record has the sizes, and it also tells that no hook shrank them.
    unhooked = trace.record is not None and not any(wrapper.comm_hook for wrapper in trace.record.wrappers)
    spans = [
        (end_us - float(transfer_us[position]), end_us, size_bytes)
        for backward in steady_passes(trace, evidence.reference.reduction).values()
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


def _measure_copying(evidence: Evidence) -> float | None:
    """Return the time per byte of a copy between gradients and buckets, on the device that holds them."""
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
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
