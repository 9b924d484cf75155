"""Find each rank's GPU and process among those that were seen on its host."""

import re
from collections import Counter

from msgspec import Struct

from ddp_buckets_plugin.analysis.memory.cards import Cards, Holdings, largest, merge_cards, same_uuid
from ddp_buckets_plugin.analysis.memory.hosts import Host
from ddp_buckets_plugin.analysis.memory.usage import Usage, recorded_gpu
from ddp_buckets_plugin.model.units import MIB

#: ``nvidia-smi`` rounds every size to whole MiB.
ROUNDING_BYTES = MIB


class Seat(Struct, frozen=True):
    #: The host's number for the rank's GPU, if that is known.
    gpu: int | None
    #: Its id in the list of processes, which in a container is not its own.
    pid: int | None = None


class JoinedHost(Struct, frozen=True, kw_only=True):
    name: str | None
    ranks: tuple[Usage, ...]
    cards: Cards
    #: By rank.
    seats: dict[int, Seat]
    #: The host's number for each ordinal, where all ranks count alike.
    numbering: dict[int, int]
    #: Whether the capture cannot be of this job as it trained.
    foreign: bool

    def gpu_of(self, usage: Usage, ordinal: int) -> int | None:
        recorded = _recorded_number(usage, ordinal, self.cards)
        return self.numbering.get(ordinal) if recorded is None else recorded

    def holdings_of(self, rank: int) -> Holdings:
        pid = self.seats[rank].pid
        return {} if pid is None else self.cards.holdings[pid]


def join_host(host: Host) -> JoinedHost:
    cards = merge_cards(host)
    pid_counts = Counter(usage.pid for usage in host.ranks)
    listed = {
        usage.rank: cards.holdings[usage.pid]
        for usage in host.ranks
        if usage.pid is not None and usage.pid in cards.holdings and pid_counts[usage.pid] == 1
    }
    numbering = _numbering(host.ranks, cards, listed)
    gpus = {usage.rank: _own_gpu(usage, cards, numbering, listed.get(usage.rank)) for usage in host.ranks}
    foreign = not listed and _is_foreign(host.ranks, cards, gpus)
    # One rank found by its id shows that the ids are the host's, so then a rank that is not listed is not there.
    by_size = {} if listed or foreign else _pids_by_size(host.ranks, cards, gpus)
    seats = {
        usage.rank: Seat(gpus[usage.rank], usage.pid if usage.rank in listed else by_size.get(usage.rank))
        for usage in host.ranks
    }
    return JoinedHost(
        name=host.name, ranks=tuple(host.ranks), cards=cards, seats=seats, numbering=numbering, foreign=foreign
    )


def _recorded_number(usage: Usage, ordinal: int | None, cards: Cards) -> int | None:
    recorded = recorded_gpu(usage.record, ordinal)
    if recorded is None:
        return None
    return next((index for index, gpu in cards.gpus.items() if same_uuid(gpu.uuid, recorded.uuid)), recorded.index)


def _own_gpu(usage: Usage, cards: Cards, numbering: dict[int, int], holdings: Holdings | None) -> int | None:
    if (recorded := _recorded_number(usage, usage.ordinal, cards)) is not None:
        return recorded
    if usage.ordinal is not None and usage.ordinal in numbering:
        return numbering[usage.ordinal]
    return largest(holdings) if holdings else None


def _numbering(ranks: list[Usage], cards: Cards, listed: dict[int, Holdings]) -> dict[int, int]:
    """``CUDA_VISIBLE_DEVICES`` and mixed cards make ordinals differ from the host's numbers, so check them first."""
    visible = max((usage.visible_gpus for usage in ranks), default=0)
    ordinals = {ordinal for usage in ranks for ordinal in (usage.ordinal, *usage.visits) if ordinal is not None}
    unchanged = {ordinal: ordinal for ordinal in ordinals}
    if not cards.gpus:
        return {} if visible == 1 and len(ranks) > 1 else unchanged
    seen = [
        (usage.ordinal, listed[usage.rank]) for usage in ranks if usage.ordinal is not None and usage.rank in listed
    ]
    if not seen:
        alike = len({gpu.name for gpu in cards.gpus.values()}) == 1
        return unchanged if alike and visible == len(cards.gpus) else {}
    # A capture made with -i leaves GPUs out; a rank on one of those neither confirms nor refutes anything.
    checks = [_may_be_main(holdings, ordinal) for ordinal, holdings in seen if ordinal in cards.gpus]
    if checks and all(checks) and (len(checks) == len(seen) or len(cards.gpus) < visible):
        return unchanged
    learned = {(ordinal, largest(holdings)) for ordinal, holdings in seen}
    return dict(learned) if len(dict(learned)) == len(learned) else {}


def _may_be_main(holdings: Holdings, gpu: int) -> bool:
    return gpu in holdings and 2 * (holdings[gpu] or 0) >= (holdings[largest(holdings)] or 0)


def _is_foreign(ranks: list[Usage], cards: Cards, gpus: dict[int, int | None]) -> bool:
    if cards.sighting is None or cards.sighting.file is None:
        return False
    traced = {_model(usage.device.name) for usage in ranks if usage.device and usage.device.name}
    captured = {_model(gpu.name) for gpu in cards.gpus.values() if gpu.name}
    if traced and captured and not any(one in other or other in one for one in traced for other in captured):
        return True
    for usage in ranks:
        index = gpus[usage.rank]
        card = None if index is None else cards.gpus.get(index)
        if card and card.used_bytes is not None and card.used_bytes + ROUNDING_BYTES < usage.least_bytes:
            return True
    return False


def _model(name: str) -> str:
    """The table cuts long names, and drivers differ in whether they start with the maker's."""
    return re.sub(r"nvidia|[^a-z0-9]", "", name.lower())


def _pids_by_size(ranks: list[Usage], cards: Cards, gpus: dict[int, int | None]) -> dict[int, int]:
    """A rank is the only process on its GPU that is large enough to hold what the rank's allocator reserved."""
    sharers = Counter(gpus.values())
    found = {}
    for usage in ranks:
        gpu, reserved_bytes = gpus[usage.rank], usage.allocator and usage.allocator.least_reserved_bytes
        if gpu is None or sharers[gpu] > 1 or not reserved_bytes:
            continue
        large = [pid for pid, held in cards.holdings.items() if (held.get(gpu) or 0) + ROUNDING_BYTES > reserved_bytes]
        candidates = [pid for pid in large if largest(cards.holdings[pid]) == gpu]
        if len(candidates) == 1:
            found[usage.rank] = candidates[0]
    return found
