"""What fits for a job that replays CUDA graphs, from the blocks that the launcher saw as it started."""

import math
from functools import cached_property

from msgspec.structs import replace

from ddp_buckets_plugin.model.numbers import LARGEST_SETTING
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.memory.fitter import Fitter
from ddp_buckets_plugin.whatif.memory.graphs import GraphedStart, graphed_start
from ddp_buckets_plugin.whatif.memory.playback import Peak, Playback, Scaling
from ddp_buckets_plugin.whatif.memory.room import room_bytes
from ddp_buckets_plugin.whatif.planner import Planner


class GraphFitter(Fitter):
    """Only the job's batch, its room and its allocator's options can change."""

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        rank, self._start = self._tightest, None
        if rank.batch_size and rank.rank in self._facts.evidence.run.ranks:
            self._start = graphed_start(self._facts.evidence.run.detail(rank.rank), rank.batch_size)
        if self._start:
            self.own_peak_bytes = self._start.peak(Scaling()).size_bytes

    @property
    def has_blocks(self) -> bool:
        return True

    @property
    def _has_growing_blocks(self) -> bool:
        return self.peak(replace(self.current, batch_size=LARGEST_SETTING)).size_bytes > self.own_peak_bytes

    @cached_property
    def _tightest(self) -> RankReport:
        def spare_bytes(rank: RankReport) -> float:
            room = room_bytes(self._facts, rank, WhatIf()) or math.inf
            return (room - (rank.memory.peak_reserved_bytes or 0)) / (rank.batch_size or 1)

        return min((self.fullest, *self._facts.ranks), key=spare_bytes)

    def why_no_peak(self, settings: WhatIf) -> str | None:
        if self._start is None:
            return Reason.GRAPHS_HIDE_BLOCKS if self.current.batch_size else Reason.NO_BATCH_SIZE
        names = ("length", "bucket_cap_mb", "accumulation")
        is_same = all(getattr(settings, name) == getattr(self.current, name) for name in names)
        return (
            None if is_same and self._variant(settings) == self._variant(self.current) else Reason.GRAPHS_FIX_SETTINGS
        )

    def peak(self, settings: WhatIf) -> Peak:
        return self._played(settings)[0].peak(self.scaling(settings))

    def _played(self, settings: WhatIf) -> tuple[Playback | GraphedStart, RankReport]:
        assert self._start
        return self._start, self._tightest

    def fits(self, settings: WhatIf) -> bool:
        return self.reservation(settings) is not None
