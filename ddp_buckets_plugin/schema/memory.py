"""Memory by rank and by GPU."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.schema.timeline import PhaseSpan

#: In stacking order. Those up to "tensors" are blocks of the allocator.
MemoryCategory = Literal[
    "parameters",
    "buckets",
    "optimizer",
    # It has no event in the window.
    "before_window",
    # It outlives the step after its own.
    "retained",
    "gradients",
    "inputs",
    "activations",
    "communication",
    "temporaries",
    # Nothing tells of what kind it is.
    "tensors",
    "cache",
    "outside_allocator",
    "extra_context",
    "other_processes",
    "unexplained",
]

PeakPhase = Literal["input", "forward", "backward", "optimizer", "other"]
CATEGORY_WORDS: dict[MemoryCategory, str] = {
    "parameters": "parameters",
    "buckets": "buckets",
    "optimizer": "optimizer state",
    "before_window": "blocks from before the window",
    "retained": "tensors kept from earlier steps",
    "gradients": "gradients",
    "inputs": "inputs",
    "activations": "activations",
    "communication": "communication buffers",
    "temporaries": "temporaries",
    "tensors": "tensors",
    "cache": "cache",
    "outside_allocator": "CUDA and libraries",
    "extra_context": "extra contexts",
    "other_processes": "other processes",
    "unexplained": "unlisted memory",
}
PHASE_WORDS: dict[PeakPhase, str] = {
    "input": "while loading the batch",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "other": "outside the passes",
}
#: "too_large" is a real lack; "limit" is the cap that the process set itself; "host" is the machine's own memory.
OutOfMemoryCause = Literal[
    "other_processes", "fragmentation", "too_large", "outside_allocator", "limit", "wrong_gpu", "host", "unknown"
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


class GpuProcess(Struct, frozen=True, kw_only=True):
    pid: int | None
    rank: int | None
    bytes: int | None
    name: str | None = None
    #: Whether this is a context on a GPU that is not the process's own.
    extra: bool = False
    #: Whether it only draws, as a display server does.
    graphics_only: bool = False


class MemoryPart(Struct, frozen=True, kw_only=True):
    category: MemoryCategory
    bytes: int
    source: Source
    #: How it was worked out, or whose it is.
    note: str | None = None
    #: The rank that holds an extra context.
    rank: int | None = None
    #: For an extra context and for other processes, the largest first.
    holders: tuple[GpuProcess, ...] = ()


class ExtraContext(Struct, frozen=True, kw_only=True):
    gpu: int | None
    bytes: int | None
    #: When and where the recorder first saw it, and that as a sentence.
    appeared: RecordedContext | None = None
    since: str | None = None
    #: Whether the rank does part of its training there, as under ``nn.DataParallel``. That is no mistake.
    working: bool = False
    #: The most that its tensors took there, where that was seen.
    allocated_bytes: int | None = None
    cause: ContextCause | None = None


class PeakPart(Struct, frozen=True, gc=False):
    category: MemoryCategory
    bytes: int


class BlockGroup(Struct, frozen=True, gc=False, kw_only=True):
    """Blocks that have one maker."""

    category: MemoryCategory
    #: Of all of them together.
    bytes: int
    count: int
    operator: str | None = None
    module: str | None = None
    #: ``file:line``, from an allocator snapshot.
    line: str | None = None


class AtPeak(Struct, frozen=True, kw_only=True):
    step: int | None
    phase: PeakPhase | None
    #: The sum of ``parts``.
    bytes: int
    parts: tuple[PeakPart, ...]
    #: The largest first.
    blocks: tuple[BlockGroup, ...] = ()
    #: For a snapshot without a history, which shows only the moment at which it was taken.
    is_lower_bound: bool = False


class SnapshotTotals(Struct, frozen=True, kw_only=True):
    """An allocator snapshot. Sizes of tensors are as requested, before the allocator rounds them."""

    file: str
    #: When it was taken.
    allocated_bytes: int
    reserved_bytes: int
    #: The lines whose blocks were alive at the peak of its history.
    lines: tuple[BlockGroup, ...]


class OutOfMemory(Struct, frozen=True, kw_only=True):
    file: str
    rank: int | None
    host: str | None
    gpu: int | None
    cause: OutOfMemoryCause
    #: Whether the job seems to have gone on, or the report is from another start of it.
    survived: bool = False
    requested_bytes: int | None = None
    free_bytes: int | None = None
    capacity_bytes: int | None = None
    #: What filled the card.
    parts: tuple[MemoryPart, ...] = ()
    #: Whether the allocator held so much unused that the request would have fitted in one piece of it.
    fragmented: bool = False
    #: The cause with its figures, as sentences.
    explanation: str = ""


class MemoryGrowth(Struct, frozen=True, kw_only=True):
    """That of the rank that grows fastest."""

    rank: int
    #: All that grow.
    ranks: tuple[int, ...]
    bytes_per_step: int
    #: The steps over which it was seen.
    steps: int
    source: BlockGroup | None
    #: Until its GPU is full. None on the CPU.
    steps_left: int | None
    #: Where the history shows it to begin.
    first_step: int | None = None


class Fragmentation(Struct, frozen=True, kw_only=True):
    """The allocator had to give its cache back to the driver to serve a request."""

    ranks: tuple[int, ...]
    #: On the worst of them.
    times: int
    unused_bytes: int


class RankMemory(Struct, frozen=True, kw_only=True):
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    bucket_bytes: int | None = None
    optimizer_bytes: int | None = None
    #: On the CPU it includes the parameters, buckets and optimizer state, which are older than the profiler's counter.
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    #: The highest ``max_memory_allocated`` that the record or the history saw, start-up included. A script that resets
    #: that counter can hide an earlier peak.
    job_peak_allocated_bytes: int | None = None
    extra_contexts: tuple[ExtraContext, ...] | None = None
    #: What is on this rank's GPU at its peak, in stacking order. They add up to ``total_bytes``.
    parts: tuple[MemoryPart, ...] = ()
    total_bytes: int | None = None
    #: What ``total_bytes`` covers: the whole card, the allocator, or only the tensors that are known.
    scope: Literal["gpu", "allocator", "tensors"] | None = None
    capacity_bytes: int | None = None
    #: Whether its GPU is nearly full apart from the allocator's cache, or an allocation had to be retried.
    tight: bool = False
    at_peak: AtPeak | None = None
    growth_bytes_per_step: int | None = None
    snapshot: SnapshotTotals | None = None
    notes: tuple[str, ...] = ()
    sources: dict[str, Source] = {}
    unknown: dict[str, str] = {}

    @property
    def peak_bytes(self) -> int | None:
        """The name under which the CSV has ``peak_allocated_bytes``."""
        return self.peak_allocated_bytes

    def bytes_of(self, *categories: MemoryCategory) -> int:
        return sum(part.bytes for part in self.parts if part.category in categories)

    def steps_until_full(self, bytes_per_step: int, grown_bytes: int = 0) -> int | None:
        """The cache gives way to growing tensors. ``grown_bytes`` is what they have added since ``total_bytes``."""
        if not (self.capacity_bytes and self.total_bytes):
            return None
        needed_bytes = self.total_bytes - self.bytes_of("cache") + grown_bytes
        return max(self.capacity_bytes - needed_bytes, 0) // bytes_per_step


class Gpu(Struct, frozen=True, kw_only=True):
    host: str | None
    index: int | None
    name: str | None
    total_bytes: int | None
    used_bytes: int | None = None
    #: None when they were not recorded.
    processes: tuple[GpuProcess, ...] | None = None

    @property
    def held_bytes(self) -> int:
        return self.used_bytes or sum(process.bytes or 0 for process in self.processes or ())


class UnattributedContext(Struct, frozen=True, kw_only=True):
    """Memory that a process holds beside its main GPU, when the process cannot be tied to a rank."""

    host: str | None
    pid: int
    name: str | None
    gpu: int
    bytes: int
    #: None for a process that only an out-of-memory message lists.
    main_gpu: int | None
    #: False when it may as well belong to another job.
    likely_ours: bool
    #: Its rank by NCCL's lines in the job's log, though that rank has no trace.
    rank: int | None = None


class Memory(Struct, frozen=True, kw_only=True):
    #: Whether and why the ranks differ, as a sentence.
    summary: str = ""
    buckets_equal: bool | None = None
    #: By how much ``gradient_as_bucket_view=True`` would lower the peak. Without allocator events, at most this.
    view_saving_bytes: int | None = None
    unattributed_contexts: tuple[UnattributedContext, ...] = ()
    #: What the highest peak is made of, why the ranks' peaks differ and what the cache is for, as sentences.
    peak_summary: str | None = None
    growth: MemoryGrowth | None = None
    fragmentation: Fragmentation | None = None
    #: The most telling first. With many, only some are listed, but all their ranks are.
    out_of_memory: tuple[OutOfMemory, ...] = ()
    out_of_memory_ranks: tuple[int, ...] = ()
    #: What the figures rest on, and what could not be attributed.
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}


class MemoryMark(Struct, frozen=True, kw_only=True):
    kind: Literal["step", "bucket", "rebuild"]
    time_us: float
    #: The step's number or the bucket's position.
    number: int | None


class MemoryLayer(Struct, frozen=True):
    category: MemoryCategory
    bytes: tuple[int, ...]


class PeakStep(Struct, frozen=True, kw_only=True):
    """The step that has the peak, by category. Times count from its start."""

    step: int | None
    time_us: tuple[float, ...]
    #: In stacking order.
    layers: tuple[MemoryLayer, ...]
    peak_time_us: float
    peak_bytes: int
    phases: tuple[PhaseSpan, ...]
    marks: tuple[MemoryMark, ...]


class MemoryCurve(Struct, frozen=True, kw_only=True):
    """The allocator over the window, thinned so that every peak and trough survives."""

    rank: int
    time_us: tuple[float, ...] = ()
    allocated_bytes: tuple[int, ...] = ()
    reserved_bytes: tuple[int, ...] | None = None
    marks: tuple[MemoryMark, ...] = ()
    peak_step: PeakStep | None = None
    #: What the strategy calls that which a mark of the kind "bucket" sends.
    sent_noun: str = "bucket"
    notes: tuple[str, ...] = ()
    unknown: str | None = None
