"""The outermost operators of a trace with memory events, and how the backward pass is tied to the forward pass."""

from itertools import chain, pairwise

import numpy as np

from ddp_buckets_plugin.model.columns import among, distinct, sorted_by, take
from ddp_buckets_plugin.model.operators import OperatorCalls, Operators, Signature
from ddp_buckets_plugin.model.trace import NO_INDEX, Flags, Times
from ddp_buckets_plugin.readers.traces.collector import Numbering
from ddp_buckets_plugin.readers.traces.host import HostEvents, Rows, Spans, look_up
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind, family_of

#: These only hold operators, or are labels that old traces do not mark as such.
_ENCLOSING = frozenset(
    {EventKind.STEP, EventKind.INPUT, EventKind.OPTIMIZER, EventKind.ZERO_GRAD}
    | {EventKind.DDP_FORWARD, EventKind.DATA_PARALLEL_FORWARD, EventKind.COMPILED, EventKind.CHECKPOINT}
    | {EventKind.NODE, EventKind.GRADIENT_NODE, EventKind.NODE_BODY, EventKind.ACCUMULATE}
)


def outermost_operators(host: HostEvents) -> Spans:
    """Those that the user's code called: ``aten::linear`` says more than the ``aten::empty`` inside it."""
    names = host.collected.names
    is_operator = [
        role not in _ENCLOSING and number not in host.collected.label_names and "::" in text
        for number, (text, role) in enumerate(zip(names.texts, names.roles, strict=True))
    ]
    spans = host.spans_at(host.rows_of_names(np.array(is_operator, bool)))
    outermost, middle_us = np.ones(len(spans), bool), spans.middle_us
    edges = [0, *((spans.thread[1:] != spans.thread[:-1]).nonzero()[0] + 1).tolist(), len(spans)]
    for first, end in pairwise(edges):
        outermost[first + 1 : end] = middle_us[first + 1 : end] > np.maximum.accumulate(spans.end_us[first:end])[:-1]
    return spans.where(outermost)


def read_operators(host: HostEvents, outermost: Spans) -> Operators | None:
    if not (host.collected.names.follows_memory and host.has_shapes and host.has_node_spans):
        return None
    is_wanted = host.by_name(family_of)
    threads = np.append(host.nodes.thread, host.spans(EventKind.LAYER).thread)
    rows = sorted_by(outermost.rows[is_wanted[outermost.name] & among(outermost.thread, threads)], host.start_us)
    node = host.nodes.around(host.thread[rows], host.start_us[rows])
    # An operator has a sequence number only while gradients are enabled, which in a node means a checkpoint.
    number = _sequence_numbers(host, rows)
    # FSDP1's hooks enable them too, but only make views.
    computes = host.by_name(lambda name: family_of(name) not in ("split", "other"))[host.name[rows]]
    recomputation = np.where((number >= 0) & among(node, node[computes & (number >= 0)]), node, NO_INDEX)
    makers = _makers(host, number, node >= 0)
    backward_start_us, backward_end_us = np.full((2, len(rows) + 1), np.nan)
    np.fmin.at(backward_start_us, makers, host.nodes.start_us)
    np.fmax.at(backward_end_us, makers, host.nodes.end_us)
    signatures: Numbering[Signature] = Numbering()
    calls = _calls(host, rows, signatures)
    copies = _calls(host, sorted_by(host.named("aten::copy_").rows, host.start_us), signatures)
    is_cast = np.array([one.name == "aten::copy_" and _changes_type(one) for one in signatures], bool)[copies.signature]
    return Operators(
        signatures=tuple(signatures),
        calls=calls,
        maker=np.where(recomputation < 0, take(makers, node, NO_INDEX), NO_INDEX).astype(np.int32),
        recomputation=recomputation.astype(np.int32),
        backward_start_us=backward_start_us[:-1],
        backward_end_us=backward_end_us[:-1],
        casts=OperatorCalls(copies.start_us[is_cast], copies.end_us[is_cast], copies.signature[is_cast]),
    )


def _sequence_numbers(host: HostEvents, rows: Rows) -> Rows:
    return look_up(host.collected.sequences["row"], host.collected.sequences["number"], rows)


def _makers(host: HostEvents, number: Rows, in_node: Flags) -> Rows:
    """Return the call that made each node. A call shows the number that the next node will get.

    A reentrant checkpoint's node holds a backward pass of its own, whose nodes its recomputed calls made.
    """
    nodes = host.nodes
    wanted, makers = _sequence_numbers(host, nodes.rows), np.full(len(nodes), NO_INDEX)
    for is_inner in (False, True):
        calls, own = np.flatnonzero((number >= 0) & (in_node == is_inner)), (nodes.parent >= 0) == is_inner
        makers[own] = take(calls, np.maximum.accumulate(number[calls]).searchsorted(wanted[own], "right") - 1, NO_INDEX)
    makers[nodes.parent[nodes.parent >= 0]] = NO_INDEX
    return makers


def _calls(host: HostEvents, rows: Rows, signatures: Numbering[Signature]) -> OperatorCalls:
    inputs, names = host.input_numbers(rows), host.name[rows]
    firsts, kind = distinct(inputs * len(host.names) + names)
    numbers = [
        signatures[Signature(name, family_of(name) or "other", tuple(chain.from_iterable(host.parsed(number))))]
        for name, number in zip([host.names[at] for at in names[firsts].tolist()], inputs[firsts].tolist(), strict=True)
    ]
    start_us: Times = host.start_us[rows]
    return OperatorCalls(start_us, start_us + host.duration_us[rows], np.array(numbers, np.int32)[kind])


def _changes_type(signature: Signature) -> bool:
    floats = {tensor.dtype for tensor in signature.inputs[:2] if tensor.is_float and tensor.shape}
    return len(floats) == 2
