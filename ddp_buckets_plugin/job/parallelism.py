"""How the job is split: the size of its data, tensor and pipeline axes, and each rank's place on them."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.reasons import Reason


class JobSplit(Struct, frozen=True, kw_only=True):
    """A size is None where the traces do not tell it, and ``unknown`` then says why."""

    data: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    unknown: str | None = None
    #: By rank, counted from 0. It lacks the ranks of a pipeline whose stage is not known.
    stages: dict[int, int] = {}

    @property
    def ranks_per_replica(self) -> int | None:
        return self.tensor * self.pipeline if self.tensor and self.pipeline and self.data else None

    @property
    def has_model_axis(self) -> bool:
        return (self.tensor or 1) * (self.pipeline or 1) > 1


def find_split(run: Run, matching: Matching) -> JobSplit:
    if not run.ranks:
        return JobSplit(unknown=Reason.NO_READABLE_TRACE)
    world_size = run.world_size or len(run.ranks)
    if world_size == 1:
        return JobSplit(data=1, tensor=1, pipeline=1, stages=dict.fromkeys(run.ranks, 0))
    # A trace that is cut short may lack the calls of an axis.
    owners = [own for own in run.ranks.values() if own.complete] or list(run.ranks.values())
    axes = [own.axes for own in owners]
    data, tensor = _agreed(one.data for one in axes if one.data), _agreed(one.tensor for one in axes)
    pipeline, stages = _agreed(one.pipeline for one in axes), dict.fromkeys(run.ranks, 0)
    if pipeline != 1:
        # Without a stage that sends gradients back, the messages may be weights that replicas swap.
        stages = _stages(run, matching) if pipeline or any(one.sends_back for one in axes) else {}
        if pipeline is None and len(stages) == world_size:
            pipeline = _share(world_size, Counter(stages.values())[0])
    if data and tensor and not pipeline:
        pipeline = _share(world_size, data * tensor)
    if data and pipeline and not tensor:
        tensor = _share(world_size, data * pipeline)
    replicas = _share(world_size, tensor * pipeline) if tensor and pipeline else None
    unknown = next((one.unknown for one in axes if one.unknown), None)
    if unknown or replicas is None or (replicas < world_size and data not in (None, replicas)):
        unknown = unknown or Reason.AXES_UNCLEAR
    elif replicas > 1 and all(own.strategy == "other_distributed" for own in owners):
        if not any(own.trains for own in owners):
            return JobSplit(unknown=Reason.AXES_NEED_TRAINING)
        # No gradient is seen to travel, so these calls may be what joins the ranks.
        unknown = Reason.AXES_UNCLEAR if any(one.exchanges for one in axes) else None
    return JobSplit(
        data=None if unknown else replicas, tensor=tensor, pipeline=pipeline, unknown=unknown, stages=stages
    )


def _agreed(sizes: Iterable[int | None]) -> int | None:
    distinct = set(sizes)
    return distinct.pop() if len(distinct) == 1 else None


def _share(ranks: int, parts: int) -> int | None:
    """Return ``ranks / parts`` if that is a whole number."""
    return None if ranks % parts else ranks // parts


def _stages(run: Run, matching: Matching) -> dict[int, int]:
    """The first stage begins a step by sending. Each other stage first receives, from the one before it."""
    calls = matching.calls
    senders: dict[int, int] = {}
    openings: dict[int, int] = {}
    for row in np.flatnonzero(calls.point_to_point).tolist():
        if calls.kinds[row].role == "pipeline_parallel":
            openings.setdefault(int(calls.rank[row]), row)
            if calls.kinds[row].operation == "send":
                senders[int(matching.label[row])] = int(calls.rank[row])
    firsts = {rank for rank, row in openings.items() if calls.kinds[row].operation == "send"}
    after = {senders.get(int(matching.label[row])): rank for rank, row in openings.items() if rank not in firsts}
    stages: dict[int, int] = {}
    # A window that opens within a step can begin with a gradient that is sent back.
    for first in (rank for rank in firsts if not run.ranks[rank].axes.sends_back):
        rank, stages[first] = first, 0
        while rank in after:
            stages[after[rank]] = stages[rank] + 1
            rank = after[rank]
    # Within a subgroup, gloo's messages are paired only by time. With two stages it does not matter who sent to whom.
    if 2 * list(stages.values()).count(0) == 2 * len(firsts) == len(openings) == run.world_size:
        return {rank: int(rank not in firsts) for rank in openings}
    return stages
