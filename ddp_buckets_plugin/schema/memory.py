"""Memory by rank and by GPU."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.schema.statistics import Source

MemoryCategory = Literal[
    "parameters",
    "gradients",
    "buckets",
    "optimizer",
    "activations",
    "cache",
    "outside_allocator",
    "extra_context",
    "other_processes",
    "unexplained",
]


class MemoryPart(Struct, frozen=True, kw_only=True):
    category: MemoryCategory
    bytes: int
    source: Source
    #: How it was worked out, or whose it is.
    note: str
    #: The rank that holds an extra context.
    rank: int | None = None


class ExtraContext(Struct, frozen=True, kw_only=True):
    gpu: int | None
    bytes: int | None
    #: When and where it appeared, as a sentence.
    since: str | None = None


class RankMemory(Struct, frozen=True, kw_only=True):
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    bucket_bytes: int | None = None
    optimizer_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    extra_contexts: tuple[ExtraContext, ...] | None = None
    #: What is on this rank's GPU, in stacking order. They add up to ``total_bytes``.
    parts: tuple[MemoryPart, ...] = ()
    total_bytes: int | None = None
    #: What ``total_bytes`` covers: the whole card, the allocator, or only the tensors that are known.
    scope: Literal["gpu", "allocator", "tensors"] | None = None
    capacity_bytes: int | None = None
    notes: tuple[str, ...] = ()
    sources: dict[str, Source] = {}
    unknown: dict[str, str] = {}


class GpuProcess(Struct, frozen=True, kw_only=True):
    pid: int | None
    rank: int | None
    bytes: int | None
    name: str | None = None
    #: Whether this is a context on a GPU that is not the process's own.
    extra: bool = False


class Gpu(Struct, frozen=True, kw_only=True):
    host: str | None
    index: int | None
    name: str | None
    total_bytes: int | None
    used_bytes: int | None = None
    #: None when they were not recorded.
    processes: tuple[GpuProcess, ...] | None = None


class Memory(Struct, frozen=True, kw_only=True):
    #: Whether and why the ranks differ, as a sentence.
    summary: str = ""
    buckets_equal: bool | None = None
    #: What ``gradient_as_bucket_view=True`` would save on each rank.
    view_saving_bytes: int | None = None
    #: What the figures rest on, and what could not be attributed.
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}


class MemoryMark(Struct, frozen=True, kw_only=True):
    kind: Literal["step", "bucket", "rebuild"]
    time_us: float
    #: The step's number or the bucket's position.
    number: int | None


class MemoryCurve(Struct, frozen=True, kw_only=True):
    """The allocator over the window, thinned so that every peak and trough survives."""

    rank: int
    time_us: tuple[float, ...] = ()
    allocated_bytes: tuple[int, ...] = ()
    reserved_bytes: tuple[int, ...] | None = None
    marks: tuple[MemoryMark, ...] = ()
    notes: tuple[str, ...] = ()
    unknown: str | None = None
