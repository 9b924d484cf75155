"""A run's profiling windows: giving each trace its rank, and choosing the window to report."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import PurePosixPath

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.logdir.files import natural_order
from ddp_buckets_plugin.loading.logdir.grouping import Group, group_windows, other_process, ran_beside
from ddp_buckets_plugin.loading.logdir.outline import Outline, rank_in_name
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.run import Window, WindowChoice
from ddp_buckets_plugin.model.units import counted

_RANGES_LISTED = 8


class WindowTraces(Struct, frozen=True, kw_only=True):
    window: Window
    world_size: int | None
    #: By rank, in rising order.
    outlines: dict[int, Outline]
    problems: tuple[Problem, ...]


def sort_into_windows(outlines: Iterable[Outline]) -> list[WindowTraces]:
    """Return the traces of each window, oldest first."""
    return [_window_traces(index, group) for index, group in enumerate(group_windows(outlines))]


def choose_window(windows: Sequence[WindowTraces], choice: WindowChoice, run_name: str) -> WindowTraces:
    """By default the latest complete window; failing that, the latest with the most whole traces."""
    if choice.folder:
        inside = f"{choice.folder}/"
        windows = [found for found in windows if any(one.file.startswith(inside) for one in found.outlines.values())]
    if isinstance(choice.window, str) or not windows:
        return _named(windows, str(choice.window or ""), run_name)
    if (index := choice.window) is None:
        complete = [found for found in windows if found.window.complete]
        return complete[-1] if complete else max(reversed(windows), key=_whole_traces)
    if not 0 <= index < len(windows):
        raise UsageError(f"{run_name} has {counted(len(windows), 'window')}, counted from 0, so no window {index}.")
    return windows[index]


def _name_of(outline: Outline) -> str:
    """Such as ``20@1767225600000``: the first step, and the trace's middle in milliseconds since 1970."""
    first_step = outline.steps[0] if outline.steps else ""
    if outline.span_s:
        return f"{first_step}@{round(500 * sum(outline.span_s))}"
    traits = PurePosixPath(outline.file).name, outline.pid, outline.all_reduces_us[:1]
    return f"{first_step}@x{zlib.crc32(ascii(traits).encode()):x}"


def _named(windows: Sequence[WindowTraces], name: str, run_name: str) -> WindowTraces:
    """A window takes its name from its lowest rank, which may have been another when the link was made."""
    first_step, _, time_ms = name.partition("@")

    def ran_then(outline: Outline) -> bool:
        is_at_step = _name_of(outline).startswith(f"{first_step}@")
        span_s = outline.span_s
        return bool(is_at_step and span_s and time_ms.isdecimal() and span_s[0] <= float(time_ms) / 1e3 <= span_s[1])

    for fits in (lambda outline: _name_of(outline) == name, ran_then):
        if found := next((one for one in windows if any(map(fits, one.outlines.values()))), None):
            return found
    which = f"that began at step {first_step}" if first_step.isdecimal() else "that was asked for"
    raise UsageError(f"The window {which} is not in {run_name}. Its traces are gone, or have not arrived yet.")


def problems_of_choice(chosen: WindowTraces, windows: Sequence[WindowTraces]) -> Iterator[Problem]:
    """Say what else the folder holds, where a reader might take it to be part of the report."""
    for other in (found for found in windows if found is not chosen):
        cut = next((outline.file for outline in other.outlines.values() if not outline.complete), None)
        if cut or (other is windows[-1] and not other.window.complete and len(other.outlines) < len(chosen.outlines)):
            state = f"{cut} is cut short" if cut else f"it has {len(other.outlines)} of {other.world_size} ranks"
            message = f"Window {other.window.index} is not complete: {state}."
            yield ProblemKind.INCOMPLETE_WINDOW.at(cut, f"{message} This report is on window {chosen.window.index}.")
    rivals = [found for found in windows if found is not chosen and ran_beside(found.outlines, chosen.outlines)]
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
        if rank in chosen.outlines and other_process(outline, chosen.outlines[rank])
    ]
    if strangers:
        message = (
            f"The folder also holds {counted(len(strangers), 'trace')} from another start of the job, such as "
            f"{strangers[0]}. They form windows of their own, and this report is on window {chosen.window.index}."
        )
        yield ProblemKind.RESTARTED.at(strangers[0], message)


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
        name=_name_of(next(iter((outlines or group.members).values()))),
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
        problems.append(_missing_ranks(missing, world_size, any(one.may_join for one in outlines.values())))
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


def _missing_ranks(missing: Sequence[range], world_size: int, may_join: bool) -> Problem:
    absent = sum(map(len, missing))
    listed = ", ".join(f"{gap[0]}" if len(gap) == 1 else f"{gap[0]}–{gap[-1]}" for gap in missing[:_RANGES_LISTED])
    more = " and others" if len(missing) > _RANGES_LISTED else ""
    message = (
        f"There are traces of {world_size - absent:,} of {world_size:,} ranks; none of "
        f"{'rank' if absent == 1 else 'ranks'} {listed}{more}. Waiting cannot be fully told from transfer without "
        "them: profile every rank into this folder."
    )
    if may_join:
        message += (
            " Under `join()`, a rank with fewer batches reaches the same steps later, and may have a window of its "
            "own. Profile in the first epoch."
        )
    return ProblemKind.MISSING_RANKS.at(None, message)


def _duplicate(extra: Outline, kept: Outline) -> Problem:
    subject = "one process" if kept.rank is None else f"rank {kept.rank}"
    message = f"{extra.file} and {kept.file} are both traces of {subject} in this window. Only {kept.file} is used."
    return ProblemKind.DUPLICATE_RANK.at(extra.file, message)


def _no_rank(outline: Outline, rank: int | None) -> Problem:
    outcome = "It is left out." if rank is None else f"Going by the files' names, it is shown as rank {rank}."
    return ProblemKind.NO_RANK.at(outline.file, f"{outline.file} does not say which rank wrote it. {outcome}")
