"""Account for each rank's memory and each GPU's from whatever evidence the run has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.history import JobHistory
from ddp_buckets_plugin.job.hosts import Host, join_hosts
from ddp_buckets_plugin.job.roster import Roster, short_name
from ddp_buckets_plugin.model.crash import OomMessage, Snapshot
from ddp_buckets_plugin.model.ending import LoggedEnding
from ddp_buckets_plugin.model.history_format import Value
from ddp_buckets_plugin.model.limits import FULL_SHARE
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.questions.memory.contexts import extra_contexts
from ddp_buckets_plugin.questions.memory.out_of_memory import Failure, explain_failures
from ddp_buckets_plugin.questions.memory.outlook import find_fragmentation, find_growth
from ddp_buckets_plugin.questions.memory.parts import Stack, stack_parts
from ddp_buckets_plugin.questions.memory.processes import contexts_on, list_gpus
from ddp_buckets_plugin.questions.memory.snapshots import snapshot_totals, snapshots_by_rank, usage_from, with_snapshot
from ddp_buckets_plugin.rank.memory.usage import Usage, recorded_gpu
from ddp_buckets_plugin.schema.memory import ExtraContext, Gpu, Memory, RankMemory, UnattributedContext
from ddp_buckets_plugin.strategies.strategy import Figure

_MOST_FAILURES = 8


class Placement(Struct, frozen=True):
    host: str | None
    pid: int | None
    #: By the host's numbering where that is known, else by the process's own. None on the CPU, or if unknown.
    gpu: int | None
    device_name: str | None


class MemoryAccount(Struct, frozen=True, kw_only=True):
    #: These three are by rank. A run without traces has a rank for each allocator snapshot.
    ranks: dict[int, RankMemory]
    usages: dict[int, Usage]
    placements: dict[int, Placement]
    hosts: list[Host]
    gpus: tuple[Gpu, ...]
    #: The most telling first.
    failures: list[Failure]
    summary: Memory
    may_use_gpus: bool
    problems: tuple[Problem, ...]


def account_memory(evidence: Evidence, roster: Roster, job: JobHistory | None) -> MemoryAccount:
    run = evidence.run
    snapshots = snapshots_by_rank(run.all_of(Snapshot))
    usages = {
        rank: with_snapshot(replace(own.usage, rank=rank), snapshots.get(rank)) for rank, own in run.ranks.items()
    }
    usages = usages or {rank: usage_from(snapshot, rank) for rank, snapshot in snapshots.items()}
    hosts, problems = join_hosts(run, list(usages.values()), roster)
    failures = explain_failures(
        [*run.all_of(OomMessage), *_failures_in(snapshots, usages)], roster, run.all_of(LoggedEnding)
    )
    current = [failure for failure in failures if not roster.is_of_another_start(failure.report.file)]
    strays = _distinct([*(contexts_on(host, run) for host in hosts), *(failure.contexts for failure in current)])
    by_rank: dict[int | None, list[UnattributedContext]] = defaultdict(list)
    for context in strays:
        by_rank[context.rank if context.rank in run.ranks else None].append(context)

    headers = [own.header for own in run.ranks.values()]
    # A job on NCCL uses GPUs even if only the host was profiled.
    may_use_gpus = any(usage.on_gpu for usage in usages.values()) or {one.backend for one in headers} != {"gloo"}
    how_to_record = (
        Reason.CONTEXTS_NOT_RECORDED_ON_ROCM if any(header.rocm for header in headers) else Reason.CONTEXTS_NOT_RECORDED
    )
    peaks = dict(zip(job.ranks, np.nan_to_num(job.levels(Value.PEAK)[:, :, 2]).max(axis=1), strict=True)) if job else {}
    ranks: dict[int, RankMemory] = {}
    placements: dict[int, Placement] = {}
    gpus: list[Gpu] = []
    for host in hosts:
        contexts = {usage.rank: extra_contexts(host, usage, by_rank[usage.rank]) for usage in host.ranks}
        extra: set[tuple[int | None, int | None]] = {
            (one.pid, one.gpu) for one in by_rank[None] if one.host == host.name
        }
        extra |= {(usage.pid, one.gpu) for usage in host.ranks for one in contexts[usage.rank] or () if not one.working}
        gpus += (host_gpus := list_gpus(host, extra))
        cards: dict[int | None, Gpu] = {gpu.index: gpu for gpu in host_gpus} if host.cards.gpus else {}
        for usage in host.ranks:
            card = cards.get(host.gpus[usage.rank])
            why_unknown = Reason.PID_NOT_LISTED if host.cards.listing and not host.holdings_of(usage) else how_to_record
            memory = _rank_memory(
                usage, host, card, contexts[usage.rank], why_unknown if may_use_gpus else Reason.NO_GPU
            )
            memory = _with_job_peak(memory, usage, int(peaks.get(usage.rank, 0)))
            snapshot = snapshots.get(usage.rank)
            ranks[usage.rank] = replace(memory, snapshot=snapshot_totals(snapshot)) if snapshot else memory
            placements[usage.rank] = _placement(usage, host, card)
    ranks = dict(sorted(ranks.items()))
    return MemoryAccount(
        ranks=ranks,
        usages=usages,
        placements=placements,
        hosts=hosts,
        gpus=_with_failed_cards(gpus, current, keep_listed=bool(run.ranks)),
        failures=failures,
        summary=_summary(evidence, usages, ranks, by_rank[None], failures),
        may_use_gpus=may_use_gpus,
        problems=tuple(problems),
    )


def _failures_in(snapshots: dict[int, Snapshot], usages: dict[int, Usage]) -> Iterator[OomMessage]:
    for rank, snapshot in snapshots.items():
        if message := snapshot.out_of_memory:
            device = usages[rank].device if rank in usages else None
            speaker = replace(message.speaker, rank=rank)
            yield replace(message, speaker=speaker, total_bytes=message.total_bytes or (device and device.total_bytes))


def _distinct(listings: Iterable[Iterable[UnattributedContext]]) -> list[UnattributedContext]:
    """Several listings can show one context, and not all of them name their host."""
    kept: dict[tuple[int, int, str | None], UnattributedContext] = {}
    for context in chain.from_iterable(listings):
        if (context.pid, context.gpu, None) not in kept:
            kept.setdefault((context.pid, context.gpu, context.host and short_name(context.host)), context)
    return list(kept.values())


def _with_failed_cards(gpus: list[Gpu], failures: list[Failure], keep_listed: bool) -> tuple[Gpu, ...]:
    """A card is shown as it was at the crash, unless the ranks' own figures rest on another list of its processes."""
    places: dict[tuple[int | None, str | None], list[int]] = defaultdict(list)
    for at, gpu in enumerate(gpus):
        # A message that names no host fits any card, and a card without a host fits any message.
        places[gpu.index, None].append(at)
        places[gpu.index, short_name(gpu.host or "")].append(at)
    added: dict[tuple[str | None, int | None], Gpu] = {}
    for card in (failure.gpu for failure in failures if failure.gpu):
        same = places[card.index, card.host and short_name(card.host)] or places[card.index, ""]
        if not same:
            added.setdefault((card.host, card.index), card)
        elif len(same) == 1 and card.processes and not (keep_listed and gpus[same[0]].processes):
            gpus[same[0]] = replace(card, host=gpus[same[0]].host, name=gpus[same[0]].name)
    return (*gpus, *added.values())


def _summary(
    evidence: Evidence,
    usages: dict[int, Usage],
    ranks: dict[int, RankMemory],
    unattributed: list[UnattributedContext],
    failures: list[Failure],
) -> Memory:
    sizes = [memory.bucket_bytes for memory in ranks.values() if memory.bucket_bytes]
    unknown: dict[str, str] = {"buckets_equal": Reason.BUCKETS_OF_ONE_RANK} if ranks and len(sizes) < 2 else {}
    saving_bytes = None
    if evidence.run.ranks:
        reduction, tensors = evidence.reference.reduction, usages[evidence.reference_rank].tensors
        if tensors.duplicate_bytes is None:
            unknown["view_saving_bytes"] = tensors.gradients.note if reduction.has_reducer else tensors.buckets.note
        elif reduction.accumulates:
            # After the default `zero_grad`, passes under `no_sync` accumulate into gradients of their own.
            saving_bytes = 0
        else:
            at_peak_bytes = peak_saving_bytes(usages.values())
            saving_bytes = tensors.duplicate_bytes if at_peak_bytes is None else at_peak_bytes
    return Memory(
        buckets_equal=len(set(sizes)) == 1 if len(sizes) > 1 else None,
        view_saving_bytes=saving_bytes,
        unattributed_contexts=tuple(unattributed),
        growth=find_growth(usages, ranks),
        fragmentation=find_fragmentation(usages, ranks),
        out_of_memory=tuple(failure.report for failure in failures[:_MOST_FAILURES]),
        out_of_memory_ranks=tuple(sorted(one.report.rank for one in failures if one.report.rank is not None)),
        unknown=unknown,
    )


def peak_saving_bytes(usages: Iterable[Usage]) -> int | None:
    """Return by how much bucket views would lower the highest peak, if the blocks can be replayed with them."""
    peaks = [usage.peak for usage in usages if usage.peak]
    if not peaks or any(peak.view_saving_bytes is None for peak in peaks):
        return None
    with_views = max(peak.at_peak.bytes - (peak.view_saving_bytes or 0) for peak in peaks)
    return max(peak.at_peak.bytes for peak in peaks) - with_views


def _placement(usage: Usage, host: Host, card: Gpu | None) -> Placement:
    gpu = host.gpus[usage.rank]
    if gpu is None and usage.visible_gpus > 1:
        gpu = usage.ordinal
    name = (usage.device.name if usage.device else None) or (card.name if card and host.cards.is_of_this_run else None)
    return Placement(usage.host or host.name, usage.pid, gpu, name)


def _rank_memory(
    usage: Usage, host: Host, card: Gpu | None, contexts: tuple[ExtraContext, ...] | None, why_unknown: str
) -> RankMemory:
    stack = stack_parts(usage, host, card)
    tensors = usage.tensors
    allocated, reserved = _peaks(usage)
    figures = {
        "parameter_bytes": tensors.parameters,
        "gradient_bytes": tensors.gradients,
        "bucket_bytes": tensors.buckets,
        "optimizer_bytes": tensors.optimizer,
        "peak_allocated_bytes": allocated,
        "peak_reserved_bytes": reserved,
    }
    unknown = {key: figure.note for key, figure in figures.items() if figure.size_bytes is None}
    growth = usage.peak.growth if usage.peak else None
    if usage.peak is None:
        unknown["at_peak"] = allocated.note if usage.allocator is None else Reason.NO_ALLOCATOR_EVENTS
    if growth is None:
        unknown["growth_bytes_per_step"] = unknown.get("at_peak", Reason.GROWTH_NEEDS_STEPS)
    if contexts is None:
        unknown["extra_contexts"] = why_unknown
    card_bytes = card.total_bytes if card and stack.scope == "gpu" and not usage.on_mig else None
    capacity_bytes = card_bytes or (usage.device.total_bytes if usage.device else None)
    return RankMemory(
        parameter_bytes=tensors.parameters.size_bytes,
        gradient_bytes=tensors.gradients.size_bytes,
        bucket_bytes=tensors.buckets.size_bytes,
        optimizer_bytes=tensors.optimizer.size_bytes,
        peak_allocated_bytes=allocated.size_bytes,
        peak_reserved_bytes=reserved.size_bytes,
        extra_contexts=contexts,
        parts=stack.parts,
        total_bytes=stack.total_bytes,
        scope=stack.scope,
        capacity_bytes=capacity_bytes,
        tight=_is_tight(usage, stack, capacity_bytes),
        at_peak=usage.peak.at_peak if usage.peak else None,
        growth_bytes_per_step=growth.bytes_per_step if growth else None,
        notes=(*tensors.notes, *([allocated.note] if usage.allocator else []), *stack.notes),
        sources={key: figure.source for key, figure in figures.items() if figure.size_bytes is not None},
        unknown=unknown,
    )


def _peaks(usage: Usage) -> tuple[Figure, Figure]:
    allocator = usage.allocator
    if allocator is None:
        unknown = Figure(None, Reason.EVENTS_WITHOUT_TOTALS if usage.lacks_totals else Reason.NO_ALLOCATOR_TOTALS)
        return unknown, unknown
    note: str = Reason.PEAK_SINCE_START if allocator.source == "recorded" else Reason.PEAK_OF_WINDOW
    note = allocator.note or (note if usage.on_gpu else Reason.CPU_TOTALS)
    return (
        Figure(allocator.peak_allocated_bytes, note, allocator.source),
        Figure(allocator.peak_reserved_bytes, Reason.NO_RESERVED, allocator.source),
    )


def _with_job_peak(memory: RankMemory, usage: Usage, in_history_bytes: int) -> RankMemory:
    gpu, in_window_bytes = recorded_gpu(usage.record, usage.ordinal), memory.peak_allocated_bytes or 0
    most_bytes = max(gpu.allocator.peak_allocated_bytes if gpu and gpu.allocator else 0, in_history_bytes)
    if not most_bytes:
        return memory
    if most_bytes > in_window_bytes > 0:
        note = f"Outside the window, `max_memory_allocated` rose {format_bytes(most_bytes - in_window_bytes)} higher."
        memory = replace(memory, notes=(*memory.notes, note))
    return replace(memory, job_peak_allocated_bytes=max(most_bytes, in_window_bytes))


def _is_tight(usage: Usage, stack: Stack, capacity_bytes: int | None) -> bool:
    recorded = recorded_gpu(usage.record, usage.ordinal)
    if recorded and recorded.allocator and recorded.allocator.retries:
        return True
    needed_bytes = sum(part.bytes for part in stack.parts if part.category != "cache")
    return bool(capacity_bytes and needed_bytes >= FULL_SHARE * capacity_bytes)
