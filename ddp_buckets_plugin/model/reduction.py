"""How one rank's gradients were reduced, as recovered from its trace and record."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.tensor import Tensor

#: What a collective was for.
Role = Literal[
    "bucket",
    "used_parameter_map",
    "rebuild",
    "constructor",
    "buffers",
    "join",
    "sync_batch_norm",
    "gradient_outside_buckets",
    "unit_gather",
    "unit_reduce",
    "replica_reduce",
    "parameter_broadcast",
    "tensor_parallel",
    "pipeline_parallel",
    "metric",
    "other",
]
ROLE_LABELS: dict[Role, str] = {
    "bucket": "gradient buckets",
    "used_parameter_map": "map of used parameters",
    "rebuild": "bucket order, sent at the rebuild",
    "constructor": "DDP's constructor",
    "buffers": "module buffers",
    "join": "Join, for uneven inputs",
    "sync_batch_norm": "SyncBatchNorm statistics",
    "gradient_outside_buckets": "gradients outside DDP's buckets",
    "unit_gather": "parameters, gathered from their shards",
    "unit_reduce": "gradients, reduced across ranks",
    "replica_reduce": "gradient shards, averaged across replicas",
    "parameter_broadcast": "parameters, sent by the rank that updated them",
    "tensor_parallel": "tensor-parallel traffic",
    "pipeline_parallel": "pipeline-parallel traffic",
    "metric": "loss or metric",
    "other": "other calls",
}
#: Those of the calls that a sharded strategy makes for its units.
UNIT_ROLES: tuple[Role, ...] = ("unit_gather", "unit_reduce", "replica_reduce")
#: Those of the calls that carry gradients or parameters between replicas.
DATA_ROLES: tuple[Role, ...] = ("bucket", "gradient_outside_buckets", "parameter_broadcast", *UNIT_ROLES)
#: Those of the calls between ranks that work on the same samples.
MODEL_ROLES: tuple[Role, ...] = ("tensor_parallel", "pipeline_parallel")
Split = Literal["parameters", "gradients", "optimizer state"]

#: The order in which DDP's rule takes the parameters. "ready": the rebuilt layout. "definition": the layout that
#: ``find_unused_parameters`` keeps. "ready_reversed": the rebuild under ``DDP_SET_LAST_BUCKET_CAP=1``.
Walk = Literal["ready", "definition", "ready_reversed"]
SetupKind = Literal["constructor", "rebuild"]


class Slot(Struct, frozen=True, gc=False, kw_only=True):
    """A parameter's place in a bucket."""

    tensor: Tensor
    name: str | None = None
    module: str | None = None
    #: Its place in the pass's ready order: row ``BackwardPass.first_gradient + ready`` of ``Trace.gradients``.
    #: None for a parameter that got no gradient.
    ready: int | None = None
    sparse: bool = False


class BucketContents(Struct, frozen=True, kw_only=True):
    wrapper: int
    #: The buffer, which a comm hook may shrink to ``wire_bytes`` for sending.
    size_bytes: int | None
    wire_bytes: int | None
    dtype: str | None
    #: In bucket order. Empty when the trace does not show them.
    slots: tuple[Slot, ...] = ()
    parameter_count: int | None = None
    #: For a sharded strategy's unit: its module, and the size that the strategy's rule gives for ``slots``.
    name: str | None = None
    predicted_bytes: int | None = None


class Wrapper(Struct, frozen=True, kw_only=True):
    """One ``DistributedDataParallel``, with what its rule needs."""

    walk: Walk
    #: In definition order for that walk, and in ready order for the others.
    slots: tuple[Slot, ...]
    #: False when the definition order had to be guessed from the ready order.
    exact_order: bool = True
    #: False when a small bucket of it may really be the last of another wrapper, and so does not bound the cap.
    exact_members: bool = True
    #: The limits that the recorder saw.
    limits_bytes: tuple[int, ...] | None = None


class Setup(Struct, frozen=True, kw_only=True):
    """A wrapper being built, or its buckets being rebuilt."""

    kind: SetupKind
    #: Positions in ``Trace.steps`` and ``Trace.collectives``.
    step: int
    collectives: tuple[int, ...]
    start_us: float
    end_us: float


class BackwardPass(Struct, frozen=True, kw_only=True):
    #: Position in ``Trace.steps``.
    step: int
    #: Its rows of ``Trace.gradients``, the end excluded.
    first_gradient: int
    end_gradient: int
    #: In launch order. Empty when nothing was sent, as under ``no_sync``.
    buckets: tuple[BucketContents, ...] = ()
    #: For each bucket, the positions in ``Trace.collectives`` that carried it: usually one, none if it was skipped.
    sent_by: tuple[tuple[int, ...], ...] = ()
    #: Whether it used the layout that the job keeps.
    steady: bool = False
    #: For each bucket of a steady pass, its position in ``Reduction.buckets``. A step may have several passes.
    positions: tuple[int, ...] = ()
    #: Whether the buckets' total shows that they hold every gradient, although not which holds which.
    sends_all: bool = False


class Shards(Struct, frozen=True, kw_only=True):
    """How a strategy shares the state out, and this rank's share. The first fields are those of ``Sharding``."""

    name: str
    noun: str
    ranks: int | None
    replicas: int | None = 1
    splits: tuple[Split, ...]
    rule: str
    owned_bytes: tuple[int, ...] = ()
    predicted_owned_bytes: tuple[int, ...] = ()
    #: By position in ``Trace.collectives``, the position in ``Reduction.buckets`` of the unit that a call gathers.
    gathers: dict[int, int] = {}
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    buffer_bytes: int | None = 0
    #: What the optimizer works on, and how much of that is a copy of the parameters that it keeps for itself.
    updated_bytes: int | None = None
    updated_dtype: str | None = None
    master_bytes: int = 0
    #: Whether the units' members or limit were inferred from their sizes.
    is_fitted: bool = False
    #: Whether the script makes the calls. A library's optimizer gets only gradients that the library reduced.
    by_hand: bool = False
    notes: tuple[str, ...] = ()


class Axes(Struct, frozen=True, kw_only=True):
    """What one trace shows of the job's split. A size is None where it does not tell."""

    #: The ranks that its gradients are reduced over.
    data: int | None = None
    tensor: int | None = 1
    pipeline: int | None = 1
    #: Its place in its tensor-parallel group.
    tensor_rank: int | None = 0
    #: Whether it sends after its last backward pass, as every stage of a pipeline but the first does.
    sends_back: bool = False
    #: Whether it is the first stage and a later one too, as under an interleaved schedule.
    has_several_stages: bool = False
    #: Whether its layers communicate in a way that is no axis: for experts, sharded tables or a gathered loss.
    exchanges: bool = False
    #: Why its groups leave open which ranks share their samples.
    unknown: str | None = None

    @property
    def has_model_axis(self) -> bool:
        return self.tensor != 1 or self.pipeline != 1

    @property
    def is_split(self) -> bool:
        """Whether the ranks may own different parameters."""
        return self.has_model_axis or self.exchanges


class Reduction(Struct, frozen=True, kw_only=True):
    """What every strategy gives. A bucket is whatever it sends as one."""

    #: Whether the job fills buckets by DDP's rule. If not, the planner shows what wrapping it would do.
    has_reducer: bool
    passes: tuple[BackwardPass, ...]
    #: The layout that the job keeps, of all wrappers, in launch order. Empty when it is not known.
    buckets: tuple[BucketContents, ...]
    #: One for each of ``Trace.collectives``.
    roles: tuple[Role, ...]
    #: Positions in ``Trace.steps`` to keep out of steady averages: first iterations and the rebuild.
    warmup_steps: frozenset[int] = frozenset()
    #: The trained parameters of one pass, in ready order and then the unused ones; also for a run without DDP.
    parameters: tuple[Slot, ...]
    #: None where the trace does not tell.
    bucket_views: bool | None = None
    find_unused_parameters: bool | None = None
    static_graph: bool | None = None
    #: Whether some backward passes ran under ``no_sync``.
    accumulates: bool = False
    #: By the number that their buckets carry. A run without DDP has the one that wrapping it would make.
    wrappers: tuple[Wrapper, ...] = ()
    #: Where ``buckets`` come from, or why there are none.
    source: Literal["measured", "recorded", "derived"] = "measured"
    unknown: str | None = None
    #: What ``buckets`` may lack.
    omissions: str | None = None
    #: The layout before the rebuild, where the window shows it.
    first_iteration: tuple[BucketContents, ...] = ()
    setups: tuple[Setup, ...] = ()
    #: Whether wrappers are built or rebuilt again and again.
    setups_repeat: bool = False
    #: The most wrappers that one gradient went through. Each has a copy of ``buckets``.
    nesting: int = 1
    notes: tuple[str, ...] = ()
    shards: Shards | None = None
    axes: Axes = Axes()
