"""What another cap, torch version, bucket views, compression or link would do to a run, and the cap to recommend."""

from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.advice.plans.batch import with_batch
from ddp_buckets_plugin.advice.plans.bucket_settings import (
    cap_label,
    describe_change,
    describe_step,
    hook_to_use,
    layout_notes,
    lines_to_paste,
    summarise,
    timing_notes,
)
from ddp_buckets_plugin.advice.plans.scale import asks_about_scale, with_scale
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.units import MIB, counted, format_time
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.changes import Change, describe_gain
from ddp_buckets_plugin.schema.plan import CapPoint, Plan, Recommendation, WhatIf
from ddp_buckets_plugin.schema.report import RunReport
from ddp_buckets_plugin.schema.statistics import Span
from ddp_buckets_plugin.schema.timeline import PhaseSpan, Timeline, Transfer
from ddp_buckets_plugin.strategies.strategy import why_no_sizes
from ddp_buckets_plugin.whatif.planner import VIEWS_UNKNOWN, Estimate, Planner, check_what_if, with_changes
from ddp_buckets_plugin.whatif.replay import BucketSizes
from ddp_buckets_plugin.whatif.scale import Scaler

_CAPS_MB = (1, 2, 4, 6, 10, 15, 25, 35, 50, 75, 100, 150, 250, 500, 1000)
_SMALL_CAPS_MB = (0.25, 0.5)
_SMALL_MODEL_BYTES = 8 * MIB
#: Among caps this close to the best, as a share of the step, fewer calls win: each has a cost on the host too.
_TIE = 0.005
#: The share of its uncertainty that counts against a cap. Most doubts move all caps alike, so the whole would
#: favour whichever changes least.
_CAUTION = 0.25
#: The strategies of jobs for which wrapping the model in DDP is a choice.
_CAN_WRAP = ("manual", "none", "data_parallel")
_NOT_DDP = "The job does not use DDP, so it has no buckets to plan."
_NOTE = "A replay, not a measurement. It ends when the optimizer can start."


class _SameRun:
    """A cache key by identity: a run's arrays cannot be hashed, and they never change."""

    def __init__(self, evidence: Evidence, report: RunReport) -> None:
        self.evidence, self.report = evidence, report

    def __hash__(self) -> int:
        return id(self.evidence)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameRun) and other.evidence is self.evidence and other.report is self.report


def make_plan(evidence: Evidence, report: RunReport, what_if: WhatIf) -> Plan:
    return replace(_plan_buckets(evidence, report, what_if), headline=_headline(report))


def _plan_buckets(evidence: Evidence, report: RunReport, what_if: WhatIf) -> Plan:
    check_what_if(what_if)
    plan = _plan_at_own_batch(evidence, report, replace(what_if, batch_size=None))
    if evidence.run.ranks and asks_about_scale(what_if):
        return with_scale(plan, _scaler_of(_SameRun(evidence, report)), what_if)
    sized = with_batch(plan, evidence, report, what_if.batch_size)
    if not (what_if.batch_size and sized.fit and sized.fit.fits is False):
        return sized
    scale = with_scale(plan, _scaler_of(_SameRun(evidence, report)), what_if).scale
    return replace(sized, notes=(scale.fit_summary, *sized.notes)) if scale and len(scale.curves) > 1 else sized


def _plan_at_own_batch(evidence: Evidence, report: RunReport, what_if: WhatIf) -> Plan:
    if not evidence.run.ranks:
        return _without_layout(what_if, WhatIf(), "The run has no readable trace, and a plan takes one.")
    planner = _planner_of(_SameRun(evidence, report))
    settings = with_changes(planner.current, what_if)
    if not planner.knows_parameters or not (planner.reduction.has_reducer or report.strategy in _CAN_WRAP):
        return _for_link(planner, what_if, settings, _why_no_layout(planner))
    buckets, layout = planner.buckets(settings), planner.layout(settings)
    estimate, why_no_time = planner.estimate(settings), planner.why_no_time(settings)
    change_ms, uncertainty_ms = _in_ms(estimate)
    memory_change_bytes = _memory_change_bytes(planner, settings, layout)
    curve = _sweep(planner, settings, int(layout.size_bytes.sum()))
    reasons = {"step_change_ms": why_no_time, "recommendation": planner.why_no_advice(settings)}
    unknown = {key: reason for key, reason in reasons.items() if reason}
    if memory_change_bytes is None:
        unknown["memory_change_bytes"] = VIEWS_UNKNOWN
    return Plan(
        what_if=what_if,
        current=planner.current,
        buckets=_as_sent(planner, settings, buckets, layout),
        step_change_ms=change_ms,
        uncertainty_ms=uncertainty_ms,
        step_ms=planner.step_us and planner.step_us / 1e3,
        memory_change_bytes=memory_change_bytes,
        summary=summarise(planner, settings, len(buckets), estimate, memory_change_bytes),
        code=_code(planner, settings),
        current_timeline=_replay_timeline(planner, planner.current)
        if planner.has_other_ranks and planner.reduction.has_reducer
        else None,
        timeline=_replay_timeline(planner, settings),
        curve=curve,
        recommendation=None if "recommendation" in unknown else _recommend(planner, settings, curve),
        notes=(*layout_notes(planner, what_if, settings), *(timing_notes(planner, settings) if estimate else ())),
        unknown=unknown,
    )


def make_recommended_plan(evidence: Evidence, report: RunReport, what_if: WhatIf) -> Plan:
    """Return the plan at the recommended cap, unless ``what_if`` names a cap or asks about scale."""
    plan = make_plan(evidence, report, what_if)
    if what_if.bucket_cap_mb is not None or plan.scale or plan.recommendation is None or plan.recommendation.keep:
        return plan
    return make_plan(evidence, report, replace(what_if, bucket_cap_mb=plan.recommendation.bucket_cap_mb))


# A slider asks about one run many times. Each entry keeps its run in memory, so there are few.
@lru_cache(maxsize=2)
def _planner_of(run: _SameRun) -> Planner:
    return Planner(run.evidence, run.report)


@lru_cache(maxsize=2)
def _scaler_of(run: _SameRun) -> Scaler:
    return Scaler(run.evidence, _planner_of(run))


def planned_changes(evidence: Evidence, report: RunReport, plan: Plan) -> tuple[Change, ...]:
    """Return another cap and compression, each if it gains beyond the noise. ``plan`` is that of no what-if."""
    planner, changes = _planner_of(_SameRun(evidence, report)), []
    if plan.step_change_ms is None or report.sync.status == "diverging":
        return ()
    options = [("compression", "Compress the gradients to 16 bits", replace(planner.current, compress=True))]
    if planner.current.compress is not False or not hook_to_use(planner, None):
        options = []
    if plan.recommendation and not plan.recommendation.keep:
        cap = plan.recommendation.bucket_cap_mb
        options.append(("bucket-cap", f"Use `bucket_cap_mb={cap:g}`", replace(planner.current, bucket_cap_mb=cap)))
    for id, action, settings in options:
        estimate = planner.estimate(settings)
        # On the CPU, casting and summing 16-bit numbers costs more than the replay knows.
        margin = 2 if id == "compression" and planner.hardware.on_cpu else 1
        if estimate and -estimate.change_us > max(margin * estimate.uncertainty_us, planner.noise_us):
            change = Change(
                id=id,
                action=action,
                gain_us=-estimate.change_us,
                uncertainty_us=estimate.uncertainty_us,
                certainty="at_most" if planner.hardware.ranks_missing else "likely",
                code=lines_to_paste(settings, planner),
            )
            changes.append(change)
    return tuple(sorted(changes, key=lambda change: -change.gain_us))


def _headline(report: RunReport) -> str | None:
    if report.sync.status == "diverging":
        return "Fix the replicas before anything else: they drift apart."
    first = next(iter(report.changes), None)
    return f"{first.action} to gain {describe_gain(first, report.summary.mean_step_us)}." if first else None


def _without_layout(what_if: WhatIf, current: WhatIf, reason: str) -> Plan:
    unknown = dict.fromkeys(("buckets", "step_change_ms", "memory_change_bytes", "recommendation"), reason)
    return Plan(what_if=what_if, current=current, buckets=(), step_change_ms=None, summary=reason, unknown=unknown)


def _for_link(planner: Planner, what_if: WhatIf, settings: WhatIf, reason: str) -> Plan:
    """A run without buckets to plan still has traffic, which another link would change."""
    plan = _without_layout(what_if, planner.current, reason)
    if what_if.link_gbit is None or not (planner.refusal and planner.step_us):
        return plan
    estimate = Estimate(0.0, 0.0) if settings == planner.current else planner.estimate(settings)
    if estimate is None:
        return plan
    return replace(
        plan,
        step_change_ms=estimate.change_us / 1e3,
        uncertainty_ms=estimate.uncertainty_us / 1e3,
        step_ms=planner.step_us / 1e3,
        memory_change_bytes=0,
        summary=describe_step(estimate, planner.step_us),
        notes=tuple(timing_notes(planner, settings)),
        unknown=dict.fromkeys(("buckets", "recommendation"), reason),
    )


def _why_no_layout(planner: Planner) -> str:
    if (sharding := planner.report.sharding) and not planner.reduction.has_reducer:
        return f"{sharding.summary} There is no bucket cap to plan, only other ranks (`--ranks`) or links."
    if not len(planner.trace.gradients.end_us):
        return "The trace shows no backward pass, so there are no gradients to plan for. Profile a few training steps."
    if planner.reduction.has_reducer and (reason := planner.report.buckets.unknown.get("predicted")):
        return reason
    if planner.reduction.parameters and not planner.reduction.wrappers and not planner.reduction.has_reducer:
        return "The ranks hold different parts of the model, so DDP's buckets do not apply to this job."
    return _NOT_DDP if planner.knows_parameters else why_no_sizes(planner.trace)


def _as_sent(
    planner: Planner, settings: WhatIf, buckets: tuple[Bucket, ...], layout: BucketSizes
) -> tuple[Bucket, ...]:
    sizes = (layout.compressed_bytes if settings.compress else layout.size_bytes).tolist()
    if planner.reduction.has_reducer and settings.compress is None:
        sizes = [None] * len(buckets)
    return tuple(replace(each, wire_bytes=size, as_predicted=None) for each, size in zip(buckets, sizes, strict=True))


def _memory_change_bytes(planner: Planner, settings: WhatIf, layout: BucketSizes) -> int | None:
    """The buckets hold each gradient once whatever the cap, so only copies of them come or go."""
    current, total_bytes = planner.current, int(layout.size_bytes.sum())
    shrunk = layout.compressed_bytes[layout.compressed_bytes < layout.size_bytes]
    hook_bytes = (bool(settings.compress) - bool(current.compress)) * int(shrunk.max(initial=0))
    if not planner.reduction.has_reducer:
        return hook_bytes + (0 if settings.bucket_views else total_bytes)
    if settings.bucket_views == current.bucket_views:
        return hook_bytes
    if current.bucket_views is None:
        return None
    if not settings.bucket_views:
        return hook_bytes + total_bytes
    memory = planner.report.memory
    saving_bytes = memory.view_saving_bytes if memory.view_peak_saving_bytes is None else memory.view_peak_saving_bytes
    return hook_bytes - (total_bytes if saving_bytes is None else saving_bytes)


def _code(planner: Planner, settings: WhatIf) -> str | None:
    """Only these are arguments of DDP's, so the other settings need no edit."""
    names = ("bucket_cap_mb", "bucket_views", "compress")
    edited = any(getattr(settings, name) != getattr(planner.current, name) for name in names)
    return lines_to_paste(settings, planner) if edited or not planner.reduction.has_reducer else None


def _in_ms(estimate: Estimate | None) -> tuple[float | None, float | None]:
    return (None, None) if estimate is None else (estimate.change_us / 1e3, estimate.uncertainty_us / 1e3)


def _sweep(planner: Planner, settings: WhatIf, total_bytes: int) -> tuple[CapPoint, ...]:
    """Return a point for each usual cap up to the first that holds the whole model, and for the run's own."""
    usual = (*(_SMALL_CAPS_MB if total_bytes < _SMALL_MODEL_BYTES else ()), *_CAPS_MB)
    caps = {float(cap) for cap, before in zip(usual, (0, *usual), strict=False) if before * MIB < total_bytes}
    if isinstance(planner.current.bucket_cap_mb, int | float):
        caps.add(planner.current.bucket_cap_mb)
    return tuple(_point(planner, settings, cap) for cap in sorted(caps))


def _point(planner: Planner, settings: WhatIf, cap_mb: float) -> CapPoint:
    candidate = replace(settings, bucket_cap_mb=cap_mb)
    change_ms, uncertainty_ms = _in_ms(planner.estimate(candidate))
    count = len(planner.layout(candidate))
    return CapPoint(bucket_cap_mb=cap_mb, bucket_count=count, step_change_ms=change_ms, uncertainty_ms=uncertainty_ms)


def _recommend(planner: Planner, settings: WhatIf, curve: tuple[CapPoint, ...]) -> Recommendation | None:
    """Weigh the best cap against the run's own, with the other settings of the what-if on both sides."""
    own = replace(settings, bucket_cap_mb=planner.current.bucket_cap_mb)
    step_us = planner.step_us or 0.0
    gains = [
        (point, gain)
        for point in curve
        if (gain := planner.estimate(replace(settings, bucket_cap_mb=point.bucket_cap_mb), against=own))
    ]
    if not gains:
        return None
    sure = [(point, gain) for point, gain in gains if -gain.change_us > max(gain.uncertainty_us, planner.noise_us)]
    if not sure:
        return _keep(planner, own, min((gain for _, gain in gains), key=lambda gain: gain.change_us))
    best_us = min(_cautious_us(gain) for _, gain in sure)
    close = [(point, gain) for point, gain in sure if _cautious_us(gain) <= best_us + _TIE * step_us]
    point, gain = min(close, key=lambda pair: (pair[0].bucket_count, _cautious_us(pair[1]), -pair[0].bucket_cap_mb))
    return Recommendation(
        keep=False,
        bucket_cap_mb=point.bucket_cap_mb,
        step_change_ms=point.step_change_ms,
        uncertainty_ms=point.uncertainty_ms,
        text=(
            f"Use `bucket_cap_mb={point.bucket_cap_mb:g}`: with {counted(point.bucket_count, 'bucket')} the step "
            f"would be {describe_change(gain, step_us)} than with {cap_label(own.bucket_cap_mb, planner)}."
        ),
        code=lines_to_paste(replace(settings, bucket_cap_mb=point.bucket_cap_mb), planner),
    )


def _cautious_us(estimate: Estimate) -> float:
    return estimate.change_us + _CAUTION * estimate.uncertainty_us


def _keep(planner: Planner, own: WhatIf, best: Estimate) -> Recommendation:
    change_ms, uncertainty_ms = _in_ms(planner.estimate(own))
    noise_us = max(best.uncertainty_us, planner.noise_us)
    reason = (
        f"another would gain at most {format_time(-best.change_us)} a step, which is within the noise "
        f"(± {format_time(noise_us)})"
        if best.change_us <= -1
        else "no other would shorten the step"
    )
    return Recommendation(
        keep=True,
        bucket_cap_mb=None if own.bucket_cap_mb == "default" else own.bucket_cap_mb,
        step_change_ms=change_ms,
        uncertainty_ms=uncertainty_ms,
        text=f"Keep {cap_label(own.bucket_cap_mb, planner)}: {reason}.",
        code=None,
    )


def _replay_timeline(planner: Planner, settings: WhatIf) -> Timeline | None:
    if planner.refusal or planner.why_no_time(settings):
        return None
    layout = planner.layout(settings)
    passes = max(planner.passes, key=lambda each: each.ready_us.shape[1])
    row = int(np.argsort(passes.end_us)[len(passes.end_us) // 2])
    played = planner.replay(passes, settings)
    backward_start_us, backward_end_us = float(passes.start_us[row]), float(played.backward_end_us[row])
    transfers, exposed_from_us = [], backward_end_us
    for column, position in enumerate(played.positions.tolist()):
        start_us, end_us = float(played.start_us[row, column]), float(played.end_us[row, column])
        exposed = Span(min(max(start_us, exposed_from_us), end_us), end_us)
        exposed_from_us = max(exposed_from_us, end_us)
        wire_bytes = int(played.wire_bytes[column])
        transfers.append(
            Transfer(
                name="all_reduce",
                role="bucket",
                bucket=position,
                bytes=wire_bytes,
                first_gradient_us=float(passes.ready_us[row, layout.first_gradient[position]]),
                ready_us=float(played.ready_us[row, column]),
                start_us=start_us,
                transfer_start_us=start_us,
                end_us=end_us,
                exposed=(exposed,) if exposed.start_us < end_us else (),
                exposed_us=end_us - exposed.start_us,
                algbw_bytes_per_s=wire_bytes * 1e6 / (end_us - start_us) if end_us > start_us else None,
            )
        )
    phases = (PhaseSpan("forward", 0.0, backward_start_us), PhaseSpan("backward", backward_start_us, backward_end_us))
    return Timeline(
        rank=None,
        step=None,
        duration_us=float(played.finish_us[row]),
        phases=tuple(phase for phase in phases if phase.end_us > phase.start_us),
        transfers=tuple(transfers),
        compute=(Span(0.0, backward_end_us),),
        notes=(_NOTE,),
    )
