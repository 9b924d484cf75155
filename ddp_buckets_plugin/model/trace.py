"""What one profiler trace says about one rank. Every table is sorted by its first time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.model.causes import Place
from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.operators import Operators
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.tensor import Shape, Tensor

#: Microseconds; NaN where unknown.
Times = NDArray[np.float64]
#: Positions in another table, or small codes; ``NO_INDEX`` where there is none.
Indices = NDArray[np.int32]
#: Bytes; ``NO_SIZE`` where a total is unknown.
Sizes = NDArray[np.int64]
Flags = NDArray[np.bool_]
#: Ranks, step numbers and labels.
Numbers = NDArray[np.int64]
#: Bytes that are scaled or shared; NaN where unknown.
Amounts = NDArray[np.float64]
NO_INDEX = -1
NO_SIZE = -1
#: The ``device`` of host memory and host operators.
CPU = -1
PhaseKind = Literal["input", "ddp_forward", "data_parallel_forward", "backward", "optimizer", "zero_grad"]
#: "flattening" is only a hint: DeepSpeed flattens its buckets with an operator that scripts use too.
Library = Literal["fsdp2", "fsdp", "deepspeed3", "deepspeed", "megatron", "flattening"]
#: "enter" and "leave" bound a unit's part of the backward pass. "forward" is that of the whole model.
LabelKind = Literal["gather", "unpack", "reduce", "enter", "leave", "forward"]


class Step(Struct, frozen=True, gc=False):
    """One profiler step on the host's clock. A trace without step marks gets steps cut at optimizer calls."""

    #: The profiler's number, or a count from 0 where the trace has no step marks.
    number: int
    start_us: float
    end_us: float


class Phase(Struct, frozen=True, gc=False):
    """A stretch of host time. A ``backward`` runs from its first autograd node to its last."""

    kind: PhaseKind
    start_us: float
    end_us: float
    #: The span of the compute kernels launched during it.
    device_start_us: float | None = None
    device_end_us: float | None = None
    #: The optimizer's class, for ``optimizer``.
    label: str | None = None
    #: For ``ddp_forward``: whether it is seen to have run under ``no_grad``, so that no backward pass follows it.
    without_gradients: bool = False
    #: For ``backward``: whether it goes through no layer, but only through sums, powers and the like.
    may_be_penalty: bool = False


class Update(Struct, frozen=True):
    """One call of an optimizer's ``step``."""

    start_us: float
    end_us: float
    #: How many parameters of each shape it changed. None if its operators do not tell.
    shapes: tuple[tuple[Shape, int], ...] | None
    #: How often it ran each operator that tells optimizers apart, by plain names such as ``addcmul``.
    verbs: tuple[tuple[str, int], ...] = ()
    #: How many parameters it changed in all, which may show where their shapes do not.
    count: int | None = None


class Activity(Struct, frozen=True):
    """Spans of work. Kernels are kept one by one; host operators are merged into their union."""

    start_us: Times
    end_us: Times
    #: The host time of a kernel's launch: NaN if that came before the window. For host operators, their start.
    launch_us: Times
    device: Indices


class Holdups(Struct, frozen=True):
    """Stretches in which the host did something else than feed the device. They may overlap."""

    start_us: Times
    end_us: Times
    #: Into ``CAUSES``.
    cause: Indices
    #: Into ``places``: the operator, range or line.
    where: Indices
    places: tuple[Place, ...]


class PassInput(Struct, frozen=True, gc=False):
    """The data that led to one backward pass, as the model's first layer was given it."""

    backward_us: float
    tensor: Tensor | None
    #: Whether the model was given it with the length first and the batch second. ``tensor`` has them swapped.
    is_sequence_first: bool = False


class LayerCalls(Struct, frozen=True, kw_only=True):
    """The calls of linear layers, convolutions and embeddings, frozen or not."""

    #: Each shape of weight, and how often a forward pass uses one. Empty without shapes, and for compiled code.
    weights: tuple[tuple[tuple[int, ...], float], ...] = ()
    #: The type of most weights as the layers are given them, and as they are multiplied. Autocast parts the two.
    stored_dtype: str | None = None
    computed_dtype: str | None = None
    #: Whether the backward pass calls layers again, as under checkpointing. None where that would not show.
    recomputed: bool | None = None


class Gradients(Struct, frozen=True):
    """One row for each time that autograd accumulated a leaf's gradient, in ready order."""

    #: The whole autograd node, which includes the reducer's hook where the trace shows it.
    start_us: Times
    end_us: Times
    #: When the last compute kernel launched up to ``end_us`` finished; NaN without kernels.
    device_ready_us: Times
    #: Into ``Trace.tensors``. None without shapes, or for an undefined gradient.
    tensor: Indices
    #: Into ``Trace.modules``.
    module: Indices
    #: Whether it was added to a gradient that was there, rather than being the first since they were cleared.
    added: Flags


class ReducerAction(IntEnum):
    #: A gradient was written or scaled into its bucket. Older releases and bucket views show only a bare operator.
    COPY_IN = 0
    #: The slot of a parameter without a gradient was zeroed, during a gradient's hook.
    ZERO_FILL = 1
    COPY_BACK = 2
    SEARCH_UNUSED = 3


class ReducerEvents(Struct, frozen=True):
    start_us: Times
    end_us: Times
    action: Indices
    #: Into ``Trace.tensors``.
    tensor: Indices

    def are(self, action: ReducerAction, rows: slice = slice(None)) -> Flags:
        # numpy takes several times longer over an enum's member than over a number.
        return np.asarray(self.action[rows] == int(action))


class Allocations(Struct, frozen=True):
    """The allocator's events; a free has negative ``size_bytes``."""

    time_us: Times
    size_bytes: Sizes
    allocated_bytes: Sizes
    reserved_bytes: Sizes
    device: Indices
    #: ``NO_SIZE`` before torch 1.10.
    address: Sizes


class Origin(Struct, frozen=True, gc=False, kw_only=True):
    """What made a block of memory."""

    #: The outermost operator, and the autograd node that called it.
    operator: str | None
    node: str | None
    module: str | None
    #: False for an operator that only makes or moves data.
    computes: bool
    communicates: bool
    #: Whether it is a copy of a weight, a mask or the like, whose size does not follow the batch.
    batchless: bool


class Origins(Struct, frozen=True):
    """One row for each of ``Allocations``."""

    kinds: tuple[Origin, ...]
    #: Into ``kinds``; none for a free.
    kind: Indices
    #: When the operator returned.
    call_end_us: Times


class Device(Struct, frozen=True):
    """A GPU that was visible to the process, under the process's own numbering."""

    index: int
    name: str | None
    total_bytes: int | None
    #: Its streaming multiprocessors, and the major number of its compute capability.
    processors: int | None = None
    generation: int | None = None


class RankList(Struct, frozen=True):
    """Ranks in order, as evenly spaced stretches. Each trace lists the whole world, which takes quadratic room."""

    #: The first rank, the count and the stride of each stretch.
    stretches: tuple[tuple[int, int, int], ...]

    @classmethod
    def of(cls, ranks: Sequence[int]) -> "RankList":
        strides = np.diff(ranks)
        changes = np.append(np.flatnonzero(np.diff(strides)) + 1, len(strides))
        stretches, first = [], 0
        while first < len(ranks):
            is_last = first == len(strides)
            last = first if is_last else int(changes[changes.searchsorted(first, "right")])
            stretches.append((ranks[first], last - first + 1, 1 if is_last else int(strides[first])))
            first = last + 1
        return cls(tuple(stretches))

    def __len__(self) -> int:
        return sum(count for _, count, _ in self.stretches)

    def __iter__(self) -> Iterator[int]:
        return (first + stride * n for first, count, stride in self.stretches for n in range(count))

    def __getitem__(self, position: int) -> int:
        for first, count, stride in self.stretches:
            if position < count:
                return first + stride * position
            position -= count
        raise IndexError(position)


class ProcessGroup(Struct, frozen=True):
    name: str
    size: int | None
    #: None when the trace does not list them.
    ranks: RankList | None
    #: What its maker called it, such as ``mesh_tp``.
    description: str | None = None


class Label(Struct, frozen=True, gc=False):
    """One of FSDP's labels. Only FSDP2 names the unit."""

    start_us: float
    end_us: float
    kind: LabelKind
    unit: str


class LibraryMarks(Struct, frozen=True):
    libraries: tuple[Library, ...] = ()
    labels: tuple[Label, ...] = ()
    #: The type that FSDP casts reduced gradients to, if it casts them.
    shard_dtype: str | None = None
    #: Whether hooks put gradients into slices of a buffer, in a job that flattens tensors.
    fills_in_hooks: bool = False
    #: One of ``FRAMEWORKS``, from Python stacks or Lightning's labels.
    framework: str | None = None
    #: Whether Python stacks show a library's local SGD.
    has_averager: bool = False


class TraceHeader(Struct, frozen=True, kw_only=True):
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None
    host: str | None = None
    pid: int | None = None
    #: Wall-clock time of the trace's time 0, by its own host's clock.
    origin_ns: int | None = None
    devices: tuple[Device, ...] = ()
    groups: tuple[ProcessGroup, ...] = ()
    #: ROCm numbers the devices of kernels differently from those of the allocator.
    rocm: bool = False
    #: What was made up, for a trace that no real job wrote as it stands.
    simulated: str | None = None


class Trace(Struct, frozen=True, kw_only=True):
    #: Path below the run's folder.
    file: str
    header: TraceHeader
    record: Record | None
    problems: tuple[Problem, ...]
    #: False when the file was cut short. Kernels come last in a file, so no timing may rest on such a trace.
    complete: bool
    has_shapes: bool
    #: Whether the steps are the profiler's own.
    has_step_marks: bool
    #: Whether ``compute`` holds kernels rather than host operators.
    has_kernels: bool
    #: Whether a ``torch.compile`` region ran.
    compiled: bool
    #: The leading dimension of the model's input, where shapes show it.
    batch_size: int | None
    steps: tuple[Step, ...]
    phases: tuple[Phase, ...]
    #: In launch order.
    collectives: tuple[Collective, ...]
    compute: Activity
    #: Every communication kernel, also those whose call is not in the trace. On gloo, the collectives' spans.
    communication: Activity
    gradients: Gradients
    reducer: ReducerEvents
    allocations: Allocations
    tensors: tuple[Tensor, ...]
    #: Paths of module labels, such as ``ResNet_0/Linear_0``, from Python stacks.
    modules: tuple[str, ...]
    #: They get a gradient in each backward pass, but are no parameters.
    activation_leaves: tuple[Tensor, ...] = ()
    #: The data that the model's first layer is given.
    first_input: Tensor | None = None
    #: Whether events are missing all through it. It is then not ``complete`` either.
    thinned: bool = False
    #: True where the profiler's activities left out the CPU. Nothing then shows steps, passes or the strategy.
    is_gpu_only: bool = False
    #: The numbers of the steps whose kernels the trace lacks. Those that it does have are left out.
    untimed_steps: tuple[int, ...] = ()
    #: Communication kernels that belong to no call: launched before the window, or without a process group.
    stray_kernels: int = 0
    scaler_updates_us: tuple[float, ...] = ()
    has_batch_norm: bool = False
    #: Whether it was profiled with Python's stacks.
    has_stacks: bool = False
    #: Whether it changes a buffer that DDP broadcasts. None where that would not show.
    writes_buffers: bool | None = None
    updates: tuple[Update, ...] = ()
    #: When work on the weights that follows an update, such as an EMA's, came to an end.
    follow_ups_us: tuple[float, ...] = ()
    checkpoints_per_pass: int = 0
    #: Copies and fills on the GPU.
    copies: Activity | None = None
    holdups: Holdups | None = None
    layer_calls: LayerCalls = LayerCalls()
    #: One for each backward pass.
    batches: tuple[PassInput, ...] = ()
    #: For each step, how many layers ran outside the backward pass. Evaluation shows as more of them.
    layer_counts: tuple[int, ...] = ()
    origins: Origins | None = None
    #: Only of a trace with shapes and memory events.
    operators: Operators | None = None
    #: Whether it launched a CUDA graph, whose blocks have no events.
    replays_graphs: bool = False
    marks: LibraryMarks = LibraryMarks()

    def precedes_backward(self, time_us: float) -> bool:
        """Whether a backward pass is the next to begin after this moment, rather than an optimizer's step."""
        later = range(bisect_right(self.phases, time_us, key=lambda phase: phase.start_us), len(self.phases))
        kinds = (self.phases[at].kind for at in later)
        return next((kind for kind in kinds if kind in ("backward", "optimizer")), None) == "backward"
