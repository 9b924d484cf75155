"""Split what is on a rank's GPU into parts that add up.

Tensors lie within the allocator's peak, that within what it reserved, that within the process, and that within the
card. Each part is the step from one such level to the next. A level that does not fit is left out, and the room
that it would have explained is shown as unexplained.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.job.hosts import Host
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.memory.usage import Usage
from ddp_buckets_plugin.schema.memory import Gpu, GpuProcess, MemoryCategory, MemoryPart
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.strategies.strategy import Figure

#: ``nvidia-smi`` rounds every size to whole MiB.
_ROUNDING_BYTES = MIB


class Stack(Struct, frozen=True):
    parts: tuple[MemoryPart, ...]
    scope: Literal["gpu", "allocator", "tensors"] | None
    notes: tuple[str, ...] = ()

    @property
    def total_bytes(self) -> int | None:
        return _total(self.parts) if self.scope else None


def stack_parts(usage: Usage, host: Host, gpu: Gpu | None) -> Stack:
    """``gpu`` is the rank's own, where a listing shows it."""
    own_bytes = None if gpu is None or gpu.index is None else host.holdings_of(usage).get(gpu.index)
    if gpu and host.cards.is_of_this_run and (own_bytes or (gpu.used_bytes and not usage.on_mig)):
        is_captured = host.cards.listing is not None and host.cards.listing.file is not None
        return _card_stack(usage, gpu, own_bytes, "measured" if is_captured else "recorded")
    parts = _filled(_allocator_parts(usage, math.inf))
    # The CPU's counter misses the model, so there the peak is whole only if the parameters' size is known.
    if usage.allocator and (usage.on_gpu or usage.tensors.parameters.size_bytes):
        return Stack(parts, "allocator")
    return Stack(parts, "tensors" if parts else None)


def _total(parts: Iterable[MemoryPart]) -> int:
    return sum(part.bytes for part in parts)


def _filled(parts: Iterable[MemoryPart]) -> tuple[MemoryPart, ...]:
    return tuple(part for part in parts if part.bytes > 0)


def _part(category: MemoryCategory, size_bytes: int, note: str | None, source: Source = "derived") -> MemoryPart:
    return MemoryPart(category=category, bytes=size_bytes, source=source, note=note)


def _allocator_parts(usage: Usage, limit_bytes: float) -> list[MemoryPart]:
    """Return the parts within the allocator, as far as they fit into ``limit_bytes``."""
    tensors, allocator = usage.tensors, usage.allocator
    figures: dict[MemoryCategory, Figure] = {
        "parameters": tensors.parameters,
        "buckets": tensors.buckets,
        "optimizer": tensors.optimizer,
        "gradients": tensors.gradients,
    }
    parts = [_part(name, figure.size_bytes or 0, figure.note, figure.source) for name, figure in figures.items()]
    if allocator is None or allocator.peak_allocated_bytes > limit_bytes:
        return parts if tensors.known_bytes <= limit_bytes else []
    peak_bytes = allocator.peak_allocated_bytes
    if usage.peak:
        whole = {(part.category, part.bytes): part for part in parts}
        parts = [
            whole.get((part.category, part.bytes)) or _part(part.category, part.bytes, None, "measured")
            for part in usage.peak.at_peak.parts
        ]
    elif tensors.known_bytes <= peak_bytes:
        parts.append(_part("tensors", peak_bytes - tensors.known_bytes, Reason.REST_OF_PEAK))
    else:
        parts = [_part("tensors", peak_bytes, Reason.TENSORS_EXCEED_PEAK, allocator.source)]
    # The recorded peak is from any time since the start; what is reserved now may be less.
    levels = (allocator.peak_reserved_bytes, allocator.least_reserved_bytes)
    if reserved_bytes := next((level for level in levels if level and peak_bytes <= level <= limit_bytes), None):
        parts.append(_part("cache", reserved_bytes - peak_bytes, Reason.CACHE_BEYOND_PEAK))
    return parts


def _card_stack(usage: Usage, gpu: Gpu, own_bytes: int | None, source: Source) -> Stack:
    # While the rank's process is not identified, any compute process without a rank may be it.
    others = [
        process
        for process in gpu.processes or ()
        if process.rank != usage.rank and not usage.on_mig
        if own_bytes or process.extra or process.graphics_only or process.rank is not None
    ]
    of_others = other_parts(others, source)
    listed_bytes = sum(process.bytes or 0 for process in gpu.processes or ())
    card_bytes = (own_bytes or 0) if usage.on_mig else max(gpu.used_bytes or 0, listed_bytes)
    parts = _allocator_parts(usage, own_bytes or card_bytes - _total(of_others))
    rest = Reason.PROCESS_NOT_IDENTIFIED
    if own_bytes and any(part.category == "cache" for part in parts):
        parts.append(_part("outside_allocator", own_bytes - _total(parts), Reason.OWN_CONTEXT))
        rest = Reason.BEYOND_PROCESSES
    elif own_bytes:
        rest = Reason.REST_OF_PROCESS
    parts += of_others
    parts.append(_part("unexplained", card_bytes - _total(parts), rest))
    notes = []
    if own_bytes and own_bytes + _ROUNDING_BYTES < usage.least_bytes:
        notes.append(Reason.LISTING_OF_ANOTHER_TIME)
    return Stack(_filled(parts), "gpu", tuple(notes))


def other_parts(processes: Sequence[GpuProcess], source: Source) -> list[MemoryPart]:
    """Return a part for each stray context, and one for all other processes."""
    ordered = sorted((process for process in processes if process.bytes), key=lambda process: -(process.bytes or 0))
    parts = [
        MemoryPart(category="extra_context", bytes=one.bytes or 0, source=source, rank=one.rank, holders=(one,))
        for one in processes
        if one.extra
    ]
    rest = tuple(process for process in ordered if not process.extra)
    size_bytes = sum(process.bytes or 0 for process in rest)
    return [*parts, MemoryPart(category="other_processes", bytes=size_bytes, source=source, holders=rest)]
