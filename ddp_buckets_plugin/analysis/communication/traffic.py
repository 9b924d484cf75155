"""The matched calls, with what the bucket analysis adds: their purpose, their size and their share of the link."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.analysis.communication.calls import Calls, Flags, Numbers
from ddp_buckets_plugin.analysis.communication.matching import Matching
from ddp_buckets_plugin.analysis.communication.operations import bus_factor, is_gathering
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.model.columns import NO_INDEX, Times
from ddp_buckets_plugin.model.reduction import Role

#: NaN where unknown.
Amounts = NDArray[np.float64]

#: A call with less than this share of the bytes in flight is held up by the others, and tells nothing of their rate.
_MINOR_SHARE = 0.02


class Traffic(Struct, frozen=True, kw_only=True):
    """One entry for each row of ``calls``."""

    matching: Matching
    role: list[Role]
    #: Its input.
    size_bytes: Amounts
    #: What algorithm and bus bandwidth count.
    message_bytes: Amounts
    bus_bytes: Amounts
    transfer_us: Times
    #: ``transfer_us``, less the share of the calls that were on the link at the same time.
    link_us: Times
    #: For a bucket, a number that it shares with the rest of its rank's backward pass.
    backward_pass: Numbers
    is_bucket: Flags

    @property
    def calls(self) -> Calls:
        return self.matching.calls


def describe_traffic(evidence: Evidence) -> Traffic:
    matching = evidence.matching
    calls = matching.calls
    sizes = [call.size_bytes for call in calls.collectives]
    backward_pass = [NO_INDEX] * len(sizes)
    passes = ((calls.rows[rank].start, one) for rank, own in evidence.reductions.items() for one in own.passes)
    for number, (first_row, one) in enumerate(passes):
        for bucket, positions in zip(one.buckets, one.sent_by, strict=True):
            for position in positions:
                backward_pass[first_row + position] = number
                if sizes[first_row + position] is None and len(positions) == 1:
                    sizes[first_row + position] = bucket.wire_bytes or bucket.size_bytes
    size_bytes = np.array(sizes, np.float64)
    kinds = list(zip((call.operation for call in calls.collectives), matching.group_size.tolist(), strict=True))
    scales = {kind: _scales(*kind) for kind in set(kinds)}
    message_scale, bus_scale = np.array([scales[kind] for kind in kinds], np.float64).reshape(-1, 2).T
    message_bytes = size_bytes * message_scale
    transfer_us = np.concatenate([np.empty(0), *matching.transfer_us.values()])
    return Traffic(
        matching=matching,
        role=[role for rank in calls.rows for role in evidence.reductions[rank].roles],
        size_bytes=size_bytes,
        message_bytes=message_bytes,
        bus_bytes=message_bytes * bus_scale,
        transfer_us=transfer_us,
        link_us=_share_link(matching, transfer_us, message_bytes),
        backward_pass=np.array(backward_pass, np.int64),
        is_bucket=np.not_equal(backward_pass, NO_INDEX),
    )


def known(value: float) -> float | None:
    """Turn the NaN of a table into the None of a result."""
    return None if value != value else float(value)


def rate_of(size_bytes: float, time_us: float) -> float | None:
    return float(size_bytes / time_us * 1e6) if size_bytes > 0 and time_us > 0 else None


def _scales(operation: str, group_size: int) -> tuple[float, float]:
    """Return message bytes over input bytes, and bus bytes over message bytes."""
    if group_size == 1:
        return np.nan, np.nan
    if group_size == 0:
        return np.nan if is_gathering(operation) else 1.0, np.nan
    return group_size if is_gathering(operation) else 1.0, bus_factor(operation, group_size)


def _share_link(matching: Matching, transfer_us: Times, message_bytes: Amounts) -> Times:
    """Divide the time of transfers that overlap by their bytes. Gloo runs two at once, each at about half the rate."""
    link_us = transfer_us.copy()
    rows = np.flatnonzero(transfer_us > 0)
    if not len(rows):
        return link_us
    rank, channel = matching.calls.rank[rows], matching.channel[rows]
    order = np.lexsort((matching.transfer_start_us[rows], channel, rank))
    rows, new_lane = rows[order], (np.diff(rank[order], prepend=-1) != 0) | (np.diff(channel[order], prepend=-1) != 0)
    lane = np.cumsum(new_lane) - 1
    start_us = matching.transfer_start_us[rows] - matching.transfer_start_us[rows][new_lane][lane]
    # Each lane gets a stretch of one axis to itself, so that one running maximum serves all.
    start_us += lane * (float((start_us + transfer_us[rows]).max()) + 1)
    reach_us = np.maximum.accumulate(start_us + transfer_us[rows])
    begins = np.concatenate(([True], start_us[1:] > reach_us[:-1] - 0.5))
    burst = np.cumsum(begins) - 1
    burst_us = reach_us[np.roll(begins, -1)] - start_us[begins]
    sized = np.bincount(burst, message_bytes[rows]) > 0
    weight = np.where(sized[burst], message_bytes[rows], transfer_us[rows])
    share = weight / np.bincount(burst, weight)[burst]
    shared = (np.bincount(burst)[burst] > 1) & (share * np.bincount(burst)[burst] >= _MINOR_SHARE)
    link_us[rows[shared]] = (share * burst_us[burst])[shared]
    return link_us
