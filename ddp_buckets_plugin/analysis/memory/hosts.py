"""Sort ranks, and what ``nvidia-smi`` and NVML saw, by the machine that they belong to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.memory.usage import Usage
from ddp_buckets_plugin.model.capture import Capture, CapturedGpu, CapturedProcess, Sample
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.record import RecordedGpu
from ddp_buckets_plugin.model.units import MIB


class GpuListing(Struct, frozen=True):
    """A host's GPUs at one moment."""

    gpus: Sample
    #: The capture's; None for a record.
    file: str | None

    @property
    def origin(self) -> str:
        return self.file or "the record's NVML list"

    @property
    def order_assumed(self) -> bool:
        return any(process.order_assumed for gpu in self.gpus for process in gpu.processes or ())

    @property
    def pids(self) -> set[int]:
        return {process.pid for gpu in self.gpus for process in gpu.processes or () if not process.graphics_only}


class HostEvidence(Struct):
    name: str | None
    ranks: list[Usage] = []
    listings: list[GpuListing] = []


def group_by_host(
    usages: Sequence[Usage], captures: Sequence[Capture], ranks_missing: bool
) -> tuple[list[HostEvidence], list[Problem]]:
    directory = _Directory(usages, captures, ranks_missing)
    rank_pids = {usage.pid for usage in usages}
    for capture in captures:
        for sample in capture.samples:
            directory.place(_right_way_round(GpuListing(sample, capture.file), rank_pids), capture.host)
    problems = [
        ProblemKind.AMBIGUOUS_CAPTURE.at(
            file,
            "Its process ids fit ranks on several hosts, so none is attributed. Name it `nvidia-smi.<host>.txt`.",
        )
        for file in sorted(directory.ambiguous_files)
    ]
    return directory.hosts(), problems


def _right_way_round(listing: GpuListing, rank_pids: set[int | None]) -> GpuListing:
    """Where a bare CSV leaves open which number is the pid, let the ranks' own pids decide."""
    if not listing.order_assumed or listing.pids & rank_pids:
        return listing

    def swap(process: CapturedProcess) -> CapturedProcess:
        return replace(process, pid=(process.size_bytes or 0) // MIB, size_bytes=process.pid * MIB)

    gpus = tuple(replace(gpu, processes=tuple(map(swap, gpu.processes or ()))) for gpu in listing.gpus)
    swapped = GpuListing(gpus, listing.file)
    return swapped if swapped.pids & rank_pids else listing


def _short_name(host: str) -> str:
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
                self._settle(usage, self._named.setdefault(_short_name(usage.host), HostEvidence(usage.host)))
        self._have_own_file = {_short_name(capture.host) for capture in captures if capture.host} & self._named.keys()

    def place(self, listing: GpuListing, label: str | None) -> None:
        host = self._named.get(_short_name(label)) if label else None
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
        labels = {_short_name(label) for _, label in self._unplaced if label}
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
        name, other = _short_name(host.name), _short_name(label)
        if re.match(rf"{re.escape(name)}(?:$|[-_])", other):
            return True
        return name not in self._have_own_file and not _are_named_alike(name, other)

    def _is_only_candidate(self, host: HostEvidence, label: str | None, labels: set[str]) -> bool:
        """With no process id to go by, a labelled file could also be that of a host whose traces are missing."""
        if label is None:
            return True
        return len(labels) == 1 and self._may_be_of(host, label) and (host.name is None or not self._ranks_missing)

    def _named_by_pids(self, listing: GpuListing, label: str | None, listed: list[Usage]) -> HostEvidence | None:
        votes = Counter(_short_name(usage.host) for usage in listed if usage.host is not None)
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
