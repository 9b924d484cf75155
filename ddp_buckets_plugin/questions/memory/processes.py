"""The processes on each GPU, and which of them hold a stray context there. It serves every kind of listing."""

from collections import Counter
from collections.abc import Collection, Mapping
from statistics import median

from msgspec.structs import replace

from ddp_buckets_plugin.job.cards import Holdings, largest
from ddp_buckets_plugin.job.hosts import Host
from ddp_buckets_plugin.job.roster import Member
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.limits import LARGE_SHARE
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.rank.memory.usage import Usage
from ddp_buckets_plugin.schema.memory import Gpu, GpuProcess, UnattributedContext

#: Contexts take 100 MiB or more. Rows of 0 or a few MiB are NCCL's mappings of peer GPUs, and occur in correct jobs.
_SMALLEST_CONTEXT_BYTES = 32 * MIB
#: No bare context has been reported larger.
LARGEST_CONTEXT_BYTES = 2 * GIB


def could_be_context(size_bytes: int | None) -> bool:
    return size_bytes is None or size_bytes >= _SMALLEST_CONTEXT_BYTES


def stray_contexts(
    holdings: Mapping[int, Holdings], members: Mapping[int, Member], host: str | None
) -> list[UnattributedContext]:
    """Find what the processes of a listing hold on GPUs other than their own. Both mappings are by pid.

    A rank's own GPU is known. Any other process is taken to own the GPU on which it holds the most, and its memory
    elsewhere is a context if it is small and on a GPU that another process owns. If only one GPU is listed, several
    small processes of about the same size are taken for contexts.
    """
    homes: dict[int, int | None] = {pid: largest(held) for pid, held in holdings.items()}
    if len({gpu for held in holdings.values() for gpu in held}) == 1 and not members:
        homes |= dict.fromkeys(_alike_and_small(holdings))
    homes |= {pid: members[pid].home for pid in holdings.keys() & members.keys() if members[pid].home is not None}
    taken = set(homes.values())

    def is_stray(pid: int, gpu: int, size_bytes: int | None) -> bool:
        if gpu == (home := homes[pid]) or not could_be_context(size_bytes):
            return False
        if pid in members or home is None:
            return True
        return gpu in taken and 0 < (size_bytes or 0) <= max(LARGEST_CONTEXT_BYTES, (holdings[pid][home] or 0) // 2)

    return [
        UnattributedContext(
            host=host,
            pid=pid,
            name=None,
            gpu=gpu,
            bytes=size_bytes or 0,
            main_gpu=homes[pid],
            likely_ours=True,
            rank=members[pid].rank if pid in members else None,
        )
        for pid, held in holdings.items()
        for gpu, size_bytes in held.items()
        if is_stray(pid, gpu, size_bytes)
    ]


def _alike_and_small(holdings: Mapping[int, Holdings]) -> list[int]:
    sizes = {pid: size or 0 for pid, held in holdings.items() for size in held.values()}
    small = {pid: size for pid, size in sizes.items() if _SMALLEST_CONTEXT_BYTES <= size <= LARGEST_CONTEXT_BYTES}
    usual_bytes = median(small.values()) if small else 0
    alike = [pid for pid, size in small.items() if abs(size - usual_bytes) <= LARGE_SHARE * usual_bytes]
    return alike if len(alike) > 1 else []


def contexts_on(host: Host, run: Run) -> list[UnattributedContext]:
    """Return the stray contexts of a host's ranks, and of the processes that could be ranks of the run."""
    names = {process.pid: process.name for gpu in host.cards.gpus.values() for process in gpu.processes or ()}
    unlisted = {host.gpus[usage.rank] for usage in host.ranks if not host.holdings_of(usage)}
    rank_names, occupied = {names[pid] for pid in host.members}, {member.home for member in host.members.values()}
    ranks_missing = (run.world_size or 0) > len(run.ranks)
    mains = Counter(largest(held) for held in host.cards.holdings.values())
    found = []
    for context in stray_contexts(host.cards.holdings, host.members, host.name):
        main = context.main_gpu
        if context.rank is None:
            could_be_traced = not host.ranks or bool({main, None} & unlisted)
            could_be_missing = ranks_missing and (not rank_names or names[context.pid] in rank_names)
            if main in occupied or not (could_be_traced or could_be_missing):
                continue
            if any(usage.data_parallel for usage in host.ranks):
                continue
            # Where the run has no trace, the listing is all that there is of the job.
            is_near = host.cards.is_of_this_run and bool({context.gpu, main, None} & {*host.gpus.values()})
            context = replace(context, likely_ours=main is not None and mains[main] == 1 and (is_near or not run.ranks))
        found.append(replace(context, name=names[context.pid]))
    return found


def list_gpus(host: Host, extra: Collection[tuple[int | None, int | None]]) -> list[Gpu]:
    """``extra`` has the pid and the GPU of each stray context."""
    if not host.cards.gpus:
        return _traced_gpus(host)
    ranks = {pid: member.rank for pid, member in host.members.items()}
    devices = {host.gpus[usage.rank]: usage.device for usage in host.ranks if host.cards.is_of_this_run}
    gpus = []
    for index, card in host.cards.gpus.items():
        processes = tuple(
            GpuProcess(
                pid=process.pid,
                rank=None if process.graphics_only else ranks.get(process.pid),
                bytes=process.size_bytes,
                name=process.name,
                extra=(process.pid, index) in extra and not process.graphics_only,
                graphics_only=process.graphics_only,
            )
            for process in card.processes or ()
        )
        device = devices.get(index)
        gpus.append(
            Gpu(
                host=host.name,
                index=index,
                name=card.name or (device.name if device else None),
                total_bytes=card.total_bytes or (device.total_bytes if device else None),
                used_bytes=card.used_bytes,
                processes=None if card.processes is None else processes,
            )
        )
    return gpus


def _traced_gpus(host: Host) -> list[Gpu]:
    """List the GPUs that the ranks run on. Equal numbers are the same GPU only on a host that is known."""
    owners: dict[tuple[int | None, int | None], Usage] = {}
    for usage in host.ranks:
        gpu = host.gpus[usage.rank]
        if usage.on_gpu:
            owners.setdefault((gpu, usage.rank if gpu is None or host.name is None else None), usage)
    return [
        Gpu(
            host=host.name,
            index=index,
            name=usage.device.name if usage.device else None,
            total_bytes=usage.device.total_bytes if usage.device else None,
        )
        for (index, _), usage in owners.items()
    ]
