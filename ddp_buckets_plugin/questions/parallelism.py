"""The job's split as the report gives it: its axes, the traffic along each, and the ranks of its first replicas."""

from collections import defaultdict

import numpy as np

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.causes import Cause, PlaceKind
from ddp_buckets_plugin.model.reduction import DATA_ROLES, Role
from ddp_buckets_plugin.model.statistics import known
from ddp_buckets_plugin.schema.parallelism import Axis, AxisTraffic, Parallelism

_ROLES: dict[Axis, tuple[Role, ...]] = {
    "data": DATA_ROLES,
    "tensor": ("tensor_parallel",),
    "pipeline": ("pipeline_parallel",),
}
_REPLICAS_LISTED = 4


def measure_parallelism(evidence: Evidence) -> Parallelism:
    split = evidence.split
    used = [axis for axis in _ROLES if getattr(split, axis) != 1 and split.has_model_axis]
    return Parallelism(
        data=split.data,
        tensor=split.tensor,
        pipeline=split.pipeline,
        unknown=split.unknown,
        traffic=tuple(_traffic(evidence, axis) for axis in used if any(evidence.timing.typical.values())),
        replicas=_replicas(evidence) if used else (),
    )


def _traffic(evidence: Evidence, axis: Axis) -> AxisTraffic:
    calls, table, typical = evidence.matching.calls, evidence.timing.table, evidence.timing.typical
    chosen = np.zeros(len(calls.kinds), np.bool_)
    for rank, numbers in typical.items():
        chosen[calls.rows[rank]] = np.isin(calls.step[calls.rows[rank]], numbers)
    chosen &= np.array([kind.role in _ROLES[axis] and kind.group_size != 1 for kind in calls.kinds], np.bool_)
    sends = np.array([kind.sends for kind in calls.kinds], np.bool_)
    steps = sum(map(len, typical.values()))
    places: tuple[PlaceKind, ...] = (*DATA_ROLES, "last_bucket") if axis == "data" else _ROLES[axis]
    sent_bytes = known(calls.size_bytes[chosen & sends].sum() / steps)

    def time_us(cause: Cause) -> float | None:
        return table.mean_us(lambda key: key.cause == cause and key.is_at(*places)) if table else None

    return AxisTraffic(
        axis=axis,
        calls=int(chosen.sum()) / steps,
        sent_bytes=None if sent_bytes is None else round(sent_bytes),
        transfer_us=time_us("transfer"),
        waiting_us=time_us("waiting") if evidence.matching.whole[chosen].any() else None,
    )


def _replicas(evidence: Evidence) -> tuple[tuple[tuple[int, ...], ...], ...]:
    """Of the ranks that hold the same part of the model, the nth is in the nth replica, as in any device mesh."""
    split = evidence.split
    holders: dict[tuple[int | None, int | None], list[int]] = defaultdict(list)
    for rank, own in evidence.run.ranks.items():
        holders[split.stages.get(rank), own.axes.tensor_rank].append(rank)
    stages, parts = range(split.pipeline or 0), range(split.tensor or 0)
    if not split.data or any(len(holders[stage, part]) != split.data for stage in stages for part in parts):
        return ()
    return tuple(
        tuple(tuple(holders[stage, part][replica] for part in parts) for stage in stages)
        for replica in range(min(split.data, _REPLICAS_LISTED))
    )
