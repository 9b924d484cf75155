"""Describe each collective from whichever of its events says the most."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from ddp_buckets_plugin.model.collective import POINT_TO_POINT, Collective
from ddp_buckets_plugin.model.columns import take
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import Step, TraceHeader
from ddp_buckets_plugin.readers.traces.calls import CallEvents, dispatch_tensors, gather_calls
from ddp_buckets_plugin.readers.traces.device import Kernels
from ddp_buckets_plugin.readers.traces.events import CallArgs
from ddp_buckets_plugin.readers.traces.header import MAX_WORLD_SIZE
from ddp_buckets_plugin.readers.traces.host import HostEvents
from ddp_buckets_plugin.readers.traces.inputs import checked_elements, dtype_of
from ddp_buckets_plugin.readers.traces.vocabulary import HOST_BACKENDS, NODE_PREFIX, EventKind, operation_of

Value = TypeVar("Value")

_NOTHING = CallArgs()
_PEER_IN_LABEL = re.compile(r"(?:->|<-) ?(\d+)$")


def read_collectives(
    host: HostEvents, kernels: Kernels, header: TraceHeader, steps: tuple[Step, ...]
) -> tuple[tuple[Collective, ...], list[Collective], int]:
    """Return all collectives in launch order, those that the host's threads carried, and the kernels that have none."""
    backends = [entry.rpartition(":")[2] for entry in (header.backend or "").split(",")]
    calls = gather_calls(host, kernels, backends, [step.start_us for step in steps])
    seen = Counter(call.backend for call in calls if call.work and "::" not in call.work.name)
    usual_backend = max(seen, key=seen.__getitem__, default=None) or backends[-1] or "c10d"
    record_users = Counter(call.parameters for call in calls)
    collectives = []
    for call, caller in zip(calls, _callers(host, calls), strict=True):
        record = call.parameters.args if call.parameters else _NOTHING
        kernel = host.collected.communication_kernels.get(call.kernels[0], _NOTHING) if call.kernels else _NOTHING
        args = record if record.collective else kernel
        # An uneven gather is one record around several broadcasts; the record's size is none of theirs.
        sizes = _NOTHING if call.parameters and record_users[call.parameters] > 1 else args
        backend = call.backend or ("nccl" if kernel is not _NOTHING else usual_backend)
        collectives.append(_describe(call, args, sizes, header, backend, _span(call, kernels), caller))
    on_host = [
        collective
        for collective, call in zip(collectives, calls, strict=True)
        if collective.start_us is not None and not call.kernels
    ]
    return tuple(collectives), on_host, len(kernels.communication_rows) - len({r for c in calls for r in c.kernels})


def _describe(
    call: CallEvents,
    args: CallArgs,
    sizes: CallArgs,
    header: TraceHeader,
    backend: str,
    span_us: tuple[float, float] | tuple[None, None],
    caller: str | None,
) -> Collective:
    dispatched = (operation_of(call.dispatch.name.partition("::")[2]) if call.dispatch else None) or call.operation
    given, returned = dispatch_tensors(call.dispatch, dispatched) if call.dispatch else ((), ())
    labelled = tuple(tensor for tensors in call.work.inputs for tensor in tensors) if call.work else ()
    # NCCL makes a barrier of a one-element all-reduce.
    operation = "barrier" if call.dispatch and call.dispatch.name == "c10d::barrier" else call.operation
    name = call.work.name.partition(" ")[0] if call.work else f"{backend}:{call.operation}"
    if (operation, dispatched) == ("all_reduce", "reduce_scatter"):  # gloo makes one of the other.
        operation, name = "reduce_scatter", f"{backend}:reduce_scatter"
    # Another library's operator lists its buffers after its input.
    tensors = (labelled[:1] if "::" in name else labelled) or given
    flags = [value for value in call.dispatch.args.values or () if value in ("True", "False")] if call.dispatch else []
    group = _first([args.group, args.group_id])
    group_name = None if group is None else str(group)
    # The dimensions of a sparse tensor are those of the dense one, not of what is sent.
    elements = None if operation == "sparse_all_reduce" else _first([checked_elements(sizes.elements), _sum(tensors)])
    return Collective(
        name=name,
        operation=operation,
        launch_us=call.launch_us,
        start_us=span_us[0],
        end_us=span_us[1],
        elements=elements,
        output_elements=_first(
            [checked_elements(sizes.output_elements), _sum(returned) if dispatched == operation else None]
        ),
        dtype=_first([dtype_of(args.dtype), *(tensor.dtype for tensor in tensors)]),
        shape=tensors[0].shape if tensors else None,
        group=group_name,
        group_size=_within(args.group_size, 1, MAX_WORLD_SIZE)
        or next((each.size for each in header.groups if each.name == group_name), None),
        sequence=_within(args.sequence, 0, 1 << 62),
        peer=_peer(call, args, header, group_name) if operation in POINT_TO_POINT else None,
        caller=caller,
        is_async=flags[-1] == "True" if flags else None,
        root=_rank_argument(call) if operation == "broadcast" else None,
    )


def _first(values: Iterable[Value | None]) -> Value | None:
    for value in values:
        if value is not None:
            return value
    return None


def _within(value: int | None, low: int, high: int) -> int | None:
    return value if value is not None and low <= value <= high else None


def _sum(tensors: tuple[Tensor, ...]) -> int | None:
    return sum(tensor.elements for tensor in tensors) if tensors else None


def _span(call: CallEvents, kernels: Kernels) -> tuple[float, float] | tuple[None, None]:
    if call.kernels:
        return min(map(kernels.start_us.item, call.kernels)), max(map(kernels.end_us.item, call.kernels))
    if call.work and call.backend in HOST_BACKENDS and call.work.args.finished is not False:
        return call.work.start_us, call.work.end_us
    return None, None


def _peer(call: CallEvents, args: CallArgs, header: TraceHeader, group: str | None) -> int | None:
    """Return the other side's rank in the whole job. Only the record has that; the rest count within the group."""
    peer = _within(args.destination if call.operation == "send" else args.source, 0, MAX_WORLD_SIZE)
    if peer is not None:
        return peer
    if call.work and (match := _PEER_IN_LABEL.search(call.work.name)):
        peer = int(match[1])
    elif call.dispatch and call.dispatch.name in ("c10d::send", "c10d::recv_"):
        peer = _rank_argument(call)
    members = next((each.ranks for each in header.groups if each.name == group), None)
    return members[peer] if members and peer is not None and peer < len(members) else peer


def _rank_argument(call: CallEvents) -> int | None:
    """The dispatcher's operators take the other rank after the tensors and the group."""
    text = "".join(map(str, (call.dispatch.args.values or ())[2:3])) if call.dispatch else ""
    return int(text) if re.fullmatch(r"[0-9]{1,7}", text) else None


def _callers(host: HostEvents, calls: list[CallEvents]) -> list[str | None]:
    if not calls:
        return []
    spans = host.spans(*host.node_roles, EventKind.ACCUMULATE, EventKind.SYNC_BATCH_NORM)
    threads, times_us = np.array([call.thread for call in calls]), np.array([call.launch_us for call in calls])
    # Half a tick later, so that a call in the same microsecond as the end of an operator lies outside it.
    names = take(spans.name, spans.around(threads, times_us + 0.5), -1).tolist()
    callers: dict[int, str | None] = {
        name: host.names[name].removeprefix(NODE_PREFIX).removeprefix("torch::autograd::")
        for name in set(names)
        if name >= 0 and host.collected.names.roles[name] != EventKind.GRADIENT_NODE
    }
    return [callers.get(name) for name in names]
