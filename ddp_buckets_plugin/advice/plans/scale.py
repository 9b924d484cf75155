"""A plan for another job, other ranks or another strategy: its curves and its sentences."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.layout import name_split
from ddp_buckets_plugin.advice.plans.bucket_settings import describe_step, timing_notes
from ddp_buckets_plugin.advice.plans.fit import job_of, lines_for, strategy_label
from ddp_buckets_plugin.advice.plans.job_lines import name_settings
from ddp_buckets_plugin.model.limits import LARGE_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, sentence_case
from ddp_buckets_plugin.schema.memory import PHASE_WORDS
from ddp_buckets_plugin.schema.plan import Plan, Scale, ScaleCurve, ScalePoint, WhatIf
from ddp_buckets_plugin.whatif.bucket_settings import in_ms
from ddp_buckets_plugin.whatif.memory.playback import Scaling
from ddp_buckets_plugin.whatif.scale import Projection, Scaler
from ddp_buckets_plugin.whatif.settings import asks_about_scale

_CHARTED_RANKS = tuple(2**power for power in range(13))
_MODEL = (
    "This is a model, not a measurement. It keeps each rank's batch and compute, and knows nothing of stragglers or "
    "congestion, so its range widens with the distance from the run."
)


def with_outcome(plan: Plan, scaler: Scaler, what_if: WhatIf) -> Plan:
    """``plan`` is that for DDP's buckets, with the job's other settings as they ran."""
    planner, settings = scaler.planner, scaler.settings(what_if)
    outcome = scaler.outcome(settings)
    estimate = outcome.estimate
    reasons = {"step_change_ms": scaler.why_no_time(settings), "memory_change_bytes": scaler.why_no_memory(settings)}
    has_buckets = scaler.can_move and settings.strategy in ("ddp", "zero_redundancy")
    if not has_buckets or scaler.changes_work(settings):
        # The replays and the advice on the cap hold for DDP and the run's own passes.
        plan = replace(plan, current_timeline=None, timeline=None, curve=(), recommendation=None, unknown={})
        plan = replace(plan, buckets=plan.buckets if has_buckets else ())
    timing = timing_notes(planner, settings) if estimate and estimate.change_us and asks_about_scale(what_if) else ()
    notes = (*_notes(scaler, what_if, settings), *(plan.notes if plan.code and has_buckets else ()), *timing)
    return replace(
        plan,
        step_change_ms=estimate.change_us / 1e3 if estimate else None,
        uncertainty_ms=in_ms(estimate)[1],
        step_ms=planner.step_us and planner.step_us / 1e3,
        memory_change_bytes=outcome.memory_change_bytes,
        summary=scaler.why_not(settings) or _summary(scaler, what_if, settings, outcome),
        code=None if scaler.why_not(settings) else lines_for(scaler, settings),
        scale=_scale(scaler, what_if) if asks_about_scale(what_if) else None,
        notes=tuple(dict.fromkeys(notes)),
        unknown={key: reason for key, reason in (plan.unknown | reasons).items() if reason},
    )


def _label(scaler: Scaler, strategy: str | None) -> str:
    return strategy_label(scaler, strategy) or "the run's own strategy"


def _point(scaler: Scaler, settings: WhatIf, has_batch: bool) -> ScalePoint:
    point = scaler.outcome(settings).point
    is_known = has_batch and point.fits is not None
    return replace(point, max_batch_size=scaler.fitter.largest_batch(settings)) if is_known else point


def _scale(scaler: Scaler, what_if: WhatIf) -> Scale:
    settings = scaler.settings(what_if)
    hardware, own = scaler.planner.hardware, scaler.planner.facts.strategy or "none"
    ranks, budget = scaler.fitter.ranks_of(settings), scaler.fitter.room_bytes(settings)
    counts = sorted({*(each * hardware.ranks_per_replica for each in _CHARTED_RANKS), ranks, scaler.own_ranks})
    curves = []
    for strategy in scaler.strategies:
        moved = scaler.settings(replace(what_if, strategy=strategy))
        points = tuple(_point(scaler, replace(moved, ranks=each), has_batch=each == ranks) for each in counts)
        exposed = (one.ranks for one in points if (one.exposed_ms or 0) > LARGE_SHARE * (one.step_ms or 0))
        label = _label(scaler, strategy)
        curves.append(
            ScaleCurve(strategy=strategy or own, label=label, points=points, exposed_from_ranks=next(exposed, None))
        )
    chosen = next((curve for curve in curves if curve.strategy == (settings.strategy or own)), None)
    simplest = next((curve for curve in curves if _at(curve, ranks).fits), None)
    return Scale(
        ranks=ranks,
        strategy=settings.strategy or own,
        measured_ranks=scaler.own_ranks,
        curves=tuple(curves),
        ranks_per_host=settings.ranks_per_host or hardware.ranks_per_host,
        host_link_gbit=hardware.gbit(replace(settings, ranks=1)),
        network_gbit=hardware.network_gbit(settings),
        budget_bytes=None if budget is None else max(round(budget), 0),
        simplest_fit=simplest.strategy if simplest else None,
        fit_summary=_fit_summary(scaler, settings, curves, simplest),
        hiding_summary=_hiding_summary(chosen) if chosen and not scaler.split.has_model_axis else None,
    )


def _at(curve: ScaleCurve, ranks: int) -> ScalePoint:
    return next(point for point in curve.points if point.ranks == ranks)


def _fit_summary(scaler: Scaler, settings: WhatIf, curves: list[ScaleCurve], simplest: ScaleCurve | None) -> str | None:
    ranks, budget = scaler.fitter.ranks_of(settings), scaler.fitter.room_bytes(settings)
    job = f"A batch of {settings.batch_size:,}" if settings.batch_size else "The job"
    room = f"the {format_bytes(budget or 0)} that a GPU leaves to the allocator"
    if simplest:
        peak = format_bytes(_at(simplest, ranks).peak_bytes or 0)
        which = f"The simplest strategy that fits is {simplest.label}" if len(curves) > 1 else f"{job} fits"
        return f"{which}: on {counted(ranks, 'rank')} its peak is {peak} of {room}."
    reasons = (scaler.why_no_promise(replace(settings, strategy=strategy)) for strategy in scaler.strategies)
    if reason := next(filter(None, reasons), None):
        return None if reason == scaler.why_not(settings) else reason
    under = " under any strategy" if len(curves) > 1 else ""
    sentence = f"{job} does not fit into {room} on {counted(ranks, 'rank')}{under}."
    more = [
        (point.ranks, curve.label) for curve in curves for point in curve.points if point.fits and point.ranks > ranks
    ]
    if more:
        fewest, label = min(more, key=lambda pair: pair[0])
        return f"{sentence} It fits with {label} on {fewest:,} ranks."
    return f"{sentence} More ranks do not help: lower the batch, or checkpoint the activations."


def _hiding_summary(curve: ScaleCurve) -> str | None:
    timed = [point for point in curve.points if point.step_ms and point.ranks > 1]
    if len(timed) < 2:
        return None
    if curve.exposed_from_ranks is None:
        share = f"under {LARGE_SHARE:.0%} of a usual step"
        return f"With {curve.label}, exposed communication stays {share} up to {timed[-1].ranks:,} ranks."
    point = _at(curve, curve.exposed_from_ranks)
    share = f"{(point.exposed_ms or 0) / (point.step_ms or 1):.0%} of the step waits for it"
    if point is timed[0]:
        return f"With {curve.label}, compute does not hide the communication even on {point.ranks:,} ranks: {share}."
    return f"With {curve.label}, communication stops hiding at {point.ranks:,} ranks, where {share}."


def _summary(scaler: Scaler, what_if: WhatIf, settings: WhatIf, outcome: Projection) -> str:
    point, estimate, step_us = outcome.point, outcome.estimate, scaler.planner.step_us
    clauses = []
    if asks_about_scale(what_if) and scaler.split.has_model_axis:
        split = replace(scaler.planner.facts.parallelism, data=scaler.planner.hardware.replicas_of(settings))
        clauses.append(f"on {counted(point.ranks, 'rank')}, as {name_split(split).lower()}")
    elif asks_about_scale(what_if):
        mixed = " in mixed precision" if scaler.fitter.sharding(settings) and settings.autocast else ""
        clauses.append(f"with {_label(scaler, settings.strategy)}{mixed} on {counted(point.ranks, 'rank')}")
    if scaler.changes_work(settings) or not clauses:
        named = name_settings(job_of(scaler, settings), settings, None) or "the run's own settings"
        clauses.append(f"with {named[0].lower()}{named[1:]}")
    job = sentence_case(" and ".join(clauses)) + ","
    sentences = []
    if estimate and step_us:
        pace = f", for {format_count(point.samples_per_s)} samples a second" if point.samples_per_s else ""
        sentences.append(describe_step(estimate, step_us, pace))
    if (change_bytes := outcome.memory_change_bytes) is not None:
        change = f"{format_bytes(abs(change_bytes))} {'more' if change_bytes > 0 else 'less'} than now"
        if outcome.peak:
            when = PHASE_WORDS[outcome.peak.phase] if outcome.peak.phase else "as the CUDA graphs are made"
            peak = f"{format_bytes(outcome.peak.size_bytes)}, {when}"
            sentences.append(f"The peak would be {peak}: {change}." if change_bytes else f"The peak stays at {peak}.")
        else:
            sentences.append(f"The fullest rank would hold {change if change_bytes else 'as much as now'}.")
    text = " ".join(sentences) or "The trace gives neither a time nor a peak."
    return f"{job} {text[0].lower()}{text[1:]}"


def _notes(scaler: Scaler, what_if: WhatIf, settings: WhatIf) -> list[str]:
    notes = _scale_notes(scaler, settings) if asks_about_scale(what_if) else []
    if scaler.fitter.scaling(settings) != Scaling():
        notes.append("The kernels that work on the samples, and the memory made from them, grow in step with those.")
    if (layers := job_of(scaler, settings).layers) and layers.count:
        notes.append(f"This checkpoints each of the {layers.count:,} layers that the forward pass repeats.")
        if not layers.pattern and scaler.planner.trace.record is None:
            notes.append("If the model's blocks differ, `ddp-buckets run` gives a closer plan, since it names them.")
    return notes


def _scale_notes(scaler: Scaler, settings: WhatIf) -> list[str]:
    hardware, units, notes = scaler.planner.hardware, scaler.fitter.units, [_MODEL]
    per_host, network_gbit = settings.ranks_per_host or hardware.ranks_per_host, hardware.network_gbit(settings)
    if (
        network_gbit
        and not hardware.ranks_missing
        and not (hardware.spans_hosts or settings.network_gbit)
        and settings.link_gbit == hardware.link_gbit
    ):
        notes.append(
            f"The run stayed on one host. Beyond {counted(per_host, 'rank')} this assumes {network_gbit:.3g} Gbit/s "
            "between hosts. Give the real speed (`--network-gbit`)."
        )
    if hardware.spans_hosts and not settings.host_link_gbit and not hardware.leaves_host(settings):
        notes.append("The run does not show the link within a host, so the slower one between hosts stands in for it.")
    if settings.strategy == "fsdp2" and scaler.can_move:
        what = "repeated blocks" if units.pattern or units.block_elements else "layers"
        notes.append(
            f"For FSDP2 this assumes one unit for each of {len(units.first):,} {what}, and one for the rest. Larger "
            "units need more memory, and smaller ones more calls."
        )
        if settings.autocast and not hardware.on_cpu:
            rest = "beside autocast" if scaler.fitter.keeps_autocast else "and takes autocast's place"
            notes.append(f"Its mixed precision gathers, computes and reduces in 16 bits, {rest}.")
    if scaler.split.has_model_axis:
        notes.append("Only the data-parallel size changes. The calls within a replica keep their present links.")
    return notes
