"""The blocks of a job's first steps, from the allocator's history. A CUDA graph takes its own as it is captured."""

from bisect import bisect_right
from typing import Any

import torch

from ddp_buckets_plugin.model.record import FirstBlocks
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.snapshot.stacks import Stacks
from ddp_buckets_plugin.recorder.internals import HISTORY_ENTRIES

_OF_STATE = ("buckets", "optimizer", "model")
#: As the compiler times a kernel, it flushes the GPU's cache with a buffer of the cache's size, or of this.
_FLUSHING_BYTES = 256 * MIB
_NO_POOL = (0, 0)


def first_blocks(snapshot: dict[str, Any], emptied_us: list[int]) -> FirstBlocks | None:
    """Return None unless one GPU has graphs, and its history shows the job get there from its start at one go."""
    segments = sorted(snapshot["segments"], key=lambda one: one["address"])
    private = [one for one in segments if tuple(one["segment_pool_id"]) != _NO_POOL]
    if len({one["device"] for one in private}) != 1:
        return None
    history = snapshot["device_traces"][ordinal := private[0]["device"]]
    if len(history) >= HISTORY_ENTRIES or any(one["action"] == "oom" for one in history):
        return None
    history = [*_older_blocks(history, [one for one in segments if one["device"] == ordinal]), *history]
    made_at = {one["addr"]: at for at, one in enumerate(history) if one["action"] in ("segment_alloc", "segment_map")}
    if not all(one["address"] in made_at for one in private):
        return None
    flushing_bytes = (_FLUSHING_BYTES, getattr(torch.cuda.get_device_properties(ordinal), "L2_cache_size", 0))
    starts, stacks = [one["address"] for one in private], Stacks()
    pools: dict[tuple[int, tuple[int, ...]], int] = {}
    alive: dict[int, int] = {}
    sizes: list[int] = []
    places, of_state, freed = [], [], {}
    born_us = [one.get("time_us", 0) for one in history if one["action"] == "alloc"]
    emptied = {bisect_right(born_us, time_us) for time_us in emptied_us}
    for at, entry in enumerate(history):
        if entry["action"] == "alloc":
            segment = private[bisect_right(starts, entry["addr"]) - 1]
            # The address may have been another segment's before.
            is_private = 0 <= entry["addr"] - segment["address"] < segment["total_size"]
            is_private &= at > made_at[segment["address"]]
            pool = tuple(segment["segment_pool_id"]) if is_private else _NO_POOL
            alive[entry["addr"]] = len(sizes)
            sizes.append(entry["size"])
            places.append(pools.setdefault((entry["stream"], pool), len(pools)))
            frames = entry.get("frames") or []
            flushes = entry["size"] in flushing_bytes and any("benchmarking.py" in one["filename"] for one in frames)
            of_state.append(flushes or stacks.site(frames).activity in _OF_STATE)
        elif entry["action"] == "free_completed":
            freed[alive.pop(entry["addr"])] = len(sizes)
        elif entry["action"] in ("segment_free", "segment_unmap"):
            emptied.add(len(sizes))
    return FirstBlocks(
        size_bytes=tuple(sizes),
        lives=tuple(freed.get(block, block) - block for block in range(len(sizes))),
        pools=tuple(places),
        of_state=tuple(of_state),
        private_pools=tuple(number for (_, pool), number in pools.items() if pool != _NO_POOL),
        emptied=tuple(sorted(emptied)),
    )


def _older_blocks(history: list[dict[str, Any]], segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return entries for those that were made before the history began, such as the model of a single process."""
    first: dict[int, dict[str, Any]] = {}
    for entry in history:
        if entry["action"] in ("alloc", "free_completed"):
            first.setdefault(entry["addr"], entry)
    older = [entry for entry in first.values() if entry["action"] != "alloc"]
    older += [
        {"addr": block["address"], "size": block["requested_size"], "stream": segment["stream"]}
        for segment in segments
        for block in segment["blocks"]
        if block["state"] != "inactive" and block["address"] not in first
    ]
    return [entry | {"action": "alloc"} for entry in older]
