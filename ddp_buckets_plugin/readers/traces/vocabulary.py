"""What Kineto's names mean, in every dialect."""

import re
from enum import IntEnum, IntFlag, auto
from functools import lru_cache
from typing import cast

from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.operators import Family

LAUNCH_CATEGORIES = ("Runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "mtia_runtime", "privateuse1_runtime")
GRAPH_LAUNCH = "GraphLaunch"
COPY_CATEGORIES = ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset")
#: The runtime's calls, besides launches, that start work on the GPU or can hold the host up.
_RUNTIME_CALL = re.compile(
    r"(?P<copy>Memcpy|Memset)|(?P<host_sync>Synchronize)|(?P<allocator>Malloc|Free|HostAlloc|Mem(Create|Map|Unmap|Release))"
)
_RANGE = re.compile(
    r"(?P<gc>Python GC$|<built-in function collect>)"
    r"|(?P<compile>.*\(dynamo_timed\)$|Lazy Function Loading|Runtime Triggered Module Loading)"
    r"|(?P<input>enumerate\(Data(Loader|Pipe)\)#)"
)
NODE_PREFIX = "autograd::engine::evaluate_function: "
ACCUMULATE_NAME = "torch::autograd::AccumulateGrad"
MODULE_PREFIX = "nn.Module: "
#: A trace of a job that uses DTensor has one of these.
DTENSOR_NAMES = ("PythonSubclass", "_FromTorchTensor", "_ToTorchTensor")
MEMORY_NAME = "[memory]"
#: The autograd nodes that a penalty on the weights is made of.
PENALTY_NODE = re.compile(
    r"(Abs|Add|Cat|Div|LinalgVectorNorm|Mean|Mul|Norm|Pow|Sqrt|Stack|Sub|Sum|ToCopy|View)Backward|torch::autograd::"
)
RECURRENT_LAYERS = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")
#: The position of each layer's data among its inputs; None where no input tells the batch for sure.
LAYER_DATA: dict[str, int | None] = {
    "Scatter": 0,
    **dict.fromkeys(("aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::convolution", "aten::linear"), 0),
    **dict.fromkeys(("aten::batch_norm", "aten::layer_norm"), 0),
    **dict.fromkeys(("aten::embedding", "aten::addmm"), 1),
    **dict.fromkeys(("aten::embedding_bag", *RECURRENT_LAYERS)),
}
#: Each alternative is named for its role; the first that fits wins.
_BY_PATTERN = re.compile(
    rf"(?P<NODE>{NODE_PREFIX})"
    r"|(?P<STEP>ProfilerStep#\d{1,15}$)"
    r"|(?P<INPUT>enumerate\(Data(Loader|Pipe)\)#)"
    r"|(?P<OPTIMIZER>Optimizer\.step#)"
    r"|(?P<ZERO_GRAD>Optimizer\.zero_grad#)"
    r"|(?P<COMPILED>Torch-Compiled Region|CompiledFunction$|## Call CompiledFxGraph)"
    r"|(?P<NODE_BODY>\w+Backward\d*$|torch::autograd::)"
    r"|(?P<UPDATE>aten::((_foreach_)?(add|sub|mul|addcmul|addcdiv)|_fused_(adamw?|sgd|adagrad))_$)"
    r"|(?P<IN_PLACE>aten::((_foreach_)?lerp|addmm|index_(add|copy|put|fill)|scatter(_add)?|masked_(fill|scatter))_$)"
    r"|(?P<DISPATCH>c10d::\w+$)"
    r"|(?P<WAIT>_?c10d_functional\w*::)"
    r"|(?P<WORK>[a-z]\w*:\w+( \d{1,9} ?(->|<-) ?\d{1,9})?$"
    r"|(symm_mem|_C_custom_ar)::(?!fused)\w*(all_reduce|all_gather|reduce_scatter|all_to_all))"
)
_WITHOUT_WORK = frozenset(
    name
    for names in (
        "as_strided as_strided_ view _unsafe_view view_as _reshape_alias alias t transpose permute expand expand_as",
        "squeeze unsqueeze unflatten slice narrow select detach detach_ empty empty_strided empty_like resize_ set_",
        "_to_copy fill_ zero_ result_type resolve_conj resolve_neg lift_fresh item _local_scalar_dense record_stream",
    )
    for name in names.split()
)
_FAMILY = re.compile(
    r"(?P<product>linear|matmul|[bm]?mm|add[bm]?mm|baddbmm|einsum|conv(_transpose)?[123]d|convolution|prelu|lstm|gru)"
    r"|(?P<attention>_?scaled_dot_product_\w*attention(_backward)?)"
    r"|(?P<precise>(layer|group|rms)_norm|norm|pow|rsqrt|reciprocal|exp|log|log1p|sum|cumsum|logsumexp|softplus"
    r"|(mse|l1|smooth_l1|huber|nll)_loss(_nd)?|kl_div|binary_cross_entropy_with_logits|upsample_\w+\dd)"
    r"|(?P<softmax>(log_)?softmax)"
    r"|(?P<cross_entropy>cross_entropy_loss)"
    r"|(?P<batch_norm>(batch|instance)_norm)"
    r"|(?P<dropout>dropout)"
    r"|(?P<max_pool>(adaptive_)?max_pool[123]d)"
    r"|(?P<cast>to|type_as)"
    r"|(?P<split>split(_with_sizes)?|chunk|unbind)"
    r"|(?P<add>add_?)"
)
#: The files of local SGD in torch, Accelerate and torchft. Their functions run in every step, but only for a moment.
AVERAGER = re.compile(r"/model_averaging/|/local_sgd\.py")
#: By library, what the names of its communication kernels hold.
_LIBRARY = re.compile(
    r"^(?:void )?(?P<nccl>nccl|rccl|msccl|oneccl)"
    r"|(?P<symm_mem>multimem_(?:one_shot_)?(?:all_?)?(?:reduce|gather)|(?:one|two)_shot_all_reduce)"
    r"|(?P<deep_ep>deep_ep::\w+::(?:\w+_)?(?:dispatch|combine))"
    r"|(?P<nvshmem>nvshmem)"
    r"|(?P<custom>cross_device_reduce|allreduce_fusion|(?:one|two)ShotAllReduce|userbuffers_\w*(?:rs|ag|rr|rw))"
)
_OPERATION_IN_NAME = re.compile("reducescatter|allreduce|allgather|alltoall|broadcast|devicereduce|dispatch|combine")
_LOOSE_SPELLINGS = {"devicereduce": "allreduce", "dispatch": "alltoall", "combine": "alltoall"}
#: Backends whose work runs on the host, so that its label's span is the transfer. The others launch kernels.
HOST_BACKENDS = frozenset({"gloo", "mpi", "ucc", "ccl"})
_NAMES = "all_reduce broadcast all_gather reduce_scatter all_to_all reduce gather scatter barrier send recv"
_OPERATIONS = {name.replace("_", ""): name for name in _NAMES.split()} | {
    **dict.fromkeys(("allreducebarrier", "monitoredbarrier"), "barrier"),
    **dict.fromkeys(("sparseallreduce", "allreducesparse"), "sparse_all_reduce"),
}
_VARIANT = re.compile(r"(intotensor|tensor|base|single|oop|anysource|coalesced|(?<!rec)v)+$")
#: The dispatcher's operators that take their output first and their input second.
OUTPUT_FIRST = frozenset({"all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"})


class EventKind(IntEnum):
    OTHER = 0
    STEP = auto()
    INPUT = auto()
    DDP_FORWARD = auto()
    DATA_PARALLEL_FORWARD = auto()
    OPTIMIZER = auto()
    ZERO_GRAD = auto()
    COMPILED = auto()
    #: The engine's span around an autograd node and its hooks, from torch 1.10.
    NODE = auto()
    GRADIENT_NODE = auto()
    #: The node's own work, which is all that older traces show.
    NODE_BODY = auto()
    ACCUMULATE = auto()
    #: Makes the gradient that ``backward()`` starts from.
    SEED = auto()
    COPY_IN = auto()
    COPY_BACK = auto()
    SEARCH_UNUSED = auto()
    #: An operator that the reducer, among many others, calls without a label of its own.
    WRITE = auto()
    ZERO = auto()
    DETACH = auto()
    #: An operator whose input shows the batch.
    LAYER = auto()
    ATTENTION = auto()
    #: Changes a tensor in place, as optimizers do.
    UPDATE = auto()
    #: Changes a tensor in place in another way.
    IN_PLACE = auto()
    #: Reorders a tensor's dimensions, as attention does with the batch.
    TRANSPOSE = auto()
    #: Follows each of ``GradScaler``'s steps, also those that it skipped.
    SCALER_UPDATE = auto()
    SYNC_BATCH_NORM = auto()
    #: The forward pass of a reentrant checkpoint.
    CHECKPOINT = auto()
    #: The dispatcher's operator for a collective.
    DISPATCH = auto()
    #: ``record_param_comms``.
    PARAMETERS = auto()
    #: A label of the form ``<backend>:<operation>``, which may also be a user's.
    WORK = auto()
    #: Wraps or waits for a collective.
    WAIT = auto()


class Detail(IntFlag):
    """The parts of an operator's ``args`` that are worth decoding."""

    CALL = auto()
    SHAPES = auto()
    SEQUENCE = auto()


CALL_ROLES = frozenset({EventKind.DISPATCH, EventKind.PARAMETERS, EventKind.WORK})


_SHAPED_ROLES = CALL_ROLES | {
    EventKind.ACCUMULATE,
    EventKind.COPY_IN,
    EventKind.COPY_BACK,
    EventKind.WRITE,
    EventKind.ZERO,
    EventKind.DETACH,
    EventKind.LAYER,
    EventKind.ATTENTION,
    EventKind.COMPILED,
    EventKind.TRANSPOSE,
    EventKind.UPDATE,
    EventKind.IN_PLACE,
    EventKind.CHECKPOINT,
}


_SEQUENCED_ROLES = frozenset(
    {
        EventKind.UPDATE,
        EventKind.IN_PLACE,
        EventKind.TRANSPOSE,
        EventKind.OTHER,
        EventKind.NODE,
        EventKind.LAYER,
        EventKind.ATTENTION,
        EventKind.WRITE,
        EventKind.SYNC_BATCH_NORM,
        EventKind.CHECKPOINT,
    }
)


_BY_NAME = {
    "DistributedDataParallel.forward": EventKind.DDP_FORWARD,
    "DataParallel.forward": EventKind.DATA_PARALLEL_FORWARD,
    NODE_PREFIX + ACCUMULATE_NAME: EventKind.GRADIENT_NODE,
    ACCUMULATE_NAME: EventKind.ACCUMULATE,
    "aten::ones_like": EventKind.SEED,
    "torch::distributed::reducer::mul_out": EventKind.COPY_IN,
    "torch::distributed::reducer::copy_": EventKind.COPY_IN,
    "torch.distributed.ddp.reducer::copy_bucket_to_grad": EventKind.COPY_BACK,
    "torch.distributed.ddp.reducer::search_unused_parameters": EventKind.SEARCH_UNUSED,
    "aten::mul": EventKind.WRITE,
    "aten::div_": EventKind.WRITE,
    "aten::copy_": EventKind.WRITE,
    "aten::zero_": EventKind.ZERO,
    "aten::scaled_dot_product_attention": EventKind.ATTENTION,
    "aten::detach": EventKind.DETACH,
    "aten::transpose": EventKind.TRANSPOSE,
    "aten::permute": EventKind.TRANSPOSE,
    "aten::_amp_update_scale_": EventKind.SCALER_UPDATE,
    "SyncBatchNorm": EventKind.SYNC_BATCH_NORM,
    "CheckpointFunction": EventKind.CHECKPOINT,
    "record_param_comms": EventKind.PARAMETERS,
    **dict.fromkeys(LAYER_DATA, EventKind.LAYER),
}


@lru_cache(maxsize=4096)
def kind_of(name: str) -> EventKind:
    if name in _BY_NAME:
        return _BY_NAME[name]
    match = _BY_PATTERN.match(name)
    return EventKind[match.lastgroup] if match and match.lastgroup else EventKind.OTHER


@lru_cache(maxsize=4096)
def details_of(name: str, may_have_stacks: bool, follows_memory: bool) -> Detail:
    role = kind_of(name)
    details = Detail.CALL if role in CALL_ROLES else Detail(0)
    if role in _SHAPED_ROLES:
        details |= Detail.SHAPES
    if (may_have_stacks and role in _SEQUENCED_ROLES) or (follows_memory and role == EventKind.NODE):
        details |= Detail.SEQUENCE
    if follows_memory and family_of(name):
        details |= Detail.SHAPES | Detail.SEQUENCE
    return details


@lru_cache(maxsize=4096)
def family_of(name: str) -> Family | None:
    """Return None for what is no operator, only makes a view, or is hardly ever called but by another operator."""
    if not name.startswith("aten::") or (verb := name.removeprefix("aten::")) in _WITHOUT_WORK:
        return None
    found = _FAMILY.fullmatch(verb)
    return cast(Family, found.lastgroup) if found else "other"


def is_launch(name: str) -> bool:
    """Say whether a call of the runtime starts kernels. ``cudaLaunchHostFunc``, which NCCL uses, starts none."""
    return "Launch" in name and "LaunchHostFunc" not in name


@lru_cache(maxsize=1024)
def runtime_cause(name: str) -> Cause | None:
    found = _RUNTIME_CALL.search(name)
    return cast(Cause, found.lastgroup) if found else None


@lru_cache(maxsize=4096)
def range_cause(name: str) -> Cause | None:
    """Return what an operator, a label or a Python function stands for, if its name alone tells."""
    found = _RANGE.match(name)
    return cast(Cause, found.lastgroup) if found else None


def is_useless(category: str | None, name: str) -> bool:
    """Say whether an event is of a common kind that is never used, and whose ``args`` Kineto never gets wrong.

    A Python function is of use all the same if it lasts ``LONG_US``.
    """
    if category == "python_function":
        return MODULE_PREFIX not in name and not AVERAGER.search(name)
    if category in LAUNCH_CATEGORIES:
        return not (is_launch(name) or runtime_cause(name))
    return category == "gpu_user_annotation"


@lru_cache(maxsize=256)
def operation_of(spelling: str) -> str | None:
    """Turn ``_allgather_base_``, ``all_gather_into_tensor_coalesced`` and their like into ``all_gather``."""
    letters = spelling.replace("_", "").lower()
    return _OPERATIONS.get(letters) or _OPERATIONS.get(_VARIANT.sub("", letters))


@lru_cache(maxsize=4096)
def communication_library(kernel: str) -> str | None:
    """Return the library of a kernel that communicates, and None for one that computes."""
    found = _LIBRARY.search(kernel)
    return found.lastgroup if found else None


def operation_in(name: str) -> str | None:
    """Guess from a kernel's or another library's name. It is the last resort: NCCL reuses kernels across operations."""
    found = _OPERATION_IN_NAME.search(name.replace("_", "").lower())
    return _OPERATIONS[_LOOSE_SPELLINGS.get(found[0], found[0])] if found else None
