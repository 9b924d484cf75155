"""How long a pipeline's stages stand idle, and how much of that more micro-batches would win back."""

import math

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.calls import rows_by_label
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.step_table import is_own
from ddp_buckets_plugin.model.causes import OPTIMIZER, Key
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE

#: With m micro-batches, p equal stages stand idle for (p - 1) / (m + p - 1) of the step. This many for each stage keep
#: that below the share at which a cost dominates.
_MICRO_BATCHES_PER_STAGE = round(1 / DOMINANT_SHARE) - 1


class Bubble(Struct, frozen=True, kw_only=True):
    #: In the mean step: what the mean rank spends in sends and receives, and what each stage spends on its passes.
    idle_us: float
    busy_us: tuple[float, ...]
    slowest_stage: int
    slowest_ranks: tuple[int, ...]
    #: How long even the slowest stage stands idle, while the pipeline fills and drains.
    fill_us: float
    micro_batches: int
    advised: int
    #: Whether today's batch can be cut into that many. Otherwise it has to grow.
    keeps_batch: bool

    @property
    def gain_us(self) -> float:
        """Filling and draining take one micro-batch through each of the other stages, so they shrink with its size."""
        return self.fill_us * (1 - self.micro_batches / self.advised)


def measure_bubble(evidence: Evidence) -> Bubble | None:
    """Needs the timed steps of every stage."""
    split, table = evidence.split, evidence.timing.table
    if not (table and split.pipeline and split.pipeline > 1):
        return None
    stages = np.array([split.stages.get(rank, -1) for rank in table.ranks])
    if set(stages.tolist()) != set(range(split.pipeline)):
        return None
    members = rows_by_label(stages)
    first = evidence.run.ranks[table.ranks[members[0][0]]]
    count = first.work.passes_per_update
    if not count or first.axes.has_several_stages:
        return None

    def is_busy(key: Key) -> bool:
        return is_own(key) or key.is_at("tensor_parallel")

    idle_us = table.by_step(lambda key: not is_own(key) and key.is_at("pipeline_parallel")).mean(axis=1)
    passes_us = np.delete(table.by_phase(is_busy), OPTIMIZER, axis=2).sum(axis=2).mean(axis=1)
    busy_us = [float(passes_us[rows].mean()) for rows in members]
    slowest = int(np.argmax(busy_us))
    wanted, size = math.ceil(_MICRO_BATCHES_PER_STAGE * split.pipeline / count), first.batch_size or 1
    parts = next((parts for parts in range(wanted, size) if size % parts == 0), size)
    return Bubble(
        idle_us=float(idle_us.mean()),
        busy_us=tuple(busy_us),
        slowest_stage=slowest,
        slowest_ranks=tuple(table.ranks[at] for at in members[slowest]),
        # A schedule that already fills some of that time leaves less than the rule gives.
        fill_us=min(float(idle_us[members[slowest]].mean()), (sum(busy_us) - busy_us[slowest]) / count),
        micro_batches=count,
        advised=count * (parts if size > 1 else wanted),
        keeps_batch=size > 1,
    )
