"""Add what the job's logs say to the account of memory: failed allocations, the contexts that they list, and ranks."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.hosts import short_name
from ddp_buckets_plugin.job.roster import Roster
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.crash import NcclLog, OomMessage, Snapshot
from ddp_buckets_plugin.questions.memory.crash import Failure, explain_failures
from ddp_buckets_plugin.schema.memory import ExtraContext, Gpu, OutOfMemory, RankMemory, UnattributedContext


class WithLogs(Struct, frozen=True):
    ranks: dict[int, RankMemory]
    gpus: list[Gpu]
    unattributed: list[UnattributedContext]
    failures: list[OutOfMemory]


def add_logs(
    run: Run,
    snapshots: Mapping[int, Snapshot],
    ranks: dict[int, RankMemory],
    gpus: list[Gpu],
    unattributed: list[UnattributedContext],
) -> WithLogs:
    messages = list(run.all_of(OomMessage))
    for rank, snapshot in snapshots.items():
        if message := snapshot.out_of_memory:
            total_bytes = ranks[rank].capacity_bytes if rank in ranks else None
            messages.append(replace(message, speaker=replace(message.speaker, rank=rank), total_bytes=total_bytes))
    if not (messages or run.all_of(NcclLog)):
        return WithLogs(ranks, gpus, unattributed, [])
    roster = Roster(run)
    failures = explain_failures(messages, roster)
    current = [failure for failure in failures if not roster.is_of_another_start(failure.report.file)]
    ranks, contexts = dict(ranks), {(c.pid, c.gpu, c.host): _named(c, roster) for c in unattributed}
    for context in (context for failure in current for context in failure.contexts):
        if context.rank in run.ranks:
            ranks[context.rank] = _with_context(ranks[context.rank], context)
        elif (context.pid, context.gpu, None) not in contexts:
            contexts.setdefault((context.pid, context.gpu, context.host), context)
    gpus = _with_cards([_with_ranks(gpu, roster) for gpu in gpus], current, keep_listed=bool(run.ranks))
    return WithLogs(ranks, gpus, list(contexts.values()), [failure.report for failure in failures])


def _named(context: UnattributedContext, roster: Roster) -> UnattributedContext:
    member = roster.of_pid(context.pid, context.host)
    return replace(context, rank=member.rank, likely_ours=True) if member and member.file else context


def _with_ranks(gpu: Gpu, roster: Roster) -> Gpu:
    processes = []
    for process in gpu.processes or ():
        member = None if process.rank is not None or process.graphics_only else roster.of_pid(process.pid, gpu.host)
        processes.append(replace(process, rank=member.rank) if member and member.file else process)
    return replace(gpu, processes=tuple(processes)) if processes else gpu


def _with_context(memory: RankMemory, context: UnattributedContext) -> RankMemory:
    known = {own.gpu: own for own in memory.extra_contexts or ()}
    own = known.get(context.gpu, ExtraContext(gpu=context.gpu, bytes=None))
    known[context.gpu] = replace(own, bytes=own.bytes or context.bytes)
    unknown = {key: reason for key, reason in memory.unknown.items() if key != "extra_contexts"}
    return replace(memory, extra_contexts=tuple(known.values()), unknown=unknown)


def _with_cards(gpus: list[Gpu], failures: list[Failure], keep_listed: bool) -> list[Gpu]:
    """A card is shown as it was at the crash, unless the ranks' own figures rest on another list of its processes."""
    places: dict[tuple[int | None, str | None], list[int]] = {}
    for at, gpu in enumerate(gpus):
        # A card whose host is not known fits any, and so is listed under "".
        for host in (short_name(gpu.host or ""), None):
            places.setdefault((gpu.index, host), []).append(at)
    added: dict[tuple[str | None, int | None], Gpu] = {}
    for card in (failure.gpu for failure in failures if failure.gpu):
        same = places.get((card.index, card.host and short_name(card.host))) or places.get((card.index, ""), [])
        if not same:
            added.setdefault((card.host, card.index), card)
        elif len(same) == 1 and card.processes and not (keep_listed and gpus[same[0]].processes):
            gpus[same[0]] = replace(card, host=gpus[same[0]].host, name=gpus[same[0]].name)
    return [*gpus, *added.values()]
