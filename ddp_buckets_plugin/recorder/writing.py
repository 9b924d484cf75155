"""Writes a rank's traces in the background, one at a time, while training goes on."""

import _thread
import contextlib
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_buckets_plugin.model.units import name_numbers
from ddp_buckets_plugin.recorder import profiling
from ddp_buckets_plugin.recorder.budget import release_free_memory
from ddp_buckets_plugin.recorder.gaps import Guard, tell
from ddp_buckets_plugin.recorder.launch.files import compress_trace, file_stem, json_path, results_folder
from ddp_buckets_plugin.recorder.launch.notes import Note, TraceFile


class TraceWriter:
    def __init__(self, logdir: Path, scratch: Path, note: Note, send_note: Callable[[], bool]) -> None:
        self._logdir, self._scratch, self._note, self._send_note = logdir, scratch, note, send_note
        self._busy = threading.Lock()
        self.is_busy = self._busy.locked
        self._results: list[Any] = []
        self._written: list[Path] = []

    def write(self, result: Any, steps: range, is_early: bool) -> None:
        """Take over Kineto's ``result``. The caller must let go of it."""
        self._busy.acquire()
        trace = TraceFile(f"{file_stem(self._note)}.pt.trace.json.gz", steps.start, len(steps), is_early)
        self._note.traces.append(trace)
        self._results.append(result)
        arguments = (trace, self._send_note())
        try:
            # Not a `threading.Thread`, which the job could list, and wait for.
            _thread.start_new_thread(self._write, arguments)
        except RuntimeError:  # From Python 3.12 on, no thread starts while the process exits.
            self._write(*arguments)

    def wait(self) -> None:
        with self._busy:
            pass

    def remove_all(self) -> None:
        self.wait()
        self._note.traces.clear()
        while self._written:
            self._written.pop().unlink(missing_ok=True)

    def _write(self, trace: TraceFile, is_heard: bool) -> None:
        """If the process is killed while it compresses, the launcher finds the JSON and finishes the work."""
        steps = name_numbers("step", trace.steps)
        try:
            with Guard(lambda error: tell(f"cannot write the trace of {steps}: {error}")):
                path = self._save(trace, self._scratch if is_heard else Path(tempfile.gettempdir()))
                # A launcher decides on the early trace itself, once it knows how far all ranks got.
                if not is_heard and self._written and self._note.traces[-2].is_early:
                    self._written.pop().unlink(missing_ok=True)
                self._written.append(path)
                if not (trace.is_early and is_heard):
                    move = f". It moves to {self._logdir} when the job ends, as {self._logdir.parent} does not exist."
                    tell(f"wrote {steps} to {path}{'' if path.parent == self._logdir else move}")
        finally:
            self._results.clear()
            self._busy.release()

    def _save(self, trace: TraceFile, temporary: Path) -> Path:
        source = json_path(trace, temporary)
        try:
            profiling.save(self._results.pop(), source)
            release_free_memory()
            if not source.exists():
                raise OSError(f"the profiler could not write to {temporary}, whose disk may be full")
            folder = results_folder(self._logdir, self._scratch)
            compress_trace(trace, source, folder)
            return folder / trace.name
        finally:
            for leftover in (source, Path(f"{source}.tmp")):
                with contextlib.suppress(OSError):
                    leftover.unlink()
