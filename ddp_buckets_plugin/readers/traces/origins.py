"""The operator and the module that made each block of memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.model.columns import distinct, take
from ddp_buckets_plugin.model.trace import NO_INDEX, Flags, Origin, Origins, Times
from ddp_buckets_plugin.readers.traces.device import allocation_rows
from ddp_buckets_plugin.readers.traces.gradients import forward_operators, module_calls
from ddp_buckets_plugin.readers.traces.host import HostEvents, Rows, Spans, latest
from ddp_buckets_plugin.readers.traces.inputs import Inputs
from ddp_buckets_plugin.readers.traces.vocabulary import LAYER_DATA, NODE_PREFIX, EventKind

_COMMUNICATING = (EventKind.DISPATCH, EventKind.PARAMETERS, EventKind.WORK, EventKind.WAIT)
#: They make, move or cut up a batch, and compute nothing from it.
_MOVING = frozenset(
    f"aten::{name}"
    for names in (
        "to _to_copy copy_ clone contiguous pin_memory cat stack index index_select one_hot reshape resize_",
        "empty empty_like empty_strided zeros zeros_like ones full rand randn randn_like randint randperm normal",
    )
    for name in names.split()
)
#: They make masks and positions, which all samples share.
_BATCHLESS = frozenset({"aten::arange", "aten::eye", "aten::tril", "aten::triu"})


def read_origins(host: HostEvents, operators: Spans) -> Origins | None:
    """``operators`` are the outermost. Read the gradients first: their shapes tell which copies are of weights."""
    memory = host.collected.memory
    rows = allocation_rows(memory)
    if not len(rows) or not len(host.start_us):
        return None
    born = np.flatnonzero(memory["size"][rows] > 0)
    thread, time_us = memory["thread"][rows[born]], memory["time"][rows[born]]
    call = latest(operators.thread, operators.start_us, thread, time_us)
    call[take(operators.end_us, call, -np.inf) < time_us] = NO_INDEX
    operator, node = take(operators.rows, call, NO_INDEX), host.nodes.around(thread, time_us)
    module, paths = _modules(host, thread, time_us, node)
    columns = (
        take(operators.name, call, NO_INDEX),
        take(host.nodes.name, node, NO_INDEX),
        module,
        _copies_weight(host, operator, thread, time_us),
    )
    firsts, kind = _distinct_rows(columns)
    kinds = (_origin(host, paths, *row) for row in zip(*(column[firsts].tolist() for column in columns), strict=True))
    origin, call_end_us = np.full(len(rows), NO_INDEX, np.int32), np.full(len(rows), np.nan)
    origin[born], call_end_us[born] = kind, take(operators.end_us, call, np.nan)
    return Origins(tuple(kinds), origin, call_end_us)


def _distinct_rows(columns: Iterable[NDArray[Any]]) -> tuple[Rows, Rows]:
    """Return the first row of each kind and each row's kind. One key sorts much faster than whole rows do."""
    key = np.zeros(1, np.int64)
    for column in columns:
        key = key * (int(column.max(initial=0)) + 2) + column
    return distinct(key)


def _origin(host: HostEvents, paths: list[str], name: int, node: int, module: int, copies_weight: int) -> Origin:
    operator = None if name == NO_INDEX else host.names[name]
    return Origin(
        operator=operator,
        node=None if node == NO_INDEX else host.names[node].removeprefix(NODE_PREFIX),
        module=paths[module] or None,
        computes=operator is not None and operator not in _MOVING,
        communicates=operator is not None and host.collected.names.roles[name] in _COMMUNICATING,
        batchless=bool(copies_weight) or operator in _BATCHLESS,
    )


def _modules(host: HostEvents, thread: Rows, time_us: Times, node: Rows) -> tuple[Rows, list[str]]:
    """A block of the backward pass belongs to the module whose forward pass made its autograd node."""
    calls, paths = module_calls(host)
    if not len(calls):
        return np.full(len(thread), NO_INDEX), [""]
    call, in_node = calls.around(thread, time_us), np.flatnonzero(node >= 0)
    if len(in_node):
        forward = forward_operators(host, thread[in_node], time_us[in_node])
        owner = calls.around(host.thread[forward], host.start_us[forward])
        call[in_node] = np.where((call[in_node] < 0) & (forward >= 0), owner, call[in_node])
    numbers = {path: number for number, path in enumerate(dict.fromkeys(paths))}
    return np.array([numbers[path] for path in paths])[call], list(numbers)


def _copies_weight(host: HostEvents, operator: Rows, thread: Rows, time_us: Times) -> Flags:
    """Autocast casts each weight in every step. The cast has no recorded shape, but the copy that fills it has."""
    found = np.zeros(len(operator), bool)
    if not len(copies := host.named("aten::copy_")):
        return found
    order = np.lexsort((time_us, thread))
    block = take(order, latest(thread[order], time_us[order], copies.thread, copies.start_us), NO_INDEX)
    firsts, _ = distinct(block)
    block, copy = block[firsts], copies.rows[firsts]
    call = take(operator, block, NO_INDEX)
    inside = (call >= 0) & (host.start_us[copy] <= host.start_us[call] + host.duration_us[call])
    block, call, copy = block[inside], call[inside], copy[inside]
    if not len(block):
        return found
    columns = (host.name[call], host.input_numbers(call), host.input_numbers(copy))
    firsts, kind = _distinct_rows(columns)
    trained = {tuple(sorted(tensor.shape)) for tensor in host.tensors}
    answers = [
        _is_weight(host.names[name], host.parsed(given), host.parsed(copied), trained)
        for name, given, copied in zip(*(column[firsts].tolist() for column in columns), strict=True)
    ]
    found[block] = np.array(answers, bool)[kind]
    return found


def _is_weight(operator: str, given: Inputs, copied: Inputs, trained: set[tuple[int, ...]]) -> bool:
    if not (copied and copied[0]):
        return False
    shape, data = tuple(sorted(copied[0][0].shape)), LAYER_DATA.get(operator)
    if data is None:
        return shape in trained
    # A layer's own arguments also show the weights that are frozen.
    return any(tuple(sorted(one.shape)) == shape for at, tensors in enumerate(given) if at != data for one in tensors)
