"""The module that owns each gradient, where the trace has Python stacks.

A leaf's gradient is accumulated right after the node that computed it. That node shares a sequence number with the
forward operator that made it, and the modules whose calls enclose that operator are the owner's path.
"""

import numpy as np

from ddp_buckets_plugin.model.columns import NO_INDEX, Indices
from ddp_buckets_plugin.traces.host import HostEvents, look_up
from ddp_buckets_plugin.traces.spans import Rows, Spans, latest, take
from ddp_buckets_plugin.traces.tables import Numbering
from ddp_buckets_plugin.traces.vocabulary import MODULE_PREFIX, EventKind

_WRAPPERS = ("DistributedDataParallel_", "DataParallel_")
#: Deeper modules count as their ancestor at this length of path.
_MAX_PATH = 1000


def owning_modules(host: HostEvents, gradients: Spans) -> tuple[Indices, tuple[str, ...]]:
    """Return each gradient's position among the paths, and the paths."""
    table = host.collected.modules
    rows = np.flatnonzero(np.isfinite(table["start"]) & (table["duration"] >= 0))
    if not len(rows) or not len(gradients):
        return np.full(len(gradients), NO_INDEX, np.int32), ()
    start_us = table["start"][rows]
    calls = Spans(rows, start_us, start_us + table["duration"][rows], table["thread"][rows], table["name"][rows])
    forward = _forward_operators(host, gradients)
    call = np.where(forward >= 0, calls.around(host.thread[forward], host.start_us[forward]), NO_INDEX)
    paths = _paths(host, calls)
    used: Numbering[str] = Numbering()
    module = [used[paths[position]] if paths[position] else NO_INDEX for position in call.tolist()]
    return np.array(module, np.int32), tuple(used)


def _forward_operators(host: HostEvents, gradients: Spans) -> Rows:
    sequences = host.collected.sequences
    nodes = host.nodes.where(host.role[host.nodes.rows] == EventKind.NODE)
    node = take(nodes.rows, latest(nodes.thread, nodes.start_us, gradients.thread, gradients.start_us), NO_INDEX)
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
