"""What is known about each kind of collective. Sizes and bus factors are those of nccl-tests."""

#: No rank can finish one of these before every rank has begun it, so they end together.
SYMMETRIC = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "sparse_all_reduce"})
#: Every rank passes the same number of elements to these.
SAME_SIZE = frozenset({"all_reduce", "broadcast", "reduce", "send", "recv"})
#: The one name for both ends of a message.
SEND_RECV = "send_recv"

_ONE_PASS = frozenset({"all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"})


def bus_factor(operation: str, group_size: int) -> float:
    """Return bus bandwidth over algorithm bandwidth."""
    if operation == "all_reduce":
        return 2 * (group_size - 1) / group_size
    return (group_size - 1) / group_size if operation in _ONE_PASS else 1.0


def is_gathering(operation: str) -> bool:
    """Whether the input is one rank's piece, while bandwidth counts the pieces of all ranks."""
    return operation in ("all_gather", "gather")
