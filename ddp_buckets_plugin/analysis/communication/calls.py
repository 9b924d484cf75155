"""The collectives of all ranks as one table."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.analysis.communication.operations import SYMMETRIC
from ddp_buckets_plugin.model.collective import POINT_TO_POINT, Collective
from ddp_buckets_plugin.model.columns import NO_INDEX, Times
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.model.trace import Trace

Flags = NDArray[np.bool_]
Numbers = NDArray[np.int64]


class Calls(Struct, frozen=True, kw_only=True):
    """Rank after rank, each in the order of ``Trace.collectives``. The calls of a truncated trace are untimed."""

    rows: dict[int, slice]
    #: What to subtract from each rank's times if the hosts' clocks agree.
    wall_offsets_us: dict[int, float]
    collectives: list[Collective]
    rank: Numbers
    launch_us: Times
    start_us: Times
    end_us: Times
    #: The number of the step that launched it; ``NO_INDEX`` outside all steps.
    step: Numbers
    symmetric: Flags
    point_to_point: Flags

    @property
    def duration_us(self) -> Times:
        return self.end_us - self.start_us


def tabulate_calls(run: Run) -> Calls:
    collectives = [call for trace in run.traces.values() for call in trace.collectives]
    launch_us = np.array([call.launch_us for call in collectives], np.float64)
    start_us = np.array([call.start_us for call in collectives], np.float64)
    end_us = np.array([call.end_us for call in collectives], np.float64)
    ranks, steps = np.empty(len(collectives), np.int64), np.empty(len(collectives), np.int64)
    rows, first = {}, 0
    for rank, trace in run.traces.items():
        own = rows[rank] = slice(first, first + len(trace.collectives))
        first = own.stop
        ranks[own], steps[own] = rank, step_numbers_at(trace, launch_us[own])
        if not trace.complete:
            end_us[own] = np.nan
    untimed = ~(end_us >= start_us)
    start_us[untimed] = end_us[untimed] = np.nan
    origins_ns = {rank: trace.header.origin_ns for rank, trace in run.traces.items()}
    first_ns = next(filter(None, origins_ns.values()), 0)
    return Calls(
        rows=rows,
        wall_offsets_us={rank: (first_ns - (own_ns or first_ns)) / 1e3 for rank, own_ns in origins_ns.items()},
        collectives=collectives,
        rank=ranks,
        launch_us=launch_us,
        start_us=start_us,
        end_us=end_us,
        step=steps,
        symmetric=np.array([call.operation in SYMMETRIC for call in collectives], np.bool_),
        point_to_point=np.array([call.operation in POINT_TO_POINT for call in collectives], np.bool_),
    )


def step_numbers_at(trace: Trace, times_us: Times) -> Numbers:
    """Return the step that each host time falls in. The gap between two steps counts for the earlier one."""
    if not trace.steps:
        return np.full(len(times_us), NO_INDEX, np.int64)
    edges_us = [*(step.start_us for step in trace.steps), trace.steps[-1].end_us]
    numbers = np.array([NO_INDEX, *(step.number for step in trace.steps), NO_INDEX], np.int64)
    return numbers[np.searchsorted(edges_us, times_us, side="right")]


def rows_by_label(labels: Numbers) -> list[Numbers]:
    """Return the positions of each distinct label, in rising order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []
