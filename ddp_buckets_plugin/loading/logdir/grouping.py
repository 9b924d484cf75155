"""Which traces were taken together.

Step numbers tell the windows of one job apart, but a restarted job repeats them; time tells jobs apart, but the
clocks of hosts can disagree. So traces that agree in both are grouped first. What is left over is joined across a
gap in time only if that gap can be a clock's error. Two jobs that ran at once agree in both, and only their
processes and their all-reduces tell them apart.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from statistics import fmean, median

from ddp_buckets_plugin.loading.logdir.files import natural_order
from ddp_buckets_plugin.loading.logdir.outline import Outline
from ddp_buckets_plugin.model.limits import MOST

#: The error of two hosts' clocks that needs no proof. No job restarts this fast.
_USUAL_CLOCK_ERROR_S = 5.0
#: The error that is believed when the traces can neither confirm nor refute it.
_LARGEST_CLOCK_ERROR_S = 600.0
#: Clocks drift apart within a window, and a kernel's end is stamped a little late.
_LOCKSTEP_SLACK_US = 200.0
#: Traces that overlap in time are of two jobs only if, with this drift allowed, over this share of all-reduces miss.
_LARGEST_DRIFT = 5e-4
_STRAY_SHARE = 0.1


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
    # Whole traces go first, so that they anchor the groups and win over their duplicates. Going by rank, every job has
    # its group before the next rank chooses one.
    for outline in sorted(outlines, key=lambda o: (not o.complete, o.rank is None, o.rank, natural_order(o.file))):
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
    identity = outline.rank if outline.rank is not None else (outline.host, outline.pid or outline.file)
    concurrent = [
        group for group in groups if _gap_s(group.anchor, outline) == 0 and _same_world(group.anchor, outline)
    ]
    # Windows that follow each other closely can both touch a rank that lags, and so can those of two jobs.
    concurrent.sort(key=lambda group: _distance(group.anchor, outline))
    for group in concurrent:
        if identity not in group.members and _may_only_seem_concurrent(group.anchor, outline):
            continue
        holder = group.members.setdefault(identity, outline)
        if holder is outline:
            return
        if _gap_s(holder, outline) == 0 and not _are_rivals(holder, outline):
            group.duplicates.append((outline, holder))
            return
    groups.append(Group({identity: outline}))


def _may_only_seem_concurrent(one: Outline, other: Outline) -> bool:
    """Without step numbers, a wrong clock can lay one window over the next."""
    overlaid = one.steps is None and one.host != other.host and _in_lockstep(one, other) is False
    return overlaid or _cannot_be_one_job(one, other)


def _distance(one: Outline, other: Outline) -> tuple[bool, float]:
    """Least for the traces that are likeliest to be of one window."""
    if _in_lockstep(one, other) and one.origin_s is not None and other.origin_s is not None:
        pairs = zip(one.all_reduces_us, other.all_reduces_us, strict=True)
        return False, median(abs(one.origin_s - other.origin_s + (ours[1] - theirs[1]) / 1e6) for ours, theirs in pairs)
    return True, abs(_start_s(one) - _start_s(other))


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
        and not _cannot_be_one_job(window.anchor, one)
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


def _cannot_be_one_job(one: Outline, other: Outline) -> bool:
    """Whether the all-reduces differ in a way that subgroups, lost events and bad clocks do not explain."""
    comparable = one.steps == other.steps and one.world_size == other.world_size
    if not (comparable and all(each.complete and each.all_reduces_shared for each in (one, other))):
        return False
    sizes = one.all_reduce_sizes, other.all_reduce_sizes
    if 2 * len(sizes[0] & sizes[1]) < min(map(len, sizes)):
        return True
    if one.all_reduce_order != other.all_reduce_order or _in_lockstep(one, other) is not False:
        return False
    ours, theirs = one.all_reduces_us, other.all_reduces_us
    if one.steps:
        return not (_mostly_overlap(ours, theirs) or _are_few_steps_apart(one, other))
    # Without step marks the traces may begin at different calls, which a sample of them would not show.
    return len(ours) == one.all_reduce_count and not any(
        _mostly_overlap(ours[skipped:], theirs) or _mostly_overlap(ours, theirs[skipped:])
        for skipped in range(len(ours) // 2 + 1)
    )


def _are_few_steps_apart(one: Outline, other: Outline) -> bool:
    """Whether most all-reduces of two shifted windows overlap, by the wall clocks. Any offset would fit by chance."""
    if not _may_be_steps_apart(one, other) or one.origin_s is None or other.origin_s is None:
        return False
    ours, theirs, ahead_us = one.all_reduces_us, other.all_reduces_us, (other.origin_s - one.origin_s) * 1e6
    return len(ours) == one.all_reduce_count and any(
        fmean(max(a[0], b[0] + ahead_us) <= min(a[1], b[1] + ahead_us) + _LOCKSTEP_SLACK_US for a, b in pairs) >= MOST
        for skipped in range(1, (len(ours) + 1) // 2)
        for pairs in (zip(ours[skipped:], theirs, strict=False), zip(ours, theirs[skipped:], strict=False))
    )


def _mostly_overlap(ours: Sequence[tuple[float, float]], theirs: Sequence[tuple[float, float]]) -> bool:
    """Whether one clock offset makes nearly all pairs overlap."""
    pairs = list(zip(ours, theirs, strict=False))
    slack_us = _LOCKSTEP_SLACK_US + _LARGEST_DRIFT * (ours[-1][1] - ours[0][0])
    edges = [edge for a, b in pairs for edge in ((b[0] - a[1], 1), (b[1] - a[0] + slack_us, -1))]
    return max(accumulate(change for _, change in sorted(edges))) >= (1 - _STRAY_SHARE) * len(pairs)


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


def ran_beside(one: Mapping[int, Outline], other: Mapping[int, Outline]) -> bool:
    """Whether two windows' traces, by rank, are of different jobs, and overlap in time."""
    twins = ((outline, other[rank]) for rank, outline in one.items() if rank in other)
    firsts = zip(one.values(), other.values(), strict=False)
    return any(_are_rivals(*pair) for pair in twins) or any(
        _gap_s(*pair) == 0 and _cannot_be_one_job(*pair) and not _may_be_steps_apart(*pair)
        for pair in islice(firsts, 1)
    )


def _may_be_steps_apart(one: Outline, other: Outline) -> bool:
    return one.may_join and other.may_join and one.all_reduce_order == other.all_reduce_order


def _are_rivals(one: Outline, other: Outline) -> bool:
    """Whether two processes had the same rank at the same time."""
    known = None not in (one.rank, other.rank, one.span_s, other.span_s)
    return known and _gap_s(one, other) == 0 and other_process(one, other)


def other_process(one: Outline, other: Outline) -> bool:
    return any(len(set(pair) - {None}) > 1 for pair in ((one.pid, other.pid), (one.host, other.host)))
