"""What fits: the sentences on a plan's memory, and the table of the settings that run."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.plans.bucket_settings import lines_to_paste
from ddp_buckets_plugin.advice.plans.job_lines import STRATEGY_LABELS, Job, job_lines, name_settings
from ddp_buckets_plugin.advice.plans.moving import moving_lines
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.schema.plan import BatchFit, FitOption, FitTable, Plan, WhatIf
from ddp_buckets_plugin.whatif.analysis import Analysis
from ddp_buckets_plugin.whatif.memory.room import assumed_context_bytes, is_context_measured
from ddp_buckets_plugin.whatif.options import Candidate, best_split, find_options
from ddp_buckets_plugin.whatif.scale import Scaler
from ddp_buckets_plugin.whatif.settings import changes_between

_REPLAYED = (
    "What fits comes from a replay of the trace's blocks through the allocator's rules. It does not cover longer "
    "sequences than the run shows, or an evaluation outside the window."
)


def strategy_label(scaler: Scaler, strategy: str | None) -> str | None:
    facts = scaler.planner.facts
    library = facts.sharding.name if facts.sharding and facts.strategy != "manual" else None
    return STRATEGY_LABELS[strategy] if strategy else library


def job_of(scaler: Scaler, settings: WhatIf) -> Job:
    fitter, planner = scaler.fitter, scaler.planner
    trace, roles = planner.trace, planner.reduction.roles
    return Job(
        package=planner.facts.framework,
        current=fitter.current,
        units=fitter.units,
        on_cpu=planner.hardware.on_cpu,
        # Compiling hides its operator, but not the broadcast of its statistics.
        has_batch_norm=trace.has_batch_norm or "sync_batch_norm" in roles or (trace.compiled and "buffers" in roles),
        has_scalar_parameter=trace.has_shapes and any(not slot.tensor.shape for slot in planner.reduction.parameters),
        keeps_autocast=fitter.keeps_autocast,
        layers=fitter.variants.new_layers if settings.checkpointing and fitter.variants else None,
    )


def lines_for(scaler: Scaler, settings: WhatIf) -> str | None:
    """Return all that takes the job from its own settings to these."""
    job, planner = job_of(scaler, settings), scaler.planner
    lines = []
    if scaler.can_move and settings.strategy in ("ddp", "zero_redundancy"):
        names = ("bucket_cap_mb", "bucket_views", "compress", "keep_gradients")
        if not planner.reduction.has_reducer or any(getattr(settings, n) != getattr(job.current, n) for n in names):
            lines.append(lines_to_paste(settings, planner))
    if scaler.can_move and settings.strategy != job.current.strategy:
        lines += moving_lines(job, settings)
    return "\n".join(filter(None, job_lines(job, settings, lines))) or None


def with_fit(plan: Plan, analysis: Analysis, what_if: WhatIf) -> Plan:
    scaler = analysis.scaler
    settings, fitter = scaler.settings(what_if), scaler.fitter
    reason = scaler.why_no_promise(settings)
    plan = replace(plan, unknown=plan.unknown | ({"max_batch_size": reason} if reason else {}))
    if scaler.why_no_memory(settings) or not (fitter.has_blocks and settings.batch_size and fitter.current.batch_size):
        return plan
    peak, larger = (fitter.peak(replace(settings, batch_size=settings.batch_size + more)) for more in (0, 1))
    fit = BatchFit(
        rank=fitter.fullest.rank,
        batch_size=settings.batch_size,
        own_batch_size=fitter.current.batch_size,
        peak_bytes=peak.size_bytes,
        own_peak_bytes=fitter.own_peak_bytes,
        phase=peak.phase,
        fits=None,
        bytes_per_sample=larger.size_bytes - peak.size_bytes,
    )
    if reason:
        return replace(plan, fit=fit)
    largest, reservation = fitter.largest_batch(settings), fitter.reservation(settings)
    expanding = fitter.largest_batch(replace(settings, expandable_segments=True))
    fit = replace(
        fit,
        fits=reservation is not None,
        reserved_bytes=reservation and reservation.size_bytes,
        room_bytes=round(fitter.room_bytes(settings) or 0),
        expandable_batch_size=expanding if expanding > largest else None,
    )
    return replace(
        plan,
        max_batch_size=largest,
        fit=replace(fit, summary=_fit_summary(fit, largest) + _length_caveat(scaler, settings)),
        table=_table(analysis, what_if, fit),
        notes=(*plan.notes, _REPLAYED, *_context_notes(scaler)),
    )


def _fit_summary(fit: BatchFit, largest: int) -> str:
    room = f"the {format_bytes(fit.room_bytes or 0)} that the GPU leaves to the allocator"
    if fit.reserved_bytes is not None:
        sentence = f"A batch of {fit.batch_size:,} reserves {format_bytes(fit.reserved_bytes)} of {room}."
    elif fit.peak_bytes > (fit.room_bytes or 0):
        sentence = f"A batch of {fit.batch_size:,} does not fit into {room}."
    else:
        sentence = (
            f"The tensors of a batch of {fit.batch_size:,} fit into {room}, but its free pieces may be too small."
        )
    limit = f"The largest batch that fits is {largest:,}" if largest else "Not even one sample fits"
    more = f"; with `expandable_segments`, {fit.expandable_batch_size:,}" if fit.expandable_batch_size else ""
    return f"{sentence} {limit}{more}."


def _length_caveat(scaler: Scaler, settings: WhatIf) -> str:
    fitter = scaler.fitter
    if not fitter.samples_differ:
        return ""
    stretch, length = fitter.stretch(settings), fitter.current.length
    if length is None:
        size = f"{stretch - 1:.0%} larger than" if stretch > 1 else "as large as"
        return f" The samples differ in size, and this allows for ones {size} the largest in the trace."
    caveat = f" The samples differ in length, and this allows for up to {length * stretch:,.0f}."
    return caveat if settings.length != length else f"{caveat} If yours can be longer, set that with `--length`."


def _context_notes(scaler: Scaler) -> list[str]:
    rank = scaler.fitter.fullest
    if is_context_measured(rank) or not rank.memory.capacity_bytes:
        return []
    size = format_bytes(assumed_context_bytes(rank.memory.capacity_bytes))
    return [f"CUDA and NCCL are taken to hold {size}, and other processes nothing. The launcher measures both."]


def _table(analysis: Analysis, what_if: WhatIf, fit: BatchFit) -> FitTable:
    scaler, facts = analysis.scaler, analysis.facts
    asked, candidates = scaler.settings(what_if), find_options(scaler, what_if)
    own = next((one for one in candidates if one.settings == asked), None)
    options = tuple(_option(scaler, one, asked) for one in candidates)
    paces = [one.outcome.point.samples_per_s or 0.0 for one in (candidates[0], own)] if own else [0.0]
    gain = (paces[0] / paces[1] if all(paces) else candidates[0].pace / own.pace) - 1 if own and own.pace else 0.0
    if not options:
        summary = "No setting fits on these GPUs. It takes more ranks, a shorter sequence or a smaller model."
    elif own is None:
        which = "The fastest that do" if candidates[0].pace else "These do"
        summary = f"These settings do not fit. {which}: {options[0].label}."
    elif gain > NOTABLE_SHARE:
        more = f"give {gain:.0%} more samples a second" if all(paces) else "should give more samples a second"
        summary = f"The fastest settings that fit {more}: {options[0].label}."
    else:
        summary = "No other settings that fit are clearly faster." if own.pace else "These settings fit."
    if reason := next(filter(None, (scaler.why_no_time(one.settings) for one in candidates)), None):
        summary += f" Where a row has no time: {reason[0].lower()}{reason[1:]}"
    has_failed = any(not one.survived for one in facts.memory.out_of_memory)
    # A job that checkpoints does so for want of memory.
    is_limit = own is None or has_failed or any(rank.memory.tight for rank in facts.ranks) or bool(asked.checkpointing)
    return FitTable(
        options=options, leads=is_limit, gains=gain > NOTABLE_SHARE, room_bytes=fit.room_bytes, summary=summary
    )


def _option(scaler: Scaler, candidate: Candidate, asked: WhatIf) -> FitOption:
    settings, point, data = candidate.settings, candidate.outcome.point, scaler.planner.trace.first_input
    samples, own_samples = ((each.batch_size or 1) * (each.accumulation or 1) for each in (settings, asked))
    tokens = settings.length if data and data.is_index and not scaler.fitter.samples_differ else None
    return FitOption(
        what_if=changes_between(scaler.fitter.current, settings),
        label=name_settings(job_of(scaler, settings), settings, strategy_label(scaler, settings.strategy)),
        adds_samples=samples > own_samples,
        reserved_bytes=candidate.reservation.size_bytes,
        state_bytes=point.state_bytes,
        step_ms=point.step_ms,
        samples_per_s=point.samples_per_s,
        tokens_per_s=point.samples_per_s * tokens if point.samples_per_s and tokens else None,
        code=lines_for(scaler, settings),
    )


def without_checkpointing(analysis: Analysis) -> list[Change]:
    """Return the change of a job that recomputes its layers although it has the room to keep them."""
    trace = analysis.facts.evidence.reference.trace if analysis.facts.traced else None
    if not (trace and trace.has_kernels and trace.operators and (trace.operators.recomputation >= 0).any()):
        return []
    scaler = analysis.scaler
    best = best_split(scaler, scaler.settings(WhatIf(checkpointing=False)))
    estimate = best and scaler.estimate(best.settings)  # A host that sets the pace is spared the work too.
    if not (best and estimate and estimate.gain_us > (estimate.uncertainty_us or 0.0)):
        return []
    size = best.settings.batch_size
    split = "" if size == scaler.fitter.current.batch_size else f", with passes of {counted(size or 0, 'sample')},"
    return [
        Change(
            id="checkpointing",
            action=f"Turn activation checkpointing off{split}",
            gain_us=estimate.gain_us,
            uncertainty_us=estimate.uncertainty_us,
            code=lines_for(scaler, best.settings),
        )
    ]
