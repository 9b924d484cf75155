"""What the parts of a step are charged to."""

from typing import Literal, get_args

Cause = Literal[
    "compute",
    "transfer",
    "waiting",
    "input",
    "launch",
    "host_sync",
    "copy",
    "allocator",
    "gc",
    "compile",
    "host",
    "unknown",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
#: Begins the name of a place that lies in no operator or range.
BEFORE = "before "
WINDOWS_END = "the window's end"
