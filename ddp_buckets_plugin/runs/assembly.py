"""Putting one window of a run together from its files, reading only those that the cache does not hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.runs.cache import Cache, cache_key
from ddp_buckets_plugin.runs.digest import Digest, Reader, failed_digest
from ddp_buckets_plugin.runs.files import RunFiles, StoredFile
from ddp_buckets_plugin.runs.packing import pack, unpack
from ddp_buckets_plugin.runs.ranks import Lineup, choose_window, line_up, problems_of_choice
from ddp_buckets_plugin.runs.side_files import SideFiles
from ddp_buckets_plugin.schema.status import Progress
from ddp_buckets_plugin.sidefiles.link_tests import read_link_tests
from ddp_buckets_plugin.sidefiles.nvidia_smi import read_capture


class Source(Struct, frozen=True, kw_only=True):
    """Where digests come from."""

    cache: Cache
    reader: Reader
    limits: Limits
    #: How many files the reader works on at once.
    jobs: int
    on_progress: Callable[[Progress], None] | None = None


class Assembly:
    """Every file is outlined, but only the traces of the chosen window are held in memory."""

    def __init__(self, files: RunFiles, source: Source) -> None:
        self._files = files
        self._source = source
        self._side_files = SideFiles(source.limits)
        #: By file name. A digest keeps its trace only if the cache would not take it.
        self._digests: dict[str, Digest] = {}

    @property
    def passing_failure(self) -> bool:
        """Whether a file failed for a reason that may pass, so that the result must not be kept."""
        return self._side_files.passing_failure or any(digest.passing for digest in self._digests.values())

    def assemble(self, window: int | None) -> Run | None:
        """Return None if none of the files turns out to be a trace."""
        self._outline_all()
        lineups = line_up(digest.outline for digest in self._digests.values() if digest.outline)
        if not lineups:
            problems = tuple(self._file_problems())
            return Run(name=self._files.name, world_size=None, traces={}, problems=problems) if problems else None
        chosen = choose_window(lineups, window, self._files.name)
        traces = self._traces(chosen)
        if len(traces) < len(chosen.outlines):
            # A file went bad between the two reads. Its digest now says so, which changes the lineup.
            return self.assemble(window)
        captures = self._side_files.read(self._files.captures, read_capture)
        link_tests = self._side_files.read(self._files.link_tests, read_link_tests)
        return Run(
            name=self._files.name,
            world_size=chosen.world_size,
            traces=traces,
            window=chosen.window,
            windows=tuple(lineup.window for lineup in lineups),
            captures=tuple(captures),
            link_tests=tuple(test for tests in link_tests for test in tests),
            problems=(
                *self._file_problems(),
                *chosen.problems,
                *problems_of_choice(chosen, lineups),
                *(problem for trace in traces.values() for problem in trace.problems),
                *self._side_files.problems,
            ),
        )

    def _outline_all(self) -> None:
        for file in self._files.traces:
            if file.name not in self._digests and (digest := self._source.cache.get(self._key("digest", file), Digest)):
                self._digests[file.name] = digest
        for file, digest in self._read([file for file in self._files.traces if file.name not in self._digests]):
            self._digests[file.name] = self._stored(file, digest)

    def _stored(self, file: StoredFile, digest: Digest) -> Digest:
        cache = self._source.cache
        if digest.passing or (digest.outline and not cache.put(self._key("trace", file), digest.packed_trace)):
            return digest
        digest = replace(digest, packed_trace=b"")
        cache.put(self._key("digest", file), pack(digest))
        return digest

    def _traces(self, lineup: Lineup) -> dict[int, Trace]:
        names = {outline.file for outline in lineup.outlines.values()}
        files = [file for file in self._files.traces if file.name in names]
        traces = {
            file.name: self._take(file) or self._source.cache.get(self._key("trace", file), Trace) for file in files
        }
        for file, digest in self._read([file for file in files if traces[file.name] is None]):
            self._stored(file, digest)
            self._digests[file.name] = digest
            traces[file.name] = self._take(file)
        return {rank: trace for rank, outline in lineup.outlines.items() if (trace := traces[outline.file])}

    def _take(self, file: StoredFile) -> Trace | None:
        """Unpack the trace that a digest still holds, and let go of the packed form."""
        digest = self._digests[file.name]
        self._digests[file.name] = replace(digest, packed_trace=b"")
        try:
            return unpack(digest.packed_trace, Trace) if digest.packed_trace else None
        except msgspec.DecodeError as error:
            self._digests[file.name] = failed_digest(file, f"it holds a value of the wrong kind ({error})")
            return None

    def _read(self, files: Sequence[StoredFile]) -> Iterator[tuple[StoredFile, Digest]]:
        if not files:
            return
        waiting = dict.fromkeys(file.name for file in files)
        self._report_progress(waiting)
        with closing(self._source.reader(files, self._source.limits)) as digests:
            for file, digest in digests:
                yield file, digest
                del waiting[file.name]
                self._report_progress(waiting)

    def _report_progress(self, waiting: dict[str, None]) -> None:
        if self._source.on_progress:
            total = len(self._files.traces)
            # Files are handed out in order, so the first that are not done are the ones being read.
            reading = tuple(islice(waiting, self._source.jobs))
            self._source.on_progress(Progress(files_done=total - len(waiting), files_total=total, reading=reading))

    def _file_problems(self) -> Iterator[Problem]:
        yield from filter(None, (self._digests[file.name].problem for file in self._files.traces))
        for name in self._files.unfinished:
            yield Problem("unfinished", name, f"{name} is still being written, and is read once it has its final name.")

    def _key(self, kind: str, file: StoredFile) -> str:
        return cache_key(kind, file, self._source.limits)
