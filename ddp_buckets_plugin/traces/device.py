"""Kernels, tied to the host's launches by their correlation ids, and the allocator's events."""

import numpy as np

from ddp_buckets_plugin.model.columns import NO_INDEX, NO_SIZE, Times
from ddp_buckets_plugin.model.trace import CPU, Activity, Allocations
from ddp_buckets_plugin.traces.collector import Collector
from ddp_buckets_plugin.traces.host import look_up
from ddp_buckets_plugin.traces.spans import Rows, take
from ddp_buckets_plugin.traces.tables import Columns

_HOST_DEVICE_TYPE = 0


class Kernels:
    def __init__(self, collected: Collector) -> None:
        table, launches = collected.kernels, collected.launches
        self.start_us: Times = table["start"]
        self.end_us: Times = self.start_us + table["duration"]
        self.device = np.maximum(table["device"], 0)
        order = np.argsort(launches["correlation"], kind="stable")
        launch = look_up(launches["correlation"][order], order, table["correlation"])
        launch[table["correlation"] <= 0] = NO_INDEX
        self.launch_us: Times = take(launches["start"], launch, np.nan)
        self.launch_thread = take(launches["thread"], launch, NO_INDEX)

        communicates = np.zeros(table.rows, bool)
        communicates[list(collected.communication_kernels)] = True
        # Kineto writes a duration of 0 when it lost the end. Taken as the shortest, it would be every rank's transfer.
        timed = np.where(communicates, self.end_us > self.start_us, self.end_us >= self.start_us)
        self.untimed_count = int(np.count_nonzero(~timed))
        self.communication_rows: Rows = np.flatnonzero(timed & communicates)
        self.compute_rows: Rows = np.flatnonzero(timed & ~communicates)

        launched = self.compute_rows[np.isfinite(self.launch_us[self.compute_rows])]
        self._by_launch = launched[np.argsort(self.launch_us[launched], kind="stable")]
        self._launch_order_us = self.launch_us[self._by_launch]

    def __len__(self) -> int:
        return len(self.compute_rows) + len(self.communication_rows)

    def activity(self, rows: Rows) -> Activity:
        rows = rows[np.argsort(self.start_us[rows], kind="stable")]
        return Activity(self.start_us[rows], self.end_us[rows], self.launch_us[rows], self.device[rows])

    def span_launched_in(self, start_us: float, end_us: float) -> tuple[float, float] | tuple[None, None]:
        """Return when the compute kernels that were launched in a stretch of host time ran."""
        launches = self._launch_order_us
        rows = self._by_launch[launches.searchsorted(start_us) : launches.searchsorted(end_us, side="right")]
        return (float(self.start_us[rows].min()), float(self.end_us[rows].max())) if len(rows) else (None, None)

    def done_by(self, host_us: Times) -> Times:
        """Return when the compute kernels that were launched up to each host time had all finished."""
        done_us = np.maximum.accumulate(self.end_us[self._by_launch])
        return take(done_us, np.searchsorted(self._launch_order_us, host_us, side="right") - 1, np.nan)


def read_allocations(memory: Columns) -> Allocations:
    rows = np.flatnonzero(np.isfinite(memory["time"]))
    rows = rows[np.argsort(memory["time"][rows], kind="stable")]
    on_host = (memory["device_type"][rows] == _HOST_DEVICE_TYPE) | (memory["device"][rows] < 0)
    return Allocations(
        time_us=memory["time"][rows],
        size_bytes=memory["size"][rows],
        allocated_bytes=np.maximum(memory["allocated"][rows], NO_SIZE),
        reserved_bytes=np.maximum(memory["reserved"][rows], NO_SIZE),
        device=np.where(on_host, CPU, memory["device"][rows]).astype(np.int32),
        address=memory["address"][rows],
    )
