"""A few long-lived workers, shared by everything that is loading."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.runs.digest import Digest, failed_digest
from ddp_buckets_plugin.runs.files import StoredFile
from ddp_buckets_plugin.runs.worker import Worker

#: The viewer often runs on a login node that others need too.
_MOST_JOBS_BY_DEFAULT = 8
_IDLE_S = 120.0


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS_BY_DEFAULT)


@dataclass(eq=False)
class _Batch:
    waiting: deque[StoredFile]
    limits: Limits
    urgency: Callable[[], float]
    done: queue.SimpleQueue[tuple[StoredFile, Digest]] = field(default_factory=queue.SimpleQueue)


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
        """A ``Reader``. A worker that comes free takes the next file of the most urgent caller."""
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
