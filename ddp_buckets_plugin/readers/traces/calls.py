"""Gather the events that belong to one collective.

A call shows up to four times on the host and once on the device, each nested in the one before::

    c10d::allreduce_  >  record_param_comms  >  nccl:all_reduce  >  launch  ~  kernel

gloo has no record and no kernel, and its label lies on a worker thread, some time after the dispatcher's operator.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.collective import POINT_TO_POINT
from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.trace import NO_INDEX
from ddp_buckets_plugin.readers.traces.device import Kernels
from ddp_buckets_plugin.readers.traces.events import CallArgs
from ddp_buckets_plugin.readers.traces.host import HostEvents, Spans
from ddp_buckets_plugin.readers.traces.inputs import Inputs
from ddp_buckets_plugin.readers.traces.vocabulary import (
    HOST_BACKENDS,
    OUTPUT_FIRST,
    EventKind,
    communication_library,
    operation_in,
    operation_of,
)

_COALESCED = "coalesced"


class Mark(Struct, gc=False, eq=False):
    """One host event of a call."""

    name: str
    thread: int
    start_us: float
    end_us: float
    args: CallArgs
    inputs: Inputs


class CallEvents(Struct, kw_only=True, eq=False):
    operation: str
    #: The thread and time of the training code's call.
    thread: int
    launch_us: float
    dispatch: Mark | None = None
    parameters: Mark | None = None
    work: Mark | None = None
    #: Rows of the kernels' table.
    kernels: list[int] = []
    #: For a kernel outside any call, such as one replayed from a CUDA graph: whose it is.
    library: str | None = None

    @property
    def backend(self) -> str | None:
        return self.work.name.partition(":")[0] if self.work else self.library


def gather_calls(
    host: HostEvents, kernels: Kernels, backends: Sequence[str], step_starts_us: list[float]
) -> list[CallEvents]:
    """Return every call, in launch order. ``backends`` are those that the trace's header names."""
    dispatches, works = host.spans(EventKind.DISPATCH), host.spans(EventKind.WORK)
    records = host.spans(EventKind.PARAMETERS)
    records = records.where(np.array([host.collected.calls[row].collective != "wait" for row in records.rows], bool))
    works = works.where(_are_collectives(host, works, dispatches, set(backends)))
    dispatch_marks, record_marks = _marks(host, dispatches), _marks(host, records)

    labelled = []
    around = (spans.around(works.thread, works.start_us).tolist() for spans in (dispatches, records))
    for work, dispatch, record in zip(_marks(host, works), *around, strict=True):
        spelling = _spelling(work.name)
        operation = operation_of(spelling) or (operation_in(spelling) if "::" in work.name else None) or spelling
        origin = dispatch_marks[dispatch] if dispatch >= 0 else work
        call = CallEvents(operation=operation, thread=work.thread, launch_us=origin.start_us)
        call.work, call.dispatch = work, origin if dispatch >= 0 else None
        call.parameters = record_marks[record] if record >= 0 else None
        labelled.append(call)

    unlabelled = _unlabelled_calls(dispatches, dispatch_marks, {call.dispatch for call in labelled})
    for record, dispatch in zip(record_marks, dispatches.around(records.thread, records.start_us), strict=True):
        if dispatch in unlabelled:
            unlabelled[dispatch].parameters = record
    loose = _attach_kernels(host, kernels, (works, dict(enumerate(labelled))), (dispatches, unlabelled))
    # Without a process group, as under `nn.DataParallel`, each GPU has a kernel for what is one copy between them.
    loose = loose if any(backends) or labelled or unlabelled else []
    waiting = _pair_workers(labelled, list(unlabelled.values()), step_starts_us)
    calls = sorted(labelled + waiting + loose, key=lambda call: call.launch_us)
    return _share_batched_kernels(calls, step_starts_us)


def dispatch_tensors(dispatch: Mark, operation: str) -> Inputs:
    """Return the input and the output tensors of a dispatcher's operator."""
    # A barrier's tensor only tells the dispatcher the device.
    first, second, *_ = (*(dispatch.inputs if operation != "barrier" else ()), (), ())
    return (second, first) if operation in OUTPUT_FIRST else (first, ())


def _spelling(label: str) -> str:
    return label.partition(":")[2].partition(" ")[0]


def _marks(host: HostEvents, spans: Spans) -> list[Mark]:
    columns = (column.tolist() for column in (spans.rows, spans.name, spans.thread, spans.start_us, spans.end_us))
    return [
        Mark(host.names[name], thread, start_us, end_us, host.collected.calls[row], inputs)
        for row, name, thread, start_us, end_us, inputs in zip(*columns, host.inputs(spans.rows), strict=True)
    ]


def _are_collectives(host: HostEvents, labels: Spans, dispatches: Spans, backends: set[str]) -> np.ndarray:
    """Tell a backend's labels from a user's that happen to hold a colon."""
    known = []
    for name in set(labels.name.tolist()):
        backend, spelling = host.names[name].partition(":")[0], _spelling(host.names[name])
        is_backend = backend in HOST_BACKENDS or backend in backends or backend.endswith("ccl")
        if "::" in host.names[name] or (is_backend and (operation_of(spelling) or spelling == _COALESCED)):
            known.append(name)
    return among(labels.name, known) | (dispatches.around(labels.thread, labels.start_us) >= 0)


def _unlabelled_calls(dispatches: Spans, marks: list[Mark], taken: set[Mark | None]) -> dict[int, CallEvents]:
    """Return, by position, a call for each dispatcher's operator with neither a label nor another inside it."""
    wrappers = set(dispatches.parent.tolist())
    return {
        position: CallEvents(operation=operation, thread=mark.thread, launch_us=mark.start_us, dispatch=mark)
        for position, mark in enumerate(marks)
        if mark not in taken and position not in wrappers and (operation := operation_of(mark.name.partition("::")[2]))
    }


def _attach_kernels(
    host: HostEvents, kernels: Kernels, *owners: tuple[Spans, dict[int, CallEvents]]
) -> list[CallEvents]:
    """Give each kernel to the call around its launch. Return a call of its own for each of the rest."""
    rows = kernels.communication_rows[kernels.launch_thread[kernels.communication_rows] != NO_INDEX]
    for spans, calls in owners:
        found = spans.around(kernels.launch_thread[rows], kernels.launch_us[rows]).tolist()
        left: list[int] = []
        for row, position in zip(rows.tolist(), found, strict=True):
            owned = position in calls and calls[position].backend not in HOST_BACKENDS
            (calls[position].kernels if owned else left).append(row)
        if not left:
            return []
        rows = np.array(left)
    rows = rows[among(rows, list(host.collected.communication_names))]
    return [_loose_call(host, kernels, row) for row in rows[kernels.start_us[rows].argsort()].tolist()]


def _loose_call(host: HostEvents, kernels: Kernels, row: int) -> CallEvents:
    name = host.names[host.collected.communication_names[row]]
    stated = operation_of(host.collected.communication_kernels[row].collective or "")
    return CallEvents(
        operation=stated or operation_in(name) or _COALESCED,
        thread=int(kernels.launch_thread[row]),
        launch_us=float(kernels.launch_us[row]),
        kernels=[row],
        library=communication_library(name),
    )


def _pair_workers(
    labelled: list[CallEvents], unlabelled: list[CallEvents], step_starts_us: list[float]
) -> list[CallEvents]:
    """Give each worker thread's span the oldest waiting call that fits it. Return the calls that got none.

    Workers take calls in order but can start out of order, which sizes show. A call of the span's own step is
    preferred, so that one lost span does not shift all later pairs.
    """
    spans = [call for call in labelled if call.backend in HOST_BACKENDS and call.dispatch is None]
    queues: defaultdict[tuple[int, str, int | None], deque[CallEvents]] = defaultdict(deque)
    paired = set()
    for call in sorted(unlabelled + spans, key=lambda call: call.launch_us):
        step = bisect_right(step_starts_us, call.launch_us)
        # gloo runs these two as all-reduces.
        kind = "all_reduce" if call.operation in ("reduce_scatter", "sparse_all_reduce") else call.operation
        if call.dispatch:
            queues[step, kind, _elements(dispatch_tensors(call.dispatch, call.operation)[:1])].append(call)
        elif call.work:
            keys = [(past, kind, size) for past in (step, step - 1) for size in (_elements(call.work.inputs), None)]
            if queue := next((queues[key] for key in keys if queues.get(key)), None):
                origin = queue.popleft()
                call.dispatch, call.thread, call.launch_us = origin.dispatch, origin.thread, origin.launch_us
                paired.add(origin)
    return [call for call in unlabelled if call not in paired]


def _elements(inputs: Inputs) -> int | None:
    return sum(tensor.elements for tensors in inputs for tensor in tensors) if any(inputs) else None


def _share_batched_kernels(calls: list[CallEvents], step_starts_us: list[float]) -> list[CallEvents]:
    """Give the calls of a batch, which launch nothing themselves, the kernel that the end of the batch launched."""
    kept = []
    batches: defaultdict[tuple[int, int], list[CallEvents]] = defaultdict(list)
    for call in calls:
        batch = batches[call.thread, bisect_right(step_starts_us, call.launch_us)]
        # Older releases end a batch of messages with a bare launch, and name its kernel for any operation.
        ends_batch = call.library == "nccl" and any(member.operation in POINT_TO_POINT for member in batch)
        if call.operation != _COALESCED and not ends_batch:
            if call.kernels or call.backend in HOST_BACKENDS:
                batch.clear()
            else:
                batch.append(call)
            kept.append(call)
            continue
        members = [member for member in batch if call.work or member.operation in POINT_TO_POINT]
        for member in members:
            member.kernels = call.kernels
        if not members:
            kept.append(call)
        batch.clear()
    return kept
