"""Giving each trace of a window its rank, choosing the window to report, and saying what is missing from it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Window
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.runs.files import natural_order
from ddp_buckets_plugin.runs.outline import Outline, rank_in_name
from ddp_buckets_plugin.runs.windows import Group, group_windows

_RANGES_LISTED = 8


class Lineup(Struct, frozen=True, kw_only=True):
    window: Window
    world_size: int | None
    #: By rank, in rising order.
    outlines: dict[int, Outline]
    problems: tuple[Problem, ...]


def line_up(outlines: Iterable[Outline]) -> list[Lineup]:
    """Return one lineup for each window, oldest first."""
    return [_lineup(index, group) for index, group in enumerate(group_windows(outlines))]


def choose_window(lineups: Sequence[Lineup], index: int | None, run_name: str) -> Lineup:
    """By default the latest complete window; failing that, the latest with the most whole traces."""
    if index is None:
        complete = [lineup for lineup in lineups if lineup.window.complete]
        return complete[-1] if complete else max(reversed(lineups), key=_whole_traces)
    if not 0 <= index < len(lineups):
        raise UsageError(f"{run_name} has {counted(len(lineups), 'window')}, counted from 0, so no window {index}.")
    return lineups[index]


def problems_of_choice(chosen: Lineup, lineups: Sequence[Lineup]) -> Iterator[Problem]:
    """Say what else the folder holds, where a reader might take it to be part of the report."""
    for other in (lineup for lineup in lineups if lineup is not chosen):
        cut = next((outline.file for outline in other.outlines.values() if not outline.complete), None)
        if cut or (other is lineups[-1] and not other.window.complete and len(other.outlines) < len(chosen.outlines)):
            state = f"{cut} is cut short" if cut else f"it has {len(other.outlines)} of {other.world_size} ranks"
            message = f"Window {other.window.index} is not complete: {state}."
            yield Problem("incomplete-window", cut, f"{message} This report is on window {chosen.window.index}.")
    strangers = [
        outline.file
        for lineup in lineups
        for rank, outline in lineup.outlines.items()
        if rank in chosen.outlines and _other_process(outline, chosen.outlines[rank])
    ]
    if strangers:
        message = (
            f"The folder also holds {counted(len(strangers), 'trace')} from another start of the job, such as "
            f"{strangers[0]}. They form windows of their own, and this report is on window {chosen.window.index}."
        )
        yield Problem("restarted", strangers[0], message)


def _other_process(one: Outline, other: Outline) -> bool:
    return None not in (one.pid, other.pid) and one.pid != other.pid


def _whole_traces(lineup: Lineup) -> int:
    return sum(outline.complete for outline in lineup.outlines.values())


def _lineup(index: int, group: Group) -> Lineup:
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
    return Lineup(window=window, world_size=world_size, outlines=outlines, problems=tuple(problems))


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
    return Problem("missing-ranks", None, message)


def _duplicate(extra: Outline, kept: Outline) -> Problem:
    subject = "one process" if kept.rank is None else f"rank {kept.rank}"
    message = f"{extra.file} and {kept.file} are both traces of {subject} in this window. Only {kept.file} is used."
    return Problem("duplicate-rank", extra.file, message)


def _no_rank(outline: Outline, rank: int | None) -> Problem:
    outcome = "It is left out." if rank is None else f"Going by the files' names, it is shown as rank {rank}."
    return Problem("no-rank", outline.file, f"{outline.file} does not say which rank wrote it. {outcome}")
