"""The run's link and device as measured, and what a collective would cost on other ranks and links."""

import math
from collections import Counter
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.link import Fabric, Link, link_from_tests, measured_link, nominal_link, sold_gbit
from ddp_buckets_plugin.model.collective import PACKET_BYTES, SEND_RECV, bus_factor
from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.limits import GLOO_LATENCY_US, GUESS_ERROR, NCCL_LATENCY_US
from ddp_buckets_plugin.model.reduction import BackwardPass
from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from ddp_buckets_plugin.model.trace import NO_INDEX, ReducerAction, Trace
from ddp_buckets_plugin.rank.passes import launching_span, steady_passes
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.strategies.ddp.rule import DEFAULT_CAP_BYTES
from ddp_buckets_plugin.whatif.replay import Conditions

#: A quantity to take at the bad end of what the run allows.
WorstCase = Literal["rate", "latency", "contention"]
#: A trace of one process is planned for one such host.
_USUAL_RANKS_PER_HOST = 8
#: A run on the GPUs of one host says nothing of the network, which is rarely as fast as the link between them.
_USUAL_NETWORK_GBIT = 100.0
#: Gloo has two worker threads; NCCL has one stream.
_GLOO_CHANNELS = 2
#: What each further hand-over between ranks adds to a collective.
_GLOO_HOP_US = 200.0
_NCCL_HOP_US = 3.0
#: A compressing hook reads and writes a bucket twice, each time three quarters of the bytes that a copy does.
_COPIES_TO_COMPRESS = 1.5
#: The CPU time of sending a byte over TCP, in copies of it, which follow the host's speed as a fixed time would not.
#: It was fitted with benchmarks/planner.py, and agrees with the rule of thumb of one cycle for each bit.
_COPIES_TO_SEND = 24
#: The share by which an assumed CPU time may be off: that of sending, and that of FSDP2's Python.
CPU_TIME_ERROR = 0.5


class Hardware(Struct, frozen=True, kw_only=True):
    ranks: int
    #: Those that hold one copy of the model between them. Only the replicas exchange gradients.
    ranks_per_replica: int
    ranks_per_host: int
    ranks_missing: bool
    #: From the run's own transfers or, where it has none, from a link test. None without either.
    link: Link | None
    #: What the user or a link test says of the link, else the bus bandwidth that it reached.
    link_gbit: float | None
    is_link_stated: bool
    #: The speeds of the link tests within a host and between hosts.
    tested_host_gbit: float | None
    tested_network_gbit: float | None
    copy_us_per_byte: float | None
    #: What sending takes from a backward pass on the CPU.
    contention_us_per_bus_byte: float
    on_gloo: bool
    on_cpu: bool

    @property
    def spans_hosts(self) -> bool:
        return self.ranks > self.ranks_per_host

    def knows_link(self, settings: WhatIf) -> bool:
        """With ranks missing, the run's own transfers hold an unknown amount of waiting."""
        is_given = settings.link_gbit != self.link_gbit or settings.host_link_gbit or settings.network_gbit
        return bool(is_given or self.is_link_stated or not self.ranks_missing)

    def ranks_of(self, settings: WhatIf) -> int:
        return settings.ranks or self.ranks

    def replicas_of(self, settings: WhatIf) -> int:
        return max(self.ranks_of(settings) // self.ranks_per_replica, 1)

    def leaves_host(self, settings: WhatIf) -> bool:
        return self.ranks_of(settings) > (settings.ranks_per_host or self.ranks_per_host)

    def network_gbit(self, settings: WhatIf) -> float | None:
        is_guess = not (self.spans_hosts or self.on_cpu) and settings.link_gbit == self.link_gbit
        if is_guess and settings.link_gbit:
            return settings.network_gbit or self.tested_network_gbit or min(settings.link_gbit, _USUAL_NETWORK_GBIT)
        return settings.network_gbit or settings.link_gbit

    def gbit(self, settings: WhatIf) -> float | None:
        """A ring goes at the pace of its slowest link."""
        if not self.leaves_host(settings):
            tested_gbit = self.tested_host_gbit if self.spans_hosts else None
            return settings.host_link_gbit or tested_gbit or settings.link_gbit or settings.network_gbit
        within = settings.host_link_gbit or (None if self.spans_hosts else settings.link_gbit)
        between = self.network_gbit(settings)
        return between and min(between, within if within and settings.ranks_per_host != 1 else math.inf)

    def fabric(self, settings: WhatIf, worst: WorstCase | None = None) -> Fabric:
        """Needs a measured link or a link speed in ``settings``."""
        link_gbit = self.gbit(settings) or 1.0
        link = self.link or nominal_link(
            link_gbit, bus_factor("all_reduce", max(self.ranks // self.ranks_per_replica, 2))
        )
        # A new link is taken to reach the same share of its speed as the measured one.
        speedup = link_gbit / self.link_gbit if self.link and self.link_gbit else 1.0
        is_measured = self.leaves_host(settings) == self.spans_hosts
        rate_error = max(link.rate_error, 0 if is_measured else GUESS_ERROR) * (worst == "rate")
        latency_us, hop_us = link.latency_us or 0.0, _GLOO_HOP_US if self.on_gloo else _NCCL_HOP_US
        if worst == "latency":
            high_us = GLOO_LATENCY_US if self.on_gloo else NCCL_LATENCY_US
            latency_us, hop_us = max((1 + link.rate_error) * latency_us, high_us), 2 * hop_us
        return Fabric(
            ranks=self.replicas_of(settings),
            measured_ranks=self.ranks // self.ranks_per_replica,
            latency_us=latency_us,
            hop_us=hop_us,
            us_per_bus_byte=max(self.contention_us_per_bus_byte, link.us_per_byte / link.bus_factor / speedup)
            * (1 + rate_error),
            on_gloo=self.on_gloo,
            on_one_host=not self.leaves_host(settings),
        )

    def conditions(self, settings: WhatIf, worst: WorstCase | None = None) -> Conditions:
        fabric, copy_us = self.fabric(settings, worst), self.copy_us_per_byte or 0.0
        contention_us = self.contention_us_per_bus_byte * (1 + CPU_TIME_ERROR * (worst == "contention"))
        return Conditions(
            latency_us=fabric.latency_us_of("all_reduce"),
            us_per_byte=fabric.us_per_byte_of("all_reduce"),
            channels=_GLOO_CHANNELS if self.on_gloo else 1,
            compress=bool(settings.compress),
            copy_us_per_byte=copy_us * ((not settings.bucket_views) + _COPIES_TO_COMPRESS * bool(settings.compress)),
            contention_us_per_byte=contention_us * fabric.wire_factor("all_reduce"),
        )


def hidden_share(worst: WorstCase | None) -> float:
    """A trace does not tell whether compute would hide all of an added transfer or none, so take the midpoint."""
    return 0.0 if worst == "contention" else 0.5


def measure_hardware(evidence: Evidence, has_other_ranks: bool) -> Hardware:
    run, trace = evidence.run, evidence.reference.trace
    ranks = run.world_size if has_other_ranks and run.world_size else _USUAL_RANKS_PER_HOST
    ranks_per_host = _ranks_per_host(evidence, ranks)
    ranks_missing = has_other_ranks and sum(each.complete for each in run.ranks.values()) < ranks
    on_gloo = has_other_ranks and (trace.header.backend == "gloo" or not trace.has_kernels)
    link, per_replica = None, (has_other_ranks and evidence.split.ranks_per_replica) or 1
    if has_other_ranks and evidence.strategy and evidence.strategy.replayable and ranks > per_replica:
        link = measured_link(_measure_transfers(evidence, on_gloo), bus_factor("all_reduce", ranks // per_replica))
    elif has_other_ranks:
        link = measured_link(_measure_all_calls(evidence, on_gloo), 1.0)
    if link and ranks_missing:
        # Without every rank's trace, a transfer's time may still hold waiting.
        link = replace(link, rate_error=max(link.rate_error, GUESS_ERROR))

    tests, sizes = run.all_of(LinkTest), np.array([float(DEFAULT_CAP_BYTES)])
    within, across = (link_from_tests(tests, "all_reduce", ranks, sizes, spans) for spans in (False, True))
    tested = across if ranks > ranks_per_host else within
    if not has_other_ranks and (tested := within or across) and tested.test:
        # A job that does not exist yet is planned for the ranks that the link was tested on.
        ranks = tested.test.world_size or ranks
        ranks_per_host = max(ranks, ranks_per_host) if tested is within else min(ranks_per_host, max(ranks // 2, 1))
    link = link or tested
    speeds = [link.bus_gbit] if link and not link.test else []
    # A link is named for its speed one way, which an all-reduce does not reach where both ways share it.
    one_way = link_from_tests(tests, SEND_RECV, 2, sizes, ranks > ranks_per_host)
    speeds += [sold_gbit(one) for one in (tested, one_way) if one]
    copy_us = _measure_copying(evidence)
    return Hardware(
        ranks=ranks,
        ranks_per_replica=per_replica,
        ranks_per_host=ranks_per_host,
        ranks_missing=ranks_missing,
        link=link,
        link_gbit=evidence.assumptions.link_gbit or max(speeds, default=None),
        is_link_stated=bool(evidence.assumptions.link_gbit or tested),
        tested_host_gbit=sold_gbit(within) if within and within.test and within.test.spans_hosts is False else None,
        tested_network_gbit=sold_gbit(across) if across and across.test and across.test.spans_hosts else None,
        copy_us_per_byte=copy_us,
        contention_us_per_bus_byte=_contention_us_per_bus_byte(evidence, link, copy_us or 0.0) if link else 0.0,
        on_gloo=on_gloo,
        on_cpu=not trace.has_kernels,
    )


def _ranks_per_host(evidence: Evidence, ranks: int) -> int:
    usages = [own.usage for own in evidence.run.ranks.values()]
    counts = Counter(usage.host for usage in usages)
    if len(usages) == ranks and None not in counts:
        return max(counts.values()) if len(counts) > 1 else max(ranks, _USUAL_RANKS_PER_HOST)
    visible = max(usage.visible_gpus for usage in usages)
    return visible if 1 < visible < ranks else max(visible, _USUAL_RANKS_PER_HOST)


def _measure_all_calls(evidence: Evidence, on_gloo: bool) -> list[LinkSample]:
    """Calls of any kind, by the bytes that they put on the link. Gloo's reduce-scatter is an all-reduce."""
    matching = evidence.matching
    rows = matching.calls.rows[evidence.reference_rank]
    twice = np.array([on_gloo and kind.operation == "reduce_scatter" for kind in matching.calls.kinds[rows]], np.bool_)
    calls = zip((matching.bus_bytes[rows] * (1 + twice)).tolist(), matching.link_us[rows].tolist(), strict=True)
    return [LinkSample(round(size), time_us) for size, time_us in calls if size > PACKET_BYTES and time_us > 0]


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


def _contention_us_per_bus_byte(evidence: Evidence, link: Link, copy_us_per_byte: float) -> float:
    """A transfer that shares a core with the backward pass gets at most half of it.

    Where the recorder measured how long the rank waited for a core, sending took no more than that.
    """
    table, matching = evidence.timing.table, evidence.matching
    if evidence.reference.trace.has_kernels:
        return 0.0
    limits_us = [_COPIES_TO_SEND * copy_us_per_byte, link.us_per_byte / link.bus_factor / 2]
    if table:
        rows = matching.calls.rows[evidence.reference_rank]
        sent_bytes = np.nansum(matching.bus_bytes[rows][among(matching.calls.step[rows], table.steps)])
        limits_us.append(table.cpu_wait_share.max() * table.mean_step_us * len(table.steps) / max(sent_bytes, 1))
    return float(np.nanmin(limits_us))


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
