"""Reading traces on a Dask cluster that sees the same files. The digests come back to this machine's cache."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from ddp_buckets_plugin.errors import InputError, UsageError
from ddp_buckets_plugin.loading.cache import CODE_FINGERPRINT, Cache
from ddp_buckets_plugin.loading.digest import Digest, DigestSource, digest_file, failed_digest
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.model.run import Limits

_CONNECT_TIMEOUT_S = 15
#: Long enough for a batch system to replace the workers that it took away.
_WITHOUT_WORKERS_S = 300
_POLL_S = 5
#: Enough to keep every thread busy, and few enough that digests do not pile up on the workers.
_FILES_PER_THREAD = 3


@contextmanager
def cluster_source(address: str, cache: Cache, limits: Limits) -> Iterator[DigestSource]:
    try:
        import distributed
    except ImportError:
        raise UsageError('`--scheduler` needs Dask: run `pip install "dask[distributed]"`.') from None
    client_class: Any = distributed.Client
    try:
        client = client_class(address, timeout=_CONNECT_TIMEOUT_S)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address}: {error}") from None
    with client:
        yield DigestSource(cache=cache, digester=partial(_read, client), limits=limits, jobs=max(_threads(client), 1))


@contextmanager
def _scheduler_needed() -> Iterator[None]:
    from distributed import CancelledError

    try:
        yield
    except (CancelledError, OSError) as error:
        raise InputError(
            f"The Dask scheduler stopped answering ({error}). The files read so far are cached; run it again."
        ) from None


@_scheduler_needed()
def _threads(client: Any) -> int:
    return sum(client.nthreads().values())


def _read(client: Any, files: Sequence[StoredFile], limits: Limits) -> Generator[tuple[StoredFile, Digest], None, None]:
    waiting = iter(files)
    running: dict[Any, StoredFile] = {}
    while True:
        room = _FILES_PER_THREAD * max(_threads(client), 1) - len(running)
        for file in islice(waiting, max(room, 0)):
            running[client.submit(_digest_there, file, limits, CODE_FINGERPRINT, pure=False)] = file
        if not running:
            return
        for future in _wait_for_some(client, list(running)):
            file = running.pop(future)
            yield file, _result(future, file)


@_scheduler_needed()
def _wait_for_some(client: Any, futures: list[Any]) -> list[Any]:
    import distributed

    wait: Any = distributed.wait
    staffed_at = time.monotonic()
    while not (done := [future for future in futures if future.done()]):
        try:
            wait(futures, timeout=_POLL_S, return_when="FIRST_COMPLETED")
        except distributed.TimeoutError:
            if _threads(client):
                staffed_at = time.monotonic()
            elif time.monotonic() - staffed_at > _WITHOUT_WORKERS_S:
                raise InputError(f"The Dask cluster has had no worker for {_WITHOUT_WORKERS_S} seconds.") from None
    return done


def _result(future: Any, file: StoredFile) -> Digest:
    """Dask gives the files of a worker that dies to the others, and gives up on a file that kills several."""
    from distributed import KilledWorker

    try:
        digest: Digest = future.result()
    except KilledWorker:
        return failed_digest(file, "every Dask worker that read it died, perhaps for lack of memory")
    except Exception as error:
        raise InputError(f"The Dask cluster failed on {file.name}: {error}") from None
    return digest


def _digest_there(file: StoredFile, limits: Limits, fingerprint: str) -> Digest:
    if fingerprint != CODE_FINGERPRINT:
        raise UsageError("its workers have another version of ddp-buckets-plugin; install the same one on them.")
    return digest_file(file, limits)
