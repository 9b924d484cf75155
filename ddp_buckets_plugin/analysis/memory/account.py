"""Account for each rank's memory and each GPU's, from whatever evidence the run has."""

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.memory.contexts import extra_contexts, unattributed_contexts
from ddp_buckets_plugin.analysis.memory.gpus import attribution_note, list_gpus
from ddp_buckets_plugin.analysis.memory.hosts import group_by_host
from ddp_buckets_plugin.analysis.memory.joining import JoinedHost, join_host
from ddp_buckets_plugin.analysis.memory.parts import Stack, stack_parts
from ddp_buckets_plugin.analysis.memory.summary import HOW_TO_RECORD_CONTEXTS, Placement, buckets_equal, describe_memory
from ddp_buckets_plugin.analysis.memory.tensors import ADD_RECORDER, Figure
from ddp_buckets_plugin.analysis.memory.usage import CPU_TOTALS, Usage, recorded_gpu, usage_of
from ddp_buckets_plugin.analysis.memory.views import peak_saving_bytes
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.schema.memory import ExtraContext, Gpu, Memory, RankMemory, UnattributedContext

#: From this share of a card in use, the allocator's cache aside, a larger batch or a long sequence may not fit.
_TIGHT_SHARE = 0.9
#: With a capture for each of many hosts, further notes would repeat the same thing.
_MOST_NOTES = 8


class MemoryAccount(Struct, frozen=True, kw_only=True):
    ranks: dict[int, RankMemory]
    gpus: tuple[Gpu, ...]
    summary: Memory
    placements: dict[int, Placement]
    problems: tuple[Problem, ...]


def account_memory(evidence: Evidence) -> MemoryAccount:
    run = evidence.run
    usages = {rank: usage_of(rank, trace, evidence.reductions[rank]) for rank, trace in run.traces.items()}
    ranks_missing = (run.world_size or 0) > len(usages)
    grouped, problems = group_by_host(list(usages.values()), run.captures, ranks_missing)
    hosts = [join_host(host) for host in grouped]
    ranks_unplaced = any(seat.pid is None for host in hosts for seat in host.seats.values())
    ranks: dict[int, RankMemory] = {}
    placements: dict[int, Placement] = {}
    gpus: list[Gpu] = []
    unattributed: list[UnattributedContext] = []
    for host in hosts:
        homes = {seat.gpu for seat in host.seats.values()}
        contexts = {usage.rank: extra_contexts(host, usage, homes) for usage in host.ranks}
        strays = unattributed_contexts(host, ranks_missing, ranks_unplaced)
        host_gpus = list_gpus(host, contexts, strays)
        cards: dict[int | None, Gpu] = {gpu.index: gpu for gpu in host_gpus} if host.cards.gpus else {}
        for usage in host.ranks:
            card = cards.get(host.seats[usage.rank].gpu)
            ranks[usage.rank] = _rank_memory(usage, host, card, contexts[usage.rank])
            placements[usage.rank] = _placement(usage, host, card)
        gpus += host_gpus
        unattributed += strays
    ranks = dict(sorted(ranks.items()))
    summary = _summary(ranks, placements, hosts, unattributed)
    if usages:
        summary = _with_view_saving(summary, evidence, usages[evidence.reference_rank])
    return MemoryAccount(
        ranks=ranks, gpus=tuple(gpus), summary=summary, placements=placements, problems=tuple(problems)
    )


def _placement(usage: Usage, host: JoinedHost, card: Gpu | None) -> Placement:
    gpu = host.seats[usage.rank].gpu
    if gpu is None and usage.visible_gpus > 1:
        gpu = usage.ordinal
    name = (usage.device.name if usage.device else None) or (card.name if card else None)
    return Placement(usage.host or host.name, usage.pid, gpu, name)


def _rank_memory(
    usage: Usage, host: JoinedHost, card: Gpu | None, contexts: tuple[ExtraContext, ...] | None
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
    if contexts is None:
        unknown["extra_contexts"] = f"Not recorded: a trace does not show an idle context. {HOW_TO_RECORD_CONTEXTS}"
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
        notes=(*tensors.notes, *([allocated.note] if usage.allocator else []), *stack.notes),
        sources={key: figure.source for key, figure in figures.items() if figure.size_bytes is not None},
        unknown=unknown,
    )


def _peaks(usage: Usage) -> tuple[Figure, Figure]:
    allocator = usage.allocator
    if allocator is None:
        unknown = Figure(
            None,
            "The trace has no allocator totals for the rank's device. Profile with `profile_memory=True` on a current "
            f"PyTorch, or add {ADD_RECORDER}.",
        )
        return unknown, unknown
    span = "the profiled window" if allocator.source == "measured" else "the time from the start to the record"
    note = f"The allocator's peak covers {span}." if usage.on_gpu else CPU_TOTALS
    return (
        Figure(allocator.peak_allocated_bytes, note, allocator.source),
        Figure(allocator.peak_reserved_bytes, "This allocator does not report reserved memory.", allocator.source),
    )


def _is_tight(usage: Usage, stack: Stack, capacity_bytes: int | None) -> bool:
    recorded = recorded_gpu(usage.record, usage.ordinal)
    if recorded and recorded.allocator and recorded.allocator.retries:
        return True
    needed_bytes = sum(part.bytes for part in stack.parts if part.category != "cache")
    return bool(capacity_bytes and needed_bytes >= _TIGHT_SHARE * capacity_bytes)


def _summary(
    ranks: dict[int, RankMemory],
    placements: dict[int, Placement],
    hosts: list[JoinedHost],
    unattributed: list[UnattributedContext],
) -> Memory:
    notes = list(dict.fromkeys(note for host in hosts for note in (attribution_note(host), *host.cards.notes) if note))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES:,} more notes on other hosts are left out."]
    sentences = describe_memory(ranks, placements, unattributed, captured=any(host.cards.sighting for host in hosts))
    equal = buckets_equal(ranks)
    return Memory(
        summary=sentences.summary,
        headline=sentences.headline,
        buckets_equal=equal,
        unattributed_contexts=tuple(unattributed),
        notes=tuple(notes),
        unknown={"buckets_equal": "It takes the bucket sizes of two ranks or more."} if equal is None else {},
    )


def _with_view_saving(summary: Memory, evidence: Evidence, usage: Usage) -> Memory:
    trace, reduction = evidence.run.traces[usage.rank], evidence.reductions[usage.rank]
    duplicate_bytes = usage.tensors.duplicate_bytes
    if duplicate_bytes is None:
        reason = usage.tensors.gradients.note if reduction.is_ddp else usage.tensors.buckets.note
        return replace(summary, unknown=summary.unknown | {"view_saving_bytes": reason})
    # After the default `zero_grad`, passes under `no_sync` accumulate into gradients of their own, views or not.
    saving_bytes = 0 if reduction.accumulates else duplicate_bytes
    peak_bytes = peak_saving_bytes(trace, reduction) if saving_bytes else 0
    reason = "It takes `profile_memory=True`, `record_shapes=True` and one backward pass in each step."
    return replace(
        summary,
        duplicate_gradient_bytes=duplicate_bytes,
        view_saving_bytes=saving_bytes,
        view_peak_saving_bytes=None if peak_bytes is None else min(peak_bytes, saving_bytes),
        unknown=summary.unknown | ({"view_peak_saving_bytes": reason} if peak_bytes is None else {}),
    )
