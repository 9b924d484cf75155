"""Sort ranks and listings of GPUs by host, and find each rank's GPU and process there."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.cards import Cards, GpuListing, Holdings, largest, merge_cards, same_uuid
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.record import RecordedGpu
from ddp_buckets_plugin.model.side_files import Capture, CapturedGpu, CapturedProcess
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.memory.usage import Usage, recorded_gpu

#: ``nvidia-smi`` rounds every size to whole MiB.
ROUNDING_BYTES = MIB
#: Less than any process takes that has a CUDA context.
_SMALLEST_PROCESS_BYTES = 100 * MIB
#: ``nvidia-smi`` prints local time without its zone, and no zone is this far from UTC.
_BEYOND_TIME_ZONES_S = 15 * 3600
_DAY_S = 24 * 3600
#: Too short for one job to end and another to fill the same GPUs.
_SAME_MOMENT_S = 60


class HostEvidence(Struct):
    name: str | None
    ranks: list[Usage] = []
    listings: list[GpuListing] = []


class _Directory:
    """Finds the host of each sample: by the file's name, else by the process ids in it, else because there is one.

    Samples are placed one by one, since ``srun nvidia-smi`` puts those of many hosts into one file.
    """

    def __init__(self, usages: Sequence[Usage], captures: Sequence[Capture], ranks_missing: bool) -> None:
        self.ambiguous_files: set[str] = set()
        self._ranks_missing = ranks_missing
        self._named: dict[str, HostEvidence] = {}
        self._unnamed: list[HostEvidence] = []
        #: Older traces do not name their host. Such ranks wait here until a sample lists them.
        self._hostless = {usage.rank: usage for usage in usages if usage.host is None}
        self._homes: dict[int, HostEvidence] = {}
        self._unplaced: list[tuple[GpuListing, str | None]] = []
        self._by_pid: dict[int | None, list[Usage]] = defaultdict(list)
        for usage in usages:
            self._by_pid[usage.pid].append(usage)
            if usage.host is not None:
                self._settle(usage, self._named.setdefault(short_name(usage.host), HostEvidence(usage.host)))
        self._have_own_file = {short_name(capture.host) for capture in captures if capture.host} & self._named.keys()

    def place(self, listing: GpuListing, label: str | None) -> None:
        host = self._named.get(short_name(label)) if label else None
        listed = [usage for pid in listing.pids for usage in self._by_pid.get(pid, ())]
        hostless = [usage for usage in listed if usage.host is None and len(self._by_pid[usage.pid]) == 1]
        host = host or self._named_by_pids(listing, label, listed) or self._home_of(hostless, label)
        if host is None:
            self._unplaced.append((listing, label))
            return
        host.listings.append(listing)
        for usage in hostless:
            if self._hostless.pop(usage.rank, None):
                self._settle(usage, host)

    def hosts(self) -> list[HostEvidence]:
        hosts = [*self._named.values(), *self._unnamed]
        if self._hostless:
            hosts.append(HostEvidence(None))
            for usage in self._hostless.values():
                self._settle(usage, hosts[-1])
        labels = {short_name(label) for _, label in self._unplaced if label}
        rankless: dict[str | None, HostEvidence] = {}
        for listing, label in self._unplaced:
            if len(hosts) == 1 and self._is_only_candidate(hosts[0], label, labels):
                hosts[0].name = hosts[0].name or label
                hosts[0].listings.append(listing)
            else:
                rankless.setdefault(label or listing.file, HostEvidence(label)).listings.append(listing)
        return [*hosts, *rankless.values()]

    def _settle(self, usage: Usage, host: HostEvidence) -> None:
        self._homes[usage.rank] = host
        host.ranks.append(usage)
        host.listings.extend(_record_listings(usage))

    def _may_be_of(self, host: HostEvidence, label: str | None) -> bool:
        """A label that no trace has as its host may be a mere label, such as a date, or another host's name."""
        if label is None or host.name is None:
            return True
        name, other = short_name(host.name), short_name(label)
        if re.match(rf"{re.escape(name)}(?:$|[-_])", other):
            return True
        return name not in self._have_own_file and not _are_named_alike(name, other)

    def _is_only_candidate(self, host: HostEvidence, label: str | None, labels: set[str]) -> bool:
        """With no process id to go by, a labelled file could also be that of a host whose traces are missing."""
        if label is None:
            return True
        return len(labels) == 1 and self._may_be_of(host, label) and (host.name is None or not self._ranks_missing)

    def _named_by_pids(self, listing: GpuListing, label: str | None, listed: list[Usage]) -> HostEvidence | None:
        votes = Counter(short_name(usage.host) for usage in listed if usage.host is not None)
        ranking = [(name, count) for name, count in votes.most_common() if self._may_be_of(self._named[name], label)]
        if len(ranking) > 1 and ranking[0][1] == ranking[1][1]:
            self.ambiguous_files.add(listing.origin)
            return None
        return self._named[ranking[0][0]] if ranking else None

    def _home_of(self, hostless: list[Usage], label: str | None) -> HostEvidence | None:
        if not hostless:
            return None
        for usage in hostless:
            if usage.rank in self._homes:
                return self._homes[usage.rank]
        self._unnamed.append(HostEvidence(label))
        return self._unnamed[-1]


class RankProcess(Struct, frozen=True):
    #: The host's number for the rank's GPU, if that is known.
    gpu: int | None
    #: Its id in the list of processes, which in a container is not its own.
    pid: int | None = None


class JoinedHost(Struct, frozen=True, kw_only=True):
    name: str | None
    ranks: tuple[Usage, ...]
    cards: Cards
    #: By rank.
    rank_processes: dict[int, RankProcess]
    #: The host's number for each ordinal, where all ranks count alike.
    numbering: dict[int, int]
    #: Why the capture is not of this job as it trained, if it is not.
    foreign: str | None
    #: Why it may be of another job, if nothing shows that it is of this one.
    doubt: str | None

    @property
    def is_of_this_run(self) -> bool:
        return not (self.foreign or self.doubt)

    def gpu_of(self, usage: Usage, ordinal: int) -> int | None:
        recorded = _recorded_number(usage, ordinal, self.cards)
        return self.numbering.get(ordinal) if recorded is None else recorded

    def holdings_of(self, rank: int) -> Holdings:
        pid = self.rank_processes[rank].pid
        return {} if pid is None else self.cards.holdings[pid]


def group_by_host(
    usages: Sequence[Usage], captures: Sequence[Capture], ranks_missing: bool, traced_s: float | None
) -> tuple[list[HostEvidence], list[Problem]]:
    """``traced_s`` is when the traces were made, in seconds since 1970."""
    directory = _Directory(usages, captures, ranks_missing)
    rank_pids = {usage.pid for usage in usages}
    for capture in captures:
        for sample in capture.samples:
            listing = GpuListing(
                sample, capture.file, _days_later(capture, traced_s), _is_simultaneous(capture, traced_s)
            )
            directory.place(_right_way_round(listing, rank_pids), capture.host)
    problems = [
        ProblemKind.AMBIGUOUS_CAPTURE.at(
            file,
            "Its process ids fit ranks on several hosts, so none is attributed. Name it `nvidia-smi.<host>.txt`.",
        )
        for file in sorted(directory.ambiguous_files)
    ]
    return directory.hosts(), problems


def _days_later(capture: Capture, traced_s: float | None) -> int:
    if capture.span_s is None or traced_s is None:
        return 0
    later_s = max(capture.span_s[0] - traced_s, 0) + min(capture.span_s[1] - traced_s, 0)
    return round(later_s / _DAY_S) if abs(later_s) > _BEYOND_TIME_ZONES_S else 0


def _is_simultaneous(capture: Capture, traced_s: float | None) -> bool:
    """Only a host on UTC can show this: with some zone or other, too many times of day would fit."""
    if capture.span_s is None or traced_s is None:
        return False
    return all(abs(time_s - traced_s) <= _SAME_MOMENT_S for time_s in capture.span_s)


def _right_way_round(listing: GpuListing, rank_pids: set[int | None]) -> GpuListing:
    """Where a bare CSV leaves open which number is the pid, let the ranks' own pids decide."""
    if not listing.order_assumed or listing.pids & rank_pids:
        return listing

    def swap(process: CapturedProcess) -> CapturedProcess:
        return replace(process, pid=(process.size_bytes or 0) // MIB, size_bytes=process.pid * MIB)

    gpus = tuple(replace(gpu, processes=tuple(map(swap, gpu.processes or ()))) for gpu in listing.gpus)
    swapped = replace(listing, gpus=gpus)
    return swapped if swapped.pids & rank_pids else listing


def short_name(host: str) -> str:
    """Schedulers and ``hostname`` differ in whether they add the domain."""
    return host if host.replace(".", "").isdigit() else host.partition(".")[0].lower()


def _are_named_alike(one: str, other: str) -> bool:
    """The hosts of a cluster differ in a number, or in a suffix that a scheduler made up."""
    shared = len(commonprefix([one, other]))  # noqa: RUF071 - these are no paths
    return re.sub(r"\d+", "", one) == re.sub(r"\d+", "", other) or 2 * shared >= max(len(one), len(other))


def _captured(gpu: RecordedGpu) -> CapturedGpu:
    processes = tuple(CapturedProcess(pid=entry.pid, size_bytes=entry.size_bytes) for entry in gpu.processes or ())
    return CapturedGpu(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        total_bytes=gpu.total_bytes,
        used_bytes=gpu.used_bytes,
        processes=None if gpu.processes is None else processes,
    )


def _record_listings(usage: Usage) -> Iterator[GpuListing]:
    if usage.record and (gpus := tuple(_captured(gpu) for gpu in usage.record.gpus if gpu.index is not None)):
        yield GpuListing(gpus, None)


def join_host(host: HostEvidence, may_use_gpus: bool) -> JoinedHost:
    cards = merge_cards(host.listings, host.ranks)
    pid_counts = Counter(usage.pid for usage in host.ranks)
    listed = {
        usage.rank: cards.holdings[usage.pid]
        for usage in host.ranks
        if usage.pid is not None and usage.pid in cards.holdings and pid_counts[usage.pid] == 1
    }
    numbering = _numbering(host.ranks, cards, listed)
    gpus = {usage.rank: _own_gpu(usage, cards, numbering, listed.get(usage.rank)) for usage in host.ranks}
    foreign = None if listed else _why_foreign(host.ranks, cards, gpus, may_use_gpus)
    doubt = None if listed or foreign else _why_in_doubt(host.ranks, cards, gpus)
    # One rank found by its id shows that the ids are the host's, so then a rank that is not listed is not there.
    by_size = {} if listed or foreign or doubt else _pids_by_size(host.ranks, cards, gpus)
    rank_processes = {
        usage.rank: RankProcess(gpus[usage.rank], usage.pid if usage.rank in listed else by_size.get(usage.rank))
        for usage in host.ranks
    }
    return JoinedHost(
        name=host.name,
        ranks=tuple(host.ranks),
        cards=cards,
        rank_processes=rank_processes,
        numbering=numbering,
        foreign=foreign,
        doubt=doubt,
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
    ordinals = {ordinal for usage in ranks for ordinal in (usage.ordinal, *usage.other_gpus) if ordinal is not None}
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


def _why_foreign(ranks: list[Usage], cards: Cards, gpus: dict[int, int | None], may_use_gpus: bool) -> str | None:
    """Judge a capture that lists no rank's pid, as a container's does too, by what speaks against it."""
    if cards.listing is None or cards.listing.file is None:
        return None
    if cards.listing.age:
        return f"it is {cards.listing.age}"
    if not may_use_gpus:
        return "the traces show no use of a GPU"
    traced = {_model(usage.device.name) for usage in ranks if usage.device and usage.device.name}
    captured = {_model(gpu.name) for gpu in cards.gpus.values() if gpu.name}
    if traced and captured and not any(one in other or other in one for one in traced for other in captured):
        return "it shows other kinds of card"
    for usage in ranks:
        # A rank whose GPU is not known may also be on one that the capture leaves out.
        is_shown = gpus[usage.rank] is not None or len(cards.gpus) >= usage.visible_gpus
        places = _places(cards, gpus[usage.rank])
        if is_shown and places and not any(_has_room(card, usage) for card in places):
            return "too little memory is in use"
    return None


def _why_in_doubt(ranks: list[Usage], cards: Cards, gpus: dict[int, int | None]) -> str | None:
    """A capture without the ranks' pids needs another sign that it is of this job: its time, or its sizes.

    Names tell nothing, since every job is ``python`` and some rename themselves. Nor does a process that is too large
    rule the job out: another library may hold the rest, or the allocator may have grown since the window.
    """
    listing = cards.listing
    if not ranks or listing is None or listing.file is None or listing.simultaneous:
        return None
    sized = [usage for usage in ranks if usage.on_gpu and usage.allocator and usage.allocator.peak_reserved_bytes]
    if not sized:
        return "without `profile_memory=True` the traces have no sizes to compare with it"
    shown = [(usage, places) for usage in sized if (places := _places(cards, gpus[usage.rank]))]
    fitting = sum(
        any(usage.explains(size) for card in places for size in listing.main_sizes(card)) for usage, places in shown
    )
    # Where processes are hidden, a card's figure also has the other ranks' contexts, so not every rank need fit.
    return None if fitting and 2 * fitting >= len(shown) else "its sizes are not those that the ranks reserved"


def _places(cards: Cards, index: int | None) -> list[CapturedGpu]:
    return [card for number, card in cards.gpus.items() if index in (None, number)]


def _has_room(card: CapturedGpu, usage: Usage) -> bool:
    """Whether what is in use on a card can include the rank. A container can hide processes, or give 0 for each."""
    rows = card.processes or ()
    sizes = [row.size_bytes or 0 for row in rows if not row.graphics_only]
    if card.used_bytes is None:
        hidden_bytes = 0 if sizes and all(sizes) else math.inf
    else:
        hidden_bytes = card.used_bytes - sum(row.size_bytes or 0 for row in rows)
    return max([hidden_bytes, *sizes]) + ROUNDING_BYTES >= max(usage.least_bytes, _SMALLEST_PROCESS_BYTES)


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
