"""Read what ``torch.cuda.memory._dump_snapshot`` wrote, and replay its history to find the peak."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.crash import FAILURE_KEY, Activity, Failing, HeldByLine, OomMessage, Snapshot, Speaker
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.readers.plain_pickle import NotPlainError, load_plain
from ddp_buckets_plugin.readers.snapshot.stacks import NO_SITE, Site, Stacks

_MOST_LINES = 24
#: Beyond any card, and small enough that sums fit 64 bits.
_MOST_BYTES = 1 << 44
_MOST_ADDRESS, _MOST_DIMENSIONS = 1 << 64, 64
#: The launcher's name for the snapshot that it saves as a job fails.
_SAVED_ON_FAILURE = re.compile(r"(?:^|/)oom[-_.][^/]*$", re.IGNORECASE)
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class _Block(Struct, gc=False):
    size_bytes: int
    site: Site
    #: Positions in the history: -1 for a block from before it, and None for one that outlives it.
    born: int = -1
    freed: int | None = None


class _Device(Struct):
    reserved_bytes: int = 0
    #: By address, the blocks that are allocated as the snapshot is taken.
    blocks: dict[int, _Block] = {}


class _MalformedError(Exception):
    pass


def read_snapshot(data: bytes, file: str, rank: int | None, limits: Limits) -> Snapshot | None:
    """Return None for plain data of another kind. Raises InputError or OverLimitError."""
    if data[:1] != b"\x80":
        state = "is no pickle of protocol 2 or later" if data else "is empty"
        raise InputError(f"{file} is named like an allocator snapshot, but {state}. Copy it again.")
    try:
        loaded = load_plain(data, limits.nesting)
        # Up to torch 1.12 a snapshot is the list of segments alone.
        is_bare = isinstance(loaded, list) and loaded and isinstance(loaded[0], dict) and "total_size" in loaded[0]
        loaded = {"segments": loaded} if is_bare else loaded
        if not isinstance(loaded, dict) or "segments" not in loaded or _has_other_segments(loaded):
            return None
        return _Reader(file, rank, len(data)).read(loaded)
    except NotPlainError as error:
        raise InputError(f"{file} was refused: the pickle {error}.") from None
    except _MalformedError as error:
        raise InputError(f"{file} is not a usable allocator snapshot: {error}.") from None


def _has_other_segments(loaded: dict[str, Any]) -> bool:
    """Speech recognition, for one, also saves a list of segments."""
    first = loaded["segments"][0] if isinstance(loaded["segments"], list) and loaded["segments"] else None
    return (
        isinstance(first, dict) and "device_traces" not in loaded and first.keys().isdisjoint(("total_size", "blocks"))
    )


class _Reader:
    def __init__(self, file: str, rank: int | None, most_records: int) -> None:
        self._file, self._rank, self._stacks = file, rank, Stacks()
        #: A pickle can refer to one long list many times, and so hold far more records than bytes.
        self._records_left = most_records

    def _records(self, values: object, what: str) -> Iterator[dict[str, Any]]:
        if not isinstance(values, list | tuple) or not all(isinstance(value, dict) for value in values):
            raise _MalformedError(f"its {what} are not a list of dictionaries")
        self._records_left -= len(values)
        if self._records_left < 0:
            raise _MalformedError(f"its {what} repeat more often than an allocator's can")
        return iter(values)

    def read(self, loaded: dict[str, Any]) -> Snapshot:
        devices, histories = self._devices(loaded["segments"]), loaded.get("device_traces")
        by_device = dict(enumerate(histories)) if isinstance(histories, list | tuple) else {}
        used = {*devices, *(number for number, history in by_device.items() if history)}
        if not used and FAILURE_KEY not in loaded:
            raise _MalformedError("it has no segment and no history, so it was taken before any use of a GPU")
        failing = _failing(loaded.get(FAILURE_KEY))
        ordinal = failing.ordinal if failing else max(sorted(used), key=lambda number: devices[number].reserved_bytes)
        device, history = devices[ordinal], list(self._records(by_device.get(ordinal, ()), "history's entries"))
        allocated_bytes = sum(block.size_bytes for block in device.blocks.values())
        blocks = self._replay(history, device)
        levels, reserved = _levels(blocks, len(history)), _reserved_levels(history, device.reserved_bytes)
        peak = levels.index(max(levels)) - 1
        failure = self._failure(history, ordinal, levels, reserved)
        if failing:
            failure = _with_figures(OomMessage(file=self._file, speaker=Speaker(rank=self._rank)), failing, device)
        failed = next((entry for entry in reversed(history) if entry.get("action") == "oom"), None) if failure else None
        site = self._site_of(failed, history) if failed else NO_SITE
        forward = [block for block in blocks if block.site.activity in ("forward", "input")]
        return Snapshot(
            file=self._file,
            rank=self._rank,
            ordinal=ordinal,
            allocated_bytes=allocated_bytes,
            reserved_bytes=device.reserved_bytes,
            peak_allocated_bytes=max(levels),
            peak_reserved_bytes=max(reserved),
            has_history=bool(history),
            peak_activity=next((block.site.activity for block in blocks if block.born == peak >= 0), "unknown"),
            at_peak=_by_line(blocks, peak),
            other_gpus={
                n: other.reserved_bytes for n, other in devices.items() if n != ordinal and other.reserved_bytes
            },
            out_of_memory=failure,
            forward_bytes=max(_levels(forward, len(history))),
            failed_in=site.activity if failed else None,
            failed_at=site.line,
            job=failing.job if failing else None,
        )

    def _devices(self, segments: object) -> defaultdict[int, _Device]:
        devices: defaultdict[int, _Device] = defaultdict(_Device)
        for segment in self._records(segments, "segments"):
            device = devices[_number(segment, "device", 0)]
            device.reserved_bytes += _number(segment, "total_size")
            address = _number(segment, "address", 0, _MOST_ADDRESS)
            for block in self._records(segment.get("blocks"), "blocks"):
                size_bytes = _number(block, "size")
                if block.get("state") == "active_allocated":
                    # Up to torch 2.0 a block's request and stack are in a history of its own.
                    own = next(self._records(block.get("history", ()), "blocks' histories"), block)
                    requested_bytes = _number(own, "real_size", _number(block, "requested_size", size_bytes))
                    device.blocks[address] = _Block(requested_bytes, self._stacks.site(own.get("frames")))
                address += size_bytes
        return devices

    def _replay(self, history: list[dict[str, Any]], device: _Device) -> list[_Block]:
        """As in torch's viewer, a block lasts until its free has completed, since only then can it be used again."""
        actions = [entry.get("action") for entry in history]
        freeing = next((name for name in ("free_completed", "free_requested") if name in actions), "free")
        stackless = _stackless(history)
        alive: dict[int, _Block] = {}
        blocks = []
        for at, (action, entry) in enumerate(zip(actions, history, strict=True)):
            if action not in ("alloc", freeing):
                continue
            address, size_bytes = _number(entry, "addr", None, _MOST_ADDRESS), _number(entry, "size")
            ended = alive.pop(address, None)
            if action == "alloc":
                site = self._stacks.site(entry.get("frames"))
                alive[address] = _Block(size_bytes, stackless if site == NO_SITE else site, at)
                blocks.append(alive[address])
            elif ended is None:
                blocks.append(ended := _Block(size_bytes, NO_SITE))
            if ended:
                ended.freed = at
        return blocks + [block for address, block in device.blocks.items() if address not in alive]

    def _site_of(self, entry: dict[str, Any], history: list[dict[str, Any]]) -> Site:
        site = self._stacks.site(entry.get("frames"))
        return _stackless(history) if site == NO_SITE else site

    def _failure(
        self, history: list[dict[str, Any]], gpu: int, levels: list[int], reserved: list[int]
    ) -> OomMessage | None:
        at = next((at for at in reversed(range(len(history))) if history[at].get("action") == "oom"), None)
        # cuDNN tries workspaces that do not fit and goes on, which leaves such an entry in a healthy job's history.
        went_on = at is not None and any(entry.get("action") == "alloc" for entry in history[at:])
        if (at is None or went_on) and not _SAVED_ON_FAILURE.search(self._file):
            return None
        entry, level = ({}, -1) if at is None else (history[at], at)
        return OomMessage(
            file=self._file,
            speaker=Speaker(rank=self._rank),
            gpu=gpu,
            requested_bytes=_number(entry, "size", None, 1 << 62) if "size" in entry else None,
            free_bytes=_number(entry, "device_free") if "device_free" in entry else None,
            allocated_bytes=levels[level],
            reserved_bytes=max(reserved[level], levels[level]),
        )


def _stackless(history: list[dict[str, Any]]) -> Site:
    """Autograd's threads run no Python, so among Python stacks a request without one is theirs."""
    return Site(None, None, "backward") if any(entry.get("frames") for entry in history) else NO_SITE


def _failing(added: object) -> Failing | None:
    try:
        failing = None if added is None else msgspec.convert(added, Failing)
    except msgspec.ValidationError as error:
        raise _MalformedError(f"the launcher's figures in it are damaged: {error}") from None
    tensors = (one.tensor for one in failing.job.parameters) if failing and failing.job else ()
    if any(
        len(one.shape) > _MOST_DIMENSIONS or min(one.shape, default=0) < 0 or one.elements > _MOST_BYTES
        for one in tensors
    ):
        raise _MalformedError("the launcher's figures in it name a parameter of an impossible shape")
    return failing


def _with_figures(message: OomMessage, failing: Failing, device: _Device) -> OomMessage:
    return replace(
        message,
        gpu=failing.ordinal,
        requested_bytes=failing.requested_bytes,
        total_bytes=failing.total_bytes,
        free_bytes=failing.free_bytes,
        allocated_bytes=sum(block.size_bytes for block in device.blocks.values()),
        reserved_bytes=device.reserved_bytes,
        allowed_bytes=failing.limit_bytes if failing.limit_bytes < failing.total_bytes else None,
        processes=failing.job.processes if failing.job else (),
    )


def _number(record: dict[str, Any], key: str, default: int | None = None, most: int = _MOST_BYTES) -> int:
    value = record.get(key, default)
    if type(value) is not int or not 0 <= value <= most:
        raise _MalformedError(f"a record's `{key}` is missing, or is no number that an allocator gives")
    return value


def _levels(blocks: list[_Block], count: int) -> list[int]:
    """Return the bytes in use before each entry of the history, and after the last."""
    changes = [0] * (count + 1)
    for block in blocks:
        changes[block.born + 1] += block.size_bytes
        if block.freed is not None:
            changes[block.freed + 1] -= block.size_bytes
    return list(accumulate(changes))


def _reserved_levels(history: list[dict[str, Any]], final_bytes: int) -> list[int]:
    signs = (_RESERVING.get(action, 0) if isinstance(action := entry.get("action"), str) else 0 for entry in history)
    changes = [sign and sign * _number(entry, "size") for sign, entry in zip(signs, history, strict=True)]
    return list(accumulate(changes, initial=final_bytes - sum(changes)))


def _by_line(blocks: list[_Block], peak: int) -> tuple[HeldByLine, ...]:
    # A block is lasting if it outlives the part of training that made it, which ends when another part allocates.
    # Communication does not end a part, since DDP's hooks run in the middle of the backward pass.
    turns: dict[Activity, int] = {}
    lasting = set()
    for block in sorted((block for block in blocks if block.born >= 0), key=lambda block: -block.born):
        later = (at for activity, at in turns.items() if activity not in (block.site.activity, "communication"))
        if block.freed is None or min(later, default=block.freed) < block.freed:
            lasting.add(id(block))
        turns[block.site.activity] = block.born
    sizes: Counter[tuple[Site, bool]] = Counter()
    counts: Counter[tuple[Site, bool]] = Counter()
    for block in blocks:
        if block.born <= peak and (block.freed is None or peak < block.freed):
            key = block.site, block.born < 0 or id(block) in lasting
            sizes[key] += block.size_bytes
            counts[key] += 1
    for site, lasts in [key for key, _ in sizes.most_common()[_MOST_LINES:] if key[0].line]:
        rest = Site(None, None, site.activity), lasts
        sizes[rest] += sizes.pop((site, lasts))
        counts[rest] += counts[site, lasts]
    return tuple(
        HeldByLine(**site._asdict(), lasting=lasts, size_bytes=size_bytes, count=counts[site, lasts])
        for (site, lasts), size_bytes in sizes.most_common()
    )
