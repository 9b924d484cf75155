"""Each gradient that autograd accumulated, the module that owns it, and what DDP's reducer did with it.

A leaf's gradient is accumulated right after the node that computed it. That node shares a sequence number with the
forward operator that made it, and the modules whose calls enclose that operator are the owner's path.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ddp_buckets_plugin.model.columns import among, distinct, sorted_by, take
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Gradients, Indices, Phase, ReducerAction, ReducerEvents, Times
from ddp_buckets_plugin.readers.traces.collector import Numbering
from ddp_buckets_plugin.readers.traces.device import Kernels
from ddp_buckets_plugin.readers.traces.host import HostEvents, Rows, Spans, latest, look_up
from ddp_buckets_plugin.readers.traces.vocabulary import (
    DTENSOR_NAMES,
    MODULE_PREFIX,
    NODE_PREFIX,
    EventKind,
)

_ACTIONS = {
    EventKind.COPY_IN: ReducerAction.COPY_IN,
    EventKind.WRITE: ReducerAction.COPY_IN,
    EventKind.ZERO: ReducerAction.ZERO_FILL,
    EventKind.COPY_BACK: ReducerAction.COPY_BACK,
    EventKind.SEARCH_UNUSED: ReducerAction.SEARCH_UNUSED,
}
_ACTION_BY_ROLE = np.array([_ACTIONS.get(role, NO_INDEX) for role in EventKind], np.int32)
_WRAPPERS = ("DistributedDataParallel_", "DataParallel_")
#: Deeper modules count as their ancestor at this length of path.
_MAX_PATH = 1000


def read_gradients(host: HostEvents, kernels: Kernels) -> tuple[Gradients, ReducerEvents, tuple[str, ...]]:
    """Return the gradients, the reducer's events and the module paths that the gradients refer to."""
    bodies = host.spans(EventKind.ACCUMULATE)
    nodes = host.spans(EventKind.GRADIENT_NODE) if host.has_node_spans else bodies
    # A node without a body stored nothing: `autograd.grad` only visits the leaves.
    node = nodes.around(bodies.thread, bodies.middle_us)
    start_us = np.where(node >= 0, take(nodes.start_us, node, np.nan), bodies.start_us)
    end_us = np.where(node >= 0, take(nodes.end_us, node, np.nan), bodies.end_us)
    module, paths = owning_modules(host, bodies)
    order, additions = start_us.argsort(kind="stable"), host.rows(EventKind.UPDATE)
    gradients = Gradients(
        start_us=start_us[order],
        end_us=end_us[order],
        device_ready_us=kernels.done_by(end_us[order]),
        tensor=host.first_tensors(_local_rows(host, bodies)[order]),
        module=module[order],
        added=among(order, bodies.around(*host.middles(additions))),
    )
    body_end_us = np.full(len(nodes), np.inf)
    body_end_us[node[node >= 0]] = bodies.end_us[node >= 0]
    hooks = Spans.of(nodes.rows, np.minimum(body_end_us, nodes.end_us), nodes.end_us, nodes.thread, nodes.name)
    return gradients, _reducer_events(host, hooks), paths


def _local_rows(host: HostEvents, bodies: Spans) -> Rows:
    """A DTensor shows the shape of the whole. The last operator that stores its gradient is given this rank's shard."""
    rows = bodies.rows.copy()
    if any(name in host.collected.names for name in DTENSOR_NAMES):
        stores = host.spans(EventKind.DETACH, EventKind.UPDATE, EventKind.WRITE)
        body = bodies.around(stores.thread, stores.middle_us)
        rows[body[body >= 0]] = stores.rows[body >= 0]
        # An embedding that is split by rows gets a whole gradient all the same, but its lookup is given the shard.
        lookups = host.named("aten::embedding")
        inner = np.flatnonzero(lookups.parent >= 0)
        tables = (inputs[:1] for inputs in host.inputs(lookups.rows[lookups.parent[inner]]))
        shards = dict(zip(tables, lookups.rows[inner].tolist(), strict=True))
        nodes = host.spans(EventKind.NODE)
        maker = take(nodes.name, latest(nodes.thread, nodes.start_us, bodies.thread, bodies.start_us), NO_INDEX)
        for at in np.flatnonzero(maker == host.collected.names.get(NODE_PREFIX + "EmbeddingBackward0", NO_INDEX)):
            rows[at] = shards.get(host.inputs(rows[at : at + 1])[0][:1], rows[at])
    return rows


def _reducer_events(host: HostEvents, hooks: Spans) -> ReducerEvents:
    named = host.spans(EventKind.COPY_IN, EventKind.COPY_BACK, EventKind.SEARCH_UNUSED)
    rows = sorted_by(np.concatenate((named.rows, _bare_writes(host, hooks, named))), host.start_us)
    start_us = host.start_us[rows]
    action = _ACTION_BY_ROLE[host.role[rows]]
    return ReducerEvents(start_us, start_us + host.duration_us[rows], action, host.first_tensors(rows))


def _bare_writes(host: HostEvents, hooks: Spans, named: Spans) -> Rows:
    """Find the copies and fills that a hook made itself, rather than through another operator."""
    thread, middle_us = host.middles(host.rows(EventKind.WRITE, EventKind.ZERO))
    hook = hooks.around(thread, middle_us)
    hook = hook[hook >= 0][named.around(thread[hook >= 0], middle_us[hook >= 0]) < 0]
    if not len(hook):
        return np.empty(0, np.intp)
    hooks = hooks.where(hook[distinct(hook)[0]])
    rows = np.flatnonzero(host.on_threads(hooks.thread) & host.usable)
    start_us, duration_us = host.start_us[rows], host.duration_us[rows]
    hook = hooks.around(host.thread[rows], start_us + duration_us / 2)
    # The node and the labels around it have their middle there too, but begin before the hook.
    inside = host.spans_at(rows[start_us > take(hooks.start_us, hook, np.inf) - 0.5])
    inside = inside.where(~among(host.role[inside.rows], (EventKind.GRADIENT_NODE, EventKind.ACCUMULATE)))
    return inside.rows[(inside.parent < 0) & among(host.role[inside.rows], (EventKind.WRITE, EventKind.ZERO))]


def owning_modules(host: HostEvents, gradients: Spans) -> tuple[Indices, tuple[str, ...]]:
    """Return each gradient's position among the paths, and the paths."""
    calls, paths = module_calls(host)
    if not len(calls) or not len(gradients):
        return np.full(len(gradients), NO_INDEX, np.int32), ()
    forward = forward_operators(host, gradients.thread, gradients.start_us)
    call = np.where(forward >= 0, calls.around(host.thread[forward], host.start_us[forward]), NO_INDEX)
    used: Numbering[str] = Numbering()
    module = [used[paths[position]] if paths[position] else NO_INDEX for position in call.tolist()]
    return np.array(module, np.int32), tuple(used)


def module_calls(host: HostEvents) -> tuple[Spans, list[str]]:
    table = host.collected.modules
    if not table.rows:
        return host.spans(), [""]
    rows = np.flatnonzero(np.isfinite(table["start"]) & (table["duration"] >= 0))
    start_us = table["start"][rows]
    calls = Spans.of(rows, start_us, start_us + table["duration"][rows], table["thread"][rows], table["name"][rows])
    return calls, _paths(host, calls)


def forward_operators(host: HostEvents, thread: Rows, time_us: Times) -> Rows:
    """Return, for each moment of a backward pass, the operator that made the latest autograd node."""
    sequences = host.collected.sequences
    nodes = host.spans(EventKind.NODE)
    node = take(nodes.rows, latest(nodes.thread, nodes.start_us, thread, time_us), NO_INDEX)
    wanted = look_up(sequences["row"], sequences["number"], node)
    is_forward = (sequences["forward_thread"] == 0) & (sequences["number"] >= 0) & host.usable[sequences["row"]]
    rows, numbers = sequences["row"][is_forward], sequences["number"][is_forward]
    order = np.lexsort((host.start_us[rows], numbers))
    # Operators that make no node show the number that the next node will get, so the last one is its maker.
    found = latest(numbers[order], host.start_us[rows[order]], wanted, host.start_us[node] - 1)
    return take(rows[order], found, NO_INDEX)


def _paths(host: HostEvents, calls: Spans) -> list[str]:
    """Return the path of each call, and last an empty one for ``NO_INDEX``."""
    paths = [""] * (len(calls) + 1)
    known: dict[tuple[str, int], str] = {}
    for position, (parent, name) in enumerate(zip(calls.parent.tolist(), calls.name.tolist(), strict=True)):
        above = paths[parent]
        if (above, name) not in known:
            label = host.names[name].removeprefix(MODULE_PREFIX)
            hidden = label.startswith(_WRAPPERS) or len(above) > _MAX_PATH
            known[above, name] = above if hidden else f"{above}/{label}".lstrip("/")
        paths[position] = known[above, name]
    return paths


def read_activation_leaves(host: HostEvents, phases: tuple[Phase, ...]) -> tuple[Tensor, ...]:
    """Return the activations that get gradients as parameters do, each as often as any one pass has it.

    They are the inputs of reentrant checkpoints, and the output of a frozen embedding, which libraries for adapters
    make a leaf so that checkpointed blocks still get a backward pass.
    """
    if not (host.has(EventKind.CHECKPOINT) or "aten::embedding" in host.collected.names):
        return ()
    ends_us = sorted(phase.end_us for phase in phases if phase.kind == "backward")
    by_pass: defaultdict[int, Counter[Tensor]] = defaultdict(Counter)
    calls = host.spans(EventKind.CHECKPOINT)
    for backward, inputs in zip(
        np.searchsorted(ends_us, calls.start_us).tolist(), host.inputs(calls.rows), strict=True
    ):
        by_pass[backward].update(tensor for tensors in inputs for tensor in tensors)
    for start_us, leaf in _embedded_leaves(host):
        by_pass[bisect_left(ends_us, start_us)][leaf] += 1
    most: Counter[Tensor] = Counter()
    for counts in by_pass.values():
        most |= counts
    return tuple(most.elements())


def _embedded_leaves(host: HostEvents) -> Iterator[tuple[float, Tensor]]:
    calls = host.named("aten::embedding")
    gradients = host.inputs(host.spans(EventKind.ACCUMULATE).rows) if len(calls) else ()
    by_shape = {tensor.shape: tensor for inputs in gradients if inputs for tensor in inputs[0]}
    for start_us, inputs in zip(calls.start_us.tolist(), host.inputs(calls.rows), strict=True):
        if len(inputs) > 1 and inputs[0] and inputs[1]:
            table, ids = inputs[0][0].shape, inputs[1][0].shape
            if table not in by_shape and len(ids) > 1 and (leaf := by_shape.get((*ids, *table[1:]))):
                yield start_us, leaf
