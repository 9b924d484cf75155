"""A plan for other ranks or another strategy: its curves and its sentences."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.layout import name_split
from ddp_buckets_plugin.advice.plans.bucket_settings import describe_change, timing_notes
from ddp_buckets_plugin.advice.plans.moving import moving_lines
from ddp_buckets_plugin.model.limits import LARGE_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, format_count, format_time
from ddp_buckets_plugin.schema.memory import PHASE_WORDS
from ddp_buckets_plugin.schema.plan import BatchFit, Plan, Scale, ScaleCurve, ScalePoint, WhatIf
from ddp_buckets_plugin.whatif.bucket_settings import in_ms
from ddp_buckets_plugin.whatif.planner import with_changes
from ddp_buckets_plugin.whatif.scale import Projection, Scaler

_CHARTED_RANKS = tuple(2**power for power in range(13))
_LABELS = {"ddp": "DDP", "zero_redundancy": "ZeroRedundancyOptimizer", "fsdp2": "FSDP2"}
_OF_SCALE = ("ranks", "strategy", "ranks_per_host", "host_link_gbit", "network_gbit", "memory_gib")
_MODEL = (
    "This is a model, not a measurement. It keeps each rank's batch and compute, and knows nothing of stragglers or "
    "congestion, so its range widens with the distance from the run."
)
_NO_CARD = "The run shows no GPU of known size, so nothing says what would fit. Give that size (`--memory-gib`)."


def asks_about_scale(what_if: WhatIf) -> bool:
    return any(getattr(what_if, name) is not None for name in _OF_SCALE)


def with_scale(plan: Plan, scaler: Scaler, what_if: WhatIf) -> Plan:
    """``plan`` is that for DDP's buckets at the run's own batch."""
    planner = scaler.planner
    settings = with_changes(planner.current, what_if)
    if scaler.can_move:
        settings = replace(settings, strategy=settings.strategy or "ddp", ranks=planner.hardware.ranks_of(settings))
    added_bytes = plan.memory_change_bytes if scaler.can_move else 0
    outcome = scaler.outcome(settings, added_bytes)
    scale, point, estimate = _scale(scaler, settings, added_bytes), outcome.point, outcome.estimate
    reasons = {
        "step_change_ms": scaler.why_no_time(settings),
        "memory_change_bytes": scaler.why_no_memory(settings, added_bytes),
        "max_batch_size": scale.fit_summary if point.max_batch_size is None else None,
    }
    moves = settings.strategy != planner.current.strategy
    if not scaler.can_move or settings.strategy == "fsdp2" or scaler.factor(settings) != 1:
        # The replays and the advice on the cap hold for DDP at the measured batch.
        kept = plan.buckets if scaler.can_move and settings.strategy != "fsdp2" else ()
        plan = replace(plan, buckets=kept, current_timeline=None, timeline=None, curve=(), recommendation=None)
        plan = replace(plan, code=plan.code if kept else None, unknown={})
    kept_notes = plan.notes if plan.code else ()
    unknown = {key: reason for key, reason in (plan.unknown | reasons).items() if reason}
    return replace(
        plan,
        what_if=what_if,
        step_change_ms=estimate.change_us / 1e3 if estimate else None,
        uncertainty_ms=in_ms(estimate)[1],
        step_ms=planner.step_us and planner.step_us / 1e3,
        memory_change_bytes=outcome.memory_change_bytes,
        max_batch_size=point.max_batch_size,
        fit=_fit(scaler, settings, outcome),
        summary=scaler.why_not(settings) or _summary(scaler, settings, outcome),
        code=moving_lines(scaler, settings, plan.code) if moves and scaler.can_move else plan.code,
        scale=scale,
        notes=tuple(
            dict.fromkeys(
                (
                    *_notes(scaler, settings),
                    *kept_notes,
                    *(timing_notes(planner, settings) if estimate and estimate.change_us else ()),
                )
            )
        ),
        unknown=unknown,
    )


def _label(scaler: Scaler, strategy: str | None) -> str:
    facts = scaler.planner.facts
    library = facts.sharding.name if facts.sharding and facts.strategy != "manual" else None
    return _LABELS[strategy] if strategy else library or "the run's own strategy"


def _scale(scaler: Scaler, settings: WhatIf, added_bytes: int | None) -> Scale:
    hardware, own = scaler.planner.hardware, scaler.planner.facts.strategy or "none"
    ranks, budget = hardware.ranks_of(settings), scaler.budget_bytes(settings)
    counts = sorted({*(each * hardware.ranks_per_replica for each in _CHARTED_RANKS), ranks, scaler.own_ranks})
    curves = []
    for strategy in scaler.strategies:
        points = tuple(
            scaler.outcome(replace(settings, strategy=strategy, ranks=each), added_bytes).point for each in counts
        )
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


def _fit_summary(scaler: Scaler, settings: WhatIf, curves: list[ScaleCurve], simplest: ScaleCurve | None) -> str:
    ranks, budget = scaler.planner.hardware.ranks_of(settings), scaler.budget_bytes(settings)
    if scaler.fullest.memory.at_peak is None:
        return "What would fit takes a trace with `profile_memory=True` and `record_shapes=True`, of a batch that runs."
    if budget is None:
        return _NO_CARD
    job = f"A batch of {settings.batch_size:,}" if settings.batch_size else "The job"
    room = f"the {format_bytes(max(budget, 0))} that a GPU leaves for tensors"
    if simplest:
        peak = format_bytes(_at(simplest, ranks).peak_bytes or 0)
        which = f"The simplest strategy that fits is {simplest.label}" if len(curves) > 1 else f"{job} fits"
        return f"{which}: on {counted(ranks, 'rank')} its peak is {peak} of {room}."
    if any(_at(curve, ranks).fits is None for curve in curves):
        return scaler.why_no_memory(replace(settings, strategy=scaler.strategies[-1]), 0) or _NO_CARD
    sentence = f"{job} does not fit into {room} on {counted(ranks, 'rank')}{' under any strategy' * (len(curves) > 1)}."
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
        return f"With {curve.label}, compute hides the communication up to {timed[-1].ranks:,} ranks."
    point = _at(curve, curve.exposed_from_ranks)
    share = f"{(point.exposed_ms or 0) / (point.step_ms or 1):.0%} of the step waits for it"
    if point is timed[0]:
        return f"With {curve.label}, compute does not hide the communication even on {point.ranks:,} ranks: {share}."
    return f"With {curve.label}, communication stops hiding at {point.ranks:,} ranks, where {share}."


def _fit(scaler: Scaler, settings: WhatIf, outcome: Projection) -> BatchFit | None:
    own, peak_bytes = scaler.fullest, outcome.point.peak_bytes
    if not (outcome.moment and own.batch_size and own.memory.at_peak) or peak_bytes is None:
        return None
    largest = outcome.point.max_batch_size
    return BatchFit(
        rank=own.rank,
        batch_size=settings.batch_size or own.batch_size,
        own_batch_size=own.batch_size,
        peak_bytes=peak_bytes,
        own_peak_bytes=own.memory.at_peak.bytes,
        phase=outcome.moment.phase,
        fits=outcome.point.fits,
        summary="" if largest is None else f"The largest batch that fits is {largest:,}.",
    )


def _summary(scaler: Scaler, settings: WhatIf, outcome: Projection) -> str:
    point, estimate, step_us = outcome.point, outcome.estimate, scaler.planner.step_us
    job = f"With {_label(scaler, settings.strategy)} on {counted(point.ranks, 'rank')}"
    if scaler.split.has_model_axis:
        split = replace(scaler.planner.facts.parallelism, data=scaler.planner.hardware.replicas_of(settings))
        job = f"On {counted(point.ranks, 'rank')}, as {name_split(split).lower()}"
    job += f" and a batch of {settings.batch_size:,} on each," if settings.batch_size else ","
    sentences = []
    if estimate and step_us:
        pace = f", for {format_count(point.samples_per_s)} samples a second" if point.samples_per_s else ""
        change = f"would be {describe_change(estimate, step_us)} than" if abs(estimate.change_us) >= 1 else "stays at"
        sentences.append(f"the step {change} the measured {format_time(step_us)}{pace}.")
    if (change_bytes := outcome.memory_change_bytes) is not None:
        change = f"{format_bytes(abs(change_bytes))} {'more' if change_bytes > 0 else 'less'} than now"
        if outcome.moment and point.peak_bytes is not None:
            peak = f"{format_bytes(point.peak_bytes)}, {PHASE_WORDS[outcome.moment.phase]}"
            sentences.append(f"the peak would be {peak}: {change}." if change_bytes else f"the peak stays at {peak}.")
        else:
            sentences.append(f"the fullest rank would hold {change if change_bytes else 'as much as now'}.")
    first, *rest = sentences or ["the trace gives neither a time nor a peak."]
    return " ".join([job, first, *(each[0].upper() + each[1:] for each in rest)])


def _notes(scaler: Scaler, settings: WhatIf) -> list[str]:
    hardware, units, notes = scaler.planner.hardware, scaler.units, [_MODEL]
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
        what = "repeated blocks" if units.block_elements else "layers"
        notes.append(
            f"For FSDP2 this assumes one unit for each of {len(units.first):,} {what}, and one for the rest, in the "
            "run's own precision. Larger units need more memory, and smaller ones more calls."
        )
    if scaler.split.has_model_axis:
        notes.append("Only the data-parallel size changes. The calls within a replica keep their present links.")
    if scaler.factor(settings) != 1:
        notes.append("Compute, and the memory that is made from the samples, are taken to grow in step with the batch.")
    return notes
