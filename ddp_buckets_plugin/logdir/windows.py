"""Sorting a run's traces into profiling windows, giving each trace its rank, and choosing the window to report.

Step numbers tell the windows of one job apart, but a restarted job repeats them; time tells jobs apart, but the
clocks of hosts can disagree. So traces that agree in both are grouped first. What is left over is joined across a
gap in time only if that gap can be a clock's error. Two jobs that ran at once agree in both, and only their
processes and their all-reduces tell them apart.
"""

from __future__ import annotations

import io
import math
import re
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, pairwise
from statistics import median
from typing import TYPE_CHECKING

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.logdir.files import StoredFile, natural_order
from ddp_buckets_plugin.logdir.storage import read_start
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.run import Window
from ddp_buckets_plugin.model.units import counted

if TYPE_CHECKING:
    from ddp_buckets_plugin.model.trace import Trace, TraceHeader

_KEPT_ALL_REDUCES = 128
#: The header can be long: it lists the process groups, and holds the recorder's record.
_PEEK_BYTES = (8 << 10, 128 << 10, 8 << 20)
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local[-_])rank[-_.= ]?(\d{1,7})(?!\d)", re.IGNORECASE)
_RANGES_LISTED = 8
#: The error of two hosts' clocks that needs no proof. No job restarts this fast.
_USUAL_CLOCK_ERROR_S = 5.0
#: The error that is believed when the traces can neither confirm nor refute it.
_LARGEST_CLOCK_ERROR_S = 600.0
#: Clocks drift apart within a window, and a kernel's end is stamped a little late.
_LOCKSTEP_SLACK_US = 200.0
#: Parting traces that ran at the same time takes more: this drift is allowed, and this share of all-reduces may miss.
_LARGEST_DRIFT = 5e-4
_STRAY_SHARE = 0.1


class Outline(Struct, frozen=True, kw_only=True):
    file: str
    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    pid: int | None = None
    complete: bool = True
    #: The profiler's first and last step; None without step marks.
    steps: tuple[int, int] | None = None
    #: Start and end in seconds since 1970, by its own host's clock.
    span_s: tuple[float, float] | None = None
    #: Likewise, the trace's own time 0.
    origin_s: float | None = None
    communicates: bool = False
    all_reduce_count: int = 0
    #: Start and end of an even sample of them, on the trace's own time axis.
    all_reduces_us: tuple[tuple[float, float], ...] = ()
    #: Whether every rank's trace must show the same ones: each is over the whole world, and none lost its times.
    all_reduces_shared: bool = False
    all_reduce_sizes: frozenset[int] = frozenset()
    #: A checksum of the step and size of each.
    all_reduce_order: int = 0


class WindowTraces(Struct, frozen=True, kw_only=True):
    window: Window
    world_size: int | None
    #: By rank, in rising order.
    outlines: dict[int, Outline]
    problems: tuple[Problem, ...]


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


def outline_of(trace: Trace) -> Outline:
    header, steps = trace.header, trace.steps
    numbers = [step.number for step in steps] if trace.has_step_marks else []
    calls = [call for call in trace.collectives if call.operation == "all_reduce"]
    all_reduces = [(c.start_us, c.end_us) for c in calls if c.start_us is not None and c.end_us is not None]
    step_starts_us = [step.start_us for step in steps] if trace.has_step_marks else []
    order = [(bisect_right(step_starts_us, c.launch_us), c.elements) for c in calls]
    over_world = all(_spans_world(size, header) for size in {call.group_size for call in calls})
    return Outline(
        file=trace.file,
        rank=header.rank,
        world_size=header.world_size,
        host=header.host,
        pid=header.pid,
        complete=trace.complete,
        steps=(min(numbers), max(numbers)) if numbers else None,
        span_s=_span_s(trace),
        origin_s=None if header.origin_ns is None else header.origin_ns / 1e9,
        communicates=bool(trace.collectives) or len(trace.communication.start_us) > 0,
        all_reduce_count=len(all_reduces),
        all_reduces_us=tuple(all_reduces[:: len(all_reduces) // _KEPT_ALL_REDUCES + 1]),
        all_reduces_shared=over_world and len(all_reduces) == len(calls),
        all_reduce_sizes=frozenset(call.elements for call in calls if call.elements),
        all_reduce_order=zlib.crc32(repr(order).encode()),
    )


def _spans_world(group_size: int | None, header: TraceHeader) -> bool:
    """Gloo's calls do not name their group, and older traces list no groups. Two ranks leave no room for another."""
    sizes = {group_size} if group_size else {group.size for group in header.groups}
    return (sizes or {2}) == {header.world_size}


def peek_outline(file: StoredFile) -> Outline | None:
    """Outline a trace from its first bytes. Only what is known at its start can be trusted."""
    from ddp_buckets_plugin.traces.reader import read_trace

    for size_bytes in _PEEK_BYTES:
        try:
            trace = read_trace(io.BytesIO(read_start(file, size_bytes)), file.name)
        except Exception:
            # Reading the whole file will name the fault. It must not end the scan.
            return None
        if trace and not isinstance(trace, Problem):
            return outline_of(trace)
        if size_bytes >= file.size_bytes:
            break
    return None


def rank_in_name(path: str) -> int | None:
    """The number in ``rank3.json`` or ``rank_3/trace.json``."""
    numbers = _RANK_IN_NAME.findall(path)
    return int(numbers[-1]) if numbers else None


def _span_s(trace: Trace) -> tuple[float, float] | None:
    if trace.header.origin_ns is None:
        return None
    times_us = [time_us for step in trace.steps for time_us in (step.start_us, step.end_us)]
    times_us += [call.launch_us for call in trace.collectives[:1] + trace.collectives[-1:]]
    times_us += [*trace.compute.start_us[:1].tolist(), *trace.compute.end_us[-1:].tolist()]
    origin_s = trace.header.origin_ns / 1e9
    return origin_s + min(times_us, default=0) / 1e6, origin_s + max(times_us, default=0) / 1e6


def sort_into_windows(outlines: Iterable[Outline]) -> list[WindowTraces]:
    """Return the traces of each window, oldest first."""
    return [_window_traces(index, group) for index, group in enumerate(group_windows(outlines))]


def choose_window(windows: Sequence[WindowTraces], index: int | None, run_name: str) -> WindowTraces:
    """By default the latest complete window; failing that, the latest with the most whole traces."""
    if index is None:
        complete = [found for found in windows if found.window.complete]
        return complete[-1] if complete else max(reversed(windows), key=_whole_traces)
    if not 0 <= index < len(windows):
        raise UsageError(f"{run_name} has {counted(len(windows), 'window')}, counted from 0, so no window {index}.")
    return windows[index]


def problems_of_choice(chosen: WindowTraces, windows: Sequence[WindowTraces]) -> Iterator[Problem]:
    """Say what else the folder holds, where a reader might take it to be part of the report."""
    for other in (found for found in windows if found is not chosen):
        cut = next((outline.file for outline in other.outlines.values() if not outline.complete), None)
        if cut or (other is windows[-1] and not other.window.complete and len(other.outlines) < len(chosen.outlines)):
            state = f"{cut} is cut short" if cut else f"it has {len(other.outlines)} of {other.world_size} ranks"
            message = f"Window {other.window.index} is not complete: {state}."
            yield ProblemKind.INCOMPLETE_WINDOW.at(cut, f"{message} This report is on window {chosen.window.index}.")
    rivals = [found for found in windows if found is not chosen and _ran_beside(found, chosen)]
    if rivals:
        file = next(iter(rivals[0].outlines.values())).file
        message = (
            f"{file} is from another job that was profiled at the same time. Nothing in a trace names its job, so "
            f"window {chosen.window.index}, which this report is on, may mix them. Give each job a folder of its own."
        )
        yield ProblemKind.MIXED_JOBS.at(file, message)
    strangers = [
        outline.file
        for found in windows
        if found not in rivals
        for rank, outline in found.outlines.items()
        if rank in chosen.outlines and _other_process(outline, chosen.outlines[rank])
    ]
    if strangers:
        message = (
            f"The folder also holds {counted(len(strangers), 'trace')} from another start of the job, such as "
            f"{strangers[0]}. They form windows of their own, and this report is on window {chosen.window.index}."
        )
        yield ProblemKind.RESTARTED.at(strangers[0], message)


def _ran_beside(one: WindowTraces, other: WindowTraces) -> bool:
    """Whether two windows are of different jobs, and overlap in time."""
    twins = ((outline, other.outlines[rank]) for rank, outline in one.outlines.items() if rank in other.outlines)
    firsts = zip(one.outlines.values(), other.outlines.values(), strict=False)
    return any(_are_rivals(*pair) for pair in twins) or any(
        _gap_s(*pair) == 0 and _cannot_be_one_job(*pair) for pair in islice(firsts, 1)
    )


def _are_rivals(one: Outline, other: Outline) -> bool:
    """Whether two processes had the same rank at the same time."""
    known = None not in (one.rank, other.rank, one.span_s, other.span_s)
    return known and _gap_s(one, other) == 0 and _other_process(one, other)


def _other_process(one: Outline, other: Outline) -> bool:
    return any(len(set(pair) - {None}) > 1 for pair in ((one.pid, other.pid), (one.host, other.host)))


def _whole_traces(found: WindowTraces) -> int:
    return sum(outline.complete for outline in found.outlines.values())


def _window_traces(index: int, group: Group) -> WindowTraces:
    world_size = group.world_size
    ranked = {outline.rank: outline for outline in group.members.values() if outline.rank is not None}
    unranked = [outline for outline in group.members.values() if outline.rank is None]
    guessed = _guess_ranks(unranked, ranked, world_size)
    outlines = dict(sorted((ranked | guessed).items()))
    missing = _missing_ranges(outlines, world_size or 0)
    steps = [outline.steps for outline in outlines.values() if outline.steps]
    window = Window(
        index=index,
        first_step=min((first for first, _ in steps), default=None),
        last_step=max((last for _, last in steps), default=None),
        rank_count=len(outlines),
        complete=not missing and all(outline.complete for outline in outlines.values()),
    )
    problems = [_duplicate(extra, kept) for extra, kept in group.duplicates]
    if len(group.members) > 1 or (world_size or 1) > 1:
        ranks = {outline.file: rank for rank, outline in guessed.items()}
        problems += [_no_rank(outline, ranks.get(outline.file)) for outline in unranked]
    if missing and world_size:
        problems.append(_missing_ranks(missing, world_size))
    return WindowTraces(window=window, world_size=world_size, outlines=outlines, problems=tuple(problems))


def _guess_ranks(unranked: list[Outline], ranked: dict[int, Outline], world_size: int | None) -> dict[int, Outline]:
    """Go by the files' names, then by their order. Beside ranked traces, a bystander gets no rank."""
    guessed: dict[int, Outline] = {}

    def is_free(rank: int) -> bool:
        return rank not in ranked and rank not in guessed and (world_size is None or rank < world_size)

    unnamed = []
    for outline in sorted(unranked, key=lambda outline: natural_order(outline.file)):
        rank = rank_in_name(outline.file)
        if rank is not None and is_free(rank):
            guessed[rank] = outline
        elif not ranked or (rank is None and (outline.communicates or not outline.complete)):
            unnamed.append(outline)
    guessed.update(zip(filter(is_free, range(world_size) if world_size else count()), unnamed, strict=False))
    return guessed


def _missing_ranges(present: Iterable[int], world_size: int) -> list[range]:
    """Works from the ranks that are there, since a damaged header can claim any world size."""
    edges = [-1, *sorted(rank for rank in present if 0 <= rank < world_size), world_size]
    return [range(below + 1, above) for below, above in pairwise(edges) if above > below + 1]


def _missing_ranks(missing: Sequence[range], world_size: int) -> Problem:
    absent = sum(map(len, missing))
    listed = ", ".join(f"{gap[0]}" if len(gap) == 1 else f"{gap[0]}–{gap[-1]}" for gap in missing[:_RANGES_LISTED])
    more = " and others" if len(missing) > _RANGES_LISTED else ""
    message = (
        f"There are traces of {world_size - absent:,} of {world_size:,} ranks; none of "
        f"{'rank' if absent == 1 else 'ranks'} {listed}{more}. Waiting cannot be fully told from transfer without "
        "them: profile every rank into this folder."
    )
    return ProblemKind.MISSING_RANKS.at(None, message)


def _duplicate(extra: Outline, kept: Outline) -> Problem:
    subject = "one process" if kept.rank is None else f"rank {kept.rank}"
    message = f"{extra.file} and {kept.file} are both traces of {subject} in this window. Only {kept.file} is used."
    return ProblemKind.DUPLICATE_RANK.at(extra.file, message)


def _no_rank(outline: Outline, rank: int | None) -> Problem:
    outcome = "It is left out." if rank is None else f"Going by the files' names, it is shown as rank {rank}."
    return ProblemKind.NO_RANK.at(outline.file, f"{outline.file} does not say which rank wrote it. {outcome}")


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
        return not _mostly_overlap(ours, theirs)
    # Without step marks the traces may begin at different calls, which a sample of them would not show.
    return len(ours) == one.all_reduce_count and not any(
        _mostly_overlap(ours[skipped:], theirs) or _mostly_overlap(ours, theirs[skipped:])
        for skipped in range(len(ours) // 2 + 1)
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
