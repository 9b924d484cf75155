"""Each gradient that autograd accumulated, and what DDP's reducer did with it."""

import numpy as np

from ddp_buckets_plugin.model.columns import NO_INDEX
from ddp_buckets_plugin.model.trace import Gradients, ReducerAction, ReducerEvents
from ddp_buckets_plugin.traces.device import Kernels
from ddp_buckets_plugin.traces.host import HostEvents
from ddp_buckets_plugin.traces.modules import owning_modules
from ddp_buckets_plugin.traces.spans import Rows, Spans, take
from ddp_buckets_plugin.traces.vocabulary import EventKind

_ACTIONS = {
    EventKind.COPY_IN: ReducerAction.COPY_IN,
    EventKind.WRITE: ReducerAction.COPY_IN,
    EventKind.ZERO: ReducerAction.ZERO_FILL,
    EventKind.COPY_BACK: ReducerAction.COPY_BACK,
    EventKind.SEARCH_UNUSED: ReducerAction.SEARCH_UNUSED,
}


def read_gradients(host: HostEvents, kernels: Kernels) -> tuple[Gradients, ReducerEvents, tuple[str, ...]]:
    """Return the gradients, the reducer's events and the module paths that the gradients refer to."""
    bodies = host.spans(EventKind.ACCUMULATE)
    nodes = host.spans(EventKind.GRADIENT_NODE) if host.has_node_spans else bodies
    # A node without a body stored nothing: `autograd.grad` only visits the leaves.
    node = nodes.around(bodies.thread, bodies.middle_us)
    start_us = np.where(node >= 0, take(nodes.start_us, node, np.nan), bodies.start_us)
    end_us = np.where(node >= 0, take(nodes.end_us, node, np.nan), bodies.end_us)
    module, paths = owning_modules(host, bodies)
    order = np.argsort(start_us, kind="stable")
    gradients = Gradients(
        start_us=start_us[order],
        end_us=end_us[order],
        device_ready_us=kernels.done_by(end_us[order]),
        tensor=host.first_tensors(bodies.rows[order]),
        module=module[order],
    )
    body_end_us = np.full(len(nodes), np.inf)
    body_end_us[node[node >= 0]] = bodies.end_us[node >= 0]
    hooks = Spans(nodes.rows, np.minimum(body_end_us, nodes.end_us), nodes.end_us, nodes.thread, nodes.name)
    return gradients, _reducer_events(host, hooks), paths


def _reducer_events(host: HostEvents, hooks: Spans) -> ReducerEvents:
    named = host.spans(EventKind.COPY_IN, EventKind.COPY_BACK, EventKind.SEARCH_UNUSED)
    rows = np.concatenate((named.rows, _bare_writes(host, hooks, named)))
    rows = rows[np.argsort(host.start_us[rows], kind="stable")]
    actions = np.full(len(EventKind), NO_INDEX, np.int32)
    actions[list(_ACTIONS)] = list(_ACTIONS.values())
    start_us = host.start_us[rows]
    return ReducerEvents(
        start_us, start_us + host.duration_us[rows], actions[host.role[rows]], host.first_tensors(rows)
    )


def _bare_writes(host: HostEvents, hooks: Spans, named: Spans) -> Rows:
    """Find the copies and fills that a hook made itself, rather than through another operator."""
    writes = host.spans(EventKind.WRITE, EventKind.ZERO)
    hook = hooks.around(writes.thread, writes.middle_us)
    hook = hook[(hook >= 0) & (named.around(writes.thread, writes.middle_us) < 0)]
    if not len(hook):
        return np.empty(0, np.intp)
    hooks = hooks.where(np.unique(hook))
    rows = np.flatnonzero(np.isin(host.thread, hooks.thread) & host.usable)
    start_us, duration_us = host.start_us[rows], host.duration_us[rows]
    hook = hooks.around(host.thread[rows], start_us + duration_us / 2)
    # The node and the labels around it have their middle there too, but begin before the hook.
    inside = host.spans_at(rows[start_us > take(hooks.start_us, hook, np.inf) - 0.5])
    inside = inside.where(~np.isin(host.role[inside.rows], (EventKind.GRADIENT_NODE, EventKind.ACCUMULATE)))
    return inside.rows[(inside.parent < 0) & np.isin(host.role[inside.rows], (EventKind.WRITE, EventKind.ZERO))]
