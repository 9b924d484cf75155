"""Communication statistics: by rank, by bucket and by message size."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.causes import Cause, StepPhase
from ddp_buckets_plugin.model.reduction import Role

#: What each cause is called wherever it is shown.
CAUSE_NAMES: dict[Cause, str] = {
    "compute": "compute",
    "transfer": "exposed transfer",
    "waiting": "waiting for other ranks",
    "input": "DataLoader",
    "launch": "gaps between kernels",
    "host_sync": "synchronisation",
    "copy": "blocking copies",
    "allocator": "allocator",
    "gc": "garbage collection",
    "compile": "compilation",
    "host": "host work",
    "unknown": "unknown",
}


class SizeStats(Struct, frozen=True, kw_only=True):
    """The calls of one purpose that have one size."""

    calls: int
    total_bytes: int | None
    total_latency_us: float | None
    transfer_us: float | None


class RoleStats(Struct, frozen=True, kw_only=True):
    """The calls of one operation that served one purpose."""

    role: Role
    label: str
    calls: int
    total_bytes: int | None
    total_latency_us: float | None
    #: The calls without ``async_op=True``, where the trace has their arguments.
    blocking_calls: int | None = None
    transfer_us: float | None = None
    #: For calls that carry no gradients: the most frequent sizes, the largest first.
    sizes: tuple[SizeStats, ...] = ()


class OperationStats(Struct, frozen=True, kw_only=True):
    """One row of the stats table, over the whole window."""

    name: str
    calls: int
    total_bytes: int | None
    avg_bytes: int | None
    total_latency_us: float | None
    avg_latency_us: float | None
    transfer_us: float | None
    avg_transfer_us: float | None
    algbw_bytes_per_s: float | None
    busbw_bytes_per_s: float | None
    #: With ranks missing, the transfer time may still hold waiting, so the bandwidths are lower bounds.
    lower_bound: bool = False
    roles: tuple[RoleStats, ...] = ()
    #: Why the rate is not the size over the transfer time, or that time is longer than the latency.
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}


class CauseTime(Struct, frozen=True, gc=False):
    cause: Cause
    #: None in a run that does not train.
    phase: StepPhase | None
    us: float
    #: The operator, range or line; for a transfer or a wait, the calls' purpose.
    where: str | None = None


class StepTimes(Struct, frozen=True, kw_only=True):
    #: None for the mean of the steady steps.
    step: int | None
    duration_us: float
    #: All of ``duration_us``, by what the device did or waited for.
    causes: tuple[CauseTime, ...]
    #: Unlike the causes of these names, they include what compute hides.
    transfer_us: float | None
    wait_us: float | None
    overlap_pct: float | None

    def time_of(self, *causes: Cause) -> float:
        return sum(one.us for one in self.causes if one.cause in causes)


class BucketTimes(Struct, frozen=True, kw_only=True):
    """Means over the steady steps. Buckets that are in flight together share the link, so each shows a lower rate."""

    transfer_us: float | None = None
    wait_us: float | None = None
    exposed_us: float | None = None
    algbw_bytes_per_s: float | None = None
    busbw_bytes_per_s: float | None = None


class SizePoint(Struct, frozen=True, kw_only=True):
    """The median of the calls of one size."""

    size_bytes: int
    calls: int
    time_us: float
    algbw_bytes_per_s: float
    busbw_bytes_per_s: float
    warmup: bool = False
    #: What the yardstick reached at this size.
    expected_busbw_bytes_per_s: float | None = None


class LinkFit(Struct, frozen=True, kw_only=True):
    """time = latency + size / rate. With one message size the latency is None."""

    latency_us: float | None
    algbw_bytes_per_s: float
    busbw_bytes_per_s: float
    #: The fitted curve over the measured sizes, to draw.
    curve: tuple[SizePoint, ...] = ()


class Yardstick(Struct, frozen=True, kw_only=True):
    source: Literal["nccl-tests", "probe", "nominal"]
    label: str
    points: tuple[SizePoint, ...]
    #: The ranks that it was measured on.
    world_size: int | None = None


class TimerReading(Struct, frozen=True, kw_only=True):
    """What a timer around each call would add up to, on the rank that spends longest in it."""

    size_bytes: float
    total_us: float
    #: Two parts of ``total_us``: waiting for other ranks, and time in which the link served other calls.
    waiting_us: float
    sharing_us: float


class Bandwidth(Struct, frozen=True, kw_only=True):
    name: str
    group_size: int | None
    #: Whether its groups each lie within a host, in a job whose other groups cross the network.
    within_host: bool = False
    points: tuple[SizePoint, ...]
    fit: LinkFit | None
    lower_bound: bool
    yardstick: Yardstick | None = None
    #: What the chart says, as a sentence, and what qualifies that.
    summary: str = ""
    notes: tuple[str, ...] = ()
    timer: TimerReading | None = None
    #: Over the steady calls, each against the yardstick at its own size: the share of its speed that they reach,
    #: and how much longer they take in a step.
    yardstick_pct: float | None = None
    lost_us_per_step: float | None = None


class LastArriver(Struct, frozen=True, kw_only=True):
    rank: int
    #: Of the matched collectives, those at which it arrived last.
    last_count: int
    #: By how much its own part of the mean step exceeds that of the ranks that do the same work.
    late_us_per_step: float | None
    #: Whether it is late in most steps, and by more than their noise.
    consistent: bool
    #: Where it then falls behind.
    phase: StepPhase | None


class Communication(Struct, frozen=True, kw_only=True):
    bandwidth: tuple[Bandwidth, ...] = ()
    matched: int = 0
    unmatched: int = 0
    #: The ranks that most often arrive last, the most frequent first.
    last_arrivers: tuple[LastArriver, ...] = ()
    #: In the mean step of all ranks: communication that no compute hides, and the last bucket's transfer within that.
    exposed_us: float | None = None
    last_bucket_exposed_us: float | None = None
    #: The part of ``exposed_us`` that is waiting for other ranks.
    exposed_wait_us: float | None = None
    #: Whether steps are timed by kernels. Otherwise host operators stand in for them.
    on_gpu: bool = False
    #: Whether the window holds a backward pass.
    trains: bool = False
    unknown: dict[str, str] = {}


class Arrivals(Struct, frozen=True, kw_only=True):
    """The rank-by-step map. Of hundreds of ranks it holds the latest and a sample of the rest."""

    ranks: tuple[int, ...]
    steps: tuple[int, ...]
    #: By rank and then step: by how much its own part of the step exceeds that of the ranks that do the same work.
    late_us: tuple[tuple[float, ...], ...]
    #: By step.
    last_rank: tuple[int | None, ...]
    unknown: str | None = None
    rank_count: int = 0
    #: By rank and then step: the ``Transfer.call`` at which the others waited longest for it, if it was ever last.
    latest_call: tuple[tuple[int | None, ...], ...] = ()
