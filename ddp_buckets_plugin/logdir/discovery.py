"""Finding the runs below logdirs. Files are told apart by their first bytes; none is read in full."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.logdir import storage
from ddp_buckets_plugin.logdir.files import Logdir, RunFiles, StoredFile, natural_order
from ddp_buckets_plugin.logdir.merging import merge_folders
from ddp_buckets_plugin.logdir.outline import Outline, peek_outline
from ddp_buckets_plugin.logdir.readers import OTHER, READERS, TRACES, UNFINISHED, kind_by_head, sniff_kind

_REMOTE_REQUESTS = 16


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
            runs += self._runs_among(files, logdir)
        self._kinds = {file: kind for file, kind in self._kinds.items() if file in present}
        self._outlines = {file: outline for file, outline in self._outlines.items() if file in present}
        return Scan(_with_distinct_names(runs), tuple(errors))

    def _runs_among(self, files: Sequence[StoredFile], logdir: Logdir) -> list[RunFiles]:
        kinds = self._classify(files, logdir)
        if len(files) == 1 and files[0].location == logdir.location:
            logdir = Logdir(storage.parent(logdir.location), logdir.label)
        by_folder: dict[str, list[StoredFile]] = defaultdict(list)
        for file in sorted((file for file in files if kinds[file] != OTHER), key=lambda f: natural_order(f.name)):
            by_folder[file.name.rpartition("/")[0]].append(file)
        traces = {folder: [file for file in held if kinds[file] == TRACES.name] for folder, held in by_folder.items()}
        merged = merge_folders({folder: held for folder, held in traces.items() if held}, self._peek)
        makers = {reader.name for reader in READERS if reader.makes_run}
        loose = [f for f, held in by_folder.items() if not traces[f] and any(kinds[file] in makers for file in held)]
        merged |= {folder: [folder] for folder in loose if not any(_nested(folder, run) for run in merged)}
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

    def _peek(self, file: StoredFile) -> Outline | None:
        if file not in self._outlines:
            self._outlines[file] = peek_outline(file)
        return self._outlines[file]


def _nested(one: str, other: str) -> bool:
    """Whether either folder lies in the other."""
    shorter, longer = sorted((one, other), key=len)
    return not shorter or f"{longer}/".startswith(f"{shorter}/")


def _run_files(logdir: Logdir, folder: str, files: Sequence[StoredFile], kinds: dict[StoredFile, str]) -> RunFiles:
    def of_kind(kind: str) -> tuple[StoredFile, ...]:
        chosen = (file for file in files if kinds[file] == kind)
        return tuple(replace(file, name=file.name.removeprefix(f"{folder}/"), kind=kind) for file in chosen)

    traces = of_kind(TRACES.name)
    side_files = tuple(file for reader in READERS if reader is not TRACES for file in of_kind(reader.name))
    first = (traces or side_files)[0]
    location = first.location
    for _ in first.name.split("/"):
        location = storage.parent(location)
    return RunFiles(
        name=logdir.run_name(folder),
        location=location,
        traces=traces,
        side_files=side_files,
        unfinished=tuple(file.name for file in of_kind(UNFINISHED)),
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
