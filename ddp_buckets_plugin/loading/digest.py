"""Reading one file into a form that can cross processes and rest in the cache, and getting that from either."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError, OverLimitError
from ddp_buckets_plugin.loading.cache import Cache, cache_key, pack
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.logdir.outline import Outline
from ddp_buckets_plugin.loading.logdir.readers import reader_of
from ddp_buckets_plugin.loading.logdir.storage import open_file
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.schema.status import Progress


class Digest(Struct, frozen=True, kw_only=True):
    """A reader's ``Contents``, packed. An unusable file has a problem, and one that is not ours has nothing."""

    outlines: tuple[Outline, ...] = ()
    problem: Problem | None = None
    #: Whether another try might go better. Such a result is never cached.
    passing: bool = False
    packed_items: bytes = b""
    packed_details: tuple[bytes, ...] = ()


#: Yields the digest of each file, in any order. Closing the generator drops the files not yet begun.
Digester = Callable[[Sequence[StoredFile], Limits], Generator[tuple[StoredFile, Digest], None, None]]


class DigestSource(Struct, frozen=True, kw_only=True):
    """Digests from the cache, or else from workers. A trace's detail is cached apart, as it is seldom needed."""

    cache: Cache
    digester: Digester
    limits: Limits
    #: How many files the digester works on at once.
    jobs: int
    on_progress: Callable[[Progress], None] | None = None

    def cached_digest(self, file: StoredFile) -> Digest | None:
        return self.cache.get(self._key("digest", file), Digest)

    def detail_key(self, file: StoredFile, position: int) -> str:
        return self._key(f"detail {position}", file)

    def read(self, files: Sequence[StoredFile], total: int) -> Iterator[tuple[StoredFile, Digest, bool]]:
        """Yield each file's digest and whether the cache took it. For progress, ``files`` are the last of ``total``."""
        if not files:
            return
        waiting = dict.fromkeys(files)
        self._report_progress(waiting, total)
        with closing(self.digester(files, self.limits)) as digests:
            for file, digest in digests:
                yield file, digest, self._keep(file, digest)
                waiting.pop(file, None)
                self._report_progress(waiting, total)

    def _keep(self, file: StoredFile, digest: Digest) -> bool:
        details = enumerate(digest.packed_details)
        if digest.passing or not all(self.cache.put(self.detail_key(file, at), packed) for at, packed in details):
            return False
        return self.cache.put(self._key("digest", file), pack(replace(digest, packed_details=())))

    def _report_progress(self, waiting: dict[StoredFile, None], total: int) -> None:
        if self.on_progress:
            # Files are handed out in order, so the first that are not done are the ones being read.
            reading = tuple(file.name for file in islice(waiting, self.jobs))
            self.on_progress(Progress(files_done=total - len(waiting), files_total=total, reading=reading))

    def _key(self, kind: str, file: StoredFile) -> str:
        return cache_key(kind, file, self.limits)


def digest_file(file: StoredFile, limits: Limits) -> Digest:
    """Never raises: one bad file costs one file."""
    reader = reader_of(file)
    assert reader.read
    limit_bytes = reader.limit_bytes(limits) if reader.limit_bytes else file.size_bytes
    if file.size_bytes > limit_bytes:
        return _over_limit(file, limit_bytes)
    is_open = False
    try:
        with open_file(file) as stream:
            is_open = True
            result = reader.read(stream, file.name, limits)
        if result is None or isinstance(result, Problem):
            return Digest(problem=result)
        packed_details = tuple(map(pack, result.details))
        return Digest(outlines=result.outlines, packed_items=pack(result.items), packed_details=packed_details)
    except OverLimitError as error:
        return Digest(problem=ProblemKind.OVER_LIMIT.at(file.name, f"{file.name} was not read: {error}."))
    except (OSError, InputError) as error:
        # Only a reader's InputError is a fault of the file. The others are the disk's or the network's.
        return Digest(problem=unreadable(file, error), passing=isinstance(error, OSError) or not is_open)
    except MemoryError:
        return failed_digest(file, "there was not enough memory")
    except Exception as error:
        return failed_digest(file, f"{type(error).__name__}: {error}")


def failed_digest(file: StoredFile, cause: str) -> Digest:
    return Digest(
        problem=ProblemKind.UNREADABLE.at(file.name, f"{file.name} could not be read: {cause}."), passing=True
    )


def _over_limit(file: StoredFile, limit_bytes: int) -> Digest:
    message = (
        f"{file.name} has {format_bytes(file.size_bytes)}, and the limit for such a file is "
        f"{format_bytes(limit_bytes)}. Raise it with `--max-side-file-mib`."
    )
    return Digest(problem=ProblemKind.OVER_LIMIT.at(file.name, message))


def unreadable(file: StoredFile, error: OSError | InputError) -> Problem:
    if isinstance(error, OSError):
        return ProblemKind.UNREADABLE.at(file.name, f"{file.name} could not be read: {error.strerror or error}.")
    return ProblemKind.UNREADABLE.at(file.name, str(error))


def read_here(files: Sequence[StoredFile], limits: Limits) -> Generator[tuple[StoredFile, Digest], None, None]:
    """The digester that needs no other process."""
    for file in files:
        yield file, digest_file(file, limits)
