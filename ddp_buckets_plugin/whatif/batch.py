"""What another batch size would do to the peak, and the largest that fits."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.memory.room import budget_bytes, largest_batch, peak_moment
from ddp_buckets_plugin.rank.memory.peak import Moment
from ddp_buckets_plugin.schema.memory import PeakPhase
from ddp_buckets_plugin.schema.plan import BatchFit, Plan


class _Rank(Struct, frozen=True):
    rank: int
    batch_size: int
    peak_bytes: int
    #: Under the plan's other settings.
    moments: Sequence[Moment]
    budget_bytes: float | None


def _ranks(plan: Plan, facts: Facts) -> list[_Rank]:
    evidence = facts.evidence
    to_views = bool(plan.what_if.bucket_views) and plan.current.bucket_views is False
    ranks = []
    for rank in facts.ranks:
        peak = evidence.run.ranks[rank.rank].usage.peak if rank.rank in evidence.run.ranks else None
        if not (peak and rank.batch_size and any(moment.growing_bytes for moment in peak.moments)):
            continue
        # For a job without DDP the rest of the plan is about wrapping it, but the batch is that of the job as it runs.
        moments, added_bytes = peak.moments, (plan.memory_change_bytes or 0) * facts.uses_ddp
        if to_views and peak.moments_with_views:
            moments, added_bytes = peak.moments_with_views, added_bytes + (facts.memory.view_saving_bytes or 0)
        shifted = [replace(moment, fixed_bytes=moment.fixed_bytes + added_bytes) for moment in moments]
        ranks.append(_Rank(rank.rank, rank.batch_size, peak.at_peak.bytes, shifted, budget_bytes(rank.memory)))
    return ranks


def fit_batch(plan: Plan, facts: Facts, batch_size: int | None) -> tuple[BatchFit | None, int | None]:
    """Return the highest peak at that batch, and the largest batch that fits, under the other settings of ``plan``.

    Its ``memory_change_bytes`` is what those add at every moment, views aside.
    """
    if not (ranks := _ranks(plan, facts)):
        return None, None
    limits = [largest_batch(own.moments, own.batch_size, own.budget_bytes) for own in ranks]
    largest = min((limit for limit in limits if limit is not None), default=None)

    def peak_of(own: _Rank) -> tuple[int, PeakPhase]:
        factor = (batch_size or own.batch_size) / own.batch_size
        moment = peak_moment(own.moments, factor)
        return moment.at(factor), moment.phase

    own, now_bytes = max(ranks, key=lambda own: peak_of(own)[0]), max(each.peak_bytes for each in ranks)
    peak_bytes, phase = peak_of(own)
    ran_already = not batch_size and peak_bytes <= now_bytes
    fit = BatchFit(
        rank=own.rank,
        batch_size=batch_size or own.batch_size,
        own_batch_size=own.batch_size,
        peak_bytes=peak_bytes,
        own_peak_bytes=now_bytes,
        phase=phase,
        fits=None if largest is None else ran_already or (batch_size or own.batch_size) <= largest,
    )
    return fit, largest
