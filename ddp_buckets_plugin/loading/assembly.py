"""Putting one window of a run together from its files, reading only those that the cache does not hold."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.loading.cache import unpack
from ddp_buckets_plugin.loading.digest import Digest, DigestSource, failed_digest, read_here
from ddp_buckets_plugin.loading.histories import with_histories
from ddp_buckets_plugin.loading.logdir.files import RunFiles, StoredFile
from ddp_buckets_plugin.loading.logdir.outline import Outline
from ddp_buckets_plugin.loading.logdir.readers import reader_of
from ddp_buckets_plugin.loading.logdir.windows import choose_window, problems_of_choice, sort_into_windows
from ddp_buckets_plugin.model.crash import SkippedOutput
from ddp_buckets_plugin.model.ending import RankState
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.run import WindowChoice
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.summary import RankDetail, RankSummary

#: The ranks that one screen can show, and the one that speaks for the run.
_MOST_UNPACKED = 17
#: What the summaries and the matching hold for each call.
_CALL_BYTES = 300
#: Without a cache, packed traces are kept up to this size in all, and the others are read again when they are shown.
_MOST_PACKED_BYTES = 64 * MIB

T = TypeVar("T")


class Assembly:
    """Every file is outlined, but only the summaries of the chosen window are held in memory."""

    def __init__(self, files: RunFiles, source: DigestSource) -> None:
        self._files = files
        self._source = source
        #: A digest keeps its items only if the cache would not take them.
        self._digests: dict[StoredFile, Digest] = {}
        self._details = _Details(replace(source, digester=read_here, on_progress=None))
        #: One copy of each value that many ranks have.
        self._shared: dict[object, Any] = {}
        self._history_failed = False

    @property
    def passing_failure(self) -> bool:
        """Whether a file failed for a reason that may pass, so that the result must not be kept."""
        return self._history_failed or any(digest.passing for digest in self._digests.values())

    def assemble(self, window: WindowChoice) -> Run | None:
        """Return None if none of the files turns out to hold anything."""
        files = self._files
        if not self._digests:
            self._read(file for file in files.all if not self._recall(file))
        windows = sort_into_windows(outline for digest in self._digests.values() for outline in digest.outlines)
        chosen = choose_window(windows, window, files.name) if windows or isinstance(window.window, str) else None
        outlines = chosen.outlines if chosen else {}
        places = {one: (file, at) for file in files.traces for at, one in enumerate(self._digests[file].outlines)}
        by_rank = {rank: places[outline] for rank, outline in outlines.items()}
        items = self._items([*dict.fromkeys(file for file, _ in by_rank.values()), *files.side_files])
        ranks = {rank: self._sharing(items[file][at]) for rank, (file, at) in by_rank.items() if items[file][at:]}
        if len(ranks) < len(by_rank):
            # A file went bad between the two reads. Its digest now says so, which changes the windows.
            return self.assemble(window)
        problems = [*self._problems(files.traces), *map(_unfinished, files.unfinished)]
        is_traced = ranks or (problems and files.traces)
        if not (is_traced or files.histories or any(self._makes_run(file, items[file]) for file in files.side_files)):
            return None
        if chosen:
            problems += [*chosen.problems, *problems_of_choice(chosen, windows)]
        problems += [
            *dict.fromkeys(problem for own in ranks.values() for problem in own.problems),
            *self._side_problems(items),
        ]
        unpack_detail = self._details.unpack
        run = Run(
            name=files.name,
            world_size=chosen.world_size if chosen else None,
            ranks=ranks,
            detail=lru_cache(_MOST_UNPACKED)(lambda rank: unpack_detail(*by_rank[rank], outlines[rank])),
            window=chosen.window if chosen else None,
            windows=tuple(each.window for each in windows),
            side_evidence=tuple(_dated(item, file) for file in files.side_files for item in items[file]),
            problems=tuple(problems),
            read_s=time.time(),
            held_bytes=_estimate_bytes(ranks.values()),
        )
        return self._with_histories(run)

    def renew(self, run: Run, earlier: RunFiles) -> Run:
        """Return a run that was assembled from the same traces, with the other files as they are now."""
        files, names = self._files, {file.name for file in (*earlier.side_files, *earlier.histories)}
        if files.side_files != earlier.side_files:
            self._read(file for file in files.side_files if not self._recall(file))
            items = self._items(files.side_files)
            problems = [problem for problem in run.problems if problem.file not in names]
            run = replace(
                run,
                side_evidence=tuple(_dated(item, file) for file in files.side_files for item in items[file]),
                problems=(*problems, *self._side_problems(items)),
            )
        return self._with_histories(replace(run, read_s=time.time()))

    def _with_histories(self, run: Run) -> Run:
        run, self._history_failed = with_histories(run, self._files.histories, self._source.cache)
        return run

    def _side_problems(self, items: Mapping[StoredFile, Sequence[object]]) -> Iterator[Problem]:
        yield from self._problems(self._files.side_files)
        skipped = (item for file in self._files.side_files for item in items[file] if isinstance(item, SkippedOutput))
        yield from (ProblemKind.SKIPPED_OUTPUT.at(item.file, item.message) for item in skipped)

    def _makes_run(self, file: StoredFile, items: Sequence[object]) -> bool:
        reader, problem = reader_of(file), self._digests[file].problem
        # A log that cannot be used may as well be no job's, but one that was too large to look at must be named.
        counts = problem and (reader.may_make_run is None or problem.id == ProblemKind.OVER_LIMIT.id)
        return reader.makes_run and bool(counts or any(isinstance(item, reader.run_items) for item in items))

    def _recall(self, file: StoredFile) -> bool:
        if digest := self._source.cached_digest(file):
            self._digests[file] = replace(digest, packed_items=b"")
        return digest is not None

    def _read(self, files: Iterable[StoredFile], keep_items: bool = False) -> None:
        for file, digest, cached in self._source.read(list(files), len(self._files.all)):
            if not cached:
                self._details.keep(file, digest.packed_details)
            packed_items = digest.packed_items if keep_items or not cached else b""
            self._digests[file] = replace(digest, packed_items=packed_items, packed_details=())

    def _items(self, files: Sequence[StoredFile]) -> dict[StoredFile, Sequence[Any]]:
        found = {file: self._take(file) for file in files}
        lost = [file for file, items in found.items() if items is None]
        self._read(lost, keep_items=True)
        return {file: items or self._take(file) or () for file, items in found.items()}

    def _take(self, file: StoredFile) -> Sequence[Any] | None:
        """Unpack a file's items and let go of the packed form. Return None if the cache has lost them."""
        digest = self._digests[file]
        self._digests[file] = replace(digest, packed_items=b"")
        holder = digest if digest.packed_items or digest.problem else self._source.cached_digest(file)
        if holder is None or not holder.packed_items:
            return () if holder else None
        try:
            items: list[Any] = unpack(holder.packed_items, cast(Any, list)[reader_of(file).holds or RankSummary])
            return items
        except msgspec.DecodeError as error:
            self._digests[file] = failed_digest(file, f"it holds a value of the wrong kind ({error})")
            return ()

    def _sharing(self, summary: RankSummary) -> RankSummary:
        def shared(value: T) -> T:
            found: T = self._shared.setdefault(value, value)
            return found

        header, calls, usage = summary.header, summary.calls, summary.usage
        return replace(
            summary,
            header=replace(header, devices=shared(header.devices), groups=tuple(map(shared, header.groups))),
            calls=replace(calls, kinds=tuple(map(shared, calls.kinds))),
            usage=replace(usage, tensors=shared(usage.tensors), peak=shared(usage.peak)),
        )

    def _problems(self, files: Sequence[StoredFile]) -> Iterator[Problem]:
        return filter(None, (self._digests[file].problem for file in files))


class _Details:
    """Where a rank's whole trace comes from: memory, the cache, or else its file once more."""

    def __init__(self, source: DigestSource) -> None:
        self._source = source
        self._packed: dict[StoredFile, tuple[bytes, ...]] = {}
        self._room_bytes = _MOST_PACKED_BYTES

    def keep(self, file: StoredFile, packed: tuple[bytes, ...]) -> None:
        if packed and self._room_bytes > 0:
            self._packed[file] = packed
            self._room_bytes -= sum(map(len, packed))

    def unpack(self, file: StoredFile, position: int, outline: Outline) -> RankDetail:
        if file in self._packed:
            return unpack(self._packed[file][position], RankDetail)
        if detail := self._source.cache.get(self._source.detail_key(file, position), RankDetail):
            return detail
        ((_, digest, _),) = self._source.read([file], 1)
        if digest.outlines[position : position + 1] != (outline,):
            raise InputError(digest.problem.message if digest.problem else f"{file.name} changed while it was read.")
        return unpack(digest.packed_details[position], RankDetail)


def _dated(item: object, file: StoredFile) -> object:
    return replace(item, dumped_by_s=file.modified_s) if isinstance(item, RankState) else item


def _unfinished(name: str) -> Problem:
    return ProblemKind.UNFINISHED.at(name, f"{name} is still being written, and is read once it has its final name.")


def _estimate_bytes(ranks: Collection[RankSummary]) -> int:
    unpacked = sorted(own.detail_bytes for own in ranks)[-_MOST_UNPACKED:]
    return sum(unpacked) + _CALL_BYTES * sum(len(own.calls.kind) for own in ranks)
