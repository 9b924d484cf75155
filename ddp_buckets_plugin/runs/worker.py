"""A process that reads traces, and the handle on it.

It is a plain subprocess: ``multiprocessing`` would import the parent's main module again, which for TensorBoard
takes seconds. It ends as soon as its input closes, so it cannot outlive a parent that was killed.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from typing import IO

from ddp_buckets_plugin.model.limits import Limits
from ddp_buckets_plugin.runs.digest import Digest, digest_file, failed_digest
from ddp_buckets_plugin.runs.files import StoredFile

#: Takes over the parent's search path, so that both run the same code whatever the working folder holds.
#: Ctrl-C is the parent's to handle.
_START = f"""import sys; sys.path[:] = sys.argv[1:]  # a worker of ddp-buckets
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from {__name__} import serve; serve()"""
#: Nothing here multiplies matrices, and these libraries would start a spinning thread for each core.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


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
