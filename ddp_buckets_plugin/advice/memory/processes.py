"""Who holds memory on a GPU, since when, and how far its listing could be tied to the run."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.job.hosts import Host
from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.model.units import first_few, name_ranks
from ddp_buckets_plugin.schema.memory import GpuProcess, MemoryPart

_NAMED_PROCESSES = 3


def name_processes(processes: Sequence[GpuProcess]) -> str:
    ranks = [process.rank for process in processes if process.rank is not None]
    if ranks and len(ranks) == len(processes):
        return name_ranks(ranks)
    return ", ".join(first_few([_owner(process) for process in processes], _NAMED_PROCESSES, "other"))


def _owner(process: GpuProcess) -> str:
    if process.rank is not None:
        return f"rank {process.rank}"
    return f"process {process.pid}" + (f" ({process.name})" if process.name else "")


def with_holders(parts: Iterable[MemoryPart]) -> tuple[MemoryPart, ...]:
    def note(part: MemoryPart) -> str:
        elsewhere = ", whose work is on another GPU" if part.category == "extra_context" else ""
        return f"Held by {name_processes(part.holders)}{elsewhere}."

    return tuple(replace(part, note=note(part)) if part.holders else part for part in parts)


def since_when(appearance: RecordedContext) -> str:
    if appearance.location:
        call = f", in `{appearance.call}`" if appearance.call else ""
        return f"It appeared at `{appearance.location}`{call}."
    if appearance.stage == "start":
        return "It was there before the script imported torch."
    if appearance.stage == "startup":
        return "It appeared during start-up, before the first iteration."
    if appearance.iteration is None:
        return "It appeared during training."
    return f"It appeared during training, by iteration {appearance.iteration + 1:,}."


def listing_notes(host: Host) -> Iterator[str]:
    cards, listing = host.cards, host.cards.listing
    if listing is None:
        return
    origin = listing.file or "The record's NVML list"
    if cards.moments > 1 and listing.file:
        yield f"{origin} has {cards.moments:,} samples; the one in which the ranks hold the most is shown."
    if listing.order_assumed and not cards.is_of_this_run:
        yield f"{origin} has no header or units; of each row's two numbers, the first was taken as the pid."
    if cards.numbers_assumed:
        yield f"{origin} does not number its GPUs, so their numbers may differ from `nvidia-smi`'s table."
    yield from (f"{file} lists no process of this run, so it is not used." for file in cards.unused_files)


def attribution_note(host: Host) -> str | None:
    """Say why a host's processes were not all tied to ranks, if they were not."""
    listing = host.cards.listing
    if listing is None:
        return None
    origin = listing.file or "The record's NVML list"
    absent = [usage.rank for usage in host.ranks if not host.holdings_of(usage)]
    if not host.ranks and not host.members:
        return f"{origin} fits the host of no trace, so its processes are not attributed to ranks."
    if not absent:
        return None
    if not listing.pids:
        return (
            f"{origin} lists no compute processes, so nothing is attributed to ranks. Either the job was not running, "
            "or a container hid them: run `nvidia-smi` on the host, or start the container with `--pid=host`."
        )
    if not host.cards.is_of_this_run:
        return (
            f"{origin} lists none of the run's process ids, so its figures are not attributed to ranks. It may be of "
            "another job. If the job ran in a container, start that with `--pid=host`."
        )
    return (
        f"{origin} has no process with the id of {name_ranks(absent)}, so that memory is not attributed. If the job "
        "ran in a container, start that with `--pid=host`."
    )
