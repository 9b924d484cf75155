"""A trace's top-level keys. Each may be absent or malformed without costing the others."""

import re
from functools import lru_cache
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field

from ddp_buckets_plugin.errors import InputError, OverLimitError
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.record import RECORD_KEY, Record
from ddp_buckets_plugin.model.trace import Device, ProcessGroup, RankList, TraceHeader
from ddp_buckets_plugin.readers.traces.events import BAD_JSON, decode_leniently

MAX_WORLD_SIZE = 1 << 20

Value = TypeVar("Value")

_SIMULATED_KEY = "ddp_buckets_simulated"
#: The name that ``tensorboard_trace_handler`` gives a file when it is not told the worker's.
_DEFAULT_FILE_NAME = re.compile(r"(?P<host>.+)_(?P<pid>[0-9]{1,9})\.[0-9]+\.pt\.trace\.json(\.gz)?", re.I)
#: A time before 2001 counts from the machine's boot or the profiler's start.
_EARLIEST_WALL_NS = 10**18


class _Distributed(Struct):
    backend: str | None = None
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[Raw] = []


class _Group(Struct):
    pg_name: str | int | None = None
    pg_desc: str | None = None
    pg_size: int | None = None
    ranks: tuple[int, ...] = ()


class _Device(Struct):
    id: int | None = None
    name: str | None = None
    total_bytes: int | None = field(default=None, name="totalGlobalMem")
    processors: int | None = field(default=None, name="numSms")
    generation: int | None = field(default=None, name="computeMajor")


def read_header(members: dict[str, bytes], file: str, pid: int | None, origin_us: int) -> TraceHeader:
    """``pid`` is that of the host's events, and ``origin_us`` the trace's own time that became time 0."""
    distributed = decode_leniently(members.get("distributedInfo", b"{}"), _Distributed)
    rank, world_size = _counted(distributed.rank, 0), _counted(distributed.world_size, 1)
    if rank is not None and world_size is not None and rank >= world_size:
        world_size = None
    devices = _devices(members.get("deviceProperties", b"[]"))
    host = _decoded(members.get("host_name"), str)
    # A worker's own name, such as `rank_3`, has the same form; the process id tells them apart.
    named = _DEFAULT_FILE_NAME.fullmatch(file.rpartition("/")[2])
    if named and int(named["pid"]) == pid:
        host = host or named["host"]
    origin_ns = (_decoded(members.get("baseTimeNanoseconds"), int) or 0) + 1000 * origin_us
    return TraceHeader(
        rank=rank,
        world_size=world_size,
        backend=distributed.backend,
        host=host or None,
        pid=pid,
        origin_ns=origin_ns if _EARLIEST_WALL_NS <= origin_ns < 1 << 63 else None,
        devices=devices,
        groups=tuple(filter(None, (_group(bytes(entry)) for entry in distributed.pg_config))),
        rocm=any(key.startswith(("hip_", "roctracer", "rocprofiler")) for key in members)
        or any((device.name or "").startswith("AMD") for device in devices),
        simulated=_decoded(members.get(_SIMULATED_KEY), str),
    )


def may_have(flag: str, members: dict[str, bytes]) -> bool:
    """Judge by the keys before the events. Kineto puts its flags there, but a rewritten file may have moved them."""
    as_written = next(iter(members), None) == "schemaVersion" and "deviceProperties" in members
    return flag in members or not as_written


def read_record(members: dict[str, bytes], file: str) -> Record | Problem | None:
    if RECORD_KEY not in members:
        return None
    # protobuf takes longer to import than a small trace takes to read.
    from ddp_buckets_plugin.records.codec import decode_record

    try:
        return decode_record(_decoded(members[RECORD_KEY], dict))
    except InputError as error:
        return ProblemKind.BAD_RECORD.at(file, f"{file} is read as a plain trace, because {error}.")


def _decoded(text: bytes | None, kind: type[Value]) -> Value | None:
    try:
        return msgspec.json.decode(text, type=kind, strict=False) if text else None
    except BAD_JSON:
        return None


def _counted(value: int | None, lowest: int) -> int | None:
    if value is not None and value > MAX_WORLD_SIZE:
        raise OverLimitError(f"it claims a job of more than {MAX_WORLD_SIZE:,} ranks, which cannot be real")
    return value if value is not None and value >= lowest else None


@lru_cache(maxsize=1)
def _devices(text: bytes) -> tuple[Device, ...]:
    entries = [decode_leniently(entry, _Device) for entry in _decoded(text, list[Raw]) or ()]
    return tuple(
        Device(
            entry.id,
            entry.name,
            entry.total_bytes if 0 < (entry.total_bytes or 0) < 1 << 62 else None,
            entry.processors if 0 < (entry.processors or 0) < 1 << 16 else None,
            entry.generation,
        )
        for entry in entries
        if entry.id is not None and 0 <= entry.id < MAX_WORLD_SIZE
    )


@lru_cache(maxsize=8)
def _group(text: bytes) -> ProcessGroup | None:
    """Every trace of a job lists all its ranks, so the latest lists are remembered."""
    group = decode_leniently(text, _Group)
    if group.pg_name is None:
        return None
    listed = bool(group.ranks) and 0 <= min(group.ranks) <= max(group.ranks) <= MAX_WORLD_SIZE
    ranks = RankList.of(group.ranks) if listed else None
    description = None if group.pg_desc in ("default_pg", "undefined") else group.pg_desc
    return ProcessGroup(str(group.pg_name), _counted(group.pg_size, 1), ranks, description)
