"""One name for each kind of collective, whichever layer of torch spells it."""

import re
from functools import lru_cache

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


@lru_cache(maxsize=256)
def operation_of(spelling: str) -> str | None:
    """Turn ``_allgather_base_``, ``all_gather_into_tensor_coalesced`` and their like into ``all_gather``."""
    letters = spelling.replace("_", "").lower()
    return _OPERATIONS.get(letters) or _OPERATIONS.get(_VARIANT.sub("", letters))
