"""A backward pass played again with other buckets. Times have a row for each pass and a column for each bucket."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from ddp_buckets_plugin.model.reduction import BucketContents
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES
from ddp_buckets_plugin.model.trace import Indices, Sizes, Times

_COMPRESSED_ELEMENT_BYTES = 2


class BucketSizes(Struct, frozen=True, kw_only=True):
    """Buckets in launch order, cut down to what their timing depends on."""

    wrapper: Indices
    #: Places in the ready order.
    first_gradient: Indices
    last_gradient: Indices
    size_bytes: Sizes
    compressed_bytes: Sizes

    @classmethod
    def of(cls, buckets: Sequence[BucketContents]) -> "BucketSizes":
        # The reducer marks unused parameters ready along with the first gradient.
        places = [[slot.ready or 0 for slot in bucket.slots] or [0] for bucket in buckets]
        sizes = np.array([bucket.size_bytes or 0 for bucket in buckets], np.int64)
        widths = np.array([ELEMENT_BYTES.get(bucket.dtype or "", 1) for bucket in buckets], np.int64)
        return cls(
            wrapper=np.array([bucket.wrapper for bucket in buckets], np.int32),
            first_gradient=np.array([min(each) for each in places], np.int32),
            last_gradient=np.array([max(each) for each in places], np.int32),
            size_bytes=sizes,
            compressed_bytes=np.minimum(sizes, sizes // widths * _COMPRESSED_ELEMENT_BYTES),
        )

    def __len__(self) -> int:
        return len(self.size_bytes)

    def positions_of(self, wrappers: Sequence[int]) -> NDArray[np.intp]:
        return np.flatnonzero(np.equal.outer(self.wrapper, wrappers).any(axis=1))


class MeasuredPasses(Struct, frozen=True, kw_only=True):
    """Measured backward passes of the same wrappers. Each time is the latest rank's, counted from the forward pass."""

    wrappers: tuple[int, ...]
    #: How many such passes a step has.
    per_step: float
    #: A column for each gradient, in ready order.
    ready_us: Times
    start_us: Times
    end_us: Times
    #: When the last bucket really arrived; NaN where none was sent.
    arrived_us: Times


class Conditions(Struct, frozen=True, kw_only=True):
    latency_us: float
    us_per_byte: float
    #: All-reduces in progress at once. They share the link, but one's latency passes while another sends.
    channels: int
    compress: bool
    #: The work that a bucket needs on the device once it has arrived.
    copy_us_per_byte: float
    #: What sending takes from the backward pass, where both run on the same processor.
    contention_us_per_byte: float


class Replay(Struct, frozen=True, kw_only=True):
    #: The replayed buckets' positions in their layout.
    positions: NDArray[np.intp]
    wire_bytes: Sizes
    ready_us: Times
    start_us: Times
    end_us: Times
    #: For each pass: when it ends, and when the optimizer can start.
    backward_end_us: Times
    finish_us: Times


def replay(passes: MeasuredPasses, layout: BucketSizes, conditions: Conditions) -> Replay:
    positions = layout.positions_of(passes.wrappers)
    wire_bytes = (layout.compressed_bytes if conditions.compress else layout.size_bytes)[positions]
    sending_us = wire_bytes * conditions.us_per_byte
    alone_us = conditions.latency_us + sending_us
    turn_us = np.maximum(sending_us, alone_us / conditions.channels)
    # Charging contention at the launch is early only while the link has a backlog, and then the link decides.
    contention_us = wire_bytes * conditions.contention_us_per_byte
    delay_us = np.cumsum(contention_us) - contention_us
    ready_us = passes.ready_us[:, layout.last_gradient[positions]] + delay_us
    backward_end_us = passes.end_us + delay_us[-1]
    end_us = _served_in_turn(ready_us + alone_us - turn_us, turn_us)
    # DDP copies buckets back only after the backward pass, each as soon as it has arrived.
    copy_us = layout.size_bytes[positions].astype(np.float64) * conditions.copy_us_per_byte
    copied_us = _served_in_turn(np.maximum(end_us, backward_end_us[:, None]), copy_us)
    return Replay(
        positions=positions,
        wire_bytes=wire_bytes,
        ready_us=ready_us,
        start_us=end_us - alone_us,
        end_us=end_us,
        backward_end_us=backward_end_us,
        finish_us=copied_us[:, -1],
    )


def without_contention(passes: MeasuredPasses, layout: BucketSizes, conditions: Conditions) -> MeasuredPasses:
    """Return the passes as they would have run if the buckets that they sent had not slowed them."""
    played = replay(passes, layout, replace(conditions, contention_us_per_byte=0.0))
    contention_us = played.wire_bytes * conditions.contention_us_per_byte
    totals_us = np.column_stack((np.cumsum(contention_us) - contention_us, np.cumsum(contention_us))).ravel()
    times_us = np.column_stack((passes.ready_us, passes.end_us))
    for row, starts_us, ends_us in zip(times_us, played.start_us, played.end_us, strict=True):
        edges_us = np.maximum.accumulate(np.column_stack((starts_us, ends_us)).ravel())
        row[:] = np.maximum.accumulate(row - np.interp(row, edges_us, totals_us))
    return replace(passes, ready_us=times_us[:, :-1], end_us=times_us[:, -1])


def _served_in_turn(arrival_us: Times, service_us: Times) -> Times:
    """Return the ends of jobs that queue in order: end[k] = max(end[k - 1], arrival[k]) + service[k], unrolled."""
    total_us = np.cumsum(service_us)
    return np.asarray(total_us + np.maximum.accumulate(arrival_us - (total_us - service_us), axis=1))
