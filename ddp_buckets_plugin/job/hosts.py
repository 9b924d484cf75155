"""Sort ranks and listings of GPUs by host, and find each rank's GPU and process there.

A listing is tied to the run by pids, host names and UUIDs alone. One that none of them ties stays unattributed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.cards import Cards, GpuListing, Holdings, largest, merge_cards, same_uuid
from ddp_buckets_plugin.job.roster import Member, Roster, short_name
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.record import RecordedGpu
from ddp_buckets_plugin.model.side_files import Capture, CapturedGpu, CapturedProcess
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.memory.usage import Usage, recorded_gpu


class _HostEvidence(Struct):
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
        self._named: dict[str, _HostEvidence] = {}
        self._unnamed: list[_HostEvidence] = []
        #: Older traces do not name their host. Such ranks wait here until a sample lists them.
        self._hostless = {usage.rank: usage for usage in usages if usage.host is None}
        self._homes: dict[int, _HostEvidence] = {}
        self._unplaced: list[tuple[GpuListing, str | None]] = []
        self._by_pid: dict[int | None, list[Usage]] = defaultdict(list)
        for usage in usages:
            self._by_pid[usage.pid].append(usage)
            if usage.host is not None:
                self._settle(usage, self._named.setdefault(short_name(usage.host), _HostEvidence(usage.host)))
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

    def hosts(self) -> list[_HostEvidence]:
        hosts = [*self._named.values(), *self._unnamed]
        if self._hostless:
            hosts.append(_HostEvidence(None))
            for usage in self._hostless.values():
                self._settle(usage, hosts[-1])
        labels = {short_name(label) for _, label in self._unplaced if label}
        rankless: dict[str | None, _HostEvidence] = {}
        for listing, label in self._unplaced:
            if len(hosts) == 1 and self._is_only_candidate(hosts[0], label, labels):
                hosts[0].name = hosts[0].name or label
                hosts[0].listings.append(listing)
            else:
                rankless.setdefault(label or listing.file, _HostEvidence(label)).listings.append(listing)
        return [*hosts, *rankless.values()]

    def _settle(self, usage: Usage, host: _HostEvidence) -> None:
        self._homes[usage.rank] = host
        host.ranks.append(usage)
        host.listings.extend(_record_listings(usage))

    def _may_be_of(self, host: _HostEvidence, label: str | None) -> bool:
        """A label that no trace has as its host may be a mere label, such as a date, or another host's name."""
        if label is None or host.name is None:
            return True
        name, other = short_name(host.name), short_name(label)
        if re.match(rf"{re.escape(name)}(?:$|[-_])", other):
            return True
        return name not in self._have_own_file and not _are_named_alike(name, other)

    def _is_only_candidate(self, host: _HostEvidence, label: str | None, labels: set[str]) -> bool:
        """With no process id to go by, a labelled file could also be that of a host whose traces are missing."""
        if label is None:
            return True
        return len(labels) == 1 and self._may_be_of(host, label) and (host.name is None or not self._ranks_missing)

    def _named_by_pids(self, listing: GpuListing, label: str | None, listed: list[Usage]) -> _HostEvidence | None:
        votes = Counter(short_name(usage.host) for usage in listed if usage.host is not None)
        ranking = [(name, count) for name, count in votes.most_common() if self._may_be_of(self._named[name], label)]
        if len(ranking) > 1 and ranking[0][1] == ranking[1][1]:
            self.ambiguous_files.add(listing.file or "")
            return None
        return self._named[ranking[0][0]] if ranking else None

    def _home_of(self, hostless: list[Usage], label: str | None) -> _HostEvidence | None:
        if not hostless:
            return None
        for usage in hostless:
            if usage.rank in self._homes:
                return self._homes[usage.rank]
        self._unnamed.append(_HostEvidence(label))
        return self._unnamed[-1]


class Host(Struct, frozen=True, kw_only=True):
    name: str | None
    ranks: tuple[Usage, ...]
    cards: Cards
    #: By rank: the host's number for its GPU, if that is known.
    gpus: dict[int, int | None]
    #: By rank: its process id as the driver knows it.
    pids: dict[int, int | None]
    #: By pid: the listed processes that are ranks, with or without a trace.
    members: dict[int, Member]
    #: The host's number for each ordinal, where all ranks count alike.
    numbering: dict[int, int]

    def gpu_of(self, usage: Usage, ordinal: int) -> int | None:
        recorded = _recorded_number(usage, ordinal, self.cards)
        return self.numbering.get(ordinal) if recorded is None else recorded

    def holdings_of(self, usage: Usage) -> Holdings:
        """Empty unless the rank's process is listed."""
        member = self.members.get(self.pids.get(usage.rank) or 0)
        return self.cards.holdings[member.pid] if member and member.rank == usage.rank else {}


def join_hosts(run: Run, usages: Sequence[Usage], roster: Roster) -> tuple[list[Host], list[Problem]]:
    usages = _with_outside_pids(usages)
    directory = _Directory(usages, run.all_of(Capture), ranks_missing=(run.world_size or 0) > len(usages))
    rank_pids = {usage.pid for usage in usages}
    for capture in run.all_of(Capture):
        for sample in capture.samples:
            directory.place(_right_way_round(GpuListing(sample, capture.file), rank_pids), capture.host)
    problems = [
        ProblemKind.AMBIGUOUS_CAPTURE.at(file, Reason.AMBIGUOUS_PIDS) for file in sorted(directory.ambiguous_files)
    ]
    return [_join(host, roster) for host in directory.hosts()], problems


def _with_outside_pids(usages: Sequence[Usage]) -> list[Usage]:
    """Give each rank in a container the process id that the driver knows it by, where that follows from its record.

    The record lists the processes on the rank's GPU. If only one is left that is not another rank, that is the rank.
    """
    candidates: dict[str | None, dict[int, set[int]]] = defaultdict(dict)
    for usage in usages:
        own = recorded_gpu(usage.record, usage.ordinal)
        listed = {process.pid for process in own.processes or ()} if own else set()
        if listed and usage.pid not in listed:
            candidates[usage.host][usage.rank] = listed
    pids: dict[int, int] = {}
    for on_host in candidates.values():
        while settled := {rank: min(listed) for rank, listed in on_host.items() if len(listed) == 1}:
            pids |= settled
            for listed in on_host.values():
                listed -= set(settled.values())
    return [replace(usage, pid=pids[usage.rank]) if usage.rank in pids else usage for usage in usages]


def _right_way_round(listing: GpuListing, rank_pids: set[int | None]) -> GpuListing:
    """Where a bare CSV leaves open which number is the pid, let the ranks' own pids decide."""
    if not listing.order_assumed or listing.pids & rank_pids:
        return listing

    def swap(process: CapturedProcess) -> CapturedProcess:
        return replace(process, pid=(process.size_bytes or 0) // MIB, size_bytes=process.pid * MIB)

    gpus = tuple(replace(gpu, processes=tuple(map(swap, gpu.processes or ()))) for gpu in listing.gpus)
    swapped = replace(listing, gpus=gpus)
    return swapped if swapped.pids & rank_pids else listing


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


def _join(host: _HostEvidence, roster: Roster) -> Host:
    pid_counts = Counter(usage.pid for usage in host.ranks)
    traced = {usage.pid: usage for usage in host.ranks if usage.pid is not None and pid_counts[usage.pid] == 1}
    listed_pids = {pid for listing in host.listings for pid in listing.pids}
    # A rank that has a trace counts only on the host that the trace was sorted to.
    logged = {pid: member for pid in listed_pids if (member := roster.of_pid(pid, host.name)) and member.file}
    cards = merge_cards(host.listings, host.ranks, {*traced, *logged})
    listed = {usage.rank: cards.holdings[pid] for pid, usage in traced.items() if pid in cards.holdings}
    numbering = _numbering(host.ranks, cards, listed)
    gpus = {usage.rank: _own_gpu(usage, cards, numbering, listed.get(usage.rank)) for usage in host.ranks}
    members = logged | {
        pid: Member(rank=usage.rank, host=host.name, pid=pid, ordinal=None, gpu=gpus[usage.rank])
        for pid, usage in traced.items()
    }
    return Host(
        name=host.name,
        ranks=tuple(host.ranks),
        cards=cards,
        gpus=gpus,
        pids={usage.rank: usage.pid for usage in host.ranks},
        members={pid: member for pid, member in members.items() if pid in cards.holdings},
        numbering=numbering,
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
    """Whether a process holds at least half as much on this GPU as on any other."""
    return gpu in holdings and 2 * (holdings[gpu] or 0) >= (holdings[largest(holdings)] or 0)
