"""One call of a collective on one rank, and what is known of each kind. Bus factors are those of nccl-tests."""

from msgspec import Struct

from ddp_buckets_plugin.model.tensor import size_in_bytes

POINT_TO_POINT = frozenset({"send", "recv"})
#: No rank can finish one of these before every rank has begun it, so they end together.
SYMMETRIC = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "sparse_all_reduce"})
#: One rank sends to all others or receives from them, and a sender returns once its data is buffered.
ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
#: A message up to this size is a single packet on any link: all latency, and no rate.
PACKET_BYTES = 1024
#: Every rank passes the same number of elements to these.
SAME_SIZE = frozenset({"all_reduce", "broadcast", "reduce", "send", "recv"})
#: The one name for both ends of a message.
SEND_RECV = "send_recv"
_ONE_PASS = frozenset({"all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"})


class Collective(Struct, frozen=True, gc=False, kw_only=True):
    #: As the trace spells it, such as ``nccl:_all_gather_base``.
    name: str
    #: One spelling for all dialects: all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, reduce, gather,
    #: scatter, barrier, send, recv, sparse_all_reduce; anything else keeps its own.
    operation: str
    #: When the training code made the call. On gloo this precedes the worker thread's ``start_us``.
    launch_us: float
    #: The span of its kernels, or of gloo's work. None when no kernel ran or the trace lost it.
    start_us: float | None = None
    end_us: float | None = None
    #: Input elements, summed over the call's tensors.
    elements: int | None = None
    output_elements: int | None = None
    dtype: str | None = None
    #: Shape of the first input tensor.
    shape: tuple[int, ...] | None = None
    group: str | None = None
    group_size: int | None = None
    #: The group's own counter, where the trace has it.
    sequence: int | None = None
    #: The other rank of a send or receive.
    peer: int | None = None
    #: The operator that made the call, such as ``SyncBatchNormBackward``; None directly under a gradient hook,
    #: a phase or a step. A call from a tensor's own hook has ``AccumulateGrad``.
    caller: str | None = None
    #: Whether the caller passed ``async_op=True``, where the trace has the call's arguments.
    is_async: bool | None = None
    #: The sender of a broadcast, counted within its group, where the trace has the call's arguments.
    root: int | None = None

    @property
    def size_bytes(self) -> int | None:
        return size_in_bytes(self.elements, self.dtype)

    @property
    def duration_us(self) -> float | None:
        return None if self.start_us is None or self.end_us is None else self.end_us - self.start_us


def bus_factor(operation: str, group_size: int) -> float:
    """Return bus bandwidth over algorithm bandwidth."""
    if operation == "all_reduce":
        return 2 * (group_size - 1) / group_size
    return (group_size - 1) / group_size if operation in _ONE_PASS else 1.0


def is_gathering(operation: str) -> bool:
    """Whether the input is one rank's piece, while bandwidth counts the pieces of all ranks."""
    return operation in ("all_gather", "gather")


def group_size(call: Collective) -> int | None:
    """gloo does not name a call's group, but the sizes of a shard and of the whole tell how large it is."""
    sizes = call.elements, call.output_elements
    return call.group_size or (max(sizes[0], sizes[1]) // min(sizes[0], sizes[1]) if sizes[0] and sizes[1] else None)
