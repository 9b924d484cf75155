"""One profiling window of a run: its ranks, and what the files beside the traces hold."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Window
from ddp_buckets_plugin.rank.history import RankHistory
from ddp_buckets_plugin.rank.summary import RankDetail, RankSummary

T = TypeVar("T")


class Run(Struct, frozen=True, kw_only=True):
    name: str
    world_size: int | None
    #: By rank, in rising order. Empty when the run has no trace that could be read.
    ranks: dict[int, RankSummary]
    #: Unpacks a rank's whole trace, which takes time and memory.
    detail: Callable[[int], RankDetail]
    window: Window | None = None
    windows: tuple[Window, ...] = ()
    #: What the files that are no traces hold.
    side_evidence: tuple[object, ...] = ()
    #: Of every start of the job.
    histories: tuple[RankHistory, ...] = ()
    #: Those of the traces too.
    problems: tuple[Problem, ...] = ()
    #: Roughly the most that it takes in memory.
    held_bytes: int = 0
    #: When its files were read, in seconds since 1970.
    read_s: float | None = None

    def all_of(self, kind: type[T]) -> tuple[T, ...]:
        return tuple(each for each in self.side_evidence if isinstance(each, kind))
