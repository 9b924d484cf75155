"""Account for each rank's memory and each GPU's from whatever evidence the run has."""

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.hosts import JoinedHost, group_by_host, join_host
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.crash import Snapshot
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.questions.memory.contexts import (
    age_note,
    attribution_note,
    extra_contexts,
    list_gpus,
    unattributed_contexts,
)
from ddp_buckets_plugin.questions.memory.differences import Placement, buckets_equal, describe_differences
from ddp_buckets_plugin.questions.memory.failures import add_logs
from ddp_buckets_plugin.questions.memory.outlook import with_outlook
from ddp_buckets_plugin.questions.memory.parts import Stack, other_processes, stack_parts
from ddp_buckets_plugin.questions.memory.snapshots import snapshot_totals, snapshots_by_rank, usage_from, with_snapshot
from ddp_buckets_plugin.rank.memory.peak import PeakSummary
from ddp_buckets_plugin.rank.memory.usage import CPU_TOTALS, Usage, recorded_gpu
from ddp_buckets_plugin.schema.memory import (
    ExtraContext,
    Gpu,
    Memory,
    RankMemory,
    UnattributedContext,
)
from ddp_buckets_plugin.strategies.strategy import ADD_RECORDER, Figure

#: From this share of a card in use, the allocator's cache aside, a larger batch or a long sequence may not fit.
_TIGHT_SHARE = 0.9
#: With a capture for each of many hosts, further notes would repeat the same thing.
_MOST_NOTES = 8
_MOST_FAILURES = 8
_HOW_TO_RECORD_CONTEXTS = (
    f"Save `nvidia-smi > nvidia-smi.txt` in the run's folder while the job runs, or add {ADD_RECORDER}."
)
#: The recorder cannot ask ROCm for contexts.
_HOW_TO_LOOK_ON_ROCM = "On ROCm, save `amd-smi process > amd-smi.txt` in the run's folder while the job runs."
_NO_GPU = "The traces show no use of a GPU."
_NEEDS_EVENTS = "The trace has no allocator events. Profile with `profile_memory=True`."


class MemoryAccount(Struct, frozen=True, kw_only=True):
    ranks: dict[int, RankMemory]
    gpus: tuple[Gpu, ...]
    summary: Memory
    placements: dict[int, Placement]
    problems: tuple[Problem, ...]


def account_memory(evidence: Evidence) -> MemoryAccount:
    run = evidence.run
    snapshots = snapshots_by_rank(run.all_of(Snapshot))
    usages = {
        rank: with_snapshot(replace(own.usage, rank=rank), snapshots.get(rank)) for rank, own in run.ranks.items()
    }
    usages = usages or {rank: usage_from(snapshot, rank) for rank, snapshot in snapshots.items()}
    ranks_missing = (run.world_size or 0) > len(usages)
    headers = [own.header for own in run.ranks.values()]
    traced_s = next((header.origin_ns / 1e9 for header in headers if header.origin_ns), None)
    grouped, problems = group_by_host(list(usages.values()), run.all_of(Capture), ranks_missing, traced_s)
    # A job on NCCL uses GPUs even if only the host was profiled.
    may_use_gpus = any(usage.on_gpu for usage in usages.values()) or {h.backend for h in headers} != {"gloo"}
    hosts = [join_host(host, may_use_gpus) for host in grouped]
    how_to_record = _HOW_TO_LOOK_ON_ROCM if any(header.rocm for header in headers) else _HOW_TO_RECORD_CONTEXTS
    how_to_record = how_to_record if may_use_gpus else ""
    ranks_unplaced = any(process.pid is None for host in hosts for process in host.rank_processes.values())
    ranks: dict[int, RankMemory] = {}
    placements: dict[int, Placement] = {}
    gpus: list[Gpu] = []
    unattributed: list[UnattributedContext] = []
    for host in hosts:
        homes = {process.gpu for process in host.rank_processes.values()}
        contexts = {usage.rank: extra_contexts(host, usage, homes) for usage in host.ranks}
        strays = unattributed_contexts(host, ranks_missing, ranks_unplaced, untraced=not run.ranks)
        host_gpus = list_gpus(host, contexts, strays)
        cards: dict[int | None, Gpu] = {gpu.index: gpu for gpu in host_gpus} if host.cards.gpus else {}
        for usage in host.ranks:
            card = cards.get(host.rank_processes[usage.rank].gpu)
            ranks[usage.rank] = _rank_memory(usage, host, card, contexts[usage.rank], how_to_record)
            placements[usage.rank] = _placement(usage, host, card)
        gpus += host_gpus
        unattributed += strays
    ranks = {
        rank: replace(memory, snapshot=snapshot_totals(snapshots[rank])) if rank in snapshots else memory
        for rank, memory in sorted(ranks.items())
    }
    logged = add_logs(run, snapshots, ranks, gpus, unattributed)
    summary = _summary(logged.ranks, placements, hosts, logged.unattributed, how_to_record)
    summary = replace(
        with_outlook(summary, run, usages, logged.ranks),
        out_of_memory=tuple(logged.failures[:_MOST_FAILURES]),
        out_of_memory_ranks=tuple(sorted(each.rank for each in logged.failures if each.rank is not None)),
        notes=(*summary.notes, *_file_notes(run, {snapshots[rank].file for rank in snapshots.keys() & usages})),
    )
    if run.ranks:
        summary = _with_view_saving(summary, evidence, usages)
    return MemoryAccount(
        ranks=logged.ranks, gpus=tuple(logged.gpus), summary=summary, placements=placements, problems=tuple(problems)
    )


def _file_notes(run: Run, shown_snapshots: set[str]) -> list[str]:
    notes = [capture.note for capture in run.all_of(Capture) if capture.note][:_MOST_NOTES]
    if left_out := [each.file for each in run.all_of(Snapshot) if each.file not in shown_snapshots]:
        others = f" and {counted(len(left_out) - 1, 'other snapshot')}" if left_out[1:] else ""
        notes.append(
            f"Not shown: {left_out[0]}{others}. A rank shows its fullest snapshot, and only if it has a trace or none "
            "has. A name such as `rank3.pickle` tells the rank."
        )
    return notes


def _placement(usage: Usage, host: JoinedHost, card: Gpu | None) -> Placement:
    gpu = host.rank_processes[usage.rank].gpu
    if gpu is None and usage.visible_gpus > 1:
        gpu = usage.ordinal
    name = (usage.device.name if usage.device else None) or (card.name if card else None)
    identified = bool(host.holdings_of(usage.rank))
    others = other_processes(usage.rank, card, identified) if card else []
    return Placement(usage.host or host.name, usage.pid, gpu, name, others, identified)


def _rank_memory(
    usage: Usage, host: JoinedHost, card: Gpu | None, contexts: tuple[ExtraContext, ...] | None, how_to_record: str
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
        unknown["at_peak"] = allocated.note if usage.allocator is None else _NEEDS_EVENTS
    if growth is None:
        unknown["growth_bytes_per_step"] = unknown.get(
            "at_peak", "Growth is judged on a trace of three steady steps or more."
        )
    if contexts is None:
        untied = None if host.holdings_of(usage.rank) else attribution_note(host)
        unrecorded = f"Not recorded: a trace does not show an idle context. {how_to_record}"
        unknown["extra_contexts"] = untied or (unrecorded if how_to_record else _NO_GPU)
    card_bytes = card.total_bytes if card and stack.scope == "gpu" and not usage.on_mig else None
    capacity_bytes = card_bytes or (usage.device.total_bytes if usage.device else None)
    return RankMemory(
        parameter_bytes=tensors.parameters.size_bytes,
        gradient_bytes=tensors.gradients.size_bytes,
        bucket_bytes=tensors.buckets.size_bytes,
        optimizer_bytes=tensors.optimizer.size_bytes,
        peak_allocated_bytes=allocated.size_bytes,
        peak_reserved_bytes=reserved.size_bytes,
        uncounted_gradient_bytes=usage.uncounted_gradient_bytes,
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
        unknown = Figure(
            None,
            "The trace has no allocator totals for the rank's device. Profile with `profile_memory=True` on a current "
            f"PyTorch, or add {ADD_RECORDER}.",
        )
        return unknown, unknown
    span = "the profiled window" if allocator.source == "measured" else "the time from the start to the record"
    note = allocator.note or (f"The allocator's peak covers {span}." if usage.on_gpu else CPU_TOTALS)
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
    how_to_record: str,
) -> Memory:
    of_hosts = (
        note
        for host in hosts
        for note in (attribution_note(host) if ranks else None, age_note(host), *host.cards.notes)
    )
    notes = list(dict.fromkeys(filter(None, of_hosts)))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES:,} more notes on other hosts are left out."]
    summary, headline = describe_differences(ranks, placements, unattributed, _why_no_contexts(hosts) or how_to_record)
    equal = buckets_equal(ranks)
    return Memory(
        summary=summary,
        headline=headline,
        buckets_equal=equal,
        unattributed_contexts=tuple(unattributed),
        notes=tuple(notes),
        unknown={"buckets_equal": "It takes the bucket sizes of two ranks or more."} if equal is None else {},
    )


def _why_no_contexts(hosts: list[JoinedHost]) -> str | None:
    captured = [host for host in hosts if host.cards.listing]
    if not captured:
        return None
    if all(host.foreign for host in captured):
        return "The saved list of processes is not of this run."
    if not any(host.is_of_this_run for host in captured):
        return "The saved list of processes may be of another job."
    return "The list of processes could not be tied to ranks."


def _with_view_saving(summary: Memory, evidence: Evidence, usages: dict[int, Usage]) -> Memory:
    reduction, usage = evidence.reference.reduction, usages[evidence.reference_rank]
    duplicate_bytes = usage.tensors.duplicate_bytes
    if duplicate_bytes is None:
        reason = usage.tensors.gradients.note if reduction.has_reducer else usage.tensors.buckets.note
        return replace(summary, unknown=summary.unknown | {"view_saving_bytes": reason})
    # After the default `zero_grad`, passes under `no_sync` accumulate into gradients of their own, views or not.
    saving_bytes = 0 if reduction.accumulates else duplicate_bytes
    peak_bytes = _peak_saving_bytes([each.peak for each in usages.values() if each.peak]) if saving_bytes else 0
    reason = "It takes `profile_memory=True`, `record_shapes=True` and one backward pass in each step."
    return replace(
        summary,
        duplicate_gradient_bytes=duplicate_bytes,
        view_saving_bytes=saving_bytes,
        view_peak_saving_bytes=peak_bytes,
        unknown=summary.unknown | ({"view_peak_saving_bytes": reason} if peak_bytes is None else {}),
    )


def _peak_saving_bytes(peaks: list[PeakSummary]) -> int | None:
    if not peaks or not all(peak.moments_with_views for peak in peaks):
        return None
    with_views = max(moment.at(1) for peak in peaks for moment in peak.moments_with_views)
    return max(peak.at_peak.bytes for peak in peaks) - with_views
