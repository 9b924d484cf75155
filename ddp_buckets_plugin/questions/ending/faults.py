"""A rank's own fault: an exception, or a death that no other rank caused."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.ending import CallStack, Error, RankState
from ddp_buckets_plugin.questions.ending.scene import Scene
from ddp_buckets_plugin.schema.ending import Ending, EndingCause

#: Linux's numbers, as logs give them: a hang-up, an interrupt, a quit and a request to terminate.
STOP_STATUSES = (-1, -2, -3, -15)
ABORTED, KILLED = -6, -9
#: A signal that is sent to a whole job may reach a rank before it reaches the launcher.
_SIGNAL_SPREAD_S = 0.5
_CAUSES: dict[str, EndingCause] = {
    "own": "exception",
    "exit": "exited",
    "out_of_memory": "out_of_memory",
    "nccl_memory": "nccl_memory",
    "same_gpu": "same_gpu",
    "worker_died": "worker_died",
    "nccl": "nccl",
    "cuda": "cuda",
    "unused": "unused",
    "ready_twice": "ready_twice",
    "model_differs": "model_differs",
}


def first_fault(scene: Scene, has_done_harm: bool) -> Ending | None:
    """An exception that is still being handled is a fault only once others wait for it, or the job fails."""
    faulty = [(key, state) for state in scene.everyone if (key := _fault_of(state, has_done_harm))]
    if scene.stop:
        faulty = [(key, state) for key, state in faulty if _time_s(state) < scene.stop.time_s - _SIGNAL_SPREAD_S]
    # A rank that died of an unknown signal after the launcher had stopped another one was stopped by it too.
    ended_s = [state.exit.time_s for state in scene.everyone if state.exit and state.exit.status in STOP_STATUSES]
    first_ended_s = min(ended_s, default=math.inf)
    faulty = [
        (k, one) for k, one in faulty if one.error or (one.exit and one.exit.status) or _time_s(one) < first_ended_s
    ]
    if not faulty:
        return None
    # A launcher kills a rank that outlasts another's error, and a log's summary has no order.
    key, first = min(faulty, key=lambda pair: (pair[0][0] == "death" and pair[1].source == "log", _time_s(pair[1])))
    ranks = tuple(state.rank for other, state in faulty if other == key and state.rank is not None)
    ending = Ending(ranks=ranks, step=first.step, exit_status=first.exit.status if first.exit else None)
    if key[0] == "death" or first.error is None:
        return replace(ending, cause="exited" if (ending.exit_status or 0) > 0 else "killed")
    ending = replace(
        at_place(ending, first.error.stack),
        cause=_CAUSES[first.error.kind],
        error=first.error.type,
        phrase=first.error.phrase,
        in_clean_up=bool(first.error.type) and not first.error.is_uncaught,
    )
    return _with_figures(ending, first.error, scene)


def at_place(ending: Ending, stack: CallStack | None) -> Ending:
    if stack is None or stack.line is None:
        return replace(ending, via=stack and stack.via)
    inside = str(stack.inside) if stack.inside else None
    return replace(ending, line=str(stack.line), function=stack.line.function, inside=inside, via=stack.via)


def _fault_of(state: RankState, has_done_harm: bool) -> tuple[object, ...] | None:
    """Return a key that is equal for ranks with the same fault, or None for a rank without a fault of its own."""
    if (error := state.error) and (error.is_uncaught or has_done_harm):
        return (error.kind, error.type, error.stack.line) if error.kind in _CAUSES else None
    if state.exit is None or state.exit.status in (0, *STOP_STATUSES):
        return None
    # Python shuts down in order only if nothing killed it.
    return ("death", state.exit.status or state.exit.time_s) if state.exit.status or not state.has_ended else None


def _time_s(state: RankState) -> float:
    return state.error.time_s if state.error else state.exit.time_s if state.exit else 0


def _with_figures(ending: Ending, error: Error, scene: Scene) -> Ending:
    if error.kind in ("unused", "ready_twice"):
        step = ending.step if error.step is None else error.step
        return replace(ending, parameters=error.parameters, parameter_indices=error.numbers, step=step)
    if error.kind == "model_differs":
        return _differing_models(ending, scene.everyone)
    if error.kind == "exit":
        return replace(ending, error=None, exit_status=next(iter(error.numbers), ending.exit_status))
    return replace(ending, requested_bytes=next(iter(error.numbers), None))


def _differing_models(ending: Ending, states: Sequence[RankState]) -> Ending:
    """Every rank raises this error, so the minority is blamed. In a tie, no rank is."""
    counts = {
        rank: count
        for state in states
        if state.error and state.error.kind == "model_differs"
        for rank, count in zip(state.error.numbers[::2], state.error.numbers[1::2], strict=False)
    }
    listed = {state.rank: state.parameters for state in states if state.parameters and state.rank is not None}
    models: dict[object, list[int]] = defaultdict(list)
    for rank, model in (listed if len(listed) >= len(counts) else counts).items():
        models[model].append(rank)
    sides = sorted(models.values(), key=len, reverse=True)
    is_clear = len(sides) > 1 and len(sides[0]) > len(sides[1])
    kinds = list(dict.fromkeys(listed.values()))
    holders = Counter(parameter for model in kinds for parameter in model)
    return replace(
        ending,
        ranks=tuple(sorted(rank for side in sides[1:] for rank in side)) if is_clear else (),
        parameters=tuple(dict.fromkeys(one.name for one, count in holders.items() if count < len(kinds))),
        parameter_counts=tuple(sorted({*counts.values()} or map(len, kinds))),
    )
