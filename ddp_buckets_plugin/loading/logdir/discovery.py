"""Finding the runs below logdirs. Files are told apart by their first bytes; only a short log is read in full.

A job may write a folder for each rank, host or step. Neighbouring folders are just as often separate experiments, so
their names only say which questions to ask, and the starts of their traces decide.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.logdir import storage
from ddp_buckets_plugin.loading.logdir.files import Logdir, RunFiles, StoredFile, natural_order
from ddp_buckets_plugin.loading.logdir.outline import Outline, peek_outline, rank_in_name
from ddp_buckets_plugin.loading.logdir.readers import (
    HISTORIES,
    OTHER,
    READERS,
    TRACES,
    UNFINISHED,
    kind_by_head,
    reader_of,
    sniff_kind,
)

_REMOTE_REQUESTS = 16
#: A scan looks through a log of this size, so that a folder of notes is not listed as a run until it is read.
_SHORT_FILE_BYTES = 1 << 18
Peek = Callable[[StoredFile], Outline | None]
#: Folders with a common parent: their traces by their own names.
Family = Mapping[str, Sequence[StoredFile]]
_EXPERIMENT = re.compile(r"(run|exp|experiment|trial|version|job|seed|attempt|try)[-_.= ]?\d+", re.IGNORECASE)
_STEP = re.compile(r"(?<![a-z])(step|iter|iteration|epoch|window)[-_.= ]?\d+$", re.IGNORECASE)
_PROCESS = re.compile(r"(.*(worker|node|host|machine|gpu|proc|process|pod|replica|task)[-_.= ]?)?\d+", re.IGNORECASE)
#: How far apart the ranks of one job may start profiling: at the most, and where no name suggests that they are.
_START_SPREAD_S = 60.0
_UNEXPECTED_START_SPREAD_S = 2.0
#: Of many folders that are named for their ranks, about this many are checked. The windows sort out any stranger.
_RANK_FOLDERS_CHECKED = 8


class Scan(Struct, frozen=True):
    runs: tuple[RunFiles, ...] = ()
    #: Why a logdir, or a folder in it, could not be listed.
    errors: tuple[str, ...] = ()


class Scanner:
    """Scans logdirs any number of times, opening only the files that are new or have changed."""

    def __init__(self, logdirs: Sequence[Logdir]) -> None:
        self._logdirs = logdirs
        self._kinds: dict[StoredFile, str] = {}
        self._outlines: dict[StoredFile, Outline | None] = {}
        self._promising: dict[tuple[str, str], bool] = {}

    def scan(self) -> Scan:
        runs: list[RunFiles] = []
        errors: list[str] = []
        present: set[StoredFile] = set()
        for logdir in self._logdirs:
            try:
                files, skipped = storage.list_files(logdir.location)
            except InputError as error:
                files, skipped = [], [str(error)]
            errors += skipped
            present.update(files)
            found = self._runs_among(files, logdir)
            runs += found
            errors += self._unfinished(files, found)
        self._kinds = {file: kind for file, kind in self._kinds.items() if file in present}
        self._outlines = {file: outline for file, outline in self._outlines.items() if file in present}
        versions = {(file.location, file.version) for file in present} if self._promising else set()
        self._promising = {key: answer for key, answer in self._promising.items() if key in versions}
        return Scan(_with_distinct_names(runs), tuple(errors))

    def _unfinished(self, files: Sequence[StoredFile], runs: Sequence[RunFiles]) -> list[str]:
        """Name the folders that would be runs if their traces had been written to the end."""
        names = [file.name for file in files if self._kinds.get(file) == UNFINISHED]
        in_runs = tuple(f"/{name}" for run in runs for name in run.unfinished)
        firsts = {name.rpartition("/")[0]: name for name in names if not f"/{name}".endswith(in_runs)}
        return [
            f"{name} is still being written, or its job was stopped, so it is not read." for name in firsts.values()
        ]

    def _runs_among(self, files: Sequence[StoredFile], logdir: Logdir) -> list[RunFiles]:
        kinds = self._classify(files, logdir)
        if len(files) == 1 and files[0].location == logdir.location:
            logdir = Logdir(storage.parent(logdir.location), logdir.label)
        by_folder: dict[str, list[StoredFile]] = defaultdict(list)
        for file in sorted((file for file in files if kinds[file] != OTHER), key=lambda f: natural_order(f.name)):
            by_folder[file.name.rpartition("/")[0]].append(file)
        traces = {folder: [file for file in held if kinds[file] == TRACES.name] for folder, held in by_folder.items()}
        merged = merge_folders({folder: held for folder, held in traces.items() if held}, self._peek)
        around_runs = {"", *(above for run in merged for above in _way_to(run))} if merged else set()
        merged |= {
            folder: [folder]
            for folder, held in by_folder.items()
            if folder not in around_runs
            and merged.keys().isdisjoint(("", *_way_to(folder)))
            and any(self._may_make_run(replace(file, kind=kinds[file])) for file in held if kinds[file] != UNFINISHED)
        }
        return [
            _run_files(logdir, folder, [file for part in merged[folder] for file in by_folder.get(part, ())], kinds)
            for folder in sorted(merged, key=natural_order)
        ]

    def _classify(self, files: Sequence[StoredFile], logdir: Logdir) -> dict[StoredFile, str]:
        new = [file for file in files if file not in self._kinds]
        with ThreadPoolExecutor(_REMOTE_REQUESTS) as threads:
            found = threads.map(sniff_kind, new) if storage.is_remote(logdir.location) else map(sniff_kind, new)
            self._kinds.update((file, kind) for file, kind in zip(new, found, strict=True) if kind)
        # A file that would not open is judged by its name for now, and tried again in the next scan.
        return {file: self._kinds.get(file) or kind_by_head(file, b"") for file in files}

    def _may_make_run(self, file: StoredFile) -> bool:
        reader = reader_of(file)
        if not reader.makes_run or reader.may_make_run is None or file.size_bytes > _SHORT_FILE_BYTES:
            return reader.makes_run
        key = file.location, file.version
        if key not in self._promising:
            try:
                self._promising[key] = reader.may_make_run(storage.read_start(file, _SHORT_FILE_BYTES))
            except (OSError, InputError):
                return False
        return self._promising[key]

    def _peek(self, file: StoredFile) -> Outline | None:
        if file not in self._outlines:
            self._outlines[file] = peek_outline(file)
        return self._outlines[file]


def _run_files(logdir: Logdir, folder: str, files: Sequence[StoredFile], kinds: dict[StoredFile, str]) -> RunFiles:
    def of_kind(kind: str) -> tuple[StoredFile, ...]:
        chosen = (file for file in files if kinds[file] == kind)
        return tuple(replace(file, name=file.name.removeprefix(f"{folder}/"), kind=kind) for file in chosen)

    traces = of_kind(TRACES.name)
    histories = of_kind(HISTORIES.name)
    side_files = tuple(file for reader in READERS if reader not in (TRACES, HISTORIES) for file in of_kind(reader.name))
    first = (traces or side_files or histories)[0]
    location = first.location
    for _ in first.name.split("/"):
        location = storage.parent(location)
    return RunFiles(
        name=logdir.run_name(folder),
        location=location,
        traces=traces,
        side_files=side_files,
        histories=histories,
        unfinished=tuple(file.name for file in of_kind(UNFINISHED)),
        tentative=not (traces or histories)
        and all(r.may_make_run or not r.makes_run for r in map(reader_of, side_files)),
    )


def _with_distinct_names(runs: Sequence[RunFiles]) -> tuple[RunFiles, ...]:
    """Two logdirs can give the same name, and so can ``logs`` and ``logs/logs``."""
    taken = {run.name for run in runs}
    counts: Counter[str] = Counter()
    named = []
    for run in runs:
        counts[run.name] += 1
        if counts[run.name] > 1:
            while (name := f"{run.name} ({counts[run.name]})") in taken:
                counts[run.name] += 1
            run = replace(run, name=name)
        named.append(run)
    return tuple(named)


def merge_folders(traces: Mapping[str, Sequence[StoredFile]], peek: Peek) -> dict[str, list[str]]:
    """Map each run's folder to the folders that make it up, itself first. ``traces`` is by folder."""
    runs = {folder: [folder] for folder in traces}
    for depth in range(max((folder.count("/") for folder in traces), default=-1), -1, -1):
        for parent, children in _children(runs, depth).items():
            siblings = {
                name: [file for part in runs[run] for file in traces.get(part, ())] for name, run in children.items()
            }
            jobs = [] if parent in runs else _jobs_among(siblings, peek)
            # With two jobs in it, the parent's name could stand for neither.
            folders = [children[name] for name in jobs[0]] if len(jobs) == 1 else []
            if len({tuple(filter(_EXPERIMENT.fullmatch, folder.split("/"))) for folder in folders}) == 1:
                parts = (part for folder in folders for part in (*_way_to(folder)[depth:-1], *runs.pop(folder)))
                runs[parent] = [parent, *parts]
    return runs


def _children(runs: Collection[str], depth: int) -> dict[str, dict[str, str]]:
    """Map each folder at ``depth``, by its parent and name, to the run that it is or else to the only one in it."""
    below: dict[str, list[str]] = defaultdict(list)
    for run in sorted(runs, key=natural_order):
        if run and run.count("/") >= depth:
            below[_way_to(run)[depth]].append(run)
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for folder, held in below.items():
        if folder in runs or len(held) == 1:
            parent, _, name = folder.rpartition("/")
            children[parent][name] = folder if folder in runs else held[0]
    return children


def _way_to(folder: str) -> list[str]:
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
        family = dict(list(family.items())[:: max(len(family) // _RANK_FOLDERS_CHECKED, 1)])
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
