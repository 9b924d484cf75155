"""Split what is on a rank's GPU into parts that add up.

Tensors lie within the allocator's peak, that within what it reserved, that within the process, and that within the
card. Each part is the step from one such level to the next. A level that does not fit is left out, and the room
that it would have explained is shown as unexplained.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.job.hosts import ROUNDING_BYTES, JoinedHost
from ddp_buckets_plugin.model.units import counted, format_bytes
from ddp_buckets_plugin.rank.memory.usage import Usage
from ddp_buckets_plugin.schema.memory import Gpu, GpuProcess, MemoryCategory, MemoryPart
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.strategies.strategy import Figure

_NAMED_PROCESSES = 3


class Stack(Struct, frozen=True):
    parts: tuple[MemoryPart, ...]
    scope: Literal["gpu", "allocator", "tensors"] | None
    notes: tuple[str, ...] = ()

    @property
    def total_bytes(self) -> int | None:
        return _total(self.parts) if self.scope else None


def stack_parts(usage: Usage, host: JoinedHost, gpu: Gpu | None) -> Stack:
    """``gpu`` is the rank's own, where a capture or NVML saw it."""
    own_bytes = None if gpu is None or gpu.index is None else host.holdings_of(usage.rank).get(gpu.index)
    if gpu and host.cards.listing and host.is_of_this_run and (own_bytes or (gpu.used_bytes and not usage.on_mig)):
        source: Source = "measured" if host.cards.listing.file else "recorded"
        return _card_stack(usage, gpu, own_bytes, source, host.cards.listing.origin)
    parts, notes = _allocator_parts(usage, limit_bytes=None)
    if usage.on_gpu and usage.allocator:
        return Stack(_with_unexplained_last(parts), "allocator", notes)
    return Stack(_filled(parts), "tensors" if _total(parts) else None, notes)


def _total(parts: Iterable[MemoryPart]) -> int:
    return sum(part.bytes for part in parts)


def _filled(parts: list[MemoryPart]) -> tuple[MemoryPart, ...]:
    return tuple(part for part in parts if part.bytes > 0)


def _part(category: MemoryCategory, size_bytes: int, note: str, source: Source = "derived") -> MemoryPart:
    return MemoryPart(category=category, bytes=size_bytes, source=source, note=note)


def _allocator_parts(usage: Usage, limit_bytes: int | None) -> tuple[list[MemoryPart], tuple[str, ...]]:
    """Return the parts within the allocator, as far as they fit into ``limit_bytes``."""
    tensors = usage.tensors
    figures: dict[MemoryCategory, Figure] = {
        "parameters": tensors.parameters,
        "gradients": tensors.gradients,
        "buckets": tensors.buckets,
        "optimizer": tensors.optimizer,
    }
    parts = [_part(name, figure.size_bytes or 0, figure.note, figure.source) for name, figure in figures.items()]
    notes: tuple[str, ...] = ()

    def fits(size_bytes: int) -> bool:
        return limit_bytes is None or size_bytes <= limit_bytes

    # Host memory totals leave out whatever was allocated before profiling, so they cannot be stacked.
    allocator = usage.allocator if usage.on_gpu else None
    if allocator is None or not fits(allocator.peak_allocated_bytes):
        return parts if fits(tensors.known_bytes) else [], notes
    peak_bytes = allocator.peak_allocated_bytes
    if tensors.known_bytes <= peak_bytes:
        unknown = "".join(f", {name}" for name, figure in figures.items() if figure.size_bytes is None)
        note = f"The allocator's peak less the tensors above: activations{unknown}, buffers and workspaces."
        parts.append(_part("activations", peak_bytes - tensors.known_bytes, note))
    else:
        notes = (
            f"The known tensors come to {format_bytes(tensors.known_bytes)}, more than the allocator's peak of "
            f"{format_bytes(peak_bytes)}: they were not all on this GPU at once, so the peak is not split.",
        )
        parts = [_part("unexplained", peak_bytes, notes[0], allocator.source)]
    # The recorded peak is from any time since the start; what is reserved now may be less.
    levels = (allocator.peak_reserved_bytes, allocator.least_reserved_bytes)
    reserved_bytes = next((level for level in levels if level and level >= peak_bytes and fits(level)), None)
    if reserved_bytes is not None:
        parts.append(_part("cache", reserved_bytes - peak_bytes, "Reserved by the allocator beyond its peak."))
    return parts, notes


def _card_stack(usage: Usage, gpu: Gpu, own_bytes: int | None, source: Source, origin: str) -> Stack:
    others = [] if usage.on_mig else _other_parts(usage.rank, gpu, joined=bool(own_bytes), source=source)
    listed_bytes = sum(process.bytes or 0 for process in gpu.processes or ())
    card_bytes = (own_bytes or 0) if usage.on_mig else max(gpu.used_bytes or 0, listed_bytes)
    parts, notes = _allocator_parts(usage, limit_bytes=own_bytes or card_bytes - _total(others))
    if own_bytes:
        parts.append(_rest_of_process(parts, own_bytes))
        rest = "In use on the card beyond its listed processes: the driver's own memory, or hidden processes."
    else:
        rest = "The rank's process was not identified, so the rest of the card's memory cannot be split."
    if own_bytes and own_bytes + ROUNDING_BYTES < usage.least_bytes:
        notes += (
            f"{origin} shows {format_bytes(own_bytes)} for this rank, which held at least "
            f"{format_bytes(usage.least_bytes)} in the trace: it was taken at another time.",
        )
    parts += others
    parts.append(_part("unexplained", card_bytes - _total(parts), rest))
    return Stack(_with_unexplained_last(parts), "gpu", notes)


def _rest_of_process(parts: list[MemoryPart], own_bytes: int) -> MemoryPart:
    rest_bytes = own_bytes - _total(parts)
    if any(part.category == "cache" for part in parts):
        return _part(
            "outside_allocator", rest_bytes, "The rank's own CUDA context, NCCL's buffers and library handles."
        )
    note = "The rest of the rank's process. To split it, profile with `profile_memory=True` while it is captured."
    return _part("unexplained", rest_bytes, note)


def _other_parts(rank: int, gpu: Gpu, joined: bool, source: Source) -> list[MemoryPart]:
    processes = [process for process in gpu.processes or () if process.bytes and process.rank != rank]
    parts = [
        MemoryPart(
            category="extra_context",
            bytes=process.bytes or 0,
            source=source,
            note=f"Held by {_owner(process)}, whose own GPU is another.",
            rank=process.rank,
        )
        for process in processes
        if process.extra
    ]
    rest = other_processes(rank, gpu, joined)
    rest_bytes = sum(process.bytes or 0 for process in rest)
    return [*parts, _part("other_processes", rest_bytes, f"Held by {name_processes(rest)}.", source)]


def other_processes(rank: int, gpu: Gpu, joined: bool) -> list[GpuProcess]:
    """While the rank's process is not identified, any compute process without a rank may be it."""
    others = (p for p in gpu.processes or () if p.bytes and p.rank != rank and not p.extra)
    return sorted((p for p in others if joined or p.graphics_only or p.rank is not None), key=lambda p: -(p.bytes or 0))


def name_processes(processes: Sequence[GpuProcess]) -> str:
    names = [_owner(process) for process in processes[:_NAMED_PROCESSES]]
    if len(processes) > _NAMED_PROCESSES:
        names.append(counted(len(processes) - _NAMED_PROCESSES, "other"))
    return ", ".join(names)


def _owner(process: GpuProcess) -> str:
    if process.rank is not None:
        return f"rank {process.rank}"
    return f"process {process.pid}" + (f" ({process.name})" if process.name else "")


def _with_unexplained_last(parts: list[MemoryPart]) -> tuple[MemoryPart, ...]:
    unexplained = [part for part in _filled(parts) if part.category == "unexplained"]
    merged = _part("unexplained", _total(unexplained), " ".join(part.note for part in unexplained))
    return _filled([*(part for part in parts if part.category != "unexplained"), merged])
