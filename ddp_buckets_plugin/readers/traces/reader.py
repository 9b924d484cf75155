"""Read one PyTorch profiler trace."""

import ctypes
import sys
from collections import Counter, defaultdict
from copy import copy
from functools import cache, partial
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.errors import OverLimitError
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.readers.traces.batches import read_batches
from ddp_buckets_plugin.readers.traces.buffers import writes_buffers
from ddp_buckets_plugin.readers.traces.collectives import read_collectives
from ddp_buckets_plugin.readers.traces.collector import Collector, drop_recorders_work, rebase
from ddp_buckets_plugin.readers.traces.device import (
    Kernels,
    communication_activity,
    compute_activity,
    copy_activity,
    read_allocations,
    without_blocking_calls,
)
from ddp_buckets_plugin.readers.traces.document import JsonDocument
from ddp_buckets_plugin.readers.traces.gradients import read_activation_leaves, read_gradients
from ddp_buckets_plugin.readers.traces.header import may_have, read_header, read_record
from ddp_buckets_plugin.readers.traces.holdups import read_holdups
from ddp_buckets_plugin.readers.traces.host import HostEvents
from ddp_buckets_plugin.readers.traces.layers import read_layer_calls
from ddp_buckets_plugin.readers.traces.libraries import read_library_marks
from ddp_buckets_plugin.readers.traces.losses import is_thinned, steps_without_kernels
from ddp_buckets_plugin.readers.traces.merged import batches_by_rank, least_world_size, names_ranks, shared_members
from ddp_buckets_plugin.readers.traces.operators import outermost_operators, read_operators
from ddp_buckets_plugin.readers.traces.origins import read_origins
from ddp_buckets_plugin.readers.traces.phases import count_processes, inferred_steps, marked_steps, read_phases
from ddp_buckets_plugin.readers.traces.sniff import has_trace_name, has_trace_suffix
from ddp_buckets_plugin.readers.traces.source import Damage, text_blocks
from ddp_buckets_plugin.readers.traces.stages import received_leaves
from ddp_buckets_plugin.readers.traces.updates import read_follow_ups, read_updates
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind

#: Small enough to stay in the processor's cache, large enough to spread the cost of each call to numpy.
BLOCK_BYTES = 1 << 19
#: How much freed memory glibc is made to keep for the next block.
_KEPT_BYTES = 8 * BLOCK_BYTES
#: Only after a trace of more text than this is that memory given back.
_LARGE_BYTES = 64 * BLOCK_BYTES
_DEFAULT_LIMITS = Limits()
#: Chrome's format has other writers, TensorFlow's profiler among them. Only Kineto writes these keys.
_KINETO_KEYS = frozenset({"deviceProperties", "distributedInfo", "baseTimeNanoseconds", "traceName"})
_GPU_ONLY = "has kernels but no operators, so it shows no steps or buckets. Add `ProfilerActivity.CPU` to `activities`."
_NO_OPERATORS = "has no PyTorch operators or kernels. Check the profiler's `schedule` and `activities`."


def read_trace(stream: BinaryIO, file: str, limits: Limits = _DEFAULT_LIMITS) -> Trace | Problem | None:
    """As ``read_traces``, but of a file that merges several ranks only the first."""
    traces = read_traces(stream, file, limits)
    return traces[0] if isinstance(traces, list) else traces


def read_traces(stream: BinaryIO, file: str, limits: Limits = _DEFAULT_LIMITS) -> list[Trace] | Problem | None:
    """Return the trace of each rank in a file, a problem if it holds nothing usable, or None if it is no trace at all.

    ``file`` is the name to report. The stream is read once, from where it stands, and need not seek. Its
    OSError is the caller's to handle.
    """
    _keep_freed_blocks()
    damage = Damage()
    # An event's size is checked between blocks.
    block_bytes = min(BLOCK_BYTES, limits.event_bytes // 8 + 1)
    document = JsonDocument(text_blocks(stream, limits, damage, block_bytes), limits, damage)
    try:
        has_events = document.open()
        collected, by_rank = _collect(document, has_events)
        _return_freed_blocks(document)
        keys = document.members.keys()
        # Without work a rank has no place in any window, so it is only named. One process alone is still a run.
        stands_alone = has_events and damage.complete and _KINETO_KEYS & keys and "distributedInfo" not in keys
        if by_rank or _has_work(collected) or stands_alone:
            if by_rank:
                results = _interpret_ranks(by_rank, document.members, damage, file)
            else:
                results = [_interpret(collected, document.members, damage, file)]
            problem = next((one for one in results if isinstance(one, Problem)), None)
            return problem or [one for one in results if isinstance(one, Trace)]
    except OverLimitError as error:
        return ProblemKind.OVER_LIMIT.at(file, f"{file} was not read: {error}.")
    return _explain_nothing(document, has_events, damage, file)


def _collect(document: JsonDocument, has_events: bool) -> tuple[Collector, dict[int, Collector]]:
    """Return the events of an ordinary trace, and apart, by rank, those of a merged one."""
    create = partial(Collector, *(may_have(flag, document.members) for flag in ("with_stack", "profile_memory")))
    collected, by_rank = create(), defaultdict[int, Collector](create)
    for batch in document.batches() if has_events else ():
        if by_rank or (not _has_work(collected) and names_ranks(batch)):
            document.may_skim = False
            for rank, own in batches_by_rank(batch).items():
                by_rank[rank].add(own)
        else:
            collected.add(batch)
        del batch  # It would hold its text while the next is read.
    return collected, {rank: own for rank, own in by_rank.items() if _has_work(own)}


def _interpret_ranks(
    by_rank: dict[int, Collector], members: dict[str, bytes], damage: Damage, file: str
) -> list[Trace | Problem]:
    members, world_size = shared_members(members) if len(by_rank) > 1 else members, least_world_size(by_rank)
    return [_interpret(by_rank.pop(rank), members, copy(damage), file, (rank, world_size)) for rank in sorted(by_rank)]


def _has_work(collected: Collector) -> bool:
    return bool(collected.operators.rows or collected.kernels.rows or collected.memory.rows)


@cache
def _keep_freed_blocks() -> None:
    """Stop glibc from returning each block's memory to the system, which costs a sixth of the time in page faults.

    It keeps up to twice the largest allocation that it has seen freed. It does so for the life of the process.
    """
    bytes(_KEPT_BYTES)


def _return_freed_blocks(document: JsonDocument) -> None:
    """What glibc has kept is in pieces too small for the next stage, and would only add to its peak."""
    is_large = document.read_bytes > _LARGE_BYTES
    if is_large and sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _explain_nothing(document: JsonDocument, has_events: bool, damage: Damage, file: str) -> Problem | None:
    is_kineto = has_trace_suffix(file) or bool(_KINETO_KEYS & document.members.keys())
    if not (is_kineto or has_trace_name(file)):
        return None
    if damage.corrupt:
        return ProblemKind.UNREADABLE.at(file, f"{file} is damaged gzip data. Copy it again.")
    if damage.truncated:
        state = "is empty" if document.is_empty else "stops before its first operator"
        return ProblemKind.TRUNCATED.at(file, f"{file} {state}: it is still being written, or the job was interrupted.")
    if not document.is_json:
        return ProblemKind.UNREADABLE.at(file, f"{file} is named like a trace, but is neither JSON nor gzipped JSON.")
    if is_kineto and has_events and not document.is_bare_array:
        return ProblemKind.UNREADABLE.at(file, f"{file} {_NO_OPERATORS}")
    return None


def _interpret(
    collected: Collector, members: dict[str, bytes], damage: Damage, file: str, place: tuple[int, int] | None = None
) -> Trace | Problem:
    """``place`` is the rank and the least world size that the events of a merged file show."""
    header = read_header(members, file, collected.pid, rebase(collected))
    if place:
        world_size, rocm = max(place[1], header.world_size or 0), any(t.startswith("hip") for t in collected.texts)
        header = replace(header, rank=place[0], world_size=world_size, backend=header.backend or "undefined", rocm=rocm)
    drop_recorders_work(collected)
    host = HostEvents(collected)
    kernels = Kernels(host)
    if (processes := count_processes(host)) > 1:
        message = (
            f"{file} merges the traces of {processes} processes, and its events do not say their rank. Give each "
            "rank's own trace instead."
        )
        return ProblemKind.UNREADABLE.at(file, message)
    damage.untimed_kernels = kernels.untimed_count
    phases = read_phases(host, kernels)
    marks, is_gpu_only = marked_steps(host), kernels.present and not collected.operators.rows
    steps = marks or (inferred_steps(phases, _last_time_us(host)) if _has_work(collected) and not is_gpu_only else ())
    damage.thinned = damage.complete and is_thinned(host)
    if damage.complete and (untimed := steps_without_kernels(host, kernels, steps)):
        damage.steps_without_kernels = tuple(step.number for step in untimed)
        kernels.drop_launched_in(untimed)
        phases = read_phases(host, kernels)
    first_input, batches, layer_counts = read_batches(host, steps, phases)
    collectives, on_host, stray_kernels = read_collectives(host, kernels, header, steps)
    if header.backend == "undefined":  # The job let torch choose a backend for each device.
        used = Counter(call.name.partition(":")[0] for call in collectives)
        header = replace(header, backend=max(used.keys() - {"undefined"}, key=used.__getitem__, default=None))
    gradients, reducer, modules = read_gradients(host, kernels)

    problems, record = damage.problems(file), read_record(members, file)
    if isinstance(record, Problem):
        problems.append(record)
        record = None
    if not _has_work(collected):
        problems.append(ProblemKind.NO_OPERATORS.at(file, f"{file} {_NO_OPERATORS}"))
    if is_gpu_only:
        problems.append(ProblemKind.NO_OPERATORS.at(file, f"{file} {_GPU_ONLY}"))
    if collected.operators.rows and not collected.has_categories:
        message = (
            f"{file} comes from the legacy profiler, or a torch built without Kineto, so it has no rank, shapes "
            "or kernels. Profile with `torch.profiler` on an official build to get them."
        )
        problems.append(ProblemKind.LEGACY_EXPORT.at(file, message))
    compute, communication = compute_activity(host, kernels), communication_activity(kernels, on_host)
    has_kernels = kernels.present
    del kernels
    copies, library_marks = copy_activity(collected), read_library_marks(host, header)
    if not has_kernels and (set(library_marks.libraries) - {"flattening"} or library_marks.fills_in_hooks):
        compute = without_blocking_calls(compute, on_host)
    outermost = outermost_operators(host) if collected.memory.rows else None
    trace = Trace(
        file=file,
        header=header,
        record=record,
        problems=tuple(problems),
        complete=damage.complete,
        has_shapes=host.has_shapes,
        has_step_marks=bool(marks),
        has_kernels=has_kernels,
        compiled=host.has(EventKind.COMPILED),
        batch_size=first_input.shape[0] if first_input else None,
        steps=steps,
        phases=phases,
        collectives=collectives,
        compute=compute,
        communication=communication,
        copies=copies,
        holdups=read_holdups(host, phases, (compute, communication, copies), has_kernels),
        batches=batches,
        layer_counts=layer_counts,
        layer_calls=read_layer_calls(host, steps, phases),
        gradients=gradients,
        reducer=reducer,
        allocations=read_allocations(collected.memory),
        tensors=tuple(host.tensors),
        modules=modules,
        activation_leaves=read_activation_leaves(host, phases),
        first_input=first_input,
        has_stacks=bool((collected.frames["thread"] >= 0).any()),
        updates=read_updates(host, phases),
        follow_ups_us=read_follow_ups(host, phases),
        checkpoints_per_pass=len(host.spans(EventKind.CHECKPOINT)) // max(sum(p.kind == "backward" for p in phases), 1),
        thinned=damage.thinned,
        is_gpu_only=is_gpu_only,
        untimed_steps=damage.steps_without_kernels,
        stray_kernels=stray_kernels,
        scaler_updates_us=tuple(sorted(host.spans(EventKind.SCALER_UPDATE).start_us.tolist())),
        origins=None if outermost is None else read_origins(host, outermost),
        operators=read_operators(host, outermost) if outermost else None,
        replays_graphs=collected.replays_graphs,
        has_batch_norm="aten::batch_norm" in collected.names,
        writes_buffers=writes_buffers(host, phases),
        marks=library_marks,
    )
    return replace(trace, activation_leaves=trace.activation_leaves + received_leaves(trace))


def _last_time_us(host: HostEvents) -> float:
    return float(np.fmax.reduce(host.start_us + host.duration_us, initial=0.0))
