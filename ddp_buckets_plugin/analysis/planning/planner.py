"""What a run says about the layout and the step time under other settings, and when it cannot say."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.analysis.link import Link, measured_link, nominal_link
from ddp_buckets_plugin.analysis.planning.passes import PassTimes, launching_span, pass_times, steady_passes
from ddp_buckets_plugin.analysis.planning.replay import (
    BucketSizes,
    Conditions,
    MeasuredPasses,
    Replay,
    replay,
    without_contention,
)
from ddp_buckets_plugin.analysis.statistics import step_noise_us
from ddp_buckets_plugin.analysis.strategies.ddp.prediction import PlannedBucket, can_predict, rebucket
from ddp_buckets_plugin.analysis.strategies.ddp.rule import (
    DEFAULT_CAP_BYTES,
    FIRST_LIMIT_BYTES,
    always_limits_first_bucket,
    limits_for,
    names_release,
)
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.collective import bus_factor
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.run import LARGEST_SETTING, SLOWEST_LINK_GBIT
from ddp_buckets_plugin.model.side_files import LinkSample
from ddp_buckets_plugin.model.trace import NO_INDEX, ReducerAction, Times, Trace
from ddp_buckets_plugin.model.units import MIB, format_time
from ddp_buckets_plugin.schema.buckets import Bucket, Cap
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RunReport

#: The share of any change that is put down to what the replay leaves out.
_UNMODELLED_SHARE = 0.2
_NO_PASSES = "The window has no steady backward pass with ready times. Profile a few steps after the third."
_NO_LINK = "The run has no timed transfer to learn the link's speed from. Give that speed (`--link-gbit`)."
_LAST_WITH_FIRST_LIMIT = "2.3"
#: Undoes the rounding of a cap such as 0.1 MiB to whole bytes.
_CAP_DECIMALS = 5
#: The share of the step by which the replay of the run's own settings may miss what happened.
_LARGEST_MISS = 0.25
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


class Estimate(Struct, frozen=True):
    change_us: float
    uncertainty_us: float


class Planner:
    """Measures a run once and remembers layouts, so that each further question is quick."""

    def __init__(self, evidence: Evidence, report: RunReport) -> None:
        self.trace, self.reduction, self.report = evidence.reference.trace, evidence.reference.reduction, report
        self.replayable = evidence.strategy is not None and evidence.strategy.replayable
        #: False for one process, whose step holds no transfers yet.
        self.has_other_ranks = bool(self.reduction.has_reducer or self.reduction.buckets) and report.world_size != 1
        #: Without them there is no layout to ask about.
        self.knows_parameters = can_predict(self.reduction.wrappers) and self.reduction.omissions is None
        self.hardware = measure_hardware(evidence, self.has_other_ranks)
        self.current = replace(_current_settings(self.trace, self.reduction, report), link_gbit=self.hardware.link_gbit)
        self.passes = measure_passes(evidence)
        steps_us = [step.duration_us for step in report.steps if step.steady and step.duration_us]
        self.step_us = report.summary.step_us if steps_us else None
        #: The least change worth acting on.
        self.noise_us = step_noise_us(steps_us)
        self._own_layout = BucketSizes.of(self.reduction.buckets)
        self._layouts: dict[tuple[int, ...], BucketSizes] = {}
        self._refusal = _why_not_replayable(evidence, report) or (None if self.passes and self.step_us else _NO_PASSES)
        if (
            self.knows_parameters
            and self.reduction.has_reducer
            and self.hardware.link
            and self.step_us
            and not self._refusal
        ):
            conditions = self.hardware.conditions(self.current)
            self.passes = [without_contention(each, self._own_layout, conditions) for each in self.passes]
            self._refusal = _why_unfaithful(self.passes, self._own_layout, conditions, self.step_us)

    def keeps_layout(self, settings: WhatIf) -> bool:
        """Whether these are the run's own limits, which need not be known for that."""
        if not (self.reduction.has_reducer and self.reduction.buckets):
            return False
        if self.current.bucket_cap_mb is None:
            return settings.bucket_cap_mb is None
        return _limits_of(settings) == _limits_of(self.current)

    def buckets(self, settings: WhatIf) -> tuple[Bucket, ...]:
        if self.keeps_layout(settings):
            return self.report.buckets.observed
        return tuple(each.bucket for each in self._rebucket(_limits_of(settings)))

    def layout(self, settings: WhatIf) -> BucketSizes:
        if self.keeps_layout(settings):
            return self._own_layout
        limits = _limits_of(settings)
        if limits not in self._layouts:
            self._rebucket(limits)
        return self._layouts[limits]

    def why_no_time(self, settings: WhatIf) -> str | None:
        return self._refusal or (None if settings.link_gbit else _NO_LINK)

    def replay(self, passes: MeasuredPasses, settings: WhatIf, doubt: Doubt | None = None) -> Replay:
        return replay(passes, self.layout(settings), self.hardware.conditions(settings, doubt))

    def estimate(self, settings: WhatIf, against: WhatIf | None = None) -> Estimate | None:
        """Return the change in step time from the measured step, or from the step under ``against``."""
        if self.why_no_time(settings):
            return None
        baseline = against or (self.current if self.has_other_ranks and self.reduction.has_reducer else None)
        likely_us = self._changes_us(settings, baseline, None)
        change_us = _typical_us(likely_us)
        doubts_us = (
            *(_typical_us(self._changes_us(settings, baseline, doubt)) - change_us for doubt in get_args(Doubt)),
            *(float(each.std()) / math.sqrt(len(each)) for each in likely_us),
            change_us * _UNMODELLED_SHARE,
        )
        return Estimate(change_us, math.hypot(*doubts_us))

    def _changes_us(self, settings: WhatIf, baseline: WhatIf | None, doubt: Doubt | None) -> list[Times]:
        """Both sides are replayed, so that what the model gets wrong about both cancels out."""
        changes_us = []
        for passes in self.passes:
            # Without DDP the pass is over when it ends, or when the last call of a hand-written loop does.
            before_us = (
                np.fmax(passes.end_us, passes.arrived_us)
                if baseline is None
                else self.replay(passes, baseline, doubt).finish_us
            )
            changes_us.append(passes.per_step * (self.replay(passes, settings, doubt).finish_us - before_us))
        return changes_us

    def _rebucket(self, limits: tuple[int, ...]) -> list[PlannedBucket]:
        planned = rebucket(self.trace, self.reduction, limits) or []
        self._layouts[limits] = BucketSizes.of([each.contents for each in planned])
        return planned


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


def _typical_us(changes_us: list[Times]) -> float:
    return sum(float(np.median(each)) for each in changes_us)


def check_what_if(what_if: WhatIf) -> None:
    cap, link_gbit = what_if.bucket_cap_mb, what_if.link_gbit
    if cap is not None and cap != "default" and not 0 <= cap <= LARGEST_SETTING:
        raise UsageError(f"the cap must be `default` or from 0 to {LARGEST_SETTING:,.0f} MiB, not {cap:g}")
    if link_gbit is not None and not SLOWEST_LINK_GBIT <= link_gbit <= LARGEST_SETTING:
        raise UsageError(f"the link's speed must be from 1 kbit/s to {LARGEST_SETTING:,.0f} Gbit/s, not {link_gbit:g}")
    if what_if.batch_size is not None and not 1 <= what_if.batch_size <= LARGEST_SETTING:
        raise UsageError(f"the batch size must be from 1 to {LARGEST_SETTING:,.0f}, not {what_if.batch_size}")
    if what_if.torch_version is not None:
        always_limits_first_bucket(what_if.torch_version)


def _current_settings(trace: Trace, reduction: Reduction, report: RunReport) -> WhatIf:
    """Return the run's settings, apart from the link's speed."""
    recorded = trace.record.torch_version if trace.record else ""
    own = WhatIf(torch_version=recorded if names_release(recorded) else None)
    if not reduction.has_reducer:
        return own
    own = replace(own, bucket_views=reduction.bucket_views, compress=_compresses(reduction))
    with_cap = _with_cap(own, report.buckets.cap)
    # No single cap stands for a list of caps, for wrappers that differ, or for a layout that the rule does not explain.
    planned = rebucket(trace, reduction, _limits_of(with_cap)) or []
    explained = Counter(each.bucket.bytes for each in planned) == Counter(each.size_bytes for each in reduction.buckets)
    return with_cap if explained or (planned and not reduction.buckets) else own


def _compresses(reduction: Reduction) -> bool | None:
    """Whether the buckets are sent in 16 bits. None if they are sent neither so nor as they are."""
    sent = [bucket for bucket in reduction.buckets if bucket.wire_bytes and bucket.size_bytes]
    layout, wire_bytes = BucketSizes.of(sent), [bucket.wire_bytes for bucket in sent]
    if wire_bytes == layout.size_bytes.tolist():
        return False
    return True if wire_bytes == layout.compressed_bytes.tolist() else None


def _with_cap(own: WhatIf, cap: Cap) -> WhatIf:
    if cap.assumed_mb is None:
        return own
    small_first = cap.first_limit_bytes == FIRST_LIMIT_BYTES
    if small_first and cap.assumed_mb * MIB == DEFAULT_CAP_BYTES:
        return replace(own, bucket_cap_mb="default")
    # Only torch up to 2.3 closes the first bucket at 1 MiB under a cap of the user's.
    version = own.torch_version or (_LAST_WITH_FIRST_LIMIT if small_first else None)
    return replace(own, bucket_cap_mb=round(cap.assumed_mb, _CAP_DECIMALS), torch_version=version)


def with_changes(current: WhatIf, what_if: WhatIf) -> WhatIf:
    asked = {name: getattr(what_if, name) for name in what_if.__struct_fields__}
    return replace(current, **{name: value for name, value in asked.items() if value is not None})


def _limits_of(settings: WhatIf) -> tuple[int, ...]:
    cap = settings.bucket_cap_mb
    return limits_for(None if cap == "default" else cap, settings.torch_version)


def _why_not_replayable(evidence: Evidence, report: RunReport) -> str | None:
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction).values()
    carriers = [len(positions) for backward in passes for positions in backward.sent_by]
    hook = " ".join(wrapper.comm_hook or "" for wrapper in trace.record.wrappers) if trace.record else ""
    faults = (
        (not trace.complete, "The trace was cut short, so its times are incomplete. Profile the job again."),
        (
            any(each.compiled for each in evidence.run.ranks.values()),
            "Under `torch.compile` the cap also decides where the graph is split, which moves the gradients' ready "
            "times. Time each cap and use `ddp-buckets compare`.",
        ),
        (
            not (evidence.strategy and evidence.strategy.replayable)
            or (not reduction.has_reducer and any(call.operation == "reduce_scatter" for call in trace.collectives)),
            "The job shares its work between devices without DDP, so its gradients are not ready when they would be "
            "under DDP. Plan from a trace of one GPU.",
        ),
        (
            max(carriers, default=1) > 1 or _compresses(reduction) is None or "powersgd" in hook.lower(),
            "A comm hook such as PowerSGD transforms the buckets before it sends them, which the replay does not "
            "model. Time each setting and use `ddp-buckets compare`.",
        ),
        (
            min(carriers, default=1) == 0,
            "Some buckets were not sent, and with another cap others would be skipped. Time each cap and use "
            "`ddp-buckets compare`.",
        ),
        (
            any(slot.sparse for bucket in reduction.buckets for slot in bucket.slots),
            "The trace does not say how many bytes a sparse gradient sends, and its transfer holds up the others.",
        ),
        (
            report.buckets.rebuilds.repeated,
            "The buckets are rebuilt again and again, so there is no steady step to replay. Wrap the model once.",
        ),
        (
            trace.header.backend == "nccl" and not trace.has_kernels,
            "The trace has no GPU kernels, and the host's times only show when work was queued. Add "
            "`ProfilerActivity.CUDA` to the profiler's activities.",
        ),
    )
    return next((reason for applies, reason in faults if applies), None)


def _why_unfaithful(
    groups: Sequence[MeasuredPasses], layout: BucketSizes, conditions: Conditions, step_us: float
) -> str | None:
    """Replay the run's own settings: what cannot reproduce the run cannot predict a change to it."""
    for passes in groups:
        misses_us = replay(passes, layout, conditions).end_us[:, -1] - passes.arrived_us
        misses_us = misses_us[~np.isnan(misses_us)]
        if len(misses_us) and (miss_us := abs(float(np.median(misses_us)))) > _LARGEST_MISS * step_us:
            return (
                f"A replay of the run's own settings misses the last bucket's arrival by {format_time(miss_us)} of a "
                f"{format_time(step_us)} step. Something besides size and ready time decides when buckets arrive, "
                "such as other traffic, a busy host or a rank whose trace is missing."
            )
    return None


def measure_passes(evidence: Evidence) -> list[MeasuredPasses]:
    """Return the passes that can be replayed, grouped by the wrappers that they reduce."""
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction)
    layout = BucketSizes.of(reduction.buckets)
    others = [
        other.steady_passes
        for rank, other in evidence.run.ranks.items()
        if (reduction.has_reducer or reduction.buckets)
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
