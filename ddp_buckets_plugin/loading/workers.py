"""A few long-lived processes that read files, shared by everything that is loading.

Each is a plain subprocess: ``multiprocessing`` would import the parent's main module again, which for TensorBoard takes
seconds. It ends as soon as its input closes, so it cannot outlive a parent that was killed.
"""

import contextlib
import gc
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import IO

from ddp_buckets_plugin.loading.digest import Digest, digest_file, failed_digest
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.model.run import Limits

#: The viewer often runs on a login node that others need too.
_MOST_JOBS_BY_DEFAULT = 8
_IDLE_S = 120.0
#: Takes over the parent's search path, so that both run the same code whatever the working folder holds.
#: It collects garbage as seldom as the parent does. Ctrl-C is the parent's to handle.
_START = f"""import sys; sys.path[:] = sys.argv[1:]  # a worker of ddp-buckets
import gc, signal; gc.set_threshold({gc.get_threshold()[0]}); signal.signal(signal.SIGINT, signal.SIG_IGN)
from {__name__} import serve; serve()"""
#: Nothing here multiplies matrices, and these libraries would start a spinning thread for each core.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(eq=False)
class _Batch:
    waiting: deque[StoredFile]
    limits: Limits
    urgency: Callable[[], float]
    done: queue.SimpleQueue[tuple[StoredFile, Digest]] = field(default_factory=queue.SimpleQueue)


class Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **ONE_THREAD},
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def digest(self, file: StoredFile, limits: Limits) -> Digest:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            _send(requests, (file, limits))
            digest: Digest = pickle.load(replies)
        except Exception:
            # A reply that breaks off can fail to unpickle in many ways.
            self.kill()
            return failed_digest(file, "the process reading it died, perhaps for lack of memory")
        return digest

    def kill(self) -> None:
        """Safe from any thread. A digest that is under way comes back as a failure."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


class WorkerPool:
    """Workers start when there is work for them, are replaced when they die, and end after two idle minutes."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._changed = threading.Condition()
        self._batches: list[_Batch] = []
        self._threads: set[threading.Thread] = set()
        self._workers: set[Worker] = set()
        self._busy = 0
        self._closed = False

    def read(
        self, files: Sequence[StoredFile], limits: Limits, urgency: Callable[[], float] = lambda: 0.0
    ) -> Generator[tuple[StoredFile, Digest], None, None]:
        """A ``Digester``. A worker that comes free takes the next file of the most urgent caller."""
        batch = _Batch(deque(files), limits, urgency)
        with self._changed:
            self._batches.append(batch)
            wanted = min(self._jobs, self._busy + sum(len(other.waiting) for other in self._batches))
            while len(self._threads) < wanted:
                thread = threading.Thread(target=self._drive_worker, name="ddp_buckets_worker", daemon=True)
                self._threads.add(thread)
                thread.start()
            self._changed.notify_all()
        try:
            for _ in files:
                yield batch.done.get()
        finally:
            with self._changed:
                self._batches.remove(batch)

    def close(self) -> None:
        """End the workers now. Files that are still waiting come back as failures."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            workers, threads = list(self._workers), list(self._threads)
        for worker in workers:
            worker.kill()
        for thread in threads:
            thread.join()

    def _drive_worker(self) -> None:
        worker = None
        while task := self._take():
            batch, file = task
            try:
                worker = worker if worker and worker.alive else self._replace(worker)
                digest = worker.digest(file, batch.limits)
            except OSError as error:
                digest = failed_digest(file, f"no process could be started to read it ({error})")
            with self._changed:
                self._busy -= 1
            batch.done.put((file, digest))
        self._retire(worker)

    def _take(self) -> tuple[_Batch, StoredFile] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or any(batch.waiting for batch in self._batches), _IDLE_S)
            candidates = [batch for batch in self._batches if batch.waiting]
            if not candidates:
                self._threads.discard(threading.current_thread())
                return None
            batch = max(candidates, key=lambda batch: batch.urgency())
            self._busy += 1
            return batch, batch.waiting.popleft()

    def _replace(self, dead: Worker | None) -> Worker:
        self._retire(dead)
        with self._changed:
            if self._closed:
                raise OSError("shutting down")
            worker = Worker()
            self._workers.add(worker)
        return worker

    def _retire(self, worker: Worker | None) -> None:
        if worker:
            worker.close()
            with self._changed:
                self._workers.discard(worker)


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS_BY_DEFAULT)


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # A library that prints must not write into the replies.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests: queue.SimpleQueue[tuple[StoredFile, Limits]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    try:
        while True:
            _send(replies, digest_file(*requests.get()))
    except BrokenPipeError:
        os._exit(0)


def _listen(requests: queue.SimpleQueue[tuple[StoredFile, Limits]]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
