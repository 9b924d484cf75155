"""What another batch size would do to the peak, and the largest that fits."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.questions.memory.room import USABLE_SHARE, budget_bytes, largest_batch, peak_moment
from ddp_buckets_plugin.rank.memory.peak import Moment
from ddp_buckets_plugin.schema.memory import PHASE_WORDS
from ddp_buckets_plugin.schema.plan import BatchFit, Plan
from ddp_buckets_plugin.schema.report import RunReport

_NO_TIME = (
    "The step time at another batch size is not predicted. Profile that batch and use `ddp-buckets compare`, or name "
    "the ranks (`--ranks`) for a rough model."
)
_NO_CARD = "The run shows no GPU of known size, so nothing says how much would fit."
_NOTE = (
    "The peak is replayed from the trace's blocks: those made from the samples grow in proportion. The largest batch "
    f"fills {USABLE_SHARE:.0%} of its card, since cuDNN may choose other workspaces and the cache needs room."
)


class _Rank(Struct, frozen=True):
    rank: int
    batch_size: int
    peak_bytes: int
    #: Under the plan's other settings.
    moments: Sequence[Moment]
    budget_bytes: float | None


def with_batch(plan: Plan, evidence: Evidence, report: RunReport, batch_size: int | None) -> Plan:
    """``plan`` has the other settings. Its ``memory_change_bytes`` is what they add at every moment, views aside."""
    ranks = _ranks(plan, evidence, report)
    plan = replace(plan, what_if=replace(plan.what_if, batch_size=batch_size))
    if not ranks:
        reason = _why_not(evidence)
        plan = replace(plan, unknown=plan.unknown | {"max_batch_size": reason})
        return plan if batch_size is None else _for_batch(replace(plan, memory_change_bytes=None), reason)
    limits = [largest_batch(own.moments, own.batch_size, own.budget_bytes) for own in ranks]
    largest = min((limit for limit in limits if limit is not None), default=None)
    factors = [(batch_size or own.batch_size) / own.batch_size for own in ranks]
    own, factor = max(
        zip(ranks, factors, strict=True), key=lambda pair: peak_moment(pair[0].moments, pair[1]).at(pair[1])
    )
    moment, now_bytes = peak_moment(own.moments, factor), max(each.peak_bytes for each in ranks)
    fit = BatchFit(
        rank=own.rank,
        batch_size=batch_size or own.batch_size,
        own_batch_size=own.batch_size,
        peak_bytes=moment.at(factor),
        own_peak_bytes=now_bytes,
        phase=moment.phase,
        fits=None
        if largest is None
        else (batch_size or own.batch_size) <= largest or (not batch_size and moment.at(1) <= now_bytes),
    )
    fit = replace(fit, summary=_summary(fit, largest))
    unknown = plan.unknown | ({"max_batch_size": _NO_CARD} if largest is None else {})
    plan = replace(plan, max_batch_size=largest, fit=fit, unknown=unknown)
    if all(factor == 1 for factor in factors):
        return plan
    plan = plan if report.buckets.observed else replace(plan, buckets=(), code=None)
    return _for_batch(replace(plan, memory_change_bytes=fit.peak_bytes - now_bytes), fit.summary)


def _ranks(plan: Plan, evidence: Evidence, report: RunReport) -> list[_Rank]:
    to_views = bool(plan.what_if.bucket_views) and plan.current.bucket_views is False
    ranks = []
    for rank in report.ranks:
        peak = evidence.run.ranks[rank.rank].usage.peak if rank.rank in evidence.run.ranks else None
        if not (peak and rank.batch_size and any(moment.growing_bytes for moment in peak.moments)):
            continue
        # For a job without DDP the rest of the plan is about wrapping it, but the batch is that of the job as it runs.
        moments, added_bytes = peak.moments, (plan.memory_change_bytes or 0) * bool(report.buckets.observed)
        if to_views and peak.moments_with_views:
            moments, added_bytes = peak.moments_with_views, added_bytes + (report.memory.view_peak_saving_bytes or 0)
        shifted = [replace(moment, fixed_bytes=moment.fixed_bytes + added_bytes) for moment in moments]
        ranks.append(_Rank(rank.rank, rank.batch_size, peak.at_peak.bytes, shifted, budget_bytes(rank.memory)))
    return ranks


def _why_not(evidence: Evidence) -> str:
    traces = evidence.run.ranks.values()
    if not any(own.usage.peak for own in traces):
        return "What would fit takes a trace with `profile_memory=True` and `record_shapes=True`, of a batch that runs."
    if not any(own.batch_size for own in traces):
        return "The trace does not show the batch size. Profile with `record_shapes=True`, or use the recorder."
    return "No block in the trace is seen to grow with the batch. Profile a whole training step."


def _for_batch(plan: Plan, summary: str) -> Plan:
    """The replay of the backward pass holds for the measured batch only."""
    unknown = plan.unknown | dict.fromkeys(("step_change_ms", "recommendation"), _NO_TIME)
    unknown.pop("memory_change_bytes", None)
    return replace(
        plan,
        step_change_ms=None,
        uncertainty_ms=None,
        summary=summary,
        current_timeline=None,
        timeline=None,
        curve=(),
        recommendation=None,
        notes=(_NOTE,) if plan.fit else (),
        unknown=unknown | ({"memory_change_bytes": summary} if plan.memory_change_bytes is None else {}),
    )


def _summary(fit: BatchFit, largest: int | None) -> str:
    change_bytes = fit.peak_bytes - fit.own_peak_bytes
    peak = f"{format_bytes(fit.peak_bytes)}, {PHASE_WORDS[fit.phase]}"
    if change_bytes:
        change = f"{format_bytes(abs(change_bytes))} {'more' if change_bytes > 0 else 'less'} than now"
        sentence = f"With a batch of {fit.batch_size:,} on each rank the peak would be {peak}: {change}."
    else:
        sentence = f"With a batch of {fit.batch_size:,} the peak is {peak}."
    if largest is None:
        return sentence
    if fit.fits:
        return f"{sentence} The largest batch that fits is {largest:,}."
    return f"{sentence} That is too much for the card; the largest batch that fits is {largest:,}."
