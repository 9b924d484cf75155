"""DDP's rule for assigning parameters to buckets."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.reduction import Slot, Walk
from ddp_buckets_plugin.model.units import MIB

DEFAULT_CAP_BYTES = 25 * MIB
FIRST_LIMIT_BYTES = MIB
_VERSION = re.compile(r"\s*v?(\d{1,4})\.(\d{1,4})(?!\d)")


class Rule(Struct, frozen=True):
    #: In the order that they apply; the last one repeats.
    limits_bytes: tuple[int, ...]
    walk: Walk = "ready"


class Assignment(Struct, frozen=True):
    #: Positions in the walked sequence, in bucket order.
    members: tuple[int, ...]
    size_bytes: int
    limit_bytes: int | None
    closed_by: Literal["limit", "first_limit", "end", "sparse"]


def names_release(torch_version: str) -> bool:
    """A build from source can call itself anything."""
    return _VERSION.match(torch_version) is not None


def always_limits_first_bucket(torch_version: str) -> bool:
    """Before 2.4 the first bucket closes at 1 MiB even when a cap is passed."""
    match = _VERSION.match(torch_version)
    if match is None:
        raise UsageError(f"{torch_version!r} is not a torch version such as 2.3 or 2.13.0")
    return (int(match[1]), int(match[2])) < (2, 4)


def limits_for(bucket_cap_mb: float | None, torch_version: str | None = None) -> tuple[int, ...]:
    """Return the limits that DDP derives from its argument. No version means a current one."""
    old_rule = torch_version is not None and always_limits_first_bucket(torch_version)
    if bucket_cap_mb is None:
        return FIRST_LIMIT_BYTES, DEFAULT_CAP_BYTES
    cap_bytes = int(bucket_cap_mb * MIB)
    return (FIRST_LIMIT_BYTES, cap_bytes) if old_rule else (cap_bytes,)


def bucket_kind(slot: Slot) -> str:
    """Parameters of different kinds never share a bucket."""
    return "sparse" if slot.sparse else slot.tensor.dtype or ""


def assign_buckets(slots: Sequence[Slot], rule: Rule) -> list[Assignment]:
    """Return one wrapper's buckets in launch order.

    ``slots`` are in definition order for that walk and in ready order for the others, and their sizes are known.
    """
    positions = range(len(slots))
    buckets = _fill(slots, positions[::-1] if rule.walk == "ready_reversed" else positions, rule.limits_bytes)
    if rule.walk == "definition":
        return sorted(buckets, key=lambda bucket: bucket.members[0], reverse=True)
    return buckets[::-1] if rule.walk == "ready_reversed" else buckets


def _fill(slots: Sequence[Slot], order: range, limits: tuple[int, ...]) -> list[Assignment]:
    closed: list[Assignment] = []
    members: dict[str | None, list[int]] = {}
    filled: dict[str | None, int] = {}
    closed_count: dict[str | None, int] = {}

    def limit_of(dtype: str | None) -> int:
        return limits[min(closed_count[dtype], len(limits) - 1)]

    for position in order:
        slot = slots[position]
        dtype, size = slot.tensor.dtype, slot.tensor.size_bytes or 0
        if slot.sparse:
            closed.append(Assignment((position,), size, None, "sparse"))
            continue
        if dtype not in members:
            members[dtype], filled[dtype], closed_count[dtype] = [], 0, 0
        members[dtype].append(position)
        filled[dtype] += size
        limit = limit_of(dtype)
        if filled[dtype] >= limit:
            first = closed_count[dtype] == 0 and len(limits) == 2 and limit == FIRST_LIMIT_BYTES != limits[1]
            closed.append(Assignment(tuple(members[dtype]), filled[dtype], limit, "first_limit" if first else "limit"))
            members[dtype], filled[dtype] = [], 0
            closed_count[dtype] += 1
    # torch keeps the unfinished buckets in a hash map, which has always been seen to yield them in this order.
    unfinished = [dtype for dtype in reversed(members) if members[dtype]]
    return closed + [Assignment(tuple(members[dtype]), filled[dtype], limit_of(dtype), "end") for dtype in unfinished]
