"""Where digests come from: the cache where it has them, and otherwise a reader."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.runs.cache import Cache, cache_key
from ddp_buckets_plugin.runs.digest import Digest, Reader
from ddp_buckets_plugin.runs.files import StoredFile
from ddp_buckets_plugin.runs.packing import pack
from ddp_buckets_plugin.schema.status import Progress


class Source(Struct, frozen=True, kw_only=True):
    """A trace is cached apart from the rest of its digest, so that windows can be sorted without loading it."""

    cache: Cache
    reader: Reader
    limits: Limits
    #: How many files the reader works on at once.
    jobs: int
    on_progress: Callable[[Progress], None] | None = None

    def cached_digest(self, file: StoredFile) -> Digest | None:
        return self.cache.get(self._key("digest", file), Digest)

    def trace_key(self, file: StoredFile) -> str:
        return self._key("trace", file)

    def read(self, files: Sequence[StoredFile], total: int) -> Iterator[tuple[StoredFile, Digest, bool]]:
        """Yield each file's digest and whether the cache took it. For progress, ``files`` are the last of ``total``."""
        if not files:
            return
        waiting = dict.fromkeys(files)
        self._report_progress(waiting, total)
        with closing(self.reader(files, self.limits)) as digests:
            for file, digest in digests:
                yield file, digest, self._keep(file, digest)
                waiting.pop(file, None)
                self._report_progress(waiting, total)

    def _keep(self, file: StoredFile, digest: Digest) -> bool:
        if digest.passing or (digest.outline and not self.cache.put(self.trace_key(file), digest.packed_trace)):
            return False
        return self.cache.put(self._key("digest", file), pack(replace(digest, packed_trace=b"")))

    def _report_progress(self, waiting: dict[StoredFile, None], total: int) -> None:
        if self.on_progress:
            # Files are handed out in order, so the first that are not done are the ones being read.
            reading = tuple(file.name for file in islice(waiting, self.jobs))
            self.on_progress(Progress(files_done=total - len(waiting), files_total=total, reading=reading))

    def _key(self, kind: str, file: StoredFile) -> str:
        return cache_key(kind, file, self.limits)
