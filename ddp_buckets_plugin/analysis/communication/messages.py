"""Time a send with its receive. A send returns once its data is buffered, so only the receiver sees the end."""

import numpy as np

from ddp_buckets_plugin.analysis.communication.alignment import pair_nearest
from ddp_buckets_plugin.analysis.communication.calls import Calls, Numbers
from ddp_buckets_plugin.analysis.communication.channels import kinds_of
from ddp_buckets_plugin.model.columns import Times


def pair_without_peers(calls: Calls, rows: Numbers, label: Numbers, end_us: Times) -> None:
    """Pair sends and receives that do not name the other rank, by size and by ends, which are on one clock."""
    rows = rows[~np.isnan(end_us[rows])]
    collectives = [calls.collectives[row] for row in rows.tolist()]
    (kind,) = kinds_of([collectives])
    is_send = np.array([call.operation == "send" for call in collectives], np.bool_)
    sends, receives = np.flatnonzero(is_send), np.flatnonzero(~is_send)
    sent, received = pair_nearest(kind[sends], end_us[rows[sends]], kind[receives], end_us[rows[receives]])
    send_rows, receive_rows = rows[sends[sent]], rows[receives[received]]
    apart = calls.rank[send_rows] != calls.rank[receive_rows]
    label[receive_rows[apart]] = label[send_rows[apart]]


def time_messages(calls: Calls, label: Numbers, offset_us: Times, transfer_us: Times, transfer_end_us: Times) -> None:
    """Set both ends of each message to the time from when both ranks were ready until the receiver had the data."""
    rows = np.flatnonzero(calls.point_to_point & ~np.isnan(calls.end_us))
    is_send = np.array([calls.collectives[row].operation == "send" for row in rows.tolist()], np.bool_)
    sends, receives = rows[is_send], rows[~is_send]
    _, sent, received = np.intersect1d(label[sends], label[receives], return_indices=True)
    sends, receives = sends[sent], receives[received]
    send_us, receive_us = calls.duration_us[sends], calls.duration_us[receives]
    arrival_us = calls.end_us[receives] - offset_us[receives] + offset_us[sends]
    # The bounds hold on any clock, and so limit the harm of an error in the offset.
    timed_us = np.clip(arrival_us - calls.start_us[sends], np.minimum(send_us, receive_us), receive_us)
    # A message that lay in a buffer until the receiver came was moved during the two calls.
    buffered = arrival_us - receive_us > calls.end_us[sends]
    transfer_us[sends] = transfer_us[receives] = np.where(buffered, np.maximum(send_us, receive_us), timed_us)
    transfer_end_us[sends] = np.where(buffered, calls.end_us[sends], arrival_us)
