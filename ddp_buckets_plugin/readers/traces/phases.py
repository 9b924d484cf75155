"""Steps, and the phases within them."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.trace import NO_INDEX, Phase, PhaseKind, Step, Times
from ddp_buckets_plugin.readers.traces.device import Kernels
from ddp_buckets_plugin.readers.traces.host import HostEvents, Spans
from ddp_buckets_plugin.readers.traces.vocabulary import NODE_PREFIX, PENALTY_NODE, EventKind

_LABELLED: dict[EventKind, PhaseKind] = {
    EventKind.INPUT: "input",
    EventKind.DDP_FORWARD: "ddp_forward",
    EventKind.DATA_PARALLEL_FORWARD: "data_parallel_forward",
    EventKind.OPTIMIZER: "optimizer",
    EventKind.ZERO_GRAD: "zero_grad",
}
#: The first node of a ``backward()`` with several outputs.
_ROOT_NAMES = (NODE_PREFIX + "torch::autograd::GraphRoot", "torch::autograd::GraphRoot")


def read_phases(host: HostEvents, kernels: Kernels) -> tuple[Phase, ...]:
    # What runs autograd inside a forward pass is the compiler's tracing, or `autograd.grad`.
    forwards = host.spans(EventKind.DDP_FORWARD)
    backwards = [
        (start_us, end_us)
        for start_us, end_us in _backward_passes(host)
        if not np.count_nonzero((forwards.start_us < start_us) & (end_us < forwards.end_us))
    ]
    found: list[tuple[PhaseKind, float, float, str | None]] = [("backward", *span, None) for span in backwards]
    backward_ends = [end_us for _, end_us in backwards]
    for role, kind in _LABELLED.items():
        spans = host.spans(role)
        if role != EventKind.DDP_FORWARD and len(spans) > 1:
            # A wrapping optimizer or loader repeats the label of the one inside it.
            spans = spans.where(spans.parent < 0)
        for start_us, end_us, name in _listed(spans):
            label = None
            if role == EventKind.OPTIMIZER:
                label = host.names[name].partition("#")[2].removesuffix(".step")
                # With a closure, as under Lightning, the label also covers the forward and backward passes.
                if passes := bisect_right(backward_ends, end_us):
                    start_us = max(start_us, backward_ends[passes - 1])
            found.append((kind, start_us, end_us, label))
    found.sort(key=lambda phase: (phase[1], -phase[2]))
    phases, untracked_us, layers_us = [], _starts_without_gradients(host, forwards), _layer_nodes_us(host)
    for kind, start_us, end_us, label in found:
        device_start_us, device_end_us = kernels.span_launched_in(start_us, end_us)
        untracked = kind == "ddp_forward" and start_us in untracked_us
        may_be_penalty = kind == "backward" and bisect_left(layers_us, start_us) == bisect_right(layers_us, end_us)
        phases.append(Phase(kind, start_us, end_us, device_start_us, device_end_us, label, untracked, may_be_penalty))
    return tuple(phases)


def _layer_nodes_us(host: HostEvents) -> Times:
    """Return the sorted starts of the autograd nodes that a penalty on the weights, such as L2, cannot have made."""
    names = np.bincount(host.nodes.name).nonzero()[0].tolist()
    plain = [name for name in names if PENALTY_NODE.match(host.names[name].removeprefix(NODE_PREFIX))]
    return np.sort(host.nodes.start_us[~among(host.nodes.name, plain)])


def _starts_without_gradients(host: HostEvents, forwards: Spans) -> set[float]:
    """Find the forward passes under ``no_grad``. Compiled and checkpointed layers always look as if they were."""
    if not len(forwards) or host.has(EventKind.COMPILED):
        return set()
    layers = host.rows(EventKind.LAYER, EventKind.CHECKPOINT)
    forward = forwards.around(*host.middles(layers))
    is_tracked = host.is_tracked(layers) | (host.role[layers] == int(EventKind.CHECKPOINT))
    tracked = set(forward[is_tracked].tolist()) - {NO_INDEX}
    # With none tracked, the trace just does not say.
    return {forwards.start_us.item(at) for at in set(forward.tolist()) - tracked - {NO_INDEX}} if tracked else set()


def marked_steps(host: HostEvents) -> tuple[Step, ...]:
    marks = sorted(_listed(host.spans(EventKind.STEP)))
    steps = [Step(int(host.names[name].partition("#")[2]), start, end) for start, end, name in marks]
    operators = host.role != int(EventKind.STEP)
    edges_us = np.array([(step.start_us, step.end_us) for step in steps]).ravel()
    # A sample nearly always shows an operator inside a step.
    is_inside = (edges_us.searchsorted(host.start_us[::n][operators[::n]], "right") % 2 for n in (64, 1))
    if steps and not any(map(np.count_nonzero, is_inside)) and operators.any():
        # A torch without Kineto only marks the moment at which each step begins.
        ends_us = [*edges_us[2::2].tolist(), float(np.nanmax(host.start_us + host.duration_us))]
        steps = [Step(step.number, step.start_us, end_us) for step, end_us in zip(steps, ends_us, strict=True)]
    # Leaving the profiler right after its `step()` opens one more step, in which nothing runs. A step that only
    # replays a CUDA graph has a launch, but no operator.
    if len(steps) > 1:
        last_us = steps[-1].start_us
        if not ((operators & (host.start_us >= last_us)).any() or (host.collected.launches["start"] >= last_us).any()):
            steps.pop()
    return tuple(steps)


def inferred_steps(phases: tuple[Phase, ...], end_us: float) -> tuple[Step, ...]:
    """Cut a trace without step marks after each update, or failing that before each new forward pass."""
    has_optimizer = any(phase.kind == "optimizer" for phase in phases)
    has_backward = any(phase.kind == "backward" for phase in phases)
    cuts, unapplied = [0.0], False
    for phase in phases:
        if phase.kind == "backward":
            unapplied = True
        elif phase.kind == "optimizer":
            if len(cuts) > 1 and has_backward and not unapplied:
                cuts.pop()  # A second optimizer of the same step.
            cuts.append(phase.end_us)
            unapplied = False
        elif unapplied and not has_optimizer:
            cuts.append(phase.start_us)
            unapplied = False
    if unapplied or len(cuts) == 1:
        cuts.append(max(end_us, cuts[-1]))
    return tuple(Step(number, cuts[number], cuts[number + 1]) for number in range(len(cuts) - 1))


def count_within(spans: Sequence[Step | Phase], times_us: Times) -> tuple[int, ...]:
    edges = np.sort(times_us).searchsorted([(span.start_us, span.end_us) for span in spans]).tolist()
    return tuple(end - first for first, end in edges)


def _listed(spans: Spans) -> list[tuple[float, float, int]]:
    return list(zip(spans.start_us.tolist(), spans.end_us.tolist(), spans.name.tolist(), strict=True))


def _backward_passes(host: HostEvents) -> list[tuple[float, float]]:
    """Group the autograd nodes by call. Two calls are apart where the training code ran between two nodes."""
    if not len(host.nodes):
        return []
    order = host.nodes.start_us.argsort(kind="stable")
    start_us, reach_us = host.nodes.start_us[order], np.maximum.accumulate(host.nodes.end_us[order])
    marks = host.rows(EventKind.STEP, EventKind.SEED, *_LABELLED)
    mark_us = host.start_us[marks]
    if host.has_node_spans:
        # Hooks run inside the nodes, so any operator between two, on a thread that trains, is the user's.
        seeds = host.role[marks] == int(EventKind.SEED)
        trains = host.on_threads(host.thread[marks[seeds if seeds.all() else ~seeds]])
        trains[marks] = True
        mark_us = host.start_us[trains & host.usable]
    mark_us.sort()
    # The margin keeps an operator that rounding has moved past its node's end from counting.
    apart = mark_us.searchsorted(start_us[1:] - 1) > mark_us.searchsorted(reach_us[:-1] + 1, side="right")
    roots = [host.collected.names[name] for name in _ROOT_NAMES if name in host.collected.names]
    apart |= among(host.nodes.name[order][1:], roots) & (start_us[1:] >= reach_us[:-1])
    edges = [0, *(apart.nonzero()[0] + 1).tolist(), len(order)]
    return [(start_us.item(first), reach_us.item(end - 1)) for first, end in pairwise(edges)]


def count_processes(host: HostEvents) -> int:
    """Return how many threads mark one and the same step, as they do in a file that merges several ranks' traces."""
    marks = host.spans(EventKind.STEP)
    return max(
        Counter(name for name, _ in set(zip(marks.name.tolist(), marks.thread.tolist(), strict=True))).values(),
        default=1,
    )
