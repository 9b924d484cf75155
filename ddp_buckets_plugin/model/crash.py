"""What a job leaves behind besides traces: the few facts that are taken from its log, and its allocator's snapshot."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ddp_buckets_plugin.model.record import RecordedParameter

#: The key under which the launcher adds a ``Failing`` to the snapshot that it saves.
FAILURE_KEY = "ddp_buckets"
_Size = Annotated[int, Meta(ge=0, le=1 << 62)]
_Count = Annotated[int, Meta(ge=1, le=1 << 20)]


class ListedProcess(Struct, frozen=True):
    #: None for the process that ran out of memory, where the message says which that is.
    pid: int | None
    size_bytes: _Size


class Speaker(Struct, frozen=True, kw_only=True):
    """What a launcher put before a line to tell whose it is."""

    rank: int | None = None
    #: Slurm's task or torchrun's local rank, which may or may not be the rank.
    task: int | None = None
    host: str | None = None


class OomMessage(Struct, frozen=True, kw_only=True, tag=True):
    file: str
    speaker: Speaker = Speaker()
    #: "allocator" is PyTorch's own; "driver" is CUDA or a library outside it; "host" is the machine's memory.
    kind: Literal["allocator", "driver", "host"] = "allocator"
    #: Whether the line is a warning, so that the job went on.
    caught: bool = False
    #: The process's own number for it.
    gpu: int | None = None
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    #: The free blocks of CUDA graphs' private pools, which no other request can use.
    pooled_bytes: int = 0
    #: The cap of ``set_per_process_memory_fraction``.
    allowed_bytes: int | None = None
    processes: tuple[ListedProcess, ...] = ()


class NcclProcess(Struct, frozen=True, kw_only=True):
    host: str
    pid: int
    #: In the largest communicator that it joined.
    rank: int
    world_size: int
    #: Its GPU by its own numbering, and by ``nvidia-smi``'s.
    ordinal: int
    gpu: int | None
    task: int | None


class NcclLog(Struct, frozen=True, kw_only=True, tag=True):
    file: str
    processes: tuple[NcclProcess, ...]
    #: What its channels go through, such as ``P2P``, ``SHM``, ``NET/IB`` and ``NET/Socket``.
    transports: tuple[str, ...]
    #: The networks that NCCL chose, whether or not any channel needs one.
    networks: tuple[str, ...]
    hosts: tuple[str, ...]
    #: The host and pid of each process with a channel over sockets.
    on_sockets: tuple[tuple[str, int], ...]
    #: Settings and failures that rule out a faster way, such as ``NCCL_IB_DISABLE``.
    obstacles: tuple[str, ...]


class SkippedOutput(Struct, frozen=True, tag=True):
    """A tool's output in a log that is of no use. The rest of the log still is."""

    file: str
    message: str


class JobLog(Struct, frozen=True, tag=True):
    """A log that was read to its end, whatever it held."""

    file: str


#: The code that a stack passes through as it allocates.
Activity = Literal["model", "buckets", "optimizer", "input", "communication", "forward", "backward", "unknown"]


class HeldByLine(Struct, frozen=True, kw_only=True):
    """The blocks that one line had alive at the peak."""

    line: str | None
    #: The innermost Python function or autograd node.
    function: str | None
    activity: Activity
    #: Whether they outlive the activity that made them, as gradients and optimizer state do.
    lasting: bool
    size_bytes: int
    count: int


class CrashedJob(Struct, frozen=True, kw_only=True):
    """What the launcher found in the process as it ran out of memory. None stands for what did not show."""

    #: Whole, also where they are sharded.
    parameters: tuple[RecordedParameter, ...]
    #: What this rank keeps of them on a GPU, and of the trained ones.
    held_bytes: _Size | None = None
    held_trained_bytes: _Size = 0
    #: A ``PlannedStrategy``, "fsdp", "none", or "other" for another library that flattens its shards.
    strategy: str
    world_size: _Count
    #: Whether the ranks hold different parts of the model, as in a pipeline.
    is_split: bool = False
    optimizer: str | None = None
    #: The optimizer's state, as a multiple of what it trains.
    states_per_parameter: Annotated[float, Meta(ge=0, le=1000)] | None = None
    bucket_views: bool = False
    has_batch_norm: bool = False
    framework: str | None = None
    batch_size: _Count | None = None
    accumulation: _Count | None = None
    #: Accelerate's ``sync_each_batch``.
    reduces_each_pass: bool = False
    checkpointing: bool | None = None
    autocast: bool | None = None
    #: Those that it had finished.
    steps: _Size = 0
    #: On the GPU that ran out.
    processes: tuple[ListedProcess, ...] = ()


class Failing(Struct, frozen=True, kw_only=True):
    """The figures that the allocator hands to an observer, before it raises its error."""

    ordinal: _Size
    requested_bytes: _Size
    free_bytes: _Size
    total_bytes: _Size
    #: Below the total under ``set_per_process_memory_fraction``.
    limit_bytes: _Size
    job: CrashedJob | None = None


class Snapshot(Struct, frozen=True, kw_only=True):
    """An allocator snapshot's account of the GPU on which it reserved the most. Tensors count as requested."""

    file: str
    rank: int | None
    ordinal: int
    allocated_bytes: int
    reserved_bytes: int
    #: Over its history; as at the end if it has none.
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    has_history: bool
    peak_activity: Activity
    #: They add up to the peak.
    at_peak: tuple[HeldByLine, ...]
    #: What it has reserved on each other GPU.
    other_gpus: dict[int, int]
    out_of_memory: OomMessage | None
    #: The most that the blocks of forward passes came to.
    forward_bytes: int = 0
    #: The code that made the request that failed, and its line.
    failed_in: Activity | None = None
    failed_at: str | None = None
    job: CrashedJob | None = None
