"""Reading one trace into a form that can cross processes and rest in the cache."""

from collections.abc import Callable, Generator, Sequence
from typing import BinaryIO, cast

from msgspec import Struct

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.runs.files import StoredFile
from ddp_buckets_plugin.runs.outline import Outline, outline_of
from ddp_buckets_plugin.runs.packing import pack
from ddp_buckets_plugin.runs.storage import open_file


class Digest(Struct, frozen=True, kw_only=True):
    """A trace has an outline, a file with nothing usable has a problem, and a file that is no trace has neither."""

    outline: Outline | None = None
    problem: Problem | None = None
    #: Whether another try might go better. Such a result is never cached.
    passing: bool = False
    packed_trace: bytes = b""


#: Yields the digest of each file, in any order. Closing the generator drops the files not yet begun.
Reader = Callable[[Sequence[StoredFile], Limits], Generator[tuple[StoredFile, Digest], None, None]]


class _Watched:
    """Lets a failure of the disk or the network past the reader, which would report it as a fault of the file."""

    def __init__(self, stream: BinaryIO, file: StoredFile) -> None:
        self._stream = stream
        self._file = file

    def read(self, size_bytes: int) -> bytes:
        try:
            return self._stream.read(size_bytes)
        except OSError as error:
            raise InputError(unreadable(self._file, error).message) from None


def digest_file(file: StoredFile, limits: Limits) -> Digest:
    """Never raises: one bad file costs one file."""
    # A process that only hands files to workers, or finds them all in the cache, never needs the reader.
    from ddp_buckets_plugin.traces.reader import read_trace

    try:
        with open_file(file) as stream:
            result = read_trace(cast(BinaryIO, _Watched(stream, file)), file.name, limits)
        if result is None or isinstance(result, Problem):
            return Digest(problem=result)
        return Digest(outline=outline_of(result), packed_trace=pack(result))
    except (OSError, InputError) as error:
        return Digest(problem=unreadable(file, error), passing=True)
    except MemoryError:
        return failed_digest(file, "there was not enough memory")
    except Exception as error:
        return failed_digest(file, f"{type(error).__name__}: {error}")


def failed_digest(file: StoredFile, cause: str) -> Digest:
    return Digest(problem=Problem("unreadable", file.name, f"{file.name} could not be read: {cause}."), passing=True)


def unreadable(file: StoredFile, error: OSError | InputError) -> Problem:
    if isinstance(error, OSError):
        return Problem("unreadable", file.name, f"{file.name} could not be read: {error.strerror or error}.")
    return Problem("unreadable", file.name, str(error))


def read_here(files: Sequence[StoredFile], limits: Limits) -> Generator[tuple[StoredFile, Digest], None, None]:
    """The reader that needs no other process."""
    for file in files:
        yield file, digest_file(file, limits)
