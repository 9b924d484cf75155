"""Steps, the phases within them, and the batch that each forward pass was given."""

from bisect import bisect_right
from collections import Counter

import numpy as np

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import PassInput, Phase, PhaseKind, Step
from ddp_buckets_plugin.readers.traces.device import Kernels
from ddp_buckets_plugin.readers.traces.host import HostEvents, Spans
from ddp_buckets_plugin.readers.traces.inputs import Inputs
from ddp_buckets_plugin.readers.traces.vocabulary import LAYER_DATA, NODE_PREFIX, EventKind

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
        if not np.any((forwards.start_us < start_us) & (end_us < forwards.end_us))
    ]
    found: list[tuple[PhaseKind, float, float, str | None]] = [("backward", *span, None) for span in backwards]
    backward_ends = [end_us for _, end_us in backwards]
    for role, kind in _LABELLED.items():
        spans = host.spans(role)
        if role != EventKind.DDP_FORWARD:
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
    phases, untracked_us = [], _starts_without_gradients(host, forwards)
    for kind, start_us, end_us, label in found:
        device_start_us, device_end_us = kernels.span_launched_in(start_us, end_us)
        untracked = kind == "ddp_forward" and start_us in untracked_us
        phases.append(Phase(kind, start_us, end_us, device_start_us, device_end_us, label, untracked))
    return tuple(phases)


def _starts_without_gradients(host: HostEvents, forwards: Spans) -> set[float]:
    """Find the forward passes whose layers all ran untracked. Compiled and checkpointed layers always do."""
    if not len(forwards) or host.has(EventKind.COMPILED):
        return set()
    layers = host.spans(EventKind.LAYER, EventKind.CHECKPOINT)
    forward = forwards.around(layers.thread, layers.middle_us)
    tracked = forward[
        (forward >= 0) & (host.is_tracked(layers.rows) | (host.role[layers.rows] == EventKind.CHECKPOINT))
    ]
    # With none tracked, the trace just does not say.
    return set(forwards.start_us[np.setdiff1d(forward[forward >= 0], tracked)].tolist()) if len(tracked) else set()


def marked_steps(host: HostEvents) -> tuple[Step, ...]:
    marks = sorted(_listed(host.spans(EventKind.STEP)))
    steps = [Step(int(host.names[name].partition("#")[2]), start, end) for start, end, name in marks]
    # Leaving the profiler right after its `step()` opens one more step, in which nothing runs. A step that only
    # replays a CUDA graph has a launch, but no operator.
    work_us = (host.start_us[host.role != int(EventKind.STEP)], host.collected.launches["start"])
    if len(steps) > 1 and not any(np.any(start_us >= steps[-1].start_us) for start_us in work_us):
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


def _listed(spans: Spans) -> list[tuple[float, float, int]]:
    return list(zip(spans.start_us.tolist(), spans.end_us.tolist(), spans.name.tolist(), strict=True))


def _backward_passes(host: HostEvents) -> list[tuple[float, float]]:
    """Group the autograd nodes by call. Two calls are apart where the training code ran between two nodes."""
    if not len(host.nodes):
        return []
    order = np.argsort(host.nodes.start_us, kind="stable")
    start_us, reach_us = host.nodes.start_us[order], np.maximum.accumulate(host.nodes.end_us[order])
    marks = host.spans(EventKind.STEP, EventKind.SEED, *_LABELLED)
    mark_us = marks.start_us.copy()
    if host.has_node_spans:
        # Hooks run inside the nodes, so any operator between two, on a thread that trains, is the user's.
        seeds = host.role[marks.rows] == EventKind.SEED
        trains = host.on_threads(marks.thread[seeds if seeds.all() else ~seeds])
        trains[marks.rows] = True
        mark_us = host.start_us[trains & host.usable]
    mark_us.sort()
    # The margin keeps an operator that rounding has moved past its node's end from counting.
    apart = mark_us.searchsorted(start_us[1:] - 1) > mark_us.searchsorted(reach_us[:-1] + 1, side="right")
    roots = [host.collected.names[name] for name in _ROOT_NAMES if name in host.collected.names]
    apart |= np.isin(host.nodes.name[order][1:], roots) & (start_us[1:] >= reach_us[:-1])
    firsts = np.flatnonzero(np.concatenate(([True], apart)))
    return list(zip(start_us[firsts].tolist(), reach_us[np.roll(firsts, -1) - 1].tolist(), strict=True))


def read_batches(
    host: HostEvents, steps: tuple[Step, ...], phases: tuple[Phase, ...]
) -> tuple[Tensor | None, tuple[PassInput, ...], tuple[int, ...]]:
    """Return ``Trace.first_input``, ``batches`` and ``layer_counts``."""
    layers = host.spans(EventKind.LAYER)
    layers = layers.where(host.nodes.around(layers.thread, layers.middle_us) < 0)
    edges_us = np.array([(step.start_us, step.end_us) for step in steps]).reshape(-1, 2)
    counts = tuple(np.diff(np.sort(layers.start_us).searchsorted(edges_us)).ravel().tolist())
    forwards = [phase for phase in phases if phase.kind in ("ddp_forward", "data_parallel_forward")]
    forward_starts = np.array([phase.start_us for phase in forwards])
    firsts = []
    for step in steps:
        # A second model of the same step may be fed something else, so only the first speaks.
        position = int(forward_starts.searchsorted(step.start_us))
        if not forwards or (position < len(forwards) and forwards[position].start_us <= step.end_us):
            stretch = forwards[position] if forwards else step
            firsts.append((stretch.start_us, stretch.end_us))
    passes = _forward_stretches(phases)
    found = _first_data(host, layers, [*firsts, *passes.values()])
    in_steps = [found[at] for at in range(len(firsts)) if at in found]
    sizes = Counter(data.shape[0] for data in in_steps if data)
    first_input = next((data for data in in_steps if data and 2 * sizes[data.shape[0]] > len(in_steps)), None)
    return first_input, tuple(PassInput(us, found.get(len(firsts) + at)) for at, us in enumerate(passes)), counts


def _forward_stretches(phases: tuple[Phase, ...]) -> dict[float, tuple[float, float]]:
    """Return, by the start of each backward pass, the stretch in which its forward pass began."""
    stretches: dict[float, tuple[float, float]] = {}
    since_us, forward, backward_end_us = -np.inf, None, -np.inf
    for phase in phases:
        if phase.start_us < backward_end_us:
            continue
        if phase.kind == "backward":
            stretches[phase.start_us] = (forward.start_us, forward.end_us) if forward else (since_us, phase.start_us)
            since_us, forward, backward_end_us = phase.end_us, None, phase.end_us
        elif phase.kind in ("input", "optimizer"):
            since_us, forward = phase.end_us, None
        elif phase.kind != "zero_grad" and forward is None and not phase.without_gradients:
            forward = phase
    return stretches


def _first_data(host: HostEvents, layers: Spans, stretches: list[tuple[float, float]]) -> dict[int, Tensor | None]:
    """Return the first layer's data, by the position of each stretch that has a layer."""
    if not host.has_shapes:
        return {}
    order = np.argsort(layers.start_us, kind="stable")
    bounds = layers.start_us[order].searchsorted(np.array(stretches).reshape(-1, 2))
    positions = np.flatnonzero(bounds[:, 0] < bounds[:, 1])
    chosen, turns = order[bounds[positions, 0]], host.spans(EventKind.TRANSPOSE)
    turn_order = np.argsort(turns.start_us, kind="stable")
    turns_us, found = turns.start_us[turn_order], {}
    for position, at, inputs in zip(positions.tolist(), chosen, host.inputs(layers.rows[chosen]), strict=True):
        data = _layer_data(host.names[layers.name[at]], inputs)
        # Attention moves the batch out of the first place before its first layer sees it.
        earlier = turn_order[slice(*turns_us.searchsorted((stretches[position][0], layers.start_us[at])))]
        turned = (each[0][0] for each in (host.inputs(turns.rows[earlier]) if len(earlier) else ()) if each and each[0])
        found[position] = data and next(
            (one for one in turned if len(one.shape) > 2 and sorted(one.shape) == sorted(data.shape)), data
        )
    return found


def _layer_data(layer: str, inputs: Inputs) -> Tensor | None:
    position = LAYER_DATA[layer]
    if layer == "Scatter":
        inputs = tuple(tensors for tensors in inputs if tensors)
    if position is None or position >= len(inputs) or not inputs[position]:
        return None
    data = inputs[position][0]
    # A vector into a layer is one sample without a batch dimension, or a list of positions.
    return data if len(data.shape) > (layer != "Scatter") and data.shape[0] else None
