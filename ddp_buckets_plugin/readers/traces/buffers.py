"""Whether the job writes to the buffers that DDP broadcasts. A trace names no tensor, so they are known by shape."""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.model.columns import among, sorted_by
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Phase
from ddp_buckets_plugin.readers.traces.host import HostEvents, Rows
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind


def writes_buffers(host: HostEvents, phases: Sequence[Phase]) -> bool | None:
    """Return None where a write would not show: without shapes, or within a compiled region."""
    if not (host.has_shapes and len(received := _copies_after_broadcast(host))):
        return None
    writes = host.spans(EventKind.UPDATE, EventKind.WRITE, EventKind.IN_PLACE)
    # A cast or a clone copies into a new tensor.
    kept = host.named("aten::_to_copy", "aten::clone").around(writes.thread, writes.middle_us) < 0
    # A product makes a buffer's next value only under `no_grad`.
    kept &= ~(among(writes.rows, host.named("aten::mul").rows) & host.is_tracked(writes.rows))
    # From the backward pass to the end of the update, a tensor of that shape is a gradient or a weight.
    ends_us = [np.inf if one.kind == "backward" else one.end_us if one.kind == "optimizer" else 0.0 for one in phases]
    latest = np.searchsorted([one.start_us for one in phases], writes.start_us) - 1
    kept &= (writes.start_us > np.array(ends_us)[latest]) & ~among(writes.rows, received)
    # BatchNorm counts its batches in a scalar, equally on all ranks.
    buffers = {one for inputs in host.inputs(received) if inputs for one in inputs[0] if one.elements > 1}
    if any(buffers.intersection(inputs[0]) for inputs in host.inputs(writes.rows[kept]) if inputs):
        return True
    # A queue is filled by copies into a slice, which has the buffer's shape in all dimensions but one.
    slices = {key for one in buffers if len(one.shape) > 1 for key in _each_dimension_open(one)}
    kept &= host.spans(EventKind.DDP_FORWARD).around(writes.thread, writes.middle_us) >= 0
    copies = host.inputs(np.intersect1d(writes.rows[kept], host.named("aten::copy_").rows))
    if any(slices & _each_dimension_open(one) for inputs in copies if inputs for one in inputs[0]):
        return True
    return None if host.has(EventKind.COMPILED) else False


def _each_dimension_open(tensor: Tensor) -> set[Tensor]:
    shape = tensor.shape
    return {Tensor((*shape[:at], 0, *shape[at + 1 :]), tensor.dtype) for at in range(len(shape))}


def _copies_after_broadcast(host: HostEvents) -> Rows:
    """DDP unflattens what it has broadcast, and then copies each part into its buffer."""
    parts = host.named("aten::unflatten_dense_tensors")
    parts = parts.where(host.spans(EventKind.DDP_FORWARD).around(parts.thread, parts.middle_us) >= 0)
    if not len(parts):
        return parts.rows
    rows = sorted_by(np.flatnonzero(host.on_threads(parts.thread) & host.usable), host.start_us)
    others = np.append(np.flatnonzero(host.name[rows] != host.collected.names.get("aten::copy_", NO_INDEX)), len(rows))
    firsts = host.start_us[rows].searchsorted(parts.end_us)
    return np.concatenate([rows[a:b] for a, b in zip(firsts, others[others.searchsorted(firsts)], strict=True)])
