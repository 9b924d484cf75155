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

#: What the evidence suggests made a context on another GPU.
ContextCause = Literal[
    "checkpoint",
    "empty_cache",
    "barrier",
    "pinning",
    "memory_query",
    "object_collective",
    "device_not_set",
    "before_script",
    "during_training",
    "every_gpu",
    "stray_tensor",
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
    #: Whether the rank does part of its training there, as under ``nn.DataParallel``. That is no mistake.
    working: bool = False
    #: The most that its tensors took there, where that was seen.
    allocated_bytes: int | None = None
    cause: ContextCause | None = None


class RankMemory(Struct, frozen=True, kw_only=True):
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    bucket_bytes: int | None = None
    optimizer_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    #: On the CPU, gradients that the peak leaves out because they were allocated before the window.
    uncounted_gradient_bytes: int = 0
    extra_contexts: tuple[ExtraContext, ...] | None = None
    #: What is on this rank's GPU, in stacking order. They add up to ``total_bytes``.
    parts: tuple[MemoryPart, ...] = ()
    total_bytes: int | None = None
    #: What ``total_bytes`` covers: the whole card, the allocator, or only the tensors that are known.
    scope: Literal["gpu", "allocator", "tensors"] | None = None
    capacity_bytes: int | None = None
    #: Whether its GPU is nearly full apart from the allocator's cache, or an allocation had to be retried.
    tight: bool = False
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
    #: Whether it only draws, as a display server does.
    graphics_only: bool = False


class Gpu(Struct, frozen=True, kw_only=True):
    host: str | None
    index: int | None
    name: str | None
    total_bytes: int | None
    used_bytes: int | None = None
    #: None when they were not recorded.
    processes: tuple[GpuProcess, ...] | None = None


class UnattributedContext(Struct, frozen=True, kw_only=True):
    """Memory that a process holds beside its main GPU, when the process cannot be tied to a rank."""

    host: str | None
    pid: int
    name: str | None
    gpu: int
    bytes: int
    main_gpu: int
    #: False when it may as well belong to another job.
    likely_ours: bool


class Memory(Struct, frozen=True, kw_only=True):
    #: Whether and why the ranks differ, as a sentence.
    summary: str = ""
    #: A few words for the run's verdict, when there is something to say.
    headline: str | None = None
    buckets_equal: bool | None = None
    #: The gradients that each rank holds both on their own and in buckets.
    duplicate_gradient_bytes: int | None = None
    #: What ``gradient_as_bucket_view=True`` would save on each rank after the backward pass.
    view_saving_bytes: int | None = None
    #: By how much that would lower the allocator's peak, which can come before the gradients exist.
    view_peak_saving_bytes: int | None = None
    unattributed_contexts: tuple[UnattributedContext, ...] = ()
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
