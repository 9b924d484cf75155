"""Kernels and their launches, the allocator's events, and when a rank computed and communicated."""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.columns import sorted_by, take
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import CPU, NO_INDEX, NO_SIZE, Activity, Allocations, Flags, Numbers, Step, Times
from ddp_buckets_plugin.readers.traces.collector import Collector, Columns
from ddp_buckets_plugin.readers.traces.host import HostEvents, Rows, joined
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind

_HOST_DEVICE_TYPE = 0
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


class Kernels:
    def __init__(self, host: HostEvents) -> None:
        collected = host.collected
        table, launches = collected.kernels, collected.launches
        self.start_us: Times = table["start"]
        self.end_us: Times = self.start_us + table["duration"]
        self._device = table["device"]
        launch, self.launch_us = _launches(launches, table["correlation"], self.start_us)
        #: ``NO_INDEX`` where the trace lacks the launch.
        self.launch_thread = take(launches["thread"], launch, NO_INDEX)

        communicates = np.zeros(table.rows, bool)
        communicates[list(collected.communication_kernels)] = True
        communicates[self._of_unknown_libraries(host, communicates)] = True
        # Kineto writes a duration of 0 when it lost the end. That would pass for the collective's transfer time.
        timed = np.where(communicates, self.end_us > self.start_us, self.end_us >= self.start_us)
        self.untimed_count = int(np.count_nonzero(~timed))
        if collected.ignored_kernels is not None:
            timed &= ~collected.ignored_kernels
        self.communication_rows: Rows = np.flatnonzero(timed & communicates)
        self.compute_rows: Rows = np.flatnonzero(timed & ~communicates)

        #: Whether the trace has kernels at all. ``drop_launched_in`` does not change it.
        self.present = bool(np.count_nonzero(timed))
        self._sort_by_launch()

    def _of_unknown_libraries(self, host: HostEvents, is_known: Flags) -> Rows:
        """Find the kernels that a collective launched itself, if it has none that is known by name.

        Those that copy or fill its tensors are launched through an ``aten`` operator.
        """
        calls = host.spans(EventKind.DISPATCH)
        known = calls.around(self.launch_thread[is_known], self.launch_us[is_known])
        if not (unknown := set(range(len(calls))).difference(known.tolist())):
            return np.empty(0, np.intp)
        calls = calls.where(np.array(sorted(unknown)))
        rows = np.flatnonzero(np.isfinite(self.launch_us))
        rows = rows[calls.around(self.launch_thread[rows], self.launch_us[rows]) >= 0]
        if not len(rows):
            return rows
        operators = host.spans_at(host.rows_of_names(host.by_name(lambda name: name.startswith("aten::"))))
        operators = operators.where(calls.around(operators.thread, operators.middle_us) >= 0)
        return rows[operators.around(self.launch_thread[rows], self.launch_us[rows]) < 0]

    def drop_launched_in(self, steps: Sequence[Step]) -> None:
        kept = np.ones(len(self.launch_us), bool)
        for step in steps:
            kept &= ~((step.start_us <= self.launch_us) & (self.launch_us <= step.end_us))
        self.communication_rows = self.communication_rows[kept[self.communication_rows]]
        self.compute_rows = self.compute_rows[kept[self.compute_rows]]
        self._sort_by_launch()

    def _sort_by_launch(self) -> None:
        self._by_launch = sorted_by(self.compute_rows[np.isfinite(self.launch_us[self.compute_rows])], self.launch_us)
        self._launch_order_us = self.launch_us[self._by_launch]

    def activity(self, rows: Rows) -> Activity:
        rows = sorted_by(rows, self.start_us)
        return Activity(self.start_us[rows], self.end_us[rows], self.launch_us[rows], np.maximum(self._device[rows], 0))

    def span_launched_in(self, start_us: float, end_us: float) -> tuple[float, float] | tuple[None, None]:
        """Return when the compute kernels that were launched in a stretch of host time ran."""
        launches = self._launch_order_us
        rows = self._by_launch[launches.searchsorted(start_us) : launches.searchsorted(end_us, side="right")]
        if not len(rows):
            return None, None
        starts, ends = self.start_us[rows], self.end_us[rows]
        return starts.item(starts.argmin()), ends.item(ends.argmax())

    def done_by(self, host_us: Times) -> Times:
        """Return when the compute kernels that were launched up to each host time had all finished."""
        done_us = np.maximum.accumulate(self.end_us[self._by_launch])
        return take(done_us, self._launch_order_us.searchsorted(host_us, side="right") - 1, np.nan)


def _launches(calls: Columns, correlation: Numbers, start_us: Times) -> tuple[Rows, Times]:
    """Return the row and the host time of the call that launched each kernel or copy.

    A trace lacks the calls from before its window, whose time stays NaN. CUPTI also loses calls when its buffer fills,
    and older versions of torch record none for Triton. Correlation ids rise with each call, so they place those.
    """
    rows = joined(calls["correlation"], np.arange(calls.rows), correlation)
    rows[correlation <= 0] = NO_INDEX
    launch_us = take(calls["start"], rows, np.nan)
    if len(lost := np.flatnonzero(rows == NO_INDEX)):
        known = sorted_by(np.flatnonzero((calls["correlation"] > 0) & ~np.isnan(calls["start"])), calls["correlation"])
        by_id_us = np.full(len(lost), np.inf)
        if len(known):
            by_id_us = np.interp(correlation[lost], calls["correlation"][known], calls["start"][known], np.nan, np.inf)
        launch_us[lost] = np.minimum(np.where(correlation[lost] > 0, by_id_us, np.inf), start_us[lost])
    return rows, launch_us


def allocation_rows(memory: Columns) -> Rows:
    return sorted_by(np.flatnonzero(np.isfinite(memory["time"])), memory["time"])


def read_allocations(memory: Columns) -> Allocations:
    rows = allocation_rows(memory)
    on_host = (memory["device_type"][rows] == _HOST_DEVICE_TYPE) | (memory["device"][rows] < 0)
    return Allocations(
        time_us=memory["time"][rows],
        size_bytes=memory["size"][rows],
        allocated_bytes=np.maximum(memory["allocated"][rows], NO_SIZE),
        reserved_bytes=np.maximum(memory["reserved"][rows], NO_SIZE),
        device=np.where(on_host, CPU, memory["device"][rows]).astype(np.int32),
        address=memory["address"][rows],
    )


def compute_activity(host: HostEvents, kernels: Kernels) -> Activity:
    if kernels.present:
        return kernels.activity(kernels.compute_rows)
    computes = np.array([_computes(host, number) for number in range(len(host.names))], bool)[host.name] & host.usable
    busy = []
    for first in range(0, len(computes), _CHUNK_ROWS):
        rows = first + np.flatnonzero(computes[first : first + _CHUNK_ROWS])
        busy.append(Intervals.union(host.start_us[rows], host.start_us[rows] + host.duration_us[rows]))
    whole = Intervals.joined(*busy)
    return _on_host(whole.start_us, whole.end_us)


def _on_host(start_us: Times, end_us: Times) -> Activity:
    return Activity(start_us, end_us, start_us, np.full(len(start_us), CPU, np.int32))


def without_blocking_calls(compute: Activity, on_host: Sequence[Collective]) -> Activity:
    """Sharding libraries wait for their calls inside autograd's operators, which on the CPU would count as work."""
    blocked = np.array([(call.launch_us, call.end_us) for call in on_host if call.is_async is False]).reshape(-1, 2)
    pauses = Intervals.union(
        np.concatenate(([-np.inf], compute.end_us, blocked[:, 0])),
        np.concatenate((compute.start_us, [np.inf], blocked[:, 1])),
    )
    return _on_host(pauses.end_us[:-1], pauses.start_us[1:])


def communication_activity(kernels: Kernels, on_host: Sequence[Collective]) -> Activity:
    """Join the communication kernels and the collectives that the host's own threads carried."""
    spans = np.array([(call.start_us, call.end_us, call.launch_us) for call in on_host], np.float64).reshape(-1, 3)
    on_device = kernels.activity(kernels.communication_rows)
    start_us = np.concatenate((on_device.start_us, spans[:, 0]))
    order = start_us.argsort(kind="stable")
    return Activity(
        start_us[order],
        np.concatenate((on_device.end_us, spans[:, 1]))[order],
        np.concatenate((on_device.launch_us, spans[:, 2]))[order],
        np.concatenate((on_device.device, np.full(len(spans), CPU, np.int32)))[order],
    )


def copy_activity(collected: Collector) -> Activity:
    copies, calls = collected.copies, collected.runtime_calls
    rows = sorted_by(np.flatnonzero((copies["duration"] >= 0) & ~np.isnan(copies["start"])), copies["start"])
    start_us = copies["start"][rows]
    _, launch_us = _launches(calls, copies["correlation"][rows], start_us)
    return Activity(start_us, start_us + copies["duration"][rows], launch_us, np.zeros(len(rows), np.int32))


def _computes(host: HostEvents, name: int) -> bool:
    role, labels = host.collected.names.roles[name], host.collected.label_names
    if role in _NEVER_COMPUTE or name in labels:
        return False
    # Before torch 1.12 labels have no category of their own, but operators have a namespace.
    return bool(labels) or role != EventKind.OTHER or "::" in host.names[name]
