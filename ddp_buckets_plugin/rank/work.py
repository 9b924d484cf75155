"""How much work a step does: samples, input elements and bytes sent, for each profiler step and optimizer step."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.statistics import known
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Flags, Numbers, PassInput, Trace
from ddp_buckets_plugin.strategies.passes import backward_start_us


class Work(Struct, frozen=True, kw_only=True):
    """One rank's. The arrays have an entry for each of ``Trace.steps``, and NaN where the trace does not tell."""

    #: The backward passes that began in the step, and the samples and input elements that led to them.
    passes: Numbers
    samples: Amounts
    elements: Amounts
    #: Like ``samples``, but a batch that several models take in turn counts once.
    distinct_samples: Amounts
    #: Layers that ran outside the backward pass.
    layers: Numbers
    #: From one optimizer step to the next, which may span several profiler steps.
    passes_per_update: int | None
    samples_per_update: int | None
    sent_bytes_per_update: int | None
    #: One sample as the first layer gets it. None if that is not the same in all passes.
    sample_shape: tuple[int, ...] | None


def measure_work(trace: Trace, sent_bytes: Amounts, reduction: Reduction) -> Work:
    """``sent_bytes`` has an entry for each of ``Trace.collectives``."""
    batches = trace.batches if reduction.axes.pipeline != 1 else _training_batches(trace, reduction)
    tensors, passes_us = [one.tensor for one in batches], np.array([one.backward_us for one in batches])
    if reduction.axes.pipeline != 1:
        # A stage runs several forward passes before their backward passes, on micro-batches of one size.
        tensors = [tensor or trace.first_input for tensor in tensors]
    samples = np.array([tensor.shape[0] if tensor else np.nan for tensor in tensors], np.float64)
    if len(tensors) > 1 and tensors[0] is None:
        tensors[0], samples[0] = tensors[1], samples[1]  # Its forward pass came before the window.
    if (size := batch_size_of(trace)) and size != trace.batch_size:
        samples[:] = size
    elements = np.array([tensor.elements if tensor else np.nan for tensor in tensors], np.float64)
    cleared = _is_cleared_unused(trace, reduction, passes_us)
    samples[cleared] = elements[cleared] = np.nan
    position = np.searchsorted([step.start_us for step in trace.steps], passes_us, "right")

    def per_step(values: Amounts) -> Amounts:
        return np.bincount(position, values, len(trace.steps) + 1)[1:].astype(np.float64)

    launches_us = np.array([call.launch_us for call in trace.collectives])
    rounds = _rounds(
        trace, passes_us, max((trace.steps[one].end_us for one in reduction.warmup_steps), default=-np.inf)
    )

    def per_update(times_us: Amounts, values: Amounts) -> int | None:
        totals = [known(values[first:end].sum()) for first, end in times_us.searchsorted(rounds).tolist()]
        return None if not totals or None in totals else round(statistics.median_low(one or 0 for one in totals))

    shapes = {tensor.shape[1:] if tensor else None for tensor in tensors}
    return Work(
        passes=per_step(np.ones(len(tensors))).astype(np.int64),
        samples=per_step(samples),
        elements=per_step(elements),
        distinct_samples=_distinct_samples(trace, passes_us, position, samples, per_step(samples)),
        layers=np.array(trace.layer_counts or [0] * len(trace.steps), np.int64),
        passes_per_update=per_update(passes_us, np.ones(len(tensors))) or None,
        samples_per_update=per_update(passes_us, samples) or None,
        sent_bytes_per_update=per_update(launches_us, sent_bytes) if trace.complete else None,
        sample_shape=shapes.pop() if len(shapes) == 1 else None,
    )


def _distinct_samples(
    trace: Trace, passes_us: Amounts, position: Numbers, samples: Amounts, totals: Amounts
) -> Amounts:
    """Where models take turns, as in a GAN, a step has as many batches as any of them has updates.

    A critic also gets what the generator made, so the model with the fewest samples for an update gives their size.
    """
    turns: dict[int, dict[Hashable, dict[int, float]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    following = np.searchsorted([update.start_us for update in trace.updates], passes_us)
    for step, at, count in zip((position - 1).tolist(), following.tolist(), samples.tolist(), strict=True):
        if step >= 0 and at < len(trace.updates):
            turns[step][trace.updates[at].shapes, trace.updates[at].count][at] += count
    distinct = totals.copy()
    for step, models in turns.items():
        if len(models) > 1 and not np.isnan(totals[step]):
            size = min(statistics.fmean(own.values()) for own in models.values())
            distinct[step] = size * max(map(len, models.values()))
    return distinct


def batch_size_of(trace: Trace) -> int | None:
    """The first layer may see the batch flattened, so the record comes first, unless it holds a sequence's length."""
    recorded = trace.record.batch_size if trace.record else None
    is_length = any(one.is_sequence_first and one.tensor and one.tensor.shape[1] == recorded for one in trace.batches)
    return trace.batch_size if is_length else recorded or trace.batch_size


def _training_batches(trace: Trace, reduction: Reduction) -> Sequence[PassInput]:
    """Leave out the passes that give no parameter a gradient, as for a gradient penalty or an adversarial example.

    A later pass through the same forward pass then gets its batch.
    """
    parameters = {slot.tensor for slot in reduction.parameters}
    numbers = [number for number, tensor in enumerate(trace.tensors) if tensor in parameters]
    stored_us = trace.gradients.start_us[among(trace.gradients.tensor, [*numbers, NO_INDEX])]
    firsts = stored_us.searchsorted([*(one.backward_us for one in trace.batches), np.inf])
    kept, earlier = [], None
    for one, count in zip(trace.batches, np.diff(firsts).tolist(), strict=True):
        batch = replace(earlier, backward_us=one.backward_us) if earlier and one.tensor is None else one
        earlier = None if count else batch
        if count:
            kept.append(batch)
    return kept or trace.batches


def _is_cleared_unused(trace: Trace, reduction: Reduction, passes_us: Amounts) -> Flags:
    """Return for each pass whether its gradients are cleared before the next update.

    SAM then passes over the same batch again, whereas DP-SGD has saved them and takes the next. Both look the same.
    """
    clearings_us = [one.start_us for one in trace.phases if one.kind == "zero_grad"]
    if reduction.has_reducer and reduction.axes.pipeline == 1:
        # `model.zero_grad()` has no label, but under DDP only a pass after it begins all its gradients anew.
        added = trace.gradients.added
        anew = (one for one in reduction.passes if not added[one.first_gradient : one.end_gradient].any())
        clearings_us += [backward_start_us(trace, one) for one in anew if one.buckets]
    ends_us = np.sort([*(update.start_us for update in trace.updates), *trace.scaler_updates_us])
    next_update_us = np.append(ends_us, -np.inf)[ends_us.searchsorted(passes_us)]
    later_us = np.sort([*clearings_us, np.inf])
    return np.asarray(later_us[later_us.searchsorted(passes_us, "right")] < next_update_us)


def _rounds(trace: Trace, passes_us: Amounts, warm_us: float) -> list[tuple[float, float]]:
    """Return the spans from one update's end to the next. With one update, begin where gradients were cleared.

    A script may call the profiler's ``step`` after each micro-batch. If no whole round is then in view, there is none.
    """
    after_pass = groupby(trace.updates, key=lambda update: int(passes_us.searchsorted(update.start_us)))
    ends_us = [list(updates)[-1].end_us for passes, updates in after_pass if passes or not len(passes_us)]
    whole = list(pairwise(ends_us))
    clearings_us = [one.start_us for one in trace.phases if one.kind == "zero_grad"]
    added = trace.gradients.added
    if not ends_us and (clearings_us or not added[-1:].any()):
        whole = [(step.start_us, step.end_us) for step in trace.steps]
    # The last warm-up step ends just after its update.
    steady = [span for span in whole if span[0] + span[1] > 2 * warm_us]
    if steady or whole or not ends_us:
        return steady or whole
    last_us, next_us = (
        max(passes_us[passes_us < ends_us[0]], default=-np.inf),
        min(passes_us[passes_us > ends_us[0]], default=np.inf),
    )
    cleared_us = max((time_us for time_us in clearings_us if time_us < last_us), default=-np.inf)
    return [] if cleared_us == -np.inf and added[:1].any() else [(cleared_us, next_us)]
