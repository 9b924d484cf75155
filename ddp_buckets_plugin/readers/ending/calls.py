"""The few entries of a flight recorder that tell where a rank is, from a dump of torch 2.2 or later.

Data of another shape raises one of ``MALFORMED``.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ddp_buckets_plugin.readers.ending.frames import Plain, describe_stack

MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
#: Calls that are kept before and from the first open one. On NCCL the host runs ahead, and later ones only follow.
_BEFORE, _AFTER = 12, 20
#: Calls that are kept if none is open. Gloo closes a call that timed out, which may be many buckets back.
_LATEST = 64
#: Torch keeps 2,000. A pickle can refer to one long list many times, so these bound the work on any file.
_SEARCHED, _MOST_FRAMES, _MOST_SIZES, _MOST_GROUPS = 4000, 200, 256, 2000
_NAME = re.compile(r"(?:(\w{1,20}):)?(\w{1,60})(?: \d+(?:->|<-)(\d{1,6}))?")
_GROUP = re.compile(r"[\w.:-]{1,80}")
_OPERATIONS = {"allreduce": "all_reduce", "allgather": "all_gather", "all_reduce_barrier": "barrier"}


def describe_calls(dump: Any) -> Plain:
    """Return ``calls``, ``reached`` and ``groups``."""
    # In torch 2.2 a dump is the list of entries alone.
    top: Any = {"entries": dump} if isinstance(dump, list) else dump
    entries = top.get("entries") or []
    first_open: dict[Any, int] = {}
    latest: dict[Any, int] = {}
    for at, entry in enumerate(entries):
        group = entry.get("pg_id")
        if not entry.get("is_p2p"):
            latest[group] = at
        if not entry.get("retired") and entry.get("state") != "completed":
            first_open.setdefault(group, at)
    if max(len(latest), len(first_open)) > _MOST_GROUPS:
        raise ValueError("it has too many process groups")
    first = min(first_open.values(), default=None)
    kept = range(len(entries))[-_LATEST:] if first is None else range(max(first - _BEFORE, 0), first + _AFTER)
    positions = sorted({*(at for at in kept if at < len(entries)), *first_open.values()})
    history = _History(entries)
    lasts = [describe_call(entries[at], {}) for at in latest.values()]
    configs = list((top.get("pg_config") or {}).items())[:_MOST_GROUPS]
    return {
        "calls": [history.call(at) for at in positions],
        "reached": {f"{call['backend']}:{call['group']}": call["number"] for call in lasts},
        "groups": {_group_name(name): ranges for name, own in configs if (ranges := _members(own.get("ranks", "")))},
    }


def describe_call(entry: Plain, stack: Plain) -> Plain:
    name = _NAME.match(entry.get("profiling_name") or "unknown")
    backend, operation, peer = name.groups("") if name else ("", "unknown", "")
    operation = operation.strip("_").removesuffix("_base")
    sizes, dtypes = entry.get("input_sizes"), entry.get("input_dtypes")
    created_ns, timeout_ms = entry.get("time_created_ns"), entry.get("timeout_ms")
    group = entry["process_group"][0] if "process_group" in entry else entry.get("pg_id", 0)
    return {
        "backend": backend,
        "group": _group_name(group),
        "number": entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"],
        "operation": _OPERATIONS.get(operation, operation),
        "elements": _elements(sizes) if sizes and len(sizes) <= _MOST_SIZES else None,
        "dtype": dtypes[0] if dtypes and _GROUP.fullmatch(dtypes[0]) else None,
        "peer": int(peer) if peer else None,
        "is_open": not entry.get("retired") and entry.get("state") != "completed",
        "stack": stack,
        "time_s": created_ns / 1e9 if created_ns else None,
        "timeout_s": timeout_ms / 1e3 if timeout_ms else None,
    }


class _History:
    def __init__(self, entries: Sequence[Plain]) -> None:
        self._entries = entries
        self._has_frames = any(entry.get("frames") for entry in entries)
        self._stacks: dict[Any, Plain] = {}
        self._signatures: dict[int, Any] = {}
        self._names = [entry.get("profiling_name") for entry in entries]

    def call(self, at: int) -> Plain:
        if (frames := self._signature(at)[-1]) not in self._stacks:
            self._stacks[frames] = describe_stack(frames)
        call = describe_call(self._entries[at], self._stacks[frames])
        if self._has_frames and not frames and call["operation"] == "all_reduce":
            call["stack"] = {"via": "backward"}  # A GPU's backward pass runs on a thread without Python.
        return call | {"habit": self._habit(at)}

    def _habit(self, at: int) -> str | None:
        """Say whether the rank made this call before, and after the same call as now."""
        # A dump of the open calls alone has no history.
        habit = "new" if self._entries[0].get("retired") else None
        name, signature, before = self._names[at], self._signature(at), self._signature(max(at - 1, 0))
        for earlier in range(at - 1, max(at - _SEARCHED, 0), -1):
            if self._names[earlier] == name and self._signature(earlier) == signature:
                if self._signature(earlier - 1) == before:
                    return "usual"
                habit = "out_of_order"
        return habit

    def _signature(self, at: int) -> Any:
        if at not in self._signatures:
            entry = self._entries[at]
            frames = [(f["filename"], f["line"], f["name"]) for f in (entry.get("frames") or ())[:_MOST_FRAMES]]
            sizes = entry.get("input_sizes") or [()]
            self._signatures[at] = self._names[at], tuple(sizes[0][:_MOST_SIZES]), tuple(frames)
            hash(self._signatures[at])  # Refuses nested lists, which could take hours to compare.
        return self._signatures[at]


def _elements(sizes: Sequence[Sequence[int]]) -> int:
    # Multiplying anything but numbers could repeat a list without end.
    return sum(math.prod(map(int.__index__, shape[:64])) for shape in sizes)


def _group_name(name: object) -> str:
    """Gloo leaves out the name of the group that it lists."""
    text = str(name) if isinstance(name, str | int) else "?"
    return text if _GROUP.fullmatch(text) else "?"


def _members(ranks: str | Sequence[int]) -> list[tuple[int, int, int]]:
    return _parse_members(ranks) if isinstance(ranks, str) else as_ranges(ranks)


@lru_cache(16)
def _parse_members(text: str) -> list[tuple[int, int, int]]:
    """Every rank's dump lists the whole world."""
    return as_ranges([int(number) for number in re.findall(r"\d{1,7}", text)])


def as_ranges(ranks: Sequence[int]) -> list[tuple[int, int, int]]:
    ranges: list[tuple[int, int, int]] = []
    for rank in ranks:
        start, stop, step = ranges[-1] if ranges else (0, 0, 0)
        if ranges and rank >= stop and (stop == start + 1 or rank == stop - 1 + step):
            ranges[-1] = (start, rank + 1, rank - stop + 1)
        else:
            ranges.append((rank, rank + 1, 1))
    return ranges
