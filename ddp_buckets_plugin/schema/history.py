"""The whole job, from the launcher's history."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.causes import StepPhase

Chart = Literal["time", "ranks", "memory", "host", "rates"]
StallKind = Literal["evaluation", "epoch_start", "pause"]
STALL_NAMES: dict[StallKind, str] = {
    "evaluation": "evaluations",
    "epoch_start": "the starts of epochs",
    "pause": "other pauses, such as checkpoints",
}
#: The parts of a step, in the order of ``HistoryPoint.parts_us``. The tab gets this table with its types.
HISTORY_PARTS = {
    "host": "between steps",
    "input": "waiting for the DataLoader",
    "forward": "forward pass",
    "backward": "backward pass",
    "transfer": "exposed transfer",
    "optimizer": "optimizer",
    "waiting": "waiting for other ranks",
    "stall": "slow steps",
}


class Range(Struct, frozen=True):
    """The least and the greatest over ranks."""

    low: float
    high: float


class HistoryPoint(Struct, frozen=True, kw_only=True):
    """A stretch of ``History.stretch_steps`` steps. It has no times if a profiler ran in all of them."""

    step: int
    #: The mean step, in the order of ``HISTORY_PARTS``. The last is what slow steps add to the usual ones.
    parts_us: tuple[float, ...] = ()
    #: A usual step without waiting and transfer, and the rank on which that is longest.
    own_us: Range | None = None
    slowest_rank: int | None = None
    #: Allocated on the GPU as a step ends, and the most that was allocated at any time so far.
    allocated_bytes: Range | None = None
    peak_bytes: int | None = None
    host_bytes: Range | None = None
    #: Of the first group of parameters.
    learning_rate: Range | None = None


class HistoryPace(Struct, frozen=True, kw_only=True):
    """Over the steps that neither a profiler nor the writing of a trace has touched."""

    steps: int
    mean_us: float
    #: Without the slow steps, and how far that mean can be off by chance.
    usual_us: float
    noise_us: float | None
    slow_steps: int


class Stall(Struct, frozen=True, kw_only=True):
    """Steps of one kind in which some ranks stood still."""

    kind: StallKind
    ranks: tuple[int, ...]
    count: int
    first_steps: tuple[int, ...]
    length_us: float
    #: Whether most of it is a wait for the DataLoader.
    in_loader: bool
    #: What they add to the mean step of the whole job.
    cost_us: float


class LateRank(Struct, frozen=True, kw_only=True):
    #: The worst first.
    ranks: tuple[int, ...]
    first_step: int
    last_step: int
    late_us: float
    phase: StepPhase
    in_loader: bool
    #: What each of those steps would gain without it, and how long they take.
    cost_us: float
    step_us: float


class Slowdown(Struct, frozen=True, kw_only=True):
    first_step: int
    from_us: float
    to_us: float
    #: The key in ``HISTORY_PARTS`` that grew most.
    part: str


class HostGrowth(Struct, frozen=True, kw_only=True):
    #: All that grow, the fastest first. The other fields are of that one.
    ranks: tuple[int, ...]
    first_step: int
    bytes_per_step: int
    latest_bytes: int


class Difference(Struct, frozen=True, kw_only=True):
    """Something in which the ranks of a data-parallel group should differ and do not, or the reverse."""

    ranks: tuple[int, ...]
    #: The first step in which it was seen.
    first_step: int
    #: Buffers, by name.
    names: tuple[str, ...] = ()


class HistoryMark(Struct, frozen=True, kw_only=True):
    """Where a finding begins."""

    step: int
    finding: str
    chart: Chart


class History(Struct, frozen=True, kw_only=True):
    #: When the job began to train, in seconds since 1970. It tells whether two reports are of one job.
    started_s: float
    first_step: int
    last_step: int
    rank_count: int
    #: Whether the GPU's clock timed the steps.
    on_gpu: bool
    stretch_steps: int
    points: tuple[HistoryPoint, ...]
    #: Over all timed steps. None if the job ended before any.
    mean_step_us: float | None = None
    pace: HistoryPace | None = None
    #: Whether it has too few steps to show that the job slows down.
    is_short: bool = False
    #: The most on any rank.
    allocator_retries: int = 0
    #: The costliest first.
    stalls: tuple[Stall, ...] = ()
    late_rank: LateRank | None = None
    slowdown: Slowdown | None = None
    host_growth: HostGrowth | None = None
    unsynced_buffers: Difference | None = None
    #: Whether DDP overwrites those with the first rank's before each forward pass.
    broadcasts_buffers: bool = False
    same_data: Difference | None = None
    repeated_epoch: Difference | None = None
    local_clipping: Difference | None = None
    marks: tuple[HistoryMark, ...] = ()
    #: What it covers and what changed in it, as sentences.
    summary: str = ""
    detail: str = ""
