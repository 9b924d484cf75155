"""Events that a trace should have and lacks, although its JSON is whole."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.trace import Numbers, Step, Times
from ddp_buckets_plugin.readers.traces.device import Kernels
from ddp_buckets_plugin.readers.traces.host import HostEvents
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind

#: Fewer missing events than this, or a smaller share, can be the edge of the window.
_LEAST_COUNT = 5
_ORPHAN_SHARE = 0.004
_UNANSWERED_SHARE = 0.1


def is_thinned(host: HostEvents) -> bool:
    """The engine wraps every autograd node in a span of its own, so nodes without one show that events were dropped."""
    bodies = host.rows(EventKind.NODE_BODY, EventKind.ACCUMULATE)
    bodies = bodies[~among(host.name[bodies], list(host.collected.label_names))]
    orphans = np.count_nonzero(host.nodes.around(*host.middles(bodies)) < 0)
    return host.has_node_spans and bool(orphans >= max(_LEAST_COUNT, _ORPHAN_SHARE * len(bodies)))


def steps_without_kernels(host: HostEvents, kernels: Kernels, steps: Sequence[Step]) -> list[Step]:
    """Return the steps in which launches go unanswered, or the host trains before the first one or after the last."""
    launches, edges_us = host.collected.launches, np.array([step.start_us for step in steps[1:]])

    def by_step(times_us: Times) -> Numbers:
        return np.bincount(edges_us.searchsorted(times_us[~np.isnan(times_us)], "right"), minlength=len(edges_us) + 1)

    answered = among(launches["correlation"], host.collected.kernels["correlation"])
    lost = by_step(launches["start"][~answered]) >= np.maximum(
        _LEAST_COUNT, _UNANSWERED_SHARE * by_step(launches["start"])
    )
    if answered.any():
        # A full buffer loses the launches too, and so does a GPU's profiling that is switched on late. A model may
        # begin with layers on the CPU, so at the start only a backward pass counts.
        answered_us, nodes_us = launches["start"][answered], host.start_us[host.rows(*host.node_roles)]
        work_us = np.concatenate((nodes_us, host.start_us[host.rows(EventKind.LAYER)]))
        unseen = by_step(work_us[work_us > np.fmax.reduce(answered_us)])
        unseen += by_step(nodes_us[nodes_us < np.fmin.reduce(answered_us)])
        lost |= unseen >= np.maximum(_LEAST_COUNT, _UNANSWERED_SHARE * by_step(work_us))
    elif host.collected.has_categories and _ran_on_gpu(host):
        lost[:] = True
    return list(compress(steps, lost))


def _ran_on_gpu(host: HostEvents) -> bool:
    on_gpu = (
        (host.collected.memory["device_type"] > 0).any() or host.collected.launches.rows or host.collected.kernels.rows
    )
    return bool(on_gpu) or any(name.startswith("nccl:") for name in host.names)
