"""Which process is which rank, by the traces and by NCCL's lines in the job's logs."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.crash import JobLog, NcclLog, OomMessage

_SLURM_LOG = re.compile(r"(?:^|/)slurm-(\d{1,12})[^/]*$")


class Member(Struct, frozen=True, kw_only=True):
    rank: int
    host: str | None
    pid: int
    #: Its GPU by its own numbering, and by the host's.
    ordinal: int | None
    gpu: int | None = None
    task: int | None = None
    #: The log that names it; None for a trace.
    file: str | None = None

    @property
    def home(self) -> int | None:
        return self.ordinal if self.gpu is None else self.gpu


def short_name(host: str) -> str:
    """Schedulers and ``hostname`` differ in whether they add the domain."""
    return host if host.replace(".", "").isdigit() else host.partition(".")[0].lower()


def _same_host(one: str | None, other: str | None) -> bool:
    """NCCL cuts a name at its first dot. A name that is not known fits any."""
    return one is None or other is None or short_name(one) == short_name(other)


def _slurm_job(file: str) -> int | None:
    return int(found[1]) if (found := _SLURM_LOG.search(file)) else None


class Roster:
    def __init__(self, run: Run) -> None:
        logged = [(log.file, process) for log in run.all_of(NcclLog) for process in log.processes]
        self.world_size = max((process.world_size for _, process in logged), default=None)
        traced = [
            Member(rank=rank, host=own.usage.host, pid=own.usage.pid, ordinal=own.usage.ordinal)
            for rank, own in run.ranks.items()
            if own.usage.pid is not None
        ]
        self._latest_job = max((_slurm_job(log.file) or 0 for log in run.all_of(JobLog)), default=0)
        self._traced_pids = {member.pid for member in traced}
        self._by_pid: dict[int, list[Member]] = defaultdict(list)
        self._by_key: dict[tuple[str, int | None], list[Member]] = defaultdict(list)
        self._pids_by_file: dict[str | None, set[int]] = defaultdict(set)
        self._hosts = {short_name(host) for host in (*(m.host for m in traced), *(p.host for _, p in logged)) if host}
        for member in traced + [
            Member(rank=p.rank, host=p.host, pid=p.pid, ordinal=p.ordinal, gpu=p.gpu, task=p.task, file=file)
            for file, p in logged
        ]:
            self._by_pid[member.pid].append(member)
            self._pids_by_file[member.file].add(member.pid)
            for key in ("rank", "task", "ordinal"):
                self._by_key[key, getattr(member, key)].append(member)

    def of_pid(self, pid: int | None, host: str | None) -> Member | None:
        return _only(member for member in self._by_pid.get(pid or 0, ()) if _same_host(member.host, host))

    def is_of_another_start(self, file: str) -> bool:
        """Whether a log names other processes than the traces do or, failing that, Slurm ran a later job here."""
        if (named := self._pids_by_file.get(file)) and self._traced_pids:
            return named.isdisjoint(self._traced_pids)
        job = _slurm_job(file)
        return job is not None and job < self._latest_job

    def author_of(self, message: OomMessage) -> Member | None:
        speaker = message.speaker
        if speaker.rank is not None:
            same_rank = self._in_file(message, self._by_key.get(("rank", speaker.rank), []))
            return same_rank[-1] if same_rank else None
        same_task = (
            self._in_file(message, self._by_key.get(("task", speaker.task), [])) if speaker.task is not None else []
        )
        if only := _only(same_task):
            return only
        if message.gpu is None:
            return None
        on_gpu = same_task or self._in_file(message, self._by_key.get(("ordinal", message.gpu), []))
        # Where the message says which process is its own, it is none of the others.
        others = {row.pid for row in message.processes} if any(row.pid is None for row in message.processes) else set()
        host = self.known_host(speaker.host) or self.host_of(row.pid for row in message.processes)
        return _only(m for m in on_gpu if m.ordinal == message.gpu and m.pid not in others and _same_host(m.host, host))

    def known_host(self, label: str | None) -> str | None:
        """What stands before a log's line may be a host's name or any other word, so another source must confirm it."""
        return label if label and short_name(label) in self._hosts else None

    def host_of(self, pids: Iterable[int | None]) -> str | None:
        hosts = {member.host for pid in pids if (member := self.of_pid(pid, None))}
        return hosts.pop() if len(hosts) == 1 else None

    @staticmethod
    def _in_file(message: OomMessage, members: list[Member]) -> list[Member]:
        """A folder can hold the logs of several starts. Output and errors of one start differ only in their suffix."""
        stem = message.file.rpartition(".")[0]
        return [member for member in members if (member.file or "").rpartition(".")[0] == stem] or members


def _only(members: Iterable[Member]) -> Member | None:
    """Return the latest of them, if all are one rank."""
    found = list(members)
    return found[-1] if len({member.rank for member in found}) == 1 else None
