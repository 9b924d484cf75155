"""The collectives of all ranks as one table."""

from collections.abc import Iterable
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.collective import POINT_TO_POINT, SYMMETRIC
from ddp_buckets_plugin.model.trace import Amounts, Flags, Numbers, Times
from ddp_buckets_plugin.rank.activity import step_numbers_at
from ddp_buckets_plugin.rank.summary import CallKind


class Calls(Struct, frozen=True, kw_only=True):
    """Rank after rank, each in the order of ``Trace.collectives``. The calls of a truncated trace are untimed."""

    rows: dict[int, slice]
    #: What to subtract from each rank's times if the hosts' clocks agree.
    wall_offsets_us: dict[int, float]
    kinds: list[CallKind]
    sequence: Numbers
    rank: Numbers
    launch_us: Times
    start_us: Times
    end_us: Times
    #: The number of the step that launched it; ``NO_INDEX`` outside all steps.
    step: Numbers
    symmetric: Flags
    point_to_point: Flags
    #: Its input.
    size_bytes: Amounts
    is_bucket: Flags

    @property
    def duration_us(self) -> Times:
        return self.end_us - self.start_us


def tabulate_calls(run: Run) -> Calls:
    tables = [own.calls for own in run.ranks.values()]
    counts = [len(table.kind) for table in tables]
    kinds = [table.kinds[number] for table in tables for number in table.kind.tolist()]

    def column(parts: Iterable[NDArray[Any]], dtype: type = np.float64) -> NDArray[Any]:
        return np.concatenate([np.empty(0, dtype), *parts])

    origins_ns = {rank: own.header.origin_ns for rank, own in run.ranks.items()}
    first_ns = next(filter(None, origins_ns.values()), 0)
    return Calls(
        rows=dict(zip(run.ranks, starmap(slice, pairwise([0, *accumulate(counts)])), strict=True)),
        wall_offsets_us={rank: (first_ns - (own_ns or first_ns)) / 1e3 for rank, own_ns in origins_ns.items()},
        kinds=kinds,
        sequence=column((table.sequence for table in tables), np.int64),
        rank=np.repeat(np.array(list(run.ranks), np.int64), counts),
        launch_us=column(table.launch_us for table in tables),
        start_us=column(table.start_us for table in tables),
        end_us=column(table.end_us for table in tables),
        step=column((step_numbers_at(own.steps, own.calls.launch_us) for own in run.ranks.values()), np.int64),
        symmetric=np.array([kind.operation in SYMMETRIC for kind in kinds], np.bool_),
        point_to_point=np.array([kind.operation in POINT_TO_POINT for kind in kinds], np.bool_),
        size_bytes=np.array([kind.size_bytes for kind in kinds], np.float64),
        is_bucket=column((table.in_background for table in tables), np.bool_),
    )


def rows_by_label(labels: Numbers) -> list[Numbers]:
    """Return the positions of each distinct label, in rising order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []
