"""When a rank computed and when it communicated."""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.trace import CPU, Activity
from ddp_buckets_plugin.traces.device import Kernels
from ddp_buckets_plugin.traces.host import HostEvents
from ddp_buckets_plugin.traces.vocabulary import EventKind

_NEVER_COMPUTE = frozenset(
    {
        EventKind.STEP,
        EventKind.INPUT,
        EventKind.DDP_FORWARD,
        EventKind.DATA_PARALLEL_FORWARD,
        EventKind.OPTIMIZER,
        EventKind.ZERO_GRAD,
    }
    | {EventKind.DISPATCH, EventKind.PARAMETERS, EventKind.WORK, EventKind.WAIT}
)
#: Operators are merged this many at a time, which keeps the sort's scratch memory small.
_CHUNK_ROWS = 1 << 16


def compute_activity(host: HostEvents, kernels: Kernels) -> Activity:
    if len(kernels):
        return kernels.activity(kernels.compute_rows)
    computes = np.array([_computes(host, number) for number in range(len(host.names))], bool)[host.name] & host.usable
    pieces = [(np.empty(0), np.empty(0))]
    for first in range(0, len(computes), _CHUNK_ROWS):
        rows = first + np.flatnonzero(computes[first : first + _CHUNK_ROWS])
        pieces.append(_merged(host.start_us[rows], host.start_us[rows] + host.duration_us[rows]))
    start_us, end_us = _merged(*(np.concatenate(column) for column in zip(*pieces, strict=True)))
    return Activity(start_us, end_us, start_us, np.full(len(start_us), CPU, np.int32))


def communication_activity(kernels: Kernels, on_host: Sequence[Collective]) -> Activity:
    """Join the communication kernels and the collectives that the host's own threads carried."""
    spans = np.array([(call.start_us, call.end_us, call.launch_us) for call in on_host], np.float64).reshape(-1, 3)
    on_device = kernels.activity(kernels.communication_rows)
    start_us = np.concatenate((on_device.start_us, spans[:, 0]))
    order = np.argsort(start_us, kind="stable")
    return Activity(
        start_us[order],
        np.concatenate((on_device.end_us, spans[:, 1]))[order],
        np.concatenate((on_device.launch_us, spans[:, 2]))[order],
        np.concatenate((on_device.device, np.full(len(spans), CPU, np.int32)))[order],
    )


def _computes(host: HostEvents, name: int) -> bool:
    role, labels = host.collected.names.roles[name], host.collected.label_names
    if role in _NEVER_COMPUTE or name in labels:
        return False
    # Before torch 1.12 labels have no category of their own, but operators have a namespace.
    return bool(labels) or role != EventKind.OTHER or "::" in host.names[name]


def _merged(start_us: Times, end_us: Times) -> tuple[Times, Times]:
    order = np.argsort(start_us, kind="stable")
    start_us, reach_us = start_us[order], np.maximum.accumulate(end_us[order])
    opens = np.flatnonzero(start_us > np.concatenate(([-np.inf], reach_us[:-1])))
    return start_us[opens], reach_us[np.roll(opens, -1) - 1]
