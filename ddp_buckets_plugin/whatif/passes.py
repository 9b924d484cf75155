"""A run's steady backward passes, with each gradient's time on the latest rank."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.rank.passes import PassTimes, pass_times, steady_passes
from ddp_buckets_plugin.whatif.replay import BucketSizes, MeasuredPasses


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
        and evidence.split.stages.get(rank) == evidence.split.stages.get(evidence.reference_rank)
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
