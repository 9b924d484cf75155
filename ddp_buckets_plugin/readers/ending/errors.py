"""What an exception's type and message say. Only figures and names of known forms are taken from the message."""

import re
from collections.abc import Sequence

from ddp_buckets_plugin.readers.ending.frames import Frame, Plain, describe_stack

#: DDP lists the index of every parameter without a gradient, after a long explanation.
LONGEST_MESSAGE = 1 << 15
_MOST_PARAMETERS = 1000
#: The first that fits wins. A group is the phrase that is kept.
_KINDS = {
    "unused": r"Expected to have finished reduction in the prior iteration",
    "ready_twice": r"Expected to mark a variable ready only once",
    "model_differs": r"DDP expects same model across all ranks(?!.{0,80}inconsistent 0 params)"
    r"|appears not to match (?:sizes|strides) of the same param",
    "sizes_differ": r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives on ranks"
    r"|Received data size doesn't match expected size|[Mm]essage truncated : receiv|collective mismatch error",
    "timeout": r"aught collective operation timeout|timed out in blocking wait|watchdog got stuck for"
    r"|Timed out waiting \d+ms for (?:recv|send)|Application timeout caused pair closure"
    r"|failed to pass monitoredBarrier|Socket Timeout|[Ww]ait timeout after \d+ms|Timed out after \d+ seconds waiting"
    r"|Timed out initializing process group|client socket has timed out|has inconsistent 0 params",
    "nccl_memory": r"Failed to CUDA (?:c|m|host )alloc|(?s:NCCL.{0,600}Cuda failure (?:2 )?'out of memory')",
    # The second wording is NCCL 2.30's.
    "same_gpu": r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
    "worker_died": r"DataLoader worker \(pid(?:\(s\))? [\d, ]+\) (?:is killed by signal|exited unexpectedly)",
    "out_of_memory": r"(?:CUDA|HIP|XPU)(?: error:)? out of memory|DefaultCPUAllocator"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED",
    "cuda": r"(?:CUDA|HIP) error: (device-side assert triggered|an illegal memory access|an illegal instruction"
    r"|misaligned address|unspecified launch failure|uncorrectable ECC error|uncorrectable NVLink error"
    r"|invalid device ordinal)",
    "peer_lost": r"Connection (?:closed|reset) by (?:remote )?peer|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Failed to recv, got 0 bytes"
    r"|gloo/transport/.{0,200}(?:Broken pipe|Socket (?:unexpectedly )?closed)",
    "nccl": r"(nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalid(?:Usage|Argument))|NCCL [Ee]rror",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}
_BY_TYPE = {
    "KeyboardInterrupt": "interrupt",
    "SystemExit": "exit",
    "OutOfMemoryError": "out_of_memory",
}
#: What a rank raises because of another's fault, or on its way out.
CONSEQUENCES = ("timeout", "peer_lost", "interrupt", "exit")
_NUMBERS = {
    "unused": re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)"),
    "ready_twice": re.compile(r"Parameter at index (\d+)"),
    "model_differs": re.compile(r"but Rank (\d+) has (\d+) params, while rank (\d+) has inconsistent (\d+) params"),
    "nccl_memory": re.compile(r"alloc (?:async )?(\d+) bytes"),
}
#: With ``TORCH_DISTRIBUTED_DEBUG=INFO``.
_NAMES = re.compile(
    r"(?:Parameters which did not receive grad for rank \d+:|at index \d+ with name) ((?:[\w.]+, )*[\w.]+)"
)
_TYPE = re.compile(r"\w{1,80}")
FRAME = re.compile(r'File "([^"\n]{1,400})", line (\d{1,9}),? in (\S{1,100})')


def describe_error(type_name: str | None, message: str, frames: Sequence[Frame]) -> Plain:
    """``frames`` start with the innermost."""
    message = message[:LONGEST_MESSAGE]
    type_name = type_name.rpartition(".")[2] if type_name else None
    # A DataLoader raises its worker's error again, with the worker's stack in the message.
    _, _, original = message.partition("Original Traceback (most recent call last):")
    worker = [(file, int(line), function) for file, line, function in FRAME.findall(original)]
    kind, found = next(((kind, hit) for kind, one in _PATTERNS.items() if (hit := one.search(message))), ("own", None))
    stack = describe_stack([*reversed(worker), *frames])
    # A dataset's own connection can be reset too.
    if kind == "peer_lost" and not re.search(r"(?i)gloo|nccl", message) and stack["via"] in (None, "input"):
        kind = "own"
    figures = _NUMBERS[kind].search(message) if kind in _NUMBERS else None
    names = _NAMES.search(message) if kind in ("unused", "ready_twice") else None
    numbers = " ".join(figures.groups()).split()[:_MOST_PARAMETERS] if figures else ()
    return {
        "kind": _BY_TYPE.get(type_name or "", kind),
        "type": type_name if type_name and _TYPE.fullmatch(type_name) else None,
        "phrase": _phrase(kind, message) if found and found.re.groups else None,
        "numbers": [int(number) for number in numbers if len(number) < 16],
        "parameters": [name[:200] for name in names[1].split(", ")[:_MOST_PARAMETERS]] if names else [],
        "stack": stack,
    }


def _phrase(kind: str, message: str) -> str | None:
    return next(filter(None, _PATTERNS[kind].findall(message)), None)


def first_of_chain(errors: Sequence[Plain]) -> Plain:
    """``errors`` were each raised while the next was handled. One that a clean-up ran into is not the fault."""
    own = (error for error in errors if error["kind"] not in CONSEQUENCES)
    if errors[0]["kind"] == "interrupt":
        return errors[0]
    return next(own, None) or next((error for error in reversed(errors) if error["kind"] != "exit"), errors[0])
