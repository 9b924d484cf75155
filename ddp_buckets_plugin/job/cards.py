"""Merge a host's listings into one numbered set of cards, with the processes of the moment that tells the most."""

from collections.abc import Sequence
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.side_files import CapturedGpu, Sample
from ddp_buckets_plugin.rank.memory.usage import Usage

#: The bytes of one process on each GPU that lists it; None where the driver gave no size.
Holdings = dict[int, int | None]


class GpuListing(Struct, frozen=True):
    """A host's GPUs at one moment."""

    gpus: Sample
    #: The capture's; None for a record.
    file: str | None
    #: By how many days the capture follows the traces; below 0 if it is older, and 0 if no difference is certain.
    days_later: int = 0
    #: Whether the capture is dated at the moment of the traces, when their GPUs can have run no other job instead.
    simultaneous: bool = False

    @property
    def age(self) -> str | None:
        days = "a day" if abs(self.days_later) == 1 else f"{abs(self.days_later):,} days"
        return (
            f"about {days} {'newer' if self.days_later > 0 else 'older'} than the traces" if self.days_later else None
        )

    @property
    def origin(self) -> str:
        return self.file or "the record's NVML list"

    @property
    def order_assumed(self) -> bool:
        return any(process.order_assumed for gpu in self.gpus for process in gpu.processes or ())

    @property
    def pids(self) -> set[int]:
        return {process.pid for gpu in self.gpus for process in gpu.processes or () if not process.graphics_only}

    def main_sizes(self, card: CapturedGpu) -> list[int]:
        """Return the sizes of the processes that have their main GPU there, or else all that is in use on it."""
        rows = [row for row in card.processes or () if row.size_bytes]
        if all(row.graphics_only for row in rows):
            return [(card.used_bytes or 0) - sum(row.size_bytes or 0 for row in rows)]
        most: dict[int, int] = {}
        for row in (row for gpu in self.gpus for row in gpu.processes or ()):
            most[row.pid] = max(most.get(row.pid, 0), row.size_bytes or 0)
        return [most[row.pid] for row in rows if not row.graphics_only and row.size_bytes == most[row.pid]]


class Cards(Struct, frozen=True, kw_only=True):
    #: By the number that ``nvidia-smi`` prints.
    gpus: dict[int, CapturedGpu] = {}
    #: The one moment from which the processes are taken.
    listing: GpuListing | None = None
    #: By pid, for compute processes.
    holdings: dict[int, Holdings] = {}
    notes: tuple[str, ...] = ()


def merge_cards(listings: Sequence[GpuListing], ranks: Sequence[Usage]) -> Cards:
    if not listings:
        return Cards()
    rank_pids = {usage.pid for usage in ranks}
    ranked = sorted(listings, key=lambda listing: _worth(listing, ranks), reverse=True)
    best = ranked[0]
    gpus = list(best.gpus)
    for other in {listing.file: listing for listing in reversed(ranked[1:])}.values():
        _add_details(gpus, other, best)
    numbered, sure = _number(gpus, ranks)
    notes = []
    if (samples := sum(listing.file == best.file for listing in ranked)) > 1 and best.file:
        notes.append(f"{best.file} has {samples:,} samples; the one in which the ranks hold the most is shown.")
    if best.order_assumed and not best.pids & rank_pids:
        notes.append(f"{best.file} has no header or units; of each row's two numbers, the first was taken as the pid.")
    if not sure:
        notes.append(f"{best.origin} does not number its GPUs, so their numbers may differ from `nvidia-smi`'s table.")
    # In a container the record, or a capture of the same moment, gives the job's pids as the host has them.
    known_pids = best.pids if best.file is None or best.simultaneous else set()
    own_pids = rank_pids if best.pids & rank_pids or not known_pids else rank_pids | known_pids
    # Without such pids to go by, only its date tells against a file.
    listed = (each for each in ranked if any(gpu.processes is not None for gpu in each.gpus))
    suspects = {each.file for each in listed if each.file and (each.days_later or best.pids & own_pids)}
    unused = suspects - {each.file for each in ranked if each is best or each.pids & own_pids}
    notes += [f"{file} lists no process of this run, so it is not used." for file in sorted(unused)]
    return Cards(gpus=numbered, listing=best, holdings=_holdings(numbered), notes=tuple(notes))


def largest(holdings: Holdings) -> int:
    """Return the GPU on which a process holds the most."""
    return max(holdings, key=lambda index: holdings[index] or 0)


def same_uuid(one: str | None, other: str | None) -> bool:
    """CUDA leaves out the prefix that NVML writes."""
    return bool(one and other and one.lower().removeprefix("gpu-") == other.lower().removeprefix("gpu-"))


def _worth(listing: GpuListing, ranks: Sequence[Usage]) -> tuple[int, ...]:
    """Prefer the moment at which the job was fully under way, which also finds a context that came late."""
    rank_pids = {usage.pid for usage in ranks}
    rows = [process for gpu in listing.gpus for process in gpu.processes or ()]
    own_sizes = [row.size_bytes for row in rows if row.pid in rank_pids and row.size_bytes]
    return (
        len(listing.pids & rank_pids),
        not listing.days_later,
        len(own_sizes),
        any(row.size_bytes for row in rows),
        listing.file is None and not own_sizes,
        sum(own_sizes),
        listing.simultaneous,
        any(usage.explains(size) for usage in ranks[:1] for gpu in listing.gpus for size in listing.main_sizes(gpu)),
        any(gpu.used_bytes is not None for gpu in listing.gpus),
        sum(row.size_bytes or 0 for row in rows),
        sum(gpu.used_bytes or 0 for gpu in listing.gpus),
    )


def _is_same(one: CapturedGpu, other: CapturedGpu) -> bool:
    if one.bus_id and other.bus_id:
        return one.bus_id == other.bus_id
    if one.uuid and other.uuid:
        return same_uuid(one.uuid, other.uuid)
    return one.index is not None and one.index == other.index


def _add_details(gpus: list[CapturedGpu], other: GpuListing, best: GpuListing) -> None:
    """Take names, numbers and capacities from another listing, which a CSV of processes lacks."""
    comparable = all(gpu.index is not None for gpu in gpus) or any(_is_same(a, b) for a in gpus for b in other.gpus)
    omits_idle_gpus = all(gpu.index is None and gpu.used_bytes is None for gpu in best.gpus)
    for extra in other.gpus if comparable else ():
        at = next((at for at, gpu in enumerate(gpus) if _is_same(gpu, extra)), None)
        taken = {gpu.index for gpu in gpus}
        if at is not None:
            gpus[at] = _completed(gpus[at], replace(extra, index=None) if extra.index in taken else extra)
        elif extra.index not in taken | {None}:
            gpus.append(replace(extra, used_bytes=None, processes=() if omits_idle_gpus else None))


def _completed(gpu: CapturedGpu, extra: CapturedGpu) -> CapturedGpu:
    sizes = {(process.pid, process.size_bytes) for process in gpu.processes or ()}
    same_moment = extra.processes is None or sizes <= {(process.pid, process.size_bytes) for process in extra.processes}
    names = {process.pid: process.name for process in extra.processes or ()}
    processes = tuple(replace(row, name=row.name or names.get(row.pid)) for row in gpu.processes or ())
    return CapturedGpu(
        index=extra.index if gpu.index is None else gpu.index,
        uuid=gpu.uuid or extra.uuid,
        bus_id=gpu.bus_id or extra.bus_id,
        name=gpu.name if gpu.name and not gpu.name.endswith("...") else extra.name or gpu.name,
        total_bytes=gpu.total_bytes or extra.total_bytes,
        used_bytes=extra.used_bytes if gpu.used_bytes is None and same_moment else gpu.used_bytes,
        processes=None if gpu.processes is None else processes,
    )


def _number(gpus: list[CapturedGpu], ranks: Sequence[Usage]) -> tuple[dict[int, CapturedGpu], bool]:
    """Give every GPU a number, and tell whether those are sure to be the tool's own. It counts in bus order."""
    in_bus_order = all(gpu.bus_id for gpu in gpus)
    if in_bus_order:
        gpus = sorted(gpus, key=lambda gpu: gpu.bus_id or "")
    numbers = {at: gpu.index for at, gpu in enumerate(gpus) if gpu.index is not None}
    none_left_out = in_bus_order and any(usage.visible_gpus == len(gpus) for usage in ranks)
    sure = len(numbers) == len(gpus) or none_left_out
    if not numbers and not sure:
        numbers = _ordinals_of_owners(gpus, ranks)
    unused = (number for number in count() if number not in numbers.values())
    numbered = {numbers[at] if at in numbers else next(unused): gpu for at, gpu in enumerate(gpus)}
    return {index: replace(numbered[index], index=index) for index in sorted(numbered)}, sure


def _ordinals_of_owners(gpus: list[CapturedGpu], ranks: Sequence[Usage]) -> dict[int, int]:
    holdings = _holdings(dict(enumerate(gpus)))
    ordinals = {
        largest(holdings[usage.pid]): usage.ordinal
        for usage in ranks
        if usage.pid is not None and usage.pid in holdings and usage.ordinal is not None
    }
    return ordinals if len(set(ordinals.values())) == len(ordinals) else {}


def _holdings(gpus: dict[int, CapturedGpu]) -> dict[int, Holdings]:
    by_pid: dict[int, Holdings] = {}
    for index, gpu in gpus.items():
        for process in gpu.processes or ():
            if not process.graphics_only:
                held = by_pid.setdefault(process.pid, {})
                held[index] = None if process.size_bytes is None else process.size_bytes + (held.get(index) or 0)
    return by_pid
