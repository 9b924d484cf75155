"""What ``gradient_as_bucket_view=True`` would take off the allocator's peak."""

import numpy as np

from ddp_buckets_plugin.analysis.memory.usage import allocator_device
from ddp_buckets_plugin.model.columns import Sizes, Times
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.trace import Trace

#: A fall by this share of the gradients' bytes between two backward passes is ``zero_grad`` freeing them.
_FREED_SHARE = 0.9


def peak_saving_bytes(trace: Trace, reduction: Reduction) -> int | None:
    """Replay the allocator without the gradients' own copies; None unless each step has one plain backward pass.

    With views a gradient lives only until its hook has copied it. Without, it stays until ``zero_grad`` frees it.
    A peak that comes before the gradients, as that of the activations does, is therefore not lowered.
    """
    rows = trace.allocations.device == allocator_device(trace)
    passes = reduction.passes
    copies = [_copies(trace, backward) for backward in passes]
    one_per_step = len({backward.step for backward in passes}) == len(passes)
    if not (rows.any() and passes and one_per_step and all(len(sizes) for _, sizes in copies)):
        return None
    time_us, level = trace.allocations.time_us[rows], np.cumsum(trace.allocations.size_bytes[rows])
    starts = [*np.searchsorted(time_us, [ready_us[0] for ready_us, _ in copies]).tolist(), len(time_us)]
    with_views = level.copy()
    for (ready_us, sizes), start, end in zip(copies, starts, starts[1:], strict=False):
        held = np.concatenate(([0], np.cumsum(sizes)))
        freed = _freed_at(trace, time_us[:end], level[:end], float(ready_us[-1]), int(held[-1]))
        if freed is None and end < len(time_us):
            return int(held[-1])  # `set_to_none=False`: the copies are there at every moment
        span = slice(start, end if freed is None else freed)
        with_views[span] -= held[np.searchsorted(ready_us, time_us[span], side="right")]
    # Before the first pass, the window may still show the gradients of a step that it does not show.
    first = max(starts[0] - 1, 0)
    return int(level[first:].max() - with_views[first:].max())


def _copies(trace: Trace, backward: BackwardPass) -> tuple[Times, Sizes]:
    """Return when each gradient of a pass reached its bucket, and its size."""
    slots = sorted(
        (backward.first_gradient + slot.ready, slot.tensor.size_bytes or 0)
        for bucket in backward.buckets
        for slot in bucket.slots
        if slot.ready is not None and not slot.sparse
    )
    rows, sizes = np.array(slots, np.int64).reshape(-1, 2).T
    return trace.gradients.end_us[rows], sizes


def _freed_at(trace: Trace, time_us: Times, level: Sizes, after_us: float, gradient_bytes: int) -> int | None:
    """Return the event by which the gradients are gone. The optimizer needs them, so look only from its start."""
    optimizer_us = next((p.start_us for p in trace.phases if p.kind == "optimizer" and p.start_us >= after_us), None)
    first = int(np.searchsorted(time_us, optimizer_us or after_us))
    fallen = np.flatnonzero(level[first:] <= level[max(first - 1, 0)] - _FREED_SHARE * gradient_bytes)
    return first + int(fallen[0]) if len(fallen) else None
