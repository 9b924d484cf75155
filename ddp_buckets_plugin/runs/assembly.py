"""Putting one window of a run together from its files, reading only those that the cache does not hold."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.runs.digest import Digest, failed_digest
from ddp_buckets_plugin.runs.files import RunFiles, StoredFile
from ddp_buckets_plugin.runs.packing import unpack
from ddp_buckets_plugin.runs.ranks import Lineup, choose_window, line_up, problems_of_choice
from ddp_buckets_plugin.runs.side_files import SideFiles
from ddp_buckets_plugin.runs.source import Source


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
        captures = self._side_files.captures(self._files.captures)
        link_tests = self._side_files.link_tests(self._files.link_tests)
        return Run(
            name=self._files.name,
            world_size=chosen.world_size,
            traces=traces,
            window=chosen.window,
            windows=tuple(lineup.window for lineup in lineups),
            captures=captures,
            link_tests=link_tests,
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
            if file.name not in self._digests and (digest := self._source.cached_digest(file)):
                self._digests[file.name] = digest
        unread = [file for file in self._files.traces if file.name not in self._digests]
        for file, digest, cached in self._source.read(unread, len(self._files.traces)):
            self._digests[file.name] = replace(digest, packed_trace=b"") if cached else digest

    def _traces(self, lineup: Lineup) -> dict[int, Trace]:
        names = {outline.file for outline in lineup.outlines.values()}
        files = [file for file in self._files.traces if file.name in names]
        traces = {file.name: self._take(file) or self._cached_trace(file) for file in files}
        lost = [file for file in files if traces[file.name] is None]
        for file, digest, _ in self._source.read(lost, len(self._files.traces)):
            self._digests[file.name] = digest
            traces[file.name] = self._take(file)
        return {rank: trace for rank, outline in lineup.outlines.items() if (trace := traces[outline.file])}

    def _cached_trace(self, file: StoredFile) -> Trace | None:
        return self._source.cache.get(self._source.trace_key(file), Trace)

    def _take(self, file: StoredFile) -> Trace | None:
        """Unpack the trace that a digest still holds, and let go of the packed form."""
        digest = self._digests[file.name]
        self._digests[file.name] = replace(digest, packed_trace=b"")
        try:
            return unpack(digest.packed_trace, Trace) if digest.packed_trace else None
        except msgspec.DecodeError as error:
            self._digests[file.name] = failed_digest(file, f"it holds a value of the wrong kind ({error})")
            return None

    def _file_problems(self) -> Iterator[Problem]:
        yield from filter(None, (self._digests[file.name].problem for file in self._files.traces))
        for name in self._files.unfinished:
            yield Problem("unfinished", name, f"{name} is still being written, and is read once it has its final name.")
