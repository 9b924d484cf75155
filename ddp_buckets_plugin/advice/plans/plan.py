"""The plan for a set of settings. It begins with what they do to DDP's buckets, and the cap to recommend."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.layout import name_split, what_is_sharded, with_reasons
from ddp_buckets_plugin.advice.plans.bucket_settings import (
    cap_label,
    describe_change,
    describe_step,
    layout_notes,
    lines_to_paste,
    summarise,
    timing_notes,
)
from ddp_buckets_plugin.advice.plans.crash import plan_from_crash
from ddp_buckets_plugin.advice.plans.fit import with_fit
from ddp_buckets_plugin.advice.plans.scale import with_outcome
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.units import counted, format_time
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.schema.plan import CapPoint, Plan, Recommendation, WhatIf
from ddp_buckets_plugin.strategies.strategy import why_no_sizes
from ddp_buckets_plugin.whatif.analysis import Analysis
from ddp_buckets_plugin.whatif.bucket_settings import best_cap, in_ms, memory_change_of, sweep_caps
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.replay import BucketSizes
from ddp_buckets_plugin.whatif.scale import Scaler
from ddp_buckets_plugin.whatif.settings import JOB_SETTINGS, asks_about_scale, check_what_if, with_changes
from ddp_buckets_plugin.whatif.timeline import replay_timeline

#: The strategies of jobs for which wrapping the model in DDP is a choice.
_CAN_WRAP = ("manual", "none", "data_parallel")
_NOT_DDP = "The job does not use DDP, so it has no buckets to plan."


def make_plan(analysis: Analysis, what_if: WhatIf) -> Plan:
    check_what_if(what_if)
    if not analysis.facts.traced:
        no_trace = "The run has no readable trace, and a plan takes one."
        return plan_from_crash(analysis.facts, what_if) or _without_layout(what_if, WhatIf(), no_trace)
    scaler, settings = analysis.scaler, analysis.scaler.settings(what_if)
    plan = _plan_for_buckets(scaler, replace(what_if, memory_gib=None, **dict.fromkeys(JOB_SETTINGS)), settings)
    if asks_about_scale(what_if) or any(getattr(what_if, name) is not None for name in JOB_SETTINGS):
        plan = with_outcome(plan, scaler, what_if)
    return with_fit(replace(plan, what_if=what_if, current=scaler.fitter.current), analysis, what_if)


def _plan_for_buckets(scaler: Scaler, what_if: WhatIf, all_settings: WhatIf) -> Plan:
    planner = scaler.planner
    settings = with_changes(planner.current, what_if)
    can_wrap = planner.facts.strategy in _CAN_WRAP and not planner.facts.evidence.split.has_model_axis
    if not planner.knows_parameters or not (planner.reduction.has_reducer or can_wrap):
        return _for_link(planner, what_if, settings, _why_no_layout(planner))
    buckets, layout = planner.buckets(settings), planner.layout(settings)
    estimate, why_no_time = planner.estimate(settings), planner.why_no_time(settings)
    change_ms, uncertainty_ms = in_ms(estimate)
    memory_change_bytes = memory_change_of(planner, settings, layout)
    if planner.reduction.has_reducer and not scaler.fitter.why_no_peak(all_settings):
        memory_change_bytes = scaler.fitter.peak(all_settings).size_bytes - scaler.fitter.own_peak_bytes
    curve = sweep_caps(planner, settings, int(layout.size_bytes.sum()))
    reasons = {"step_change_ms": why_no_time, "recommendation": planner.why_no_advice(settings)}
    unknown = {key: reason for key, reason in reasons.items() if reason}
    if memory_change_bytes is None:
        unknown["memory_change_bytes"] = Reason.VIEWS_UNKNOWN
    return Plan(
        what_if=what_if,
        current=planner.current,
        buckets=with_reasons(_as_sent(planner, settings, buckets, layout)),
        step_change_ms=change_ms,
        uncertainty_ms=uncertainty_ms,
        step_ms=planner.step_us and planner.step_us / 1e3,
        memory_change_bytes=memory_change_bytes,
        summary=summarise(planner, settings, len(buckets), estimate, memory_change_bytes),
        code=_code(planner, settings),
        current_timeline=replay_timeline(planner, planner.current)
        if planner.has_other_ranks and planner.reduction.has_reducer
        else None,
        timeline=replay_timeline(planner, settings),
        curve=curve,
        recommendation=None if "recommendation" in unknown else _recommend(planner, settings, curve),
        notes=(*layout_notes(planner, what_if, settings), *(timing_notes(planner, settings) if estimate else ())),
        unknown=unknown,
    )


def make_recommended_plan(analysis: Analysis, what_if: WhatIf) -> Plan:
    """Return the plan at the recommended cap, unless ``what_if`` names a cap or asks about scale."""
    plan = make_plan(analysis, what_if)
    if what_if.bucket_cap_mb is not None or plan.scale or plan.recommendation is None or plan.recommendation.keep:
        return plan
    return make_plan(analysis, replace(what_if, bucket_cap_mb=plan.recommendation.bucket_cap_mb))


def planned_changes(analysis: Analysis) -> tuple[Change, ...]:
    """Return the changes of DDP's own settings that the planner is sure of, the largest gain first."""
    return tuple(
        Change(
            id=one.id,
            action="Compress the gradients to 16 bits"
            if one.id == "compression"
            else f"Use `bucket_cap_mb={one.settings.bucket_cap_mb:g}`",
            gain_us=one.estimate.gain_us,
            uncertainty_us=one.estimate.uncertainty_us,
            certainty="at_most" if analysis.planner.hardware.ranks_missing else "likely",
            code=lines_to_paste(one.settings, analysis.planner),
        )
        for one in analysis.better_settings
    )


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
        uncertainty_ms=in_ms(estimate)[1],
        step_ms=planner.step_us / 1e3,
        memory_change_bytes=0,
        summary=describe_step(estimate, planner.step_us),
        notes=tuple(timing_notes(planner, settings)),
        unknown=dict.fromkeys(("buckets", "recommendation"), reason),
    )


def _why_no_layout(planner: Planner) -> str:
    facts = planner.facts
    if facts.evidence.split.has_model_axis and not (planner.reduction.has_reducer or facts.sharding):
        return f"{name_split(facts.parallelism)}. There is no bucket cap to plan, only more replicas (`--ranks`)."
    if (sharding := planner.facts.sharding) and not planner.reduction.has_reducer:
        return f"{what_is_sharded(sharding)} There is no bucket cap to plan, only other ranks (`--ranks`) or links."
    if planner.trace.is_gpu_only:
        return Reason.GPU_ONLY
    if not len(planner.trace.gradients.end_us):
        return "The trace shows no backward pass, so there are no gradients to plan for. Profile a few training steps."
    if planner.reduction.has_reducer and (reason := planner.facts.buckets.unknown.get("predicted")):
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


def _code(planner: Planner, settings: WhatIf) -> str | None:
    """Only these are arguments of DDP's, so the other settings need no edit."""
    names = ("bucket_cap_mb", "bucket_views", "compress")
    edited = any(getattr(settings, name) != getattr(planner.current, name) for name in names)
    return lines_to_paste(settings, planner) if edited or not planner.reduction.has_reducer else None


def _recommend(planner: Planner, settings: WhatIf, curve: tuple[CapPoint, ...]) -> Recommendation | None:
    if (best := best_cap(planner, settings, curve)) is None:
        return None
    own, point = replace(settings, bucket_cap_mb=planner.current.bucket_cap_mb), best.point
    if point is None:
        change_ms, uncertainty_ms = in_ms(planner.estimate(own))
        reason = "no other would shorten the step"
        if best.gain.gain_us >= 1:
            noise = format_time(max(best.gain.uncertainty_us or 0.0, planner.noise_us))
            gain = format_time(best.gain.gain_us)
            reason = f"another would gain at most {gain} a step, which is within the noise (± {noise})"
        return Recommendation(
            keep=True,
            bucket_cap_mb=None if own.bucket_cap_mb == "default" else own.bucket_cap_mb,
            step_change_ms=change_ms,
            uncertainty_ms=uncertainty_ms,
            text=f"Keep {cap_label(own.bucket_cap_mb, planner)}: {reason}.",
            code=None,
        )
    return Recommendation(
        keep=False,
        bucket_cap_mb=point.bucket_cap_mb,
        step_change_ms=point.step_change_ms,
        uncertainty_ms=point.uncertainty_ms,
        text=(
            f"Use `bucket_cap_mb={point.bucket_cap_mb:g}`: with {counted(point.bucket_count, 'bucket')} the step "
            f"would be {describe_change(best.gain, planner.step_us or 0.0)} than with "
            f"{cap_label(own.bucket_cap_mb, planner)}."
        ),
        code=lines_to_paste(replace(settings, bucket_cap_mb=point.bucket_cap_mb), planner),
    )
