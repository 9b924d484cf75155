"""What a job has left when its command ends: finish what its ranks could not, and keep only what is worth keeping."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ddp_buckets_plugin.atomic import remove_partial_files, replacing
from ddp_buckets_plugin.model.history_format import SUFFIX
from ddp_buckets_plugin.recorder.launch.ending import RECORD_PATTERN, EndingKeeper
from ddp_buckets_plugin.recorder.launch.files import WAITING, compress_trace, json_path, snapshot_name
from ddp_buckets_plugin.recorder.launch.marks import remove_marks
from ddp_buckets_plugin.recorder.launch.notes import Note, ranks_among, read_notes

#: A rank may outlive the command by a moment, as Lightning's do. One that takes longer is left to finish by itself.
_STRAGGLER_S = 5


@dataclass
class Outcome:
    notes: list[Note] = field(default_factory=list)
    #: The releases of Python in which ``sitecustomize`` ran.
    releases: list[str] = field(default_factory=list)
    #: The traces and snapshots that the job added to the logdir, from any host.
    traces: list[Path] = field(default_factory=list)
    snapshots: list[Path] = field(default_factory=list)
    #: Whether it wrote a record of how the job ended.
    has_record: bool = False
    error: OSError | None = None


class Results:
    """Make it before the job starts."""

    def __init__(self, logdir: Path, scratch: Path) -> None:
        self._logdir, self._scratch = logdir, scratch
        self._earlier = self._listing()
        self.ending = EndingKeeper(logdir, scratch)

    def collect(self, status: int | None) -> Outcome:
        """Call once, after the command has ended, or with None if the launcher was killed.

        It removes the scratch folder, and raises no OSError.
        """
        outcome = Outcome()
        try:
            outcome.releases = sorted(file.name.removeprefix("python-") for file in self._scratch.glob("python-*"))
            outcome.notes = self._wait_for_ranks()
            self._finish_writing(outcome.notes)
            self._remove_unwanted_traces(outcome.notes)
            if status == 0:
                self._remove_snapshots_of_caught_errors(outcome.notes)
            self.ending.close(status, has_results=bool(self._added("*.gz") or self._added(RECORD_PATTERN)))
            outcome.has_record = self.ending.path is not None
        except OSError as error:
            outcome.error = error
        with contextlib.suppress(OSError):
            remove_marks(self._scratch)
        shutil.rmtree(self._scratch, ignore_errors=True)
        outcome.traces, outcome.snapshots = self._added("*.pt.trace.json.gz"), self._added("oom-rank*.pickle")
        return outcome

    def _wait_for_ranks(self) -> list[Note]:
        deadline_s = time.monotonic() + _STRAGGLER_S
        for note in ranks_among(read_notes(self._scratch)).values():
            while note.trains and not note.has_ended and note.is_running() and time.monotonic() < deadline_s:
                time.sleep(0.05)
        return read_notes(self._scratch)

    def _finish_writing(self, notes: Sequence[Note]) -> None:
        for note in (note for note in notes if not note.is_running()):
            for folder in (self._logdir, self._scratch / WAITING):
                remove_partial_files(folder, note.pid)
            for trace in note.traces:
                if (source := json_path(trace, self._scratch)).exists():
                    self._logdir.mkdir(parents=True, exist_ok=True)
                    compress_trace(trace, source, self._logdir)
        for file in (self._scratch / WAITING).glob("[!.]*"):
            self._logdir.mkdir(parents=True, exist_ok=True)
            with replacing(self._logdir / file.name) as partial:
                shutil.move(file, partial)

    def _remove_unwanted_traces(self, notes: Sequence[Note]) -> None:
        written = {id(note): [trace for trace in note.traces if (self._logdir / trace.name).exists()] for note in notes}
        ranks = ranks_among(notes).values()
        # The early window stays unless every rank has written the same later one.
        later = [{trace.steps for trace in written[id(note)] if not trace.is_early} for note in ranks]
        is_replaced = bool(later and set.intersection(*later))
        # A process outside every group was profiled in case it was the whole job.
        has_group = any(note.rank is not None and note.trains for note in notes)
        for note in notes:
            traces = written[id(note)]
            for trace in traces:
                if (has_group and note.rank is None) or (is_replaced and trace.is_early):
                    (self._logdir / trace.name).unlink()
        for history in self._added(f"*{SUFFIX}") if has_group else ():
            if any(history.name.startswith(f"{note.host}.") for note in notes):
                history.unlink()

    def _remove_snapshots_of_caught_errors(self, notes: Sequence[Note]) -> None:
        """A shell script can succeed though its training failed, so ask the ranks as well."""
        failed = {snapshot_name(rank) for rank, note in ranks_among(notes).items() if note.has_raised}
        for snapshot in self._added("oom-rank*.pickle"):
            if snapshot.name not in failed:
                snapshot.unlink()

    def _added(self, pattern: str) -> list[Path]:
        return sorted(file for file, _ in self._listing() - self._earlier if file.match(pattern))

    def _listing(self) -> set[tuple[Path, int]]:
        with contextlib.suppress(OSError):
            patterns = ("*.gz", "*.pickle", f"*{SUFFIX}", RECORD_PATTERN)
            files = (file for pattern in patterns for file in self._logdir.glob(pattern))
            return {(file, file.stat().st_mtime_ns) for file in files}
        return set()
