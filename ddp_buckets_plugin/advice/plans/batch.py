"""A plan for another batch size."""

from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.memory.room import USABLE_SHARE
from ddp_buckets_plugin.schema.memory import PHASE_WORDS
from ddp_buckets_plugin.schema.plan import BatchFit, Plan
from ddp_buckets_plugin.whatif.batch import fit_batch

_NO_TIME = (
    "The step time at another batch size is not predicted. Profile that batch and use `ddp-buckets compare`, or name "
    "the ranks (`--ranks`) for a rough model."
)
_NO_CARD = "The run shows no GPU of known size, so nothing says how much would fit."
_NOTE = (
    "The peak is replayed from the trace's blocks: those made from the samples grow in proportion. The largest batch "
    f"fills {USABLE_SHARE:.0%} of its card, since cuDNN may choose other workspaces and the cache needs room."
)


def with_batch(plan: Plan, facts: Facts, batch_size: int | None) -> Plan:
    """``plan`` has the other settings."""
    fit, largest = fit_batch(plan, facts, batch_size)
    plan = replace(plan, what_if=replace(plan.what_if, batch_size=batch_size))
    if fit is None:
        reason = _why_not(facts.evidence)
        plan = replace(plan, unknown=plan.unknown | {"max_batch_size": reason})
        return plan if batch_size is None else _for_batch(replace(plan, memory_change_bytes=None), reason)
    fit = replace(fit, summary=_summary(fit, largest))
    unknown = plan.unknown | ({"max_batch_size": _NO_CARD} if largest is None else {})
    plan = replace(plan, max_batch_size=largest, fit=fit, unknown=unknown)
    if batch_size is None or all(rank.batch_size in (None, batch_size) for rank in facts.ranks):
        return plan
    plan = plan if facts.uses_ddp else replace(plan, buckets=(), code=None)
    return _for_batch(replace(plan, memory_change_bytes=fit.peak_bytes - fit.own_peak_bytes), fit.summary)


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
