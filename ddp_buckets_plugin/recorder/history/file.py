"""Appends to a rank's history from a thread of its own, so that a slow disk or a hanging job holds nothing up."""

import _thread
import os
import shutil
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ddp_buckets_plugin.model.history_format import MAGIC, Part, Trait, Value, step_word, text_words, value_word
from ddp_buckets_plugin.recorder.history.part_timer import NotedStep
from ddp_buckets_plugin.recorder.history.schedule import is_kept
from ddp_buckets_plugin.recorder.launch.files import WAITING
from ddp_buckets_plugin.recorder.launch.notes import Note

PAUSE_S = 1.0
#: An operation on an `IntFlag` takes microseconds.
_UNMEASURED = int(Trait.UNMEASURED)


def describe_process(note: Note) -> dict[str, object]:
    # These tell apart two jobs that write to one folder.
    job = [os.environ.get(name) for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    return {
        "rank": note.rank,
        "world_size": note.world_size,
        "pid": note.pid,
        "started_s": time.time(),
        "job": zlib.crc32(ascii(job).encode()),
    }


class HistoryFile:
    def __init__(self, name: str, folder: Callable[[], Path], on_error: Callable[[Exception], None]) -> None:
        """``folder`` makes the folder in which results belong just now."""
        self._name, self._folder, self._on_error = name, folder, on_error
        self._path: Path | None = None
        self._description: dict[str, object] = {}
        #: Changes to the description, and finished steps.
        self._queue: deque[NotedStep | dict[str, object]] = deque()
        self._next_step = -1
        self._lock = threading.Lock()
        self._is_started = self._is_closed = False

    def describe(self, description: Mapping[str, object]) -> None:
        if changes := {key: value for key, value in description.items() if self._description.get(key) != value}:
            self._description = self._description | changes
            self._queue.append(changes)

    def add(self, steps: Iterable[NotedStep]) -> None:
        if not self._is_closed:
            self._queue.extend(step for step in steps if is_kept(step.number))

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            # Not a `threading.Thread`, which the job could list, and wait for.
            _thread.start_new_thread(self._keep_writing, ())

    def close(self) -> None:
        self.flush()
        self._is_closed = True

    def flush(self) -> None:
        with self._lock:
            entries = [self._queue.popleft() for _ in range(len(self._queue))]
            if self._is_closed or not entries:
                return
            try:
                self._append(entries)
            except FileNotFoundError:
                pass  # The job has removed the folder, and it is the job's to make again.
            except OSError as error:
                self._is_closed = True
                self._on_error(error)

    def _keep_writing(self) -> None:
        while not self._is_closed:
            self.flush()
            time.sleep(PAUSE_S)

    def _append(self, entries: Iterable[NotedStep | dict[str, object]]) -> None:
        if self._path is None:
            self._path = self._folder() / self._name
        elif (
            self._path.parent.name == WAITING
            and self._path.exists()
            and (path := self._folder() / self._name) != self._path
        ):
            self._path = Path(shutil.move(self._path, path))
        # Opened anew each time, so that a fork inherits nothing and other hosts of a network file system see it grow.
        with self._path.open("ab") as file:
            words = []
            if not file.tell():
                words, self._next_step = [MAGIC, text_words(self._description)], -1
                entries = (entry for entry in entries if isinstance(entry, NotedStep))
            words += [self._words_of(entry) if isinstance(entry, NotedStep) else text_words(entry) for entry in entries]
            file.write(b"".join(words))

    def _words_of(self, step: NotedStep) -> bytes:
        number = b"" if step.number == self._next_step else value_word(Value.STEP, step.number)
        self._next_step = step.number + 1
        parts_us = step.parts_us
        if step.traits & _UNMEASURED:
            parts_us = [step.host_us] + [0.0] * (len(Part) - 1)
        return b"".join([number, step_word(step.traits, parts_us), *[value_word(*value) for value in step.values]])
