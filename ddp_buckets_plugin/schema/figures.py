"""What a run's files show, before any of it is judged."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.schema.buckets import Buckets, Sharding
from ddp_buckets_plugin.schema.communication import BucketTimes, Communication, OperationStats, StepTimes
from ddp_buckets_plugin.schema.ending import Ending
from ddp_buckets_plugin.schema.history import History
from ddp_buckets_plugin.schema.logs import Logs
from ddp_buckets_plugin.schema.memory import Gpu, Memory, RankMemory
from ddp_buckets_plugin.schema.parallelism import Parallelism
from ddp_buckets_plugin.schema.sync import Sync

StrategyId = Literal[
    "ddp", "manual", "zero_redundancy", "fsdp", "fsdp2", "deepspeed", "megatron", "data_parallel", "none"
]
#: The tab gets this table with its types.
STRATEGY_NAMES: dict[StrategyId, str] = {
    "ddp": "DDP",
    "manual": "by hand",
    "zero_redundancy": "ZeroRedundancyOptimizer",
    "fsdp": "FSDP",
    "fsdp2": "FSDP2",
    "deepspeed": "DeepSpeed",
    "megatron": "Megatron-Core",
    "data_parallel": "nn.DataParallel",
    "none": "no DDP",
}


class StepInfo(Struct, frozen=True, kw_only=True):
    number: int
    #: False for the first iterations and the rebuild, which typical figures leave out.
    steady: bool
    #: The mean over ranks.
    duration_us: float | None
    #: Over all ranks and backward passes. Elements are those of the model's input, which for text are tokens.
    samples: float | None = None
    elements: float | None = None


class RankReport(Struct, frozen=True, kw_only=True):
    rank: int
    file: str
    #: False when its trace was cut short; it then has no timings.
    complete: bool
    host: str | None
    pid: int | None
    #: Its GPU, by the host's numbering where that is known. None on the CPU.
    gpu: int | None
    device_name: str | None
    batch_size: int | None
    overlap_pct: float | None
    communication: tuple[OperationStats, ...]
    typical_step: StepTimes | None
    steps: tuple[StepTimes, ...]
    #: One for each observed bucket.
    bucket_times: tuple[BucketTimes, ...]
    memory: RankMemory
    #: Communication kernels that belong to no call: launched before the window, or without a process group.
    unmatched_kernels: int = 0
    unknown: dict[str, str] = {}


class Figures(Struct, frozen=True, kw_only=True):
    name: str
    world_size: int | None
    #: False for a run without a readable trace.
    traced: bool
    backend: str | None = None
    #: None when it is not recognised.
    strategy: StrategyId | None = None
    parallelism: Parallelism = Parallelism()
    problems: tuple[Problem, ...] = ()
    steps: tuple[StepInfo, ...] = ()
    ending: Ending = Ending()
    sync: Sync = Sync()
    buckets: Buckets = Buckets()
    #: None for a job that is not known to shard its state or to use Megatron's buffers.
    sharding: Sharding | None = None
    communication: Communication = Communication()
    memory: Memory = Memory()
    logs: Logs = Logs()
    #: None without the launcher.
    history: History | None = None
    ranks: tuple[RankReport, ...] = ()
    gpus: tuple[Gpu, ...] = ()

    @property
    def uses_ddp(self) -> bool:
        return self.strategy in ("ddp", "zero_redundancy")

    @property
    def steady_count(self) -> int:
        return sum(step.steady for step in self.steps)

    @property
    def highest_peak(self) -> RankReport | None:
        return max(self.ranks, key=lambda rank: rank.memory.peak_allocated_bytes or 0, default=None)

    @property
    def fullest(self) -> RankReport | None:
        """The rank with the largest total, which includes whatever else is known to be on its GPU."""
        return max(self.ranks, key=lambda rank: rank.memory.total_bytes or 0, default=None)

    @property
    def lacks_ranks(self) -> bool:
        """Whether some rank has no whole trace, so that a transfer's time may hold waiting for it."""
        return sum(rank.complete for rank in self.ranks) < (self.world_size or 0)
