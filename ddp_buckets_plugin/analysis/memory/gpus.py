"""List a host's GPUs with the processes on each, and say what those figures rest on."""

from ddp_buckets_plugin.analysis.memory.joining import JoinedHost
from ddp_buckets_plugin.analysis.memory.usage import Usage
from ddp_buckets_plugin.model.naming import name_ranks
from ddp_buckets_plugin.schema.memory import ExtraContext, Gpu, GpuProcess, UnattributedContext


def list_gpus(
    host: JoinedHost, contexts: dict[int, tuple[ExtraContext, ...] | None], unattributed: list[UnattributedContext]
) -> list[Gpu]:
    if not host.cards.gpus:
        return _traced_gpus(host)
    ranks = {seat.pid: rank for rank, seat in host.seats.items() if seat.pid is not None}
    extra = {(context.pid, context.gpu) for context in unattributed} | {
        (pid, context.gpu) for pid, rank in ranks.items() for context in contexts[rank] or () if not context.working
    }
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
        device = next((usage.device for usage in host.ranks if host.seats[usage.rank].gpu == index), None)
        traced_name = device.name if device and not host.foreign else None
        gpus.append(
            Gpu(
                host=host.name,
                index=index,
                name=card.name or traced_name,
                total_bytes=card.total_bytes or (device.total_bytes if device and traced_name else None),
                used_bytes=card.used_bytes,
                processes=None if card.processes is None else processes,
            )
        )
    return gpus


def _traced_gpus(host: JoinedHost) -> list[Gpu]:
    """List the GPUs that the ranks run on. Equal numbers are the same GPU only on a host that is known."""
    owners: dict[tuple[int | None, int | None], Usage] = {}
    for usage in host.ranks:
        gpu = host.seats[usage.rank].gpu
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


def attribution_note(host: JoinedHost) -> str | None:
    """Say why processes were not tied to ranks by their ids, if they were not."""
    sighting = host.cards.sighting
    if sighting is None:
        return None
    origin = sighting.origin[0].upper() + sighting.origin[1:] if sighting.file is None else sighting.origin
    by_size = [usage.rank for usage in host.ranks if host.seats[usage.rank].pid not in (None, usage.pid)]
    absent = [rank for rank, seat in host.seats.items() if seat.pid is None]
    if not host.ranks:
        return f"{origin} fits the host of no trace, so its processes are not attributed to ranks."
    if host.foreign:
        return (
            f"{origin} does not fit this run's GPUs or their memory, and lists none of its processes: it is from "
            "another job or another time. Its figures are not attributed to ranks."
        )
    if absent and not sighting.pids:
        return (
            f"{origin} lists no compute processes, so nothing is attributed to ranks. Either the job was not running, "
            "or a container hid them: run `nvidia-smi` on the host, or start the container with `--pid=host`."
        )
    if absent:
        return (
            f"{origin} has no process that can be tied to {name_ranks(absent)}, so that memory is not attributed. "
            "It may be from another time, or list the host's process ids while the job saw a container's: start the "
            "container with `--pid=host`."
        )
    if by_size:
        return (
            f"{origin} has other process ids than the traces, as happens in containers. Each rank was taken to be the "
            "only process on its GPU that is large enough to hold what its allocator reserved."
        )
    return None
