"""Sorting a run's traces into profiling windows.

Step numbers tell the windows of one job apart, but a restarted job repeats them; time tells jobs apart, but the
clocks of hosts can disagree. So traces that agree in both are grouped first. What is left over is joined across a
gap in time only if that gap can be a clock's error.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from ddp_buckets_plugin.runs.files import natural_order
from ddp_buckets_plugin.runs.outline import Outline

#: The error of two hosts' clocks that needs no proof. No job restarts this fast.
_USUAL_CLOCK_ERROR_S = 5.0
#: The error that is believed when the traces can neither confirm nor refute it.
_LARGEST_CLOCK_ERROR_S = 600.0
#: Clocks drift apart within a window, and a kernel's end is stamped a little late.
_LOCKSTEP_SLACK_US = 200.0


@dataclass(eq=False)
class Group:
    """The traces of one window."""

    #: By rank or, for a trace that has none, by process.
    members: dict[Hashable, Outline]
    #: Pairs of a trace that is left out and the member that it repeats.
    duplicates: list[tuple[Outline, Outline]] = field(default_factory=list)

    @property
    def anchor(self) -> Outline:
        return next(iter(self.members.values()))

    @property
    def world_size(self) -> int | None:
        return next((member.world_size for member in self.members.values() if member.world_size), None)


def group_windows(outlines: Iterable[Outline]) -> list[Group]:
    """Return the windows, oldest first."""
    alike: dict[int | None, list[Group]] = defaultdict(list)
    # Whole traces go first, so that they anchor the groups and win over their duplicates.
    for outline in sorted(outlines, key=lambda one: (not one.complete, one.rank is None, natural_order(one.file))):
        _place(outline, alike[outline.steps[0] if outline.steps else None])
    windows: list[Group] = []
    for group in sorted((group for groups in alike.values() for group in groups), key=_age):
        if window := _best_window(group, windows):
            window.members.update(group.members)
            window.duplicates += group.duplicates
        else:
            windows.append(group)
    return windows


def _place(outline: Outline, groups: list[Group]) -> None:
    seat = outline.rank if outline.rank is not None else (outline.host, outline.pid or outline.file)
    concurrent = [
        group for group in groups if _gap_s(group.anchor, outline) == 0 and _same_world(group.anchor, outline)
    ]
    # Windows that follow each other closely can both touch a rank that lags.
    concurrent.sort(key=lambda group: abs(_start_s(group.anchor) - _start_s(outline)))
    for group in concurrent:
        if seat not in group.members and _may_only_seem_concurrent(group.anchor, outline):
            continue
        holder = group.members.setdefault(seat, outline)
        if holder is outline:
            return
        if _gap_s(holder, outline) == 0:
            group.duplicates.append((outline, holder))
            return
    groups.append(Group({seat: outline}))


def _may_only_seem_concurrent(one: Outline, other: Outline) -> bool:
    """Without step numbers, a wrong clock can lay one window over the next."""
    return one.steps is None and one.host != other.host and _in_lockstep(one, other) is False


def _best_window(group: Group, windows: Sequence[Group]) -> Group | None:
    """The window that lacks this group's ranks and fits it best, if any does."""
    one = group.anchor
    fitting = [
        (not _in_lockstep(window.anchor, one), _gap_s(window.anchor, one), position)
        for position, window in enumerate(windows)
        if _share_steps(window.anchor, one)
        and window.members.keys().isdisjoint(group.members.keys())
        and _same_world(window.anchor, one)
        and _may_be_concurrent(window.anchor, one)
    ]
    return windows[min(fitting)[-1]] if fitting else None


def _may_be_concurrent(one: Outline, other: Outline) -> bool:
    gap_s, lockstep = _gap_s(one, other), _in_lockstep(one, other)
    if gap_s == 0 or lockstep:
        return True
    if all(outline.rank is None and outline.complete for outline in (one, other)):
        return False
    if lockstep is None:
        return gap_s <= _LARGEST_CLOCK_ERROR_S
    same_clock = one.host is not None and one.host == other.host
    return not same_clock and gap_s <= _USUAL_CLOCK_ERROR_S


def _in_lockstep(one: Outline, other: Outline) -> bool | None:
    """Whether one clock offset makes each all-reduce of one trace overlap the other's; None if that cannot be tried.

    Within a job there always is one, as no rank can finish an all-reduce before every rank has begun it.
    """
    if not (one.complete and other.complete and one.steps == other.steps):
        return None
    if min(one.all_reduce_count, other.all_reduce_count) < 2:
        return None
    if one.all_reduce_count != other.all_reduce_count:
        return False
    pairs = list(zip(one.all_reduces_us, other.all_reduces_us, strict=True))
    least_offset_us = max(theirs[0] - ours[1] for ours, theirs in pairs)
    greatest_offset_us = min(theirs[1] - ours[0] for ours, theirs in pairs)
    return least_offset_us <= greatest_offset_us + _LOCKSTEP_SLACK_US


def _share_steps(one: Outline, other: Outline) -> bool:
    if one.steps is None or other.steps is None:
        return True
    shared = min(one.steps[1], other.steps[1]) - max(one.steps[0], other.steps[0]) + 1
    # A window often ends with a stub of the step that the next one starts with.
    return shared > 1 or (shared == 1 and any(first == last for first, last in (one.steps, other.steps)))


def _same_world(one: Outline, other: Outline) -> bool:
    return len({one.world_size, other.world_size} - {None}) <= 1


def _gap_s(one: Outline, other: Outline) -> float:
    """0 for traces that overlap in time, or whose time is unknown."""
    if one.span_s is None or other.span_s is None:
        return 0.0
    return max(0.0, one.span_s[0] - other.span_s[1], other.span_s[0] - one.span_s[1])


def _start_s(outline: Outline) -> float:
    return outline.span_s[0] if outline.span_s else 0.0


def _age(group: Group) -> tuple[float, float]:
    return _start_s(group.anchor), group.anchor.steps[0] if group.anchor.steps else math.inf
