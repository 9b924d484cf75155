"""What a block's stack says: the line that asked for it, and which part of training that was."""

import re
from typing import Any, NamedTuple

from ddp_buckets_plugin.model.crash import Activity
from ddp_buckets_plugin.readers.ending.frames import short_path

#: The first that any frame fits wins. A frame is matched as ``file name``.
_ACTIVITIES: dict[Activity, str] = {
    "buckets": r"initialize_buckets|parallel/distributed\.py _ddp_init_helper",
    "optimizer": r"torch/(?:distributed/)?optim/|nn/utils/clip_grad\.py",
    "model": r"modules/module\.py (?:_apply|to_empty)$|torch/nn/modules/\w+\.py __init__$|_init_sharded_param$"
    r"|_sync_params_and_buffers$",
    "input": r"torch/utils/data/",
    "communication": r"distributed_c10d\.py|_fsdp_collectives\.py|ddp_comm_hooks/| c10d::ProcessGroup",
    "backward": r" torch::autograd::Engine::|torch/autograd/\w+\.py (?:backward|grad|_engine_run_backward)$",
    "forward": r"\.py ",
}
_PATTERNS = [re.compile(pattern) for pattern in _ACTIVITIES.values()]
_NAMES: list[Activity] = [*_ACTIVITIES, "unknown"]
#: Accelerate's wrappers around the forward pass say as little as torch's own frames.
_TORCH = re.compile(r"(?:^|/)(?:torch|accelerate/utils)/")
_OURS = re.compile(r"(?:^|/)ddp_buckets_plugin/")
_NODE = re.compile(r"torch::autograd::generated::(\w+)::apply")
_LONGEST_TEXT = 200


class Site(NamedTuple):
    line: str | None
    function: str | None
    activity: Activity


class _Frame(NamedTuple):
    #: Into ``_NAMES``.
    activity: int
    #: None for a frame of C++.
    line: str | None
    #: Of C++ frames, only autograd's nodes have one.
    function: str | None
    in_torch: bool


NO_SITE = Site(None, None, "unknown")


class Stacks:
    """Stacks and frames recur by reference, so each is looked at once. The snapshot must outlive this."""

    def __init__(self) -> None:
        self._sites: dict[int, Site] = {}
        self._frames: dict[int, _Frame] = {}

    def site(self, frames: object) -> Site:
        if not isinstance(frames, list | tuple) or not frames:
            return NO_SITE
        if id(frames) not in self._sites:
            known = [self._frames.get(id(frame)) or self._learn(frame) for frame in frames if isinstance(frame, dict)]
            python = [frame for frame in known if frame.line]
            own = next((frame for frame in python if not frame.in_torch), python[0] if python else None)
            activity = _NAMES[min((frame.activity for frame in known), default=-1)]
            function = next((frame.function for frame in known if frame.function), None)
            self._sites[id(frames)] = Site(own.line if own else None, function, activity)
        return self._sites[id(frames)]

    def _learn(self, frame: dict[Any, Any]) -> _Frame:
        file, name, line = frame.get("filename"), frame.get("name"), frame.get("line")
        file = file[-_LONGEST_TEXT:].replace("\\", "/") if isinstance(file, str) else ""
        name = name[:_LONGEST_TEXT] if isinstance(name, str) else ""
        activity = next(
            (at for at, pattern in enumerate(_PATTERNS) if pattern.search(f"{file} {name}")), len(_PATTERNS)
        )
        is_python = (file.endswith(".py") or file.startswith("<")) and type(line) is int and 0 <= line < 1 << 32
        is_python = is_python and not _OURS.search(file)
        function = name if is_python else node[1] if (node := _NODE.match(name)) else None
        found = _Frame(
            activity, f"{short_path(file)}:{line}" if is_python else None, function, bool(_TORCH.search(file))
        )
        self._frames[id(frame)] = found
        return found
