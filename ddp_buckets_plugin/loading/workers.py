"""A few long-lived processes that read files, shared by everything that is loading.

Each is a plain subprocess: ``multiprocessing`` would import the parent's main module again, which for TensorBoard takes
seconds. Where it is safe, as in a command, it is a fork and need import nothing again. It ends as soon as its input
closes, so it cannot outlive a parent that was killed.
"""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NoReturn

from ddp_buckets_plugin.loading.digest import Digest, digest_file, failed_digest
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.units import MIB

#: The viewer often runs on a login node that others need too.
_MOST_JOBS_BY_DEFAULT = 8
_IDLE_S = 120.0
#: Small files go to a worker together, since each exchange with it costs a good part of reading one.
_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE = 32, MIB // 2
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

    def take(self, jobs: int) -> list[StoredFile]:
        """Towards the end they go one by one, so that all workers finish together."""
        files = [self.waiting.popleft()]
        room_bytes = _MOST_BYTES_AT_ONCE - files[0].size_bytes
        while len(files) < min(_MOST_AT_ONCE, len(self.waiting) // (4 * jobs)):
            if (room_bytes := room_bytes - self.waiting[0].size_bytes) < 0:
                break
            files.append(self.waiting.popleft())
        return files


class _Fork:
    """As much of ``Popen`` as a worker needs."""

    def __init__(self) -> None:
        (requests, to_worker), (from_worker, replies) = os.pipe(), os.pipe()
        self._pid, self._status, self._lock = os.fork(), list[int](), threading.Lock()
        if not self._pid:
            try:
                for number in signal.valid_signals():
                    if callable(signal.getsignal(number)):
                        signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else signal.SIG_DFL)
                os.close(to_worker)
                os.close(from_worker)
                os.dup2(requests, 0)
                os.dup2(replies, 1)
                gc.freeze()
                serve()
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(to_worker, "wb"), os.fdopen(from_worker, "rb")

    def poll(self) -> int | None:
        with self._lock:
            if not self._status and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
                self._status.append(ended[1])
            return next(iter(self._status), None)

    def kill(self) -> None:
        with self._lock:
            if not self._status:
                os.kill(self._pid, signal.SIGKILL)
                self._status.append(os.waitpid(self._pid, 0)[1])


class Worker:
    def __init__(self, forks: bool = False) -> None:
        command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
        self._process = (
            _Fork() if forks else subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | ONE_THREAD)
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def digest(self, files: list[StoredFile], limits: Limits) -> list[Digest] | None:
        """Return None if the process died."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            _send(requests, (files, limits))
            digests: list[Digest] = pickle.load(replies)
        except Exception:
            # A reply that breaks off can fail to unpickle in many ways.
            self.kill()
            return None
        return digests

    def kill(self) -> None:
        """Safe from any thread. A digest that is under way comes back as a failure."""
        self._process.kill()
        if isinstance(self._process, subprocess.Popen):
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
            forks: list[Worker] = []
            with contextlib.suppress(OSError):
                while len(forks) < wanted and _may_fork():
                    forks.append(Worker(forks=True))
            self._workers.update(forks)
            while len(self._threads) < wanted:
                first = forks.pop() if forks else None
                thread = threading.Thread(target=self._drive, args=(first,), name="ddp_buckets_worker", daemon=True)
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

    def _drive(self, worker: Worker | None) -> None:
        def read(files: list[StoredFile], limits: Limits) -> list[Digest]:
            nonlocal worker
            try:
                worker = worker if worker and worker.alive else self._replace(worker)
            except OSError as error:
                return [failed_digest(file, f"no process could be started to read it ({error})") for file in files]
            if digests := worker.digest(files, limits):
                return digests
            if len(files) > 1:
                return [digest for file in files for digest in read([file], limits)]
            return [failed_digest(files[0], "the process reading it died, perhaps for lack of memory")]

        while task := self._take():
            batch, files = task
            digests = read(files, batch.limits)
            with self._changed:
                self._busy -= 1
            for done in zip(files, digests, strict=True):
                batch.done.put(done)
        self._retire(worker)

    def _take(self) -> tuple[_Batch, list[StoredFile]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or any(batch.waiting for batch in self._batches), _IDLE_S)
            candidates = [batch for batch in self._batches if batch.waiting]
            if not candidates:
                self._threads.discard(threading.current_thread())
                return None
            batch = max(candidates, key=lambda batch: batch.urgency())
            self._busy += 1
            return batch, batch.take(self._jobs)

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


def _may_fork() -> bool:
    """A fork would inherit the locks that other threads hold. Only Linux tells of those that libraries started."""
    return len(list(Path("/proc/self/task").glob("*"))) == 1 and signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL


def serve() -> NoReturn:
    replies = os.fdopen(os.dup(1), "wb")
    # A library that prints must not write into the replies.
    os.dup2(2, 1)
    requests: queue.SimpleQueue[tuple[list[StoredFile], Limits]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    try:
        while True:
            files, limits = requests.get()
            _send(replies, [digest_file(file, limits) for file in files])
    except BrokenPipeError:
        os._exit(0)


def _listen(requests: queue.SimpleQueue[tuple[list[StoredFile], Limits]]) -> None:
    try:
        with os.fdopen(0, "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
