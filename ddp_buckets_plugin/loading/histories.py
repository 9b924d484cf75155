"""Reading a history from where it was left. The cache holds what is known of each, under its location."""

from collections.abc import Sequence
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.loading.cache import Cache, cache_key, pack
from ddp_buckets_plugin.loading.digest import unreadable
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.logdir.storage import open_file
from ddp_buckets_plugin.model.history import Process
from ddp_buckets_plugin.model.history_format import MAGIC, WORD_BYTES
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.rank.history import RankHistory, extend_history, finish_history
from ddp_buckets_plugin.readers.history import Position, check_version, read_words

_BLOCK_BYTES = 2 * MIB
#: If these bytes before the position are still the same, the file has only grown.
_SEAM_BYTES = 32 * WORD_BYTES


class _Progress(Struct, frozen=True):
    history: RankHistory = RankHistory()
    position: Position = Position()
    seam: bytes = MAGIC


def with_histories(run: Run, files: Sequence[StoredFile], cache: Cache) -> tuple[Run, bool]:
    """Return the run with these files' latest contents, and whether the disk or the network failed on any."""
    found, has_failed = [], False
    for file in files:
        try:
            with open_file(file) as stream:
                found.append(_read(stream, file, cache))
        except (OSError, InputError) as error:
            found.append(unreadable(file, error))
            has_failed = True
    names = {file.name for file in files}
    problems = [problem for problem in run.problems if problem.file not in names]
    problems += [one for one in found if isinstance(one, Problem)]
    histories = tuple(one for one in found if isinstance(one, RankHistory))
    return replace(run, histories=histories, problems=tuple(problems)), has_failed


def _read(stream: BinaryIO, file: StoredFile, cache: Cache) -> RankHistory | Problem | None:
    try:
        history = finish_history(_catch_up(stream, file, cache))
        if history.first_step is None:
            return None
        return replace(history, process=msgspec.convert(history.described, Process))
    except InputError as error:
        return unreadable(file, error)
    except msgspec.ValidationError as error:
        return ProblemKind.UNREADABLE.at(file.name, f"{file.name} has a damaged description: {error}.")


def _catch_up(stream: BinaryIO, file: StoredFile, cache: Cache) -> RankHistory:
    key = cache_key("history", file.location)
    known = cache.get(key, _Progress) or _Progress()
    check_version(stream.read(len(MAGIC)), file.name)
    stream.seek(known.position.offset - len(known.seam))
    if stream.read(len(known.seam)) != known.seam:
        known = _Progress()
    progress = known
    stream.seek(known.position.offset)
    while len(data := stream.read(_BLOCK_BYTES)) >= WORD_BYTES:
        words, position = read_words(data, file.name, progress.position)
        whole_bytes = position.offset - progress.position.offset
        seam = (progress.seam + data[max(whole_bytes - _SEAM_BYTES, 0) : whole_bytes])[-_SEAM_BYTES:]
        progress = _Progress(extend_history(progress.history, words), position, seam)
        stream.seek(position.offset)
    if progress is not known:
        cache.put(key, pack(progress))
    return progress.history
