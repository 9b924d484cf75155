"""Which folders make up one run. A job may write a folder for each rank, host or step.

A folder that is named like ``iteration_10`` or ``rank3`` belongs to its parent from the start, so that the run keeps
its name as more arrive. Other neighbours are just as often separate experiments, so their names only say which
questions to ask, and the starts of their traces decide.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from ddp_buckets_plugin.loading.logdir.files import StoredFile, natural_order
from ddp_buckets_plugin.loading.logdir.outline import Outline, rank_in_name

T = TypeVar("T")
Peek = Callable[[StoredFile], Outline | None]
#: Folders with a common parent: their traces by their own names.
Family = Mapping[str, Sequence[StoredFile]]
_EXPERIMENT = re.compile(r"(run|exp|experiment|trial|version|job|seed|attempt|try)[-_.= ]?\d+", re.IGNORECASE)
_STEP = re.compile(r"(?<![a-z])(step|iter|iteration|epoch|window)[-_.= ]?\d+$", re.IGNORECASE)
_ONLY_RANK = re.compile(r"rank[-_.= ]?\d{1,7}", re.IGNORECASE)
_PROCESS = re.compile(r"(.*(worker|node|host|machine|gpu|proc|process|pod|replica|task|rank)[-_.= ]?)?\d+", re.I)
#: How far apart one job's ranks may start profiling: in folders named for a host or a process, and in any others.
_START_SPREAD_S = 60.0
_UNEXPECTED_START_SPREAD_S = 2.0
#: Of many folders that are named for their ranks, about this many are checked. The windows sort out any stranger.
_RANK_FOLDERS_CHECKED = 8


def merge_folders(traces: Mapping[str, Sequence[StoredFile]], peek: Peek) -> dict[str, list[str]]:
    """Map each run's folder to the folders that make it up, itself first. ``traces`` is by folder."""
    runs = _homes(traces, peek)
    for depth in range(max((folder.count("/") for folder in traces), default=-1), -1, -1):
        for parent, children in _children(runs, depth).items():
            siblings = {
                name: [file for part in runs[run] for file in traces.get(part, ())] for name, run in children.items()
            }
            jobs = [] if parent in runs else _jobs_among(siblings, peek)
            # With two jobs in it, the parent's name could stand for neither.
            folders = [children[name] for name in jobs[0]] if len(jobs) == 1 else []
            if len({tuple(filter(_EXPERIMENT.fullmatch, folder.split("/"))) for folder in folders}) == 1:
                parts = (part for folder in folders for part in (*way_to(folder)[depth:-1], *runs.pop(folder)))
                runs[parent] = [parent, *parts]
    return runs


def _homes(traces: Mapping[str, Sequence[StoredFile]], peek: Peek) -> dict[str, list[str]]:
    """Give each folder to the nearest one above it that is not plainly named for a step or a rank."""
    families: dict[tuple[str, bool], dict[str, Sequence[StoredFile]]] = defaultdict(dict)
    for folder in sorted(traces, key=natural_order):
        for above in way_to(folder):
            parent, _, name = above.rpartition("/")
            if (is_rank := bool(_ONLY_RANK.fullmatch(name))) or _STEP.fullmatch(name):
                families[parent, is_rank].setdefault(name, traces[folder])
    parts = {
        (parent, name)
        for (parent, is_rank), family in families.items()
        if (_are_ranks if is_rank else _are_steps)(family, peek)
        for name in family
    }
    runs: dict[str, dict[str, None]] = {}
    for folder in traces:
        way = [folder]
        while way[0] and way[0].rpartition("/")[::2] in parts:
            way.insert(0, way[0].rpartition("/")[0])
        runs.setdefault(way[0], {}).update(dict.fromkeys(way))
    return {home: list(way) for home, way in runs.items()}


def _are_ranks(family: Family, peek: Peek) -> bool:
    """In a sweep over LoRA's rank, the folders have such names too."""
    outlines = {name: outline for name, files in _sample(list(family.items())) if (outline := peek(files[0]))}
    is_one_world = len({outline.world_size for outline in outlines.values()}) < 2
    return is_one_world and all(outline.rank == rank_in_name(name) for name, outline in outlines.items())


def _are_steps(family: Family, peek: Peek) -> bool:
    """``step_1`` and ``step_2`` may as well be the stages of a recipe."""
    if all(name.lower().startswith("iter") for name in family):
        return True
    return sum(peek(files[0]) is not None for files in family.values()) < 2 or _split_by_step(family, peek)


def _sample(items: Sequence[T]) -> Sequence[T]:
    return items[:: max(len(items) // _RANK_FOLDERS_CHECKED, 1)]


def _children(runs: Collection[str], depth: int) -> dict[str, dict[str, str]]:
    """Map each folder at ``depth``, by its parent and name, to the run that it is or else to the only one in it."""
    below: dict[str, list[str]] = defaultdict(list)
    for run in sorted(runs, key=natural_order):
        if run and run.count("/") >= depth:
            below[way_to(run)[depth]].append(run)
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for folder, held in below.items():
        if folder in runs or len(held) == 1:
            parent, _, name = folder.rpartition("/")
            children[parent][name] = folder if folder in runs else held[0]
    return children


def way_to(folder: str) -> list[str]:
    """``a``, ``a/b`` and ``a/b/c`` for ``a/b/c``."""
    return list(accumulate(folder.split("/"), "{}/{}".format))


def _jobs_among(siblings: Family, peek: Peek) -> list[Family]:
    parts = {name: files for name, files in siblings.items() if not _EXPERIMENT.fullmatch(name)}
    alike: dict[str, dict[str, Sequence[StoredFile]]] = defaultdict(dict)
    for name, files in parts.items():
        alike[re.sub(r"\d+", "#", name)][name] = files
    # Folders named for their hosts need not be alike.
    if len(alike) > 1 and _split_by_rank(parts, peek, tolerate_unknown=False):
        return [parts]
    families = (family for family in alike.values() if len(family) > 1)
    return [family for family in families if _split_by_rank(family, peek) or _split_by_step(family, peek)]


def _split_by_rank(family: Family, peek: Peek, *, tolerate_unknown: bool = True) -> bool:
    """Whether the folders hold different ranks of one world, which ran at the same time."""
    named_ranks = {rank_in_name(name) for name in family}
    named_for_ranks = len(named_ranks - {None}) == len(family)
    if named_for_ranks:
        family = dict(_sample(list(family.items())))
    owners: dict[int, str] = {}
    first: Outline | None = None
    for name, file in _in_turns(family):
        outline, named_rank = peek(file), rank_in_name(name)
        rank = outline.rank if outline and outline.rank is not None else named_rank
        if rank is None and not tolerate_unknown:
            return False
        if rank is not None and owners.setdefault(rank, name) != name:
            return False
        if outline is None or file is not family[name][0]:
            continue
        first = first or outline
        if len({first.world_size, outline.world_size} - {None}) > 1:
            return False
        # A folder that is named for its rank is trusted even when its host's clock is wrong.
        if (rank is None or rank != named_rank) and not _start_together(first, outline, name):
            return False
    return len(set(owners.values())) > 1 or named_for_ranks


def _in_turns(family: Family) -> Iterator[tuple[str, StoredFile]]:
    """One file of each folder in turn, so that two whole jobs are told apart after a file or two of each."""
    for turn in range(max(map(len, family.values()))):
        yield from ((name, files[turn]) for name, files in family.items() if turn < len(files))


def _start_together(one: Outline, other: Outline, folder: str) -> bool:
    if one.rank is None or other.rank is None:
        return False
    expected = _PROCESS.fullmatch(folder) or (other.host and other.host.partition(".")[0] in folder)
    if one.span_s is None or other.span_s is None:
        # Some releases write the clock's origin at the end of the file. The windows sort out any stranger.
        return bool(expected)
    return abs(one.span_s[0] - other.span_s[0]) <= (_START_SPREAD_S if expected else _UNEXPECTED_START_SPREAD_S)


def _split_by_step(family: Family, peek: Peek) -> bool:
    """Whether the folders, in the order of their numbers, hold successive windows of one job."""
    named_for_steps = all(_STEP.search(name) for name in family)
    outlines = filter(None, (peek(files[0]) for files in family.values()))
    pairs = 0
    for earlier, later in pairwise(outlines):
        if earlier.world_size != later.world_size:
            return False
        steps_rise = bool(earlier.steps and later.steps and earlier.steps[0] < later.steps[0])
        time_passes = bool(earlier.span_s and later.span_s and earlier.span_s[0] < later.span_s[0])
        same_process = earlier.pid is not None and (earlier.host, earlier.pid) == (later.host, later.pid)
        # Any two of the three signs will do. A sweep within one process shows only the last.
        if named_for_steps + steps_rise + (same_process and time_passes) < 2:
            return False
        pairs += 1
    return pairs > 0
