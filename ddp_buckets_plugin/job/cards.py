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

    @property
    def order_assumed(self) -> bool:
        return any(process.order_assumed for gpu in self.gpus for process in gpu.processes or ())

    @property
    def pids(self) -> set[int]:
        return {process.pid for gpu in self.gpus for process in gpu.processes or () if not process.graphics_only}


class Cards(Struct, frozen=True, kw_only=True):
    #: By the number that ``nvidia-smi`` prints, unless ``numbers_assumed``.
    gpus: dict[int, CapturedGpu] = {}
    numbers_assumed: bool = False
    #: The one moment from which the processes are taken, and how many its file has.
    listing: GpuListing | None = None
    moments: int = 0
    #: By pid, for compute processes.
    holdings: dict[int, Holdings] = {}
    #: Whether ``listing`` is from a rank's own record, or lists a process of the run.
    is_of_this_run: bool = False
    #: The captures that list only other processes, where ``listing`` has those of the run.
    unused_files: tuple[str, ...] = ()


def merge_cards(listings: Sequence[GpuListing], ranks: Sequence[Usage], pids: set[int]) -> Cards:
    """``pids`` are those of the run's processes on this host."""
    if not listings:
        return Cards()
    # In a container the job has other pids than the host lists, but a record is of the job whatever it lists.
    recorded = {pid for listing in listings if listing.file is None for pid in listing.pids}
    ranked = sorted(listings, key=lambda listing: _worth(listing, pids), reverse=True)
    best, gpus = ranked[0], list(ranked[0].gpus)
    for other in {listing.file: listing for listing in reversed(ranked[1:])}.values():
        _add_details(gpus, other, best)
    numbered, is_sure = _number(gpus, ranks)
    is_of_this_run = best.file is None or bool(best.pids & pids)
    with_processes = {each.file for each in ranked if each.file and each.pids and is_of_this_run}
    own_pids = pids if best.pids & pids else recorded
    return Cards(
        gpus=numbered,
        numbers_assumed=not is_sure,
        listing=best,
        moments=sum(listing.file == best.file for listing in ranked),
        holdings=_holdings(numbered),
        is_of_this_run=is_of_this_run,
        unused_files=tuple(sorted(with_processes - {each.file for each in ranked if each.pids & own_pids})),
    )


def largest(holdings: Holdings) -> int:
    """Return the GPU on which a process holds the most."""
    return max(holdings, key=lambda index: holdings[index] or 0)


def same_uuid(one: str | None, other: str | None) -> bool:
    """CUDA leaves out the prefix that NVML writes."""
    return bool(one and other and one.lower().removeprefix("gpu-") == other.lower().removeprefix("gpu-"))


def _worth(listing: GpuListing, pids: set[int]) -> tuple[int, ...]:
    """Prefer the moment at which the job was fully under way, which also finds a context that came late."""
    rows = [process for gpu in listing.gpus for process in gpu.processes or ()]
    own_sizes = [row.size_bytes for row in rows if row.pid in pids and row.size_bytes]
    return (
        len(listing.pids & pids),
        len(own_sizes),
        any(row.size_bytes for row in rows),
        listing.file is None and not own_sizes,
        sum(own_sizes),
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
    if not comparable:
        return
    for extra in other.gpus:
        at = next((at for at, gpu in enumerate(gpus) if _is_same(gpu, extra)), None)
        taken = {gpu.index for gpu in gpus}
        if at is not None:
            gpus[at] = _completed(gpus[at], replace(extra, index=None) if extra.index in taken else extra)
        elif extra.index not in taken | {None}:
            gpus.append(replace(extra, used_bytes=None, processes=() if omits_idle_gpus else None))


def _completed(gpu: CapturedGpu, extra: CapturedGpu) -> CapturedGpu:
    """Fill in what a GPU's entry lacks from another listing's entry for the same GPU."""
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
