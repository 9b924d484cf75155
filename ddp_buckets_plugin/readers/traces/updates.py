"""The parameters that each optimizer step changed, from the shapes that its operators were given."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.model.columns import sorted_by
from ddp_buckets_plugin.model.tensor import Shape
from ddp_buckets_plugin.model.trace import Phase, Update
from ddp_buckets_plugin.readers.traces.host import HostEvents
from ddp_buckets_plugin.readers.traces.inputs import Inputs
from ddp_buckets_plugin.readers.traces.phases import count_within
from ddp_buckets_plugin.readers.traces.vocabulary import EventKind

#: The optimizers of the Adam family call one of these once for each parameter.
_ONCE_EACH = ("addcmul", "addcdiv", "fused")
_TELLING = re.compile(
    r"aten::(_foreach_|_(?=fused))?(add|sub|mul|neg|clone|lerp|addcmul|addcdiv|maximum|sqrt|fused_[a-z]+)_?"
)


def read_updates(host: HostEvents, phases: Sequence[Phase]) -> tuple[Update, ...]:
    steps = [phase for phase in phases if phase.kind == "optimizer"]
    operators = host.spans(EventKind.UPDATE)
    # On the CPU a foreach operator calls the plain one for each tensor, and those always have their shapes.
    operators = operators.where(operators.is_innermost)
    order = operators.start_us.argsort(kind="stable")
    start_us, names, rows = operators.start_us[order], operators.name[order], operators.rows[order]
    known: dict[bytes, tuple[tuple[Shape, int], ...] | None] = {}
    updates = []
    for step, verbs, results in zip(steps, _verbs(host, steps), _results_of_foreach(host, steps), strict=True):
        inside = slice(*start_us.searchsorted((step.start_us, step.end_us)))
        if (key := names[inside].tobytes() + host.input_numbers(rows[inside]).tobytes()) not in known:
            known[key] = _count(
                zip((host.names[name] for name in names[inside]), host.inputs(rows[inside]), strict=True)
            )
        total = sum(count for _, count in known[key] or ()) or results or None
        updates.append(Update(step.start_us, step.end_us, known[key], verbs, total))
    zeroed = None if all(one.count for one in updates) else _zeroed_by_each(host, phases, updates)
    return tuple(replace(one, count=one.count or zeroed) for one in updates)


def _zeroed_by_each(host: HostEvents, phases: Sequence[Phase], updates: Sequence[Update]) -> int | None:
    """Where an update does not show how many parameters it has, count the gradients that ``zero_grad`` zeroes."""
    clearings = [phase for phase in phases if phase.kind == "zero_grad"]
    left = Counter(count_within(clearings, host.start_us[host.rows(EventKind.ZERO)]))
    left -= Counter(one.count for one in updates if one.count)
    has_call_for_each = left.total() >= sum(not one.count for one in updates)
    return next(iter(left)) or None if has_call_for_each and len(left) == 1 else None


def read_follow_ups(host: HostEvents, phases: Sequence[Phase]) -> tuple[float, ...]:
    """Return when the script last wrote to tensors of the weights' shapes, as a moving average of them does.

    There is one time for each gap that has such writes: before the first pass, or between an update and the next pass.
    """
    begun = [phase for phase in phases if phase.kind != "zero_grad"]
    gaps = [(done.end_us, following) for done, following in pairwise(begun) if done.kind == "optimizer"]
    gaps = [(-np.inf, first) for first in begun[:1]] + gaps
    layers_us = np.append(np.sort(host.start_us[host.rows(EventKind.LAYER)]), np.inf)
    rows = sorted_by(host.rows(EventKind.UPDATE, EventKind.IN_PLACE, EventKind.WRITE), host.start_us)
    starts_us, found = host.start_us[rows], []
    weights = {tensor.shape for tensor in host.tensors if tensor.shape}
    for from_us, following in gaps:
        to_us = min(following.start_us, layers_us[layers_us.searchsorted(from_us)])
        own = rows[slice(*starts_us.searchsorted((from_us, to_us)))]
        if not len(own):
            continue
        own = own[np.lexsort((-host.duration_us[own], host.start_us[own]))]
        if following.kind == "backward":  # The forward pass has no label, and may begin by copying weights.
            own = own[host.role[own] != int(EventKind.WRITE)]
        shapes = [inputs[0][0].shape if inputs and inputs[0] else None for inputs in host.inputs(own)]
        is_list = np.array(["_foreach_" in host.names[name] for name in host.name[own]], bool)
        # A batch can have the shape of one weight.
        if is_list.any() or len(weights.intersection(shapes)) > 1:
            last = own[is_list | np.array([shape in weights for shape in shapes], bool)][-1]
            found.append(float(host.start_us[last] + host.duration_us[last]))
    return tuple(found)


def _results_of_foreach(host: HostEvents, steps: Sequence[Phase]) -> tuple[int, ...]:
    """Count each step's parameters by the results that one operator allocates: a root, or SGD's decayed gradient."""
    calls = host.named("aten::_foreach_sqrt") or host.named("aten::_foreach_add")
    if not calls:
        return (0,) * len(steps)
    results = host.named("aten::empty_strided")
    return count_within(steps, results.start_us[calls.around(results.thread, results.middle_us) >= 0])


def _verbs(host: HostEvents, steps: Sequence[Phase]) -> list[tuple[tuple[str, int], ...]]:
    rows = sorted_by(host.rows_of_names(host.by_name(_verb_of)), host.start_us)
    start_us, found = host.start_us[rows], []
    for step in steps:
        counts = np.bincount(host.name[rows[slice(*start_us.searchsorted((step.start_us, step.end_us)))]])
        verbs: dict[str, int] = {}
        for name in np.flatnonzero(counts).tolist():
            verb = _verb_of(host.names[name])
            verbs[verb] = max(verbs.get(verb, 0), counts.item(name))
        found.append(tuple(sorted(verbs.items())))
    return found


@lru_cache(maxsize=4096)
def _verb_of(name: str) -> str:
    return match[2] if (match := _TELLING.fullmatch(name)) else ""


def _count(operators: Iterable[tuple[str, Inputs]]) -> tuple[tuple[Shape, int], ...] | None:
    counts: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
    for name, inputs in operators:
        shapes: list[Shape] = [tensor.shape for tensor in inputs[0]] if inputs else []
        # Kineto leaves out the shapes of a list of more than 30 tensors.
        if not shapes and "::_f" in name:
            return None
        verb = "fused" if "_fused" in name else name.removeprefix("aten::").removeprefix("_foreach_").rstrip("_")
        counts[verb].update(shapes or [None])
    if verb_once := next((verb for verb in _ONCE_EACH if verb in counts), None):
        return tuple(counts[verb_once].items())
    # SGD adds to each parameter, and to each momentum that it has just scaled.
    added = counts["add"] + counts["sub"]
    return tuple((shape, max(count - counts["mul"][shape], 1)) for shape, count in added.items()) or None
