"""What the recorder saw from inside the training process."""

import re

from msgspec import Struct

from ddp_buckets_plugin.model.tensor import Tensor

#: The top-level key of a trace under which the record travels.
RECORD_KEY = "ddp_buckets"
#: A git commit's whole name, by SHA-1 or SHA-256.
COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
#: The packages that wrap a model in DDP for its script. One that builds on another comes before it.
FRAMEWORKS = ("pytorch_lightning", "lightning.pytorch", "transformers", "accelerate")


class RecordedParameter(Struct, frozen=True, kw_only=True):
    name: str
    tensor: Tensor
    trainable: bool = True
    #: False for frozen, ignored and delayed parameters.
    in_reducer: bool = True
    sparse: bool = False


class RecordedWrapper(Struct, frozen=True, kw_only=True):
    """One ``DistributedDataParallel``. Orders and buckets hold positions in ``parameters``."""

    #: In definition order, each shared tensor once.
    parameters: tuple[RecordedParameter, ...]
    #: None when the argument was left out, which from torch 2.4 is not the same as 25.
    bucket_cap_mb: float | None = None
    #: The limits of the steady layout in the order they apply; the last one repeats.
    limits_bytes: tuple[int, ...] = ()
    has_cap_list: bool = False
    find_unused_parameters: bool = False
    skip_unused_buckets: bool = False
    static_graph: bool = False
    gradient_as_bucket_view: bool = False
    comm_hook: str | None = None
    #: False under the Python reducer, which has no buckets.
    has_reducer: bool = True
    #: This rank's gradient-ready order; empty before the first backward pass.
    ready_order: tuple[int, ...] = ()
    #: The reducer's own steady buckets in launch order; None until it reports them.
    buckets: tuple[tuple[int, ...], ...] | None = None
    buffer_bytes: int = 0
    #: Those that differ from their defaults, as code, such as ``broadcast_buffers=False``.
    other_arguments: tuple[str, ...] = ()
    #: The one of ``FRAMEWORKS`` that drives it, if any does.
    framework: str | None = None
    #: The names of the modules that have no forward pass of their own, as a ``ModuleList``.
    containers: tuple[str, ...] = ()


class TrainedParameter(Struct, frozen=True, kw_only=True):
    """A parameter that an optimizer holds, as the window closed."""

    #: None outside every wrapper.
    name: str | None = None
    tensor: Tensor
    #: "reduced" by a wrapper; "ignored" by it on purpose; "late", in a wrapper but not in its reducer; "idle", in a
    #: wrapper that has never run; or "unwrapped".
    place: str
    #: The lowest rank of its wrapper's process group. Only the ranks of one group hold the same weights.
    replica_group: int | None = None
    #: The sum of its bits as 32-bit words. None for a sharded tensor.
    fingerprint: int | None = None


class AllocatorStats(Struct, frozen=True, kw_only=True):
    allocated_bytes: int
    peak_allocated_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    retries: int = 0


class RecordedProcess(Struct, frozen=True):
    pid: int
    size_bytes: int | None = None


class RecordedContext(Struct, frozen=True, kw_only=True):
    """When a CUDA context was first seen. It appeared at that point or before."""

    #: "start" (before the launched script imported torch),
    #: "startup" (before training began) or "training".
    stage: str
    #: Forward passes completed by then.
    iteration: int | None = None
    #: ``file:line`` and the call made there, when start-up was watched.
    location: str | None = None
    call: str | None = None


class RecordedGpu(Struct, frozen=True, kw_only=True):
    #: The process's own number for it; None for a GPU that it cannot see.
    ordinal: int | None = None
    #: NVML's number, which is the one that ``nvidia-smi`` prints.
    index: int | None = None
    uuid: str | None = None
    name: str | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    #: None when the process could not ask.
    has_context: bool | None = None
    context: RecordedContext | None = None
    allocator: AllocatorStats | None = None
    #: None when NVML gave no list.
    processes: tuple[RecordedProcess, ...] | None = None


class FirstBlocks(Struct, frozen=True, kw_only=True):
    """Every block of the model's GPU from the job's start until after its CUDA graphs were captured, by birth."""

    #: As requested.
    size_bytes: tuple[int, ...]
    #: How many blocks were born while it lived, itself included. 0 for one that was never freed.
    lives: tuple[int, ...]
    #: A number for each pair of a stream and a pool of the allocator.
    pools: tuple[int, ...]
    #: Whether it was made in building the model or its wrapper, by the optimizer, or to time a compiled kernel.
    of_state: tuple[bool, ...]
    #: The numbers that stand for the graphs' own pools.
    private_pools: tuple[int, ...]
    #: The blocks before whose birth the cache was emptied.
    emptied: tuple[int, ...]


class Record(Struct, frozen=True, kw_only=True):
    torch_version: str
    host: str | None = None
    pid: int | None = None
    wrappers: tuple[RecordedWrapper, ...] = ()
    optimizer: str | None = None
    optimizer_bytes: int | None = None
    batch_size: int | None = None
    #: Forward passes completed when the record was written.
    iteration: int = 0
    #: The ordinals of the model's GPU and of the training thread's current one.
    model_device: int | None = None
    current_device: int | None = None
    gpus: tuple[RecordedGpu, ...] = ()
    environment: dict[str, str] = {}
    #: What could not be recorded, and why.
    gaps: tuple[str, ...] = ()
    trained: tuple[TrainedParameter, ...] = ()
    #: Since the recorder started, over all optimizers.
    optimizer_steps: int = 0
    #: One for each group of parameters.
    learning_rates: tuple[float, ...] = ()
    #: The median wall time of the latest steps that no profiler touched, leaving out the job's first ten. None if
    #: there were under five. It is the host's time, so it reads low while the host is still getting ahead of a GPU.
    unprofiled_step_us: float | None = None
    #: How many such steps there were, up to 50.
    unprofiled_steps: int = 0
    #: Of the training script's checkout when the recorder started. Uncommitted changes do not show.
    commit: str | None = None
    #: One of ``FRAMEWORKS``: what calls the optimizer's step, also in a job that has no wrapper.
    framework: str | None = None
    #: The share of the window in which the training thread was ready to run but had no core.
    cpu_wait_pct: float | None = None
    #: Without a wrapper: the rank's own bytes of the frozen parameters, in the models that its optimizers train.
    frozen_bytes: int | None = None
    #: Whether the job has called torch's or Accelerate's averager for local SGD, even if no average was due.
    has_averager: bool = False
    #: Only under the launcher, for a job with CUDA graphs.
    first_blocks: FirstBlocks | None = None
    #: Of the wrapper's first input, without the batch's dimension.
    sample_shape: tuple[int, ...] = ()
