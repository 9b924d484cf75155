"""Why a run's backward pass cannot be replayed."""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.model.limits import NOTABLE_SHARE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.rank.passes import steady_passes
from ddp_buckets_plugin.strategies.passes import backward_start_us
from ddp_buckets_plugin.whatif.replay import BucketSizes, Conditions, MeasuredPasses, replay
from ddp_buckets_plugin.whatif.settings import compresses

#: The share of the step by which the replay of the run's own settings may miss what happened.
_LARGEST_MISS = 0.25


def why_not_replayable(facts: Facts) -> str | None:
    evidence = facts.evidence
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction).values()
    carriers = [len(positions) for backward in passes for positions in backward.sent_by]
    hook = " ".join(wrapper.comm_hook or "" for wrapper in trace.record.wrappers) if trace.record else ""
    faults = (
        (not trace.complete, Reason.TIMES_INCOMPLETE),
        (
            evidence.split.has_model_axis and (evidence.split.data == 1 or not reduction.has_reducer),
            Reason.SPLIT_KEEPS_STRATEGY,
        ),
        (
            not (evidence.strategy and evidence.strategy.replayable)
            or (not reduction.has_reducer and any(call.operation == "reduce_scatter" for call in trace.collectives)),
            Reason.NOT_READY_AS_UNDER_DDP,
        ),
        (
            max(carriers, default=1) > 1 or compresses(reduction) is None or "powersgd" in hook.lower(),
            Reason.HOOK_NOT_MODELLED,
        ),
        (
            min(carriers, default=1) == 0,
            Reason.SKIPPING_NOT_MODELLED,
        ),
        (
            any(slot.sparse for bucket in reduction.buckets for slot in bucket.slots),
            Reason.SPARSE_NOT_MODELLED,
        ),
        (
            facts.buckets.rebuilds.repeated,
            Reason.REBUILT_AGAIN,
        ),
        (
            trace.header.backend == "nccl" and not trace.has_kernels,
            Reason.HOST_TIMES_ONLY,
        ),
    )
    return next((reason for applies, reason in faults if applies), None)


def is_one_graph(trace: Trace, reduction: Reduction) -> bool:
    """Whether several buckets get all their gradients at once, which shows that the compiler ignores the cap."""
    backward = next(reversed(steady_passes(trace, reduction).values()), None)
    # The compiler may count two buckets as one, since it never cuts a layer in two.
    if backward is None or len(backward.buckets) < 3:
        return False
    rows = slice(backward.first_gradient, backward.end_gradient)
    starts_us, ends_us = trace.gradients.start_us[rows], trace.gradients.end_us[rows]
    between_us, before_us = (starts_us[1:] - ends_us[:-1]).sum(), starts_us[0] - backward_start_us(trace, backward)
    return bool(between_us < NOTABLE_SHARE * before_us)


def why_unfaithful(
    groups: Sequence[MeasuredPasses], layout: BucketSizes, conditions: Conditions, step_us: float
) -> str | None:
    """Replay the run's own settings: what cannot reproduce the run cannot predict a change to it."""
    for passes in groups:
        misses_us = replay(passes, layout, conditions).end_us[:, -1] - passes.arrived_us
        misses_us = misses_us[~np.isnan(misses_us)]
        if len(misses_us) and abs(float(np.median(misses_us))) > _LARGEST_MISS * step_us:
            return Reason.REPLAY_MISSES
    return None
