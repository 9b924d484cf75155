"""Calls in DDP's terms, and the ranks grouped by their last calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ddp_buckets_plugin.model.ending import Call, RankBucket, RankState
from ddp_buckets_plugin.model.units import name_ranks
from ddp_buckets_plugin.questions.ending.scene import Scene
from ddp_buckets_plugin.schema.ending import Ending, RankGroup, ShownCall, WaitedBucket

_BEFORE, _AFTER = 3, 2
_MOST_GROUPS = 10
_ROLES = ("at_fault", "silent", "waits", "apart")


class Picture:
    def __init__(self, scene: Scene, traced_layout: Sequence[RankBucket]) -> None:
        self._scene = scene
        self._layout = next((state.buckets for state in scene.states.values() if state.buckets), traced_layout)

    def show(self, state: RankState, call: Call) -> ShownCall:
        is_barrier = call.stack.operation == "barrier"
        return ShownCall(
            operation="barrier" if is_barrier else call.operation,
            number=None if call.is_point_to_point else call.number or None,
            group=None if call.group in ("0", "?") else call.group,
            elements=None if is_barrier or call.operation == "barrier" else call.elements,
            dtype=call.dtype,
            via=call.stack.via,
            bucket=self._bucket_of(state, call),
            line=str(call.stack.line) if call.stack.line else None,
            inside=str(call.stack.inside) if call.stack.inside and call.stack.via == "collective" else None,
            is_open=call.is_open,
        )

    def first_bucket(self, state: RankState, call: Call) -> WaitedBucket | None:
        """On NCCL the host runs ahead, so a bucket may be queued behind the buffers' broadcast."""
        queued = [one for one in state.calls if one.number > call.number] if call.stack.via == "buffers" else []
        index = next((at for one in (call, *queued) if (at := self._bucket_of(state, one)) is not None), None)
        if index is None:
            return None
        bucket = (state.buckets or self._layout)[index]
        return WaitedBucket(index=index, bytes=bucket.size_bytes, parameters=bucket.parameters)

    def groups(self, calls: Mapping[int, Call], ending: Ending) -> tuple[tuple[RankGroup, ...], int]:
        """``calls`` are those in which ranks wait or differ. Also return how many ranks are left out."""
        at_fault, nearest = set(ending.ranks), set(ending.waiting)
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for rank in range(self._scene.world_size):
            state, call = self._scene.states.get(rank), calls.get(rank)
            is_silent = not (state and (state.calls or state.reached or state.stack or state.source == "dump"))
            role = "at_fault" if rank in at_fault else "waits" if call else "silent" if is_silent else "apart"
            stack = call.stack if call else state.stack if state else None
            # What follows a call differs by how far each host ran ahead, and a group's name by which replica it is.
            last = call or (state.calls[-1] if state and state.calls else None)
            alike[role, bool(call), stack and stack.line, last and (last.operation, last.elements)].append(rank)
        ordered = sorted(
            alike.items(), key=lambda pair: (_ROLES.index(str(pair[0][0])), pair[1][0] not in nearest, -len(pair[1]))
        )
        if len(ordered) > _MOST_GROUPS:
            # Of the groups that do not fit, keep the largest, which usually has the ranks that wait.
            ordered[_MOST_GROUPS - 1 :] = [max(ordered[_MOST_GROUPS - 1 :], key=lambda pair: len(pair[1]))]
        groups = tuple(self._group(key[0], ranks, calls) for key, ranks in ordered)
        return groups, self._scene.world_size - sum(group.count for group in groups)

    def _group(self, role: Any, ranks: Sequence[int], calls: Mapping[int, Call]) -> RankGroup:
        group = RankGroup(label=name_ranks(ranks), count=len(ranks), role=role)
        states = [self._scene.states[rank] for rank in ranks if rank in self._scene.states]
        if not (state := max(states, key=lambda one: len(one.calls), default=None)) or state.rank is None:
            return group
        call = calls.get(state.rank)
        at = len(state.calls) if call is None else _position(state, call)
        stack = call.stack if call and call.stack.line else state.error.stack if state.error else state.stack
        return replace(
            group,
            before=tuple(self.show(state, one) for one in state.calls[max(at - _BEFORE, 0) : at]),
            call=call and self.show(state, call),
            after=tuple(self.show(state, one) for one in state.calls[at + 1 : at + 1 + _AFTER]),
            line=str(stack.line) if stack and stack.line and not (call and not call.stack.line) else None,
            step=call.step if call and call.step is not None else state.step,
        )

    def _bucket_of(self, state: RankState, call: Call) -> int | None:
        """Buckets of one size are told apart by the calls around them."""
        layout, at = state.buckets or self._layout, _position(state, call)

        def fit(index: int) -> int:
            score = 0
            for offset, other in enumerate(state.calls, -at):
                is_same_pass = 0 <= index + offset < len(layout)
                if _may_be_bucket(other):
                    score += layout[(index + offset) % len(layout)].elements == other.elements
                    score += call.passes is not None and is_same_pass == (other.passes == call.passes)
                else:
                    score -= is_same_pass
            return score

        fitting = [index for index, bucket in enumerate(layout) if bucket.elements == call.elements]
        return max(fitting, key=fit, default=None) if _may_be_bucket(call) else None


def _may_be_bucket(call: Call) -> bool:
    return call.operation == "all_reduce" and (call.stack.via == "backward" or not (call.stack.via or call.stack.line))


def _position(state: RankState, call: Call) -> int:
    key = (call.channel, call.number, call.time_s)
    return next(
        (at for at, one in enumerate(state.calls) if (one.channel, one.number, one.time_s) == key), len(state.calls)
    )
