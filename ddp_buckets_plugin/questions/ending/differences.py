"""Why ranks made different calls, in DDP's terms, and which of them strayed."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.ending import Call, CallStack, RankState
from ddp_buckets_plugin.questions.ending.faults import ABORTED
from ddp_buckets_plugin.questions.ending.scene import Scene
from ddp_buckets_plugin.questions.ending.waits import Waits
from ddp_buckets_plugin.schema.ending import EndingCause

_DDPS_OWN = ("backward", "buffers", "forward", "fsdp")
#: How far a call breaks its rank's own pattern. Of two equal sides, the one that breaks it more is blamed.
_HABITS = {None: 0, "usual": 0, "out_of_order": 1, "new": 2}


class Straying(Struct, frozen=True, kw_only=True):
    cause: EndingCause
    odd: tuple[int, ...]
    others: tuple[int, ...]
    #: Whether the evidence singles ``odd`` out. Otherwise it is only the smaller side.
    is_blamed: bool = True
    step: int | None = None
    calls: dict[int, Call] = {}


def explain_difference(scene: Scene, waits: Waits) -> Straying:
    states, calls = scene.states, waits.calls
    larger, smaller = waits.sides[0], tuple(sorted(rank for side in waits.sides[1:] for rank in side))
    is_tie = len(larger) == len(waits.sides[1])
    # Tracebacks alone do not say that the ranks were at the same point, and one fault can leave them at several.
    is_numbered = calls[larger[0]].number > 0
    splits = [(smaller, larger), (larger, smaller)] if is_numbered else []
    for odd, others in splits:
        if found := _in_ddps_terms(states[odd[0]], calls[odd[0]], states[others[0]], calls[others[0]]):
            cause, step = found
            if cause == "batch_fewer" and len(odd) > len(others):
                cause, odd, others = "batch_more", others, odd
            if len(odd) <= len(others) or cause != "lone_forward":
                return Straying(cause=cause, odd=odd, others=others, step=step, calls=calls)
    calls = calls | _where_the_lines_part(states, calls, (*larger, *smaller))
    oddness = [_HABITS[calls[side[0]].habit] for side in (smaller, larger)]
    if is_tie and len(waits.sides) == 2 and oddness[1] > oddness[0]:
        smaller, larger = larger, smaller
    # In a log, ranks that were ended before they printed anything could tip the count.
    is_majority = not is_tie and (2 * len(larger) > scene.world_size or states[larger[0]].source != "log")
    is_majority &= is_numbered or len(waits.sides) == 2
    is_blamed = is_majority or (len(waits.sides) == 2 and oddness[0] != oddness[1])
    is_alone = is_blamed and calls[smaller[0]].stack.via == "buffers" and calls[larger[0]].stack.via == "collective"
    return Straying(
        cause="lone_forward" if is_alone and calls[smaller[0]].habit is None else "calls_differ",
        odd=smaller,
        others=larger,
        is_blamed=is_blamed,
        step=calls[smaller[0]].step,
        calls=calls,
    )


def explain_leaving(left: RankState, trains: RankState, waits_in: Call) -> tuple[EndingCause, int | None] | None:
    """For a rank whose script came to its end while another still trains."""
    gone = Call(number=waits_in.number, operation="barrier", step=left.step, passes=left.passes)
    return _in_ddps_terms(left, gone, trains, waits_in, has_left=True)


def _in_ddps_terms(
    odd: RankState, call: Call, other: RankState, others_call: Call, has_left: bool = False
) -> tuple[EndingCause, int | None] | None:
    """Return the usual mistake that explains why ``odd`` made ``call`` instead of the other's, and its step."""
    has_left = has_left or _is_in_loop(odd, call.stack) is False
    is_reducing = others_call.stack.via == "backward" or others_call.operation is None
    is_training = others_call.stack.via in _DDPS_OWN or is_reducing or _is_in_loop(other, others_call.stack)
    is_training = bool(is_training) and not others_call.in_evaluation
    if call.stack.via == "buffers" and (call.in_evaluation or _is_lone_in_a_dump(call, others_call)):
        return "lone_forward", call.step
    # The remaining mistakes need one rank that trains on, and one that has left the backward pass out.
    if not is_training or call.stack.via == "backward":
        return None
    if (step := _skipped_step(odd, other)) is not None and (has_left or is_reducing):
        return "skipped_backward", step
    if call.stack.via == "buffers" and others_call.stack.via == "backward":
        # It began another forward pass while the others reduce the last one's gradients.
        return "skipped_backward", others_call.step
    if call.passes is None or others_call.passes is None:
        return None
    if is_reducing and 0 < others_call.passes <= call.passes and (has_left or call.habit == "out_of_order"):
        return "skipped_backward", others_call.step
    return (
        ("batch_fewer", others_call.step) if has_left and _is_in_loop(other, others_call.stack) is not False else None
    )


def _is_lone_in_a_dump(call: Call, others_call: Call) -> bool:
    """A dump does not tell an evaluation, but it shows a forward pass from a line that never made one."""
    return call.passes is None and call.habit == "new" and others_call.stack.via == "collective"


def _is_in_loop(state: RankState, stack: CallStack) -> bool | None:
    """Whether a call was made within the script's training loop. None if the loop or the stack is unknown."""
    if not (loop := state.loop) or not stack.places:
        return None
    return any(place.file == loop.file and loop.first_line <= place.line <= loop.last_line for place in stack.places)


def _skipped_step(odd: RankState, other: RankState) -> int | None:
    """Return the step in which ``odd`` made fewer calls after a pass than usual, if ``other`` did so less often."""
    usual = max((*odd.pass_counts, *other.pass_counts), key=lambda one: (one.count, one.calls), default=None)
    counts = {one.calls: one.count for one in other.pass_counts}
    lean = [
        one for one in odd.pass_counts if usual and one.calls < usual.calls and one.count > counts.get(one.calls, 0)
    ]
    return min(lean, key=lambda one: one.calls).last_step if lean else None


def find_skipped_pass(scene: Scene) -> tuple[tuple[int, ...], int | None]:
    """Return the ranks that left out a backward pass, and its step.

    A pass with only one call too few does not count, since that call may have been the script's. Nor does the latest
    step, whose calls a rank that is behind may have yet to make.
    """
    furthest = max(scene.states.values(), key=lambda state: state.step or 0, default=None)
    if furthest is None or not furthest.pass_counts:
        return (), None
    usual = max(furthest.pass_counts, key=lambda one: one.count).calls
    steps = {
        rank: step
        for rank, state in scene.states.items()
        if (step := _skipped_step(state, furthest)) is not None and step < (furthest.step or 0)
        if any(one.last_step == step and one.calls < usual - 1 for one in state.pass_counts)
    }
    return tuple(steps), min(steps.values(), default=None)


def _where_the_lines_part(
    states: Mapping[int, RankState], calls: Mapping[int, Call], ranks: Sequence[int]
) -> dict[int, Call]:
    """Go back to the first calls that the ranks made from different lines. With equal sizes, those still matched."""
    found = {rank: calls[rank] for rank in ranks}
    own = {rank: {(c.channel, c.number): c for c in states[rank].calls if not c.is_point_to_point} for rank in ranks}
    while True:
        earlier = {rank: call for rank, now in found.items() if (call := own[rank].get((now.channel, now.number - 1)))}
        lines = {call.stack.places for call in earlier.values()}
        if len(earlier) < len(found) or len(lines) == 1 or all(call.habit == "usual" for call in earlier.values()):
            return found
        if lines and len({earlier[rank].stack.places for rank in (ranks[0], ranks[-1])}) == 1:
            return found
        found = earlier


def with_presumed_calls(scene: Scene) -> Scene:
    """Fill in the calls of ranks that gloo aborted, as it does when a rank is sent more than it expects.

    Such a rank leaves only the launcher's marks, which list the script's calls but not DDP's. So if another rank made
    an unusual call and this one has none with that number, it was in a call of DDP's.
    """
    has_aborted = any(state.exit and state.exit.status in (ABORTED, None) for state in scene.states.values())
    calls = (call for state in scene.states.values() for call in state.calls[-2:] if has_aborted and call.operation)
    scripts = (call for call in calls if call.channel == ("gloo", "0") and call.stack.via not in _DDPS_OWN)
    latest = max(scripts, key=lambda call: call.number, default=None)
    states = dict(scene.states)
    for rank, state in scene.states.items():
        if state.source != "marks" or not (last := state.calls[-1] if state.calls else None) or last.operation:
            continue
        is_odd = latest and (latest.habit != "usual" or latest.passes != state.passes)
        habit = "out_of_order" if latest and latest.habit == "usual" else last.habit
        presumed = (
            [replace(last, number=latest.number, habit=habit)]
            if latest and is_odd and latest.number >= last.number
            else []
        )
        states[rank] = replace(state, calls=(*state.calls[:-1], *presumed))
    return replace(scene, states=states)
