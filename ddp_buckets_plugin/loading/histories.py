"""Reading a history from where it was left. The cache holds what is known of each, under its location."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.loading.cache import Cache, cache_key, pack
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


def with_histories(run: Run, files: Sequence[StoredFile], cache: Cache) -> Run:
    """Return the run with these files' latest contents, in place of any that it had of them."""
    if not (files or run.histories):
        return run
    found = [_read(cache, file) for file in files]
    names = {file.name for file in files}
    problems = [problem for problem in run.problems if problem.file not in names]
    return replace(
        run,
        histories=tuple(one for one in found if isinstance(one, RankHistory)),
        problems=(*problems, *(one for one in found if isinstance(one, Problem))),
    )


def _read(cache: Cache, file: StoredFile) -> RankHistory | Problem | None:
    try:
        history = finish_history(_catch_up(file, cache))
        if history.first_step is None:
            return None
        return replace(history, process=msgspec.convert(history.described, Process))
    except InputError as error:
        return ProblemKind.UNREADABLE.at(file.name, str(error))
    except msgspec.ValidationError as error:
        return ProblemKind.UNREADABLE.at(file.name, f"{file.name} has a damaged description: {error}.")
    except OSError as error:
        return ProblemKind.UNREADABLE.at(file.name, f"{file.name} could not be read: {error.strerror}.")


def _catch_up(file: StoredFile, cache: Cache) -> RankHistory:
    key = cache_key("history", file.location)
    known = cache.get(key, _Progress) or _Progress()
    with open_file(file) as stream:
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
