"""What the longest samples need, where samples differ in size. A window rarely has them, but a history does."""

import numpy as np

from ddp_buckets_plugin.job.history import JobHistory, gather_history
from ddp_buckets_plugin.model.history_format import Value
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.whatif.memory.playback import STEADY_STEP, Playback, Scaling

#: The search for a length ends at this share of it.
_PRECISION = 0.005
#: A higher peak than samples of this many times the traced length would give has another cause.
_MOST_STRETCH = 64


def samples_differ(facts: Facts) -> bool:
    """In a history, two sizes may be only those of a whole batch and of an epoch's last."""
    works = [own.work for own in facts.evidence.run.ranks.values()]
    traced = np.concatenate([work.elements[work.samples > 0] / work.samples[work.samples > 0] for work in works])
    history = gather_history(facts.evidence.run)
    later = history.series(Value.ELEMENTS).values() if history else ()
    return len(set(traced[traced > 0].tolist())) > 1 or any(len(set(one.values.tolist())) > 2 for one in later)


def longest_step_bytes(facts: Facts) -> float:
    """Return the highest peak of any rank's training steps, or 0 if nothing tells."""
    if (history := gather_history(facts.evidence.run)) is None:
        return 0.0
    # The allocator's peak is the highest so far. From the first evaluation on, it may be that of an evaluation.
    peaks = history.levels(Value.PEAK)[:, : _first_evaluation(history) // history.span]
    least, step, greatest = np.nan_to_num(peaks).transpose(2, 0, 1)
    most_bytes = greatest.max(axis=1, initial=0)
    started_bytes = np.where(step >= STEADY_STEP, least, np.inf).min(axis=1, initial=np.inf)
    # A peak that has not risen since the start may be the start's own. Under DDP that has a second set of buckets.
    surplus_bytes = (facts.ranks[0].memory.bucket_bytes or np.inf) if history.has_ddp else np.inf
    return float(np.where(most_bytes > started_bytes, most_bytes, most_bytes - surplus_bytes).max(initial=0))


def _first_evaluation(history: JobHistory) -> int:
    stalls = (own.stalls.get("evaluation") for own in history.histories)
    return min((one.first_steps[0] for one in stalls if one), default=history.last_step + history.span)


def stretch_for(playback: Playback, more_bytes: float) -> float:
    """Return how many times as long the samples are in a step whose peak is so much higher."""
    wanted_bytes, low, high = playback.peak(Scaling()).size_bytes + more_bytes, 1.0, float(_MOST_STRETCH)
    while high > low * (1 + _PRECISION):
        middle = (low * high) ** 0.5
        is_enough = playback.peak(Scaling(length=middle)).size_bytes >= wanted_bytes
        low, high = (low, middle) if is_enough else (middle, high)
    return high if high < _MOST_STRETCH else 1.0
