"""What a Python stack says: the script's own lines, and which part of torch it is in."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

#: File, line and function.
Frame = tuple[str, int, str]
Plain = dict[str, Any]

_MOST_PLACES = 12
_LONGEST_PATH = 400
_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
_TORCH = re.compile(r"(?:^|/pytorch/)torch/|/torch/(?:nn|distributed|autograd|optim|utils|cuda|_\w+)/")
_NOT_THE_JOBS = re.compile(r"/[lL]ib/(?:python[\d.t]+/|\w+\.py$)|^<|ddp_buckets_plugin/recorder/")
_FILE = re.compile(r"[\w.+ /-]{1,120}\.py")
_FUNCTION = re.compile(r"[\w<>]{1,80}")
#: Matched as ``file function`` against torch's frames inside the job's innermost one. The first that fits any wins.
_VIAS = {
    "constructor": r"parallel/distributed\.py __init__$",
    "buffers": r"parallel/distributed\.py _sync_(?:module_)?buffers$",
    "forward": r"parallel/distributed\.py (?:_pre_|_post_)?forward$",
    "state_dict": r"state_dict",
    "fsdp": r"/fsdp/",
    "backward": r"autograd/\w+\.py (?:backward|_engine_run_backward)$|ddp_comm_hooks/",
    "rendezvous": r" init_process_group$",
    "teardown": r" destroy_process_group$",
    "collective": r"distributed_c10d\.py ",
    "checkpoint": r"torch/serialization\.py |distributed/checkpoint/",
}
_PATTERNS = {via: re.compile(pattern) for via, pattern in _VIAS.items()}
_LOADER = "torch/utils/data/"


def short_path(path: str) -> str:
    """A home folder's name is nobody else's business."""
    path = path[-_LONGEST_PATH:].replace("\\", "/")
    return _PACKAGES.sub("", path) if _PACKAGES.match(path) else path.rpartition("/")[2]


@lru_cache(4096)
def owner_of(path: str) -> str:
    """Return "torch", "python" or "job"."""
    path = _PACKAGES.sub("", path[-_LONGEST_PATH:].replace("\\", "/"))
    return "torch" if _TORCH.search(path) else "python" if _NOT_THE_JOBS.search(path) else "job"


def describe_stack(frames: Iterable[Frame]) -> Plain:
    """``frames`` start with the innermost."""
    places: list[Plain] = []
    inner: list[str] = []
    in_loader = False
    for path, line, function in frames:
        if (owner := owner_of(path)) == "torch":
            in_loader |= _LOADER in path
            if not places:
                inner.append(f"{path[-_LONGEST_PATH:]} {function[:80]}")
        elif owner == "job" and _FILE.fullmatch(file := short_path(path)) and _FUNCTION.fullmatch(function):
            places.append({"file": file, "line": max(line, 0), "function": function})
    via = next((via for via, pattern in _PATTERNS.items() if any(map(pattern.search, inner))), None)
    called = [frame.rpartition(" ")[2] for frame in inner if "distributed_c10d.py " in frame]
    return {
        "places": _within_limit(places),
        "via": via or ("input" if in_loader else None),
        "operation": called[-1] if called and _FUNCTION.fullmatch(called[-1]) else None,
    }


def _within_limit(places: list[Plain]) -> list[Plain]:
    """The innermost say where it is, and the outermost whether that is in the training loop."""
    return places if len(places) <= 2 * _MOST_PLACES else places[:_MOST_PLACES] + places[-_MOST_PLACES:]
