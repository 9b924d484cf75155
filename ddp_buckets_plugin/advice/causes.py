"""Causes and gains in words, so that every finding, the verdict and the plan say them alike."""

from ddp_buckets_plugin.model.causes import BEFORE, WINDOWS_END, Cause
from ddp_buckets_plugin.schema.communication import CauseTime, StepPhase

_DOING: dict[Cause, str] = {
    "compute": "it computes",
    "input": "it waits for its DataLoader",
    "launch": "its GPU waits for kernel launches",
    "host_sync": "its GPU idles after a synchronisation",
    "copy": "its GPU idles after a blocking copy",
    "allocator": "it allocates or frees GPU memory",
    "gc": "Python collects garbage",
    "compile": "it compiles",
    "host": "the host is busy",
    "unknown": "its GPU stands still with work queued",
}
IN_PHASE: dict[StepPhase | None, str] = {
    "input": "before the forward pass",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in or after the optimizer's step",
    None: "between its collectives",
}


def name_place(where: str) -> str:
    """Write "in `aten::item`" or "before `aten::linear`". A name from a trace must not end the code span."""
    name = where.removeprefix(BEFORE).replace("`", "'")
    if name == WINDOWS_END:
        return f"before {name}"
    return f"{'before' if where.startswith(BEFORE) else 'in'} `{name}`"


def describe_cause(one: CauseTime) -> str:
    """Say what a rank does, as a clause."""
    if one.cause == "host" and one.where and one.where.startswith(BEFORE):
        return f"it waits or runs Python outside any operator, {name_place(one.where)}"
    has_place = one.where and one.cause not in ("compute", "launch", "input", "gc")
    return f"{_DOING[one.cause]} {name_place(one.where or '') if has_place else IN_PHASE[one.phase]}"
