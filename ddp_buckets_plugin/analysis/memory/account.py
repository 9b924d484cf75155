"""Account for each rank's memory and each GPU's, from whatever evidence the run has."""

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.memory.blocks import Category, allocator_blocks, with_gradients
from ddp_buckets_plugin.analysis.memory.cards import JoinedHost, join_host
from ddp_buckets_plugin.analysis.memory.contexts import (
    attribution_note,
    extra_contexts,
    list_gpus,
    unattributed_contexts,
)
from ddp_buckets_plugin.analysis.memory.hosts import group_by_host
from ddp_buckets_plugin.analysis.memory.parts import Stack, other_processes, stack_parts
from ddp_buckets_plugin.analysis.memory.summary import HOW_TO_RECORD_CONTEXTS, Placement, buckets_equal, describe_memory
from ddp_buckets_plugin.analysis.memory.usage import CPU_TOTALS, Usage, allocator_device, recorded_gpu
from ddp_buckets_plugin.analysis.strategies.holdings import ADD_RECORDER, Figure
from ddp_buckets_plugin.model.capture import Capture
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.trace import Trace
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
    usages = {rank: replace(own.usage, rank=rank) for rank, own in run.ranks.items()}
    ranks_missing = (run.world_size or 0) > len(usages)
    grouped, problems = group_by_host(list(usages.values()), run.all_of(Capture), ranks_missing)
    hosts = [join_host(host) for host in grouped]
    ranks_unplaced = any(process.pid is None for host in hosts for process in host.rank_processes.values())
    ranks: dict[int, RankMemory] = {}
    placements: dict[int, Placement] = {}
    gpus: list[Gpu] = []
    unattributed: list[UnattributedContext] = []
    for host in hosts:
        homes = {process.gpu for process in host.rank_processes.values()}
        contexts = {usage.rank: extra_contexts(host, usage, homes) for usage in host.ranks}
        strays = unattributed_contexts(host, ranks_missing, ranks_unplaced)
        host_gpus = list_gpus(host, contexts, strays)
        cards: dict[int | None, Gpu] = {gpu.index: gpu for gpu in host_gpus} if host.cards.gpus else {}
        for usage in host.ranks:
            card = cards.get(host.rank_processes[usage.rank].gpu)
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
    gpu = host.rank_processes[usage.rank].gpu
    if gpu is None and usage.visible_gpus > 1:
        gpu = usage.ordinal
    name = (usage.device.name if usage.device else None) or (card.name if card else None)
    others = other_processes(usage.rank, card, bool(host.holdings_of(usage.rank))) if card else []
    return Placement(usage.host or host.name, usage.pid, gpu, name, others)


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
    sentences = describe_memory(ranks, placements, unattributed, captured=any(host.cards.listing for host in hosts))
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
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    duplicate_bytes = usage.tensors.duplicate_bytes
    if duplicate_bytes is None:
        reason = usage.tensors.gradients.note if reduction.has_reducer else usage.tensors.buckets.note
        return replace(summary, unknown=summary.unknown | {"view_saving_bytes": reason})
    # After the default `zero_grad`, passes under `no_sync` accumulate into gradients of their own, views or not.
    saving_bytes = 0 if reduction.accumulates else duplicate_bytes
    peak_bytes = _peak_saving_bytes(trace, reduction, saving_bytes) if saving_bytes else 0
    reason = "It takes `profile_memory=True`, `record_shapes=True` and one backward pass in each step."
    return replace(
        summary,
        duplicate_gradient_bytes=duplicate_bytes,
        view_saving_bytes=saving_bytes,
        view_peak_saving_bytes=peak_bytes,
        unknown=summary.unknown | ({"view_peak_saving_bytes": reason} if peak_bytes is None else {}),
    )


def _peak_saving_bytes(trace: Trace, reduction: Reduction, saving_bytes: int) -> int | None:
    """With views a gradient lives only until its hook has copied it, so a peak before the gradients stays."""
    blocks, passes = allocator_blocks(trace.allocations, allocator_device(trace)), reduction.passes
    one_per_step = 0 < len({backward.step for backward in passes}) == len(passes)
    if not (blocks and one_per_step and all(any(bucket.slots for bucket in one.buckets) for one in passes)):
        return None
    blocks, copied = with_gradients(blocks, trace, reduction)
    is_gradient = blocks.category == Category.GRADIENT
    if not is_gradient.any() or reduction.setups_repeat:
        # With `set_to_none=False` the gradients are there at every moment. Without a steady step, assume so.
        return saving_bytes
    # Before the first pass, the window may still show the gradients of a step that it does not show.
    first = max(int(copied[is_gradient].min()) - 1, 0)
    return min(blocks.peak_bytes(first) - blocks.with_freed(is_gradient, copied).peak_bytes(first), saving_bytes)
