"""Finding the runs below logdirs. Files are told apart by their first bytes; only a short log is read in full."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.cache import Cache
from ddp_buckets_plugin.loading.logdir import storage
from ddp_buckets_plugin.loading.logdir.bystanders import Bystanders
from ddp_buckets_plugin.loading.logdir.files import Logdir, RunFiles, StoredFile, natural_order
from ddp_buckets_plugin.loading.logdir.folders import merge_folders, way_to
from ddp_buckets_plugin.loading.logdir.outline import Outline, peek_outline
from ddp_buckets_plugin.loading.logdir.readers import (
    HISTORIES,
    OTHER,
    READERS,
    TRACES,
    UNFINISHED,
    kind_by_name,
    reader_of,
    sniff_kind,
)

_REMOTE_REQUESTS = 16
#: A scan looks through a log of this size, so that a folder of notes is not listed as a run until it is read.
_SHORT_FILE_BYTES = 1 << 18


class Scan(Struct, frozen=True):
    runs: tuple[RunFiles, ...] = ()
    #: Why a logdir, or a folder in it, could not be listed.
    errors: tuple[str, ...] = ()


class Scanner:
    """Scans logdirs any number of times, opening only the files that are new or have changed."""

    def __init__(self, logdirs: Sequence[Logdir], cache: Cache | None = None) -> None:
        self._logdirs = [(logdir, Bystanders(logdir.location, cache or Cache(None))) for logdir in logdirs]
        self._kinds: dict[StoredFile, str] = {}
        self._outlines: dict[StoredFile, Outline | None] = {}
        self._promising: dict[StoredFile, bool] = {}

    @property
    def has_put_off(self) -> bool:
        return any(bystanders.has_put_off for _, bystanders in self._logdirs)

    def scan(self, is_quick: bool = False) -> Scan:
        runs: list[RunFiles] = []
        errors: list[str] = []
        present: set[StoredFile] = set()
        for logdir, bystanders in self._logdirs:
            bystanders.begin(is_quick)
            try:
                files, skipped = storage.list_files(logdir.location, bystanders.worth_a_look)
            except InputError as error:
                files, skipped = [], [str(error)]
            errors += skipped
            present.update(files)
            found = self._runs_among(files, logdir)
            runs += found
            errors += self._unfinished(files, found)
            used = {file.location for run in found for file in (*run.all, *run.histories)}
            settled = (file for file in files if self._kinds.get(file, UNFINISHED) != UNFINISHED and file.size_bytes)
            bystanders.remember(file for file in settled if file.location not in used)
        self._kinds = {file: kind for file, kind in self._kinds.items() if file in present}
        self._outlines = {file: outline for file, outline in self._outlines.items() if file in present}
        self._promising = {file: answer for file, answer in self._promising.items() if file in present}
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
        around_runs = {"", *(above for run in merged for above in way_to(run))} if merged else set()
        merged |= {
            folder: [folder]
            for folder, held in by_folder.items()
            if folder not in around_runs
            and merged.keys().isdisjoint(("", *way_to(folder)))
            and any(self._may_make_run(file, kinds[file]) for file in held if kinds[file] != UNFINISHED)
        }
        return [
            _run_files(
                logdir, merged[folder], [file for part in merged[folder] for file in by_folder.get(part, ())], kinds
            )
            for folder in sorted(merged, key=natural_order)
        ]

    def _classify(self, files: Sequence[StoredFile], logdir: Logdir) -> dict[StoredFile, str]:
        new = [file for file in files if file not in self._kinds]
        found: Iterable[str | None] = map(sniff_kind, new)
        if storage.is_remote(logdir.location):
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(_REMOTE_REQUESTS) as threads:
                found = threads.map(sniff_kind, new)
        self._kinds.update((file, kind) for file, kind in zip(new, found, strict=True) if kind)
        # A file that would not open is judged by its name for now, and tried again in the next scan.
        return {file: self._kinds.get(file) or kind_by_name(file) for file in files}

    def _may_make_run(self, file: StoredFile, kind: str) -> bool:
        reader = reader_of(replace(file, kind=kind))
        if not reader.makes_run or reader.may_make_run is None or file.size_bytes > _SHORT_FILE_BYTES:
            return reader.makes_run
        if file not in self._promising:
            try:
                self._promising[file] = reader.may_make_run(storage.read_start(file, _SHORT_FILE_BYTES))
            except (OSError, InputError):
                return False
        return self._promising[file]

    def _peek(self, file: StoredFile) -> Outline | None:
        if file not in self._outlines:
            self._outlines[file] = peek_outline(file)
        return self._outlines[file]


def _run_files(
    logdir: Logdir, folders: Sequence[str], files: Sequence[StoredFile], kinds: dict[StoredFile, str]
) -> RunFiles:
    folder, *parts = folders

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
        parts=tuple((logdir.run_name(part), part.removeprefix(f"{folder}/")) for part in parts),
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
