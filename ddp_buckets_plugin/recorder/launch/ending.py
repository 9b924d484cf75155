"""The launcher's record of how its job ended: each rank's state, the order of their deaths, and the command's status.

It is in the shape of ``EndingRecord`` in ``model/ending.py``, and is kept up to date while the job runs.
"""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.model.labels import ENDING_KEY, ENDING_VERSION, HEARTBEAT_S
from ddp_buckets_plugin.readers.ending.frames import Plain
from ddp_buckets_plugin.recorder.launch.files import results_folder
from ddp_buckets_plugin.recorder.launch.marks import STACKS_SLOT, read_marks, state_from_marks, training_loop
from ddp_buckets_plugin.recorder.launch.notes import Note, ranks_among, read_notes

RECORD_PATTERN = "ending*.json"
_LOOK_S = 0.25
#: While ranks wait, the record says for how long.
_WAITING_HEARTBEAT_S = 5
_REQUESTS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
#: In ``/proc/PID/stat``, counted from the state.
_EXIT_FIELD = 49


def process_file(scratch: Path, host: str, pid: int, kind: str) -> Path:
    """``kind`` is "marks" or "state"."""
    return scratch / f"{host}.{pid}.{kind}"


def write_record(
    path: Path, started_s: float, world_size: int | None, launch: Plain | None, ranks: list[Plain]
) -> None:
    times = {"started_s": started_s, "written_s": time.time()}
    record = {ENDING_KEY: ENDING_VERSION, **times, "world_size": world_size, "launch": launch, "ranks": ranks}
    with replacing(path) as partial:
        partial.write_text(json.dumps(record, separators=(",", ":")) + "\n")


class EndingKeeper:
    """Make it before the job starts."""

    def __init__(self, logdir: Path, scratch: Path) -> None:
        self._logdir, self._scratch = logdir, scratch
        self._started_s, self._written_s = time.time(), 0.0
        #: By host and pid, in the order in which they first wrote.
        self._notes: dict[tuple[str, int], Note] = {}
        self._exits: dict[int, Plain] = {}
        #: The processes whose end is awaited, by descriptor.
        self._watched: dict[int, int] = {}
        self._stop: Plain | None = None
        self._changed_ns = 0
        self._is_overdue = False
        self._job_pid: int | None = None
        self.path: Path | None = None

    def signalled(self, number: int) -> None:
        if self._stop is None and any(number == getattr(signal, name, None) for name in _REQUESTS_TO_STOP):
            self._stop = {"status": -number, "time_s": time.time()}

    @contextlib.contextmanager
    def following(self, job_pid: int, on_written: Callable[[Path, bool], None]) -> Iterator[None]:
        """``on_written`` is told the record's file, and whether a rank has waited much longer than usual."""
        self._job_pid, is_over = job_pid, threading.Event()

        def follow() -> None:
            while not is_over.is_set():
                self._await_deaths(_LOOK_S, is_over)
                # The job may remove the scratch folder, and the logdir may be out of reach. Both are told at the end.
                with contextlib.suppress(OSError, ValueError):
                    if not is_over.is_set() and self._keep_up() and self.path:
                        on_written(self.path, self._is_overdue)

        (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def close(self, status: int | None, has_results: bool) -> None:
        """``status`` is None if the launcher was killed. The results may be from other hosts. Raises OSError."""
        self._read_notes()
        self._await_deaths(0, threading.Event())
        exit = {"status": -signal.SIGKILL if status is None else status, "time_s": time.time()}
        if self._job_pid in self._exits:
            self._exits[self._job_pid]["status"] = status
        stop = self._stop or (exit if status is None else None)
        states = self._states(is_final=True)
        has_failed = status != 0 or any(state.get("error") or state.get("quiet_since_s") for state in states)
        if not has_failed:
            states = [
                {key: state.get(key) for key in ("rank", "source", "step", "exit")} | _ended(state) for state in states
            ]
        if self.path or has_results or (self._notes and (has_failed or self._logdir.is_dir())):
            self._logdir.mkdir(parents=True, exist_ok=True)
            self._write({"exit": exit, "stop": stop}, states)

    def _await_deaths(self, timeout_s: float, is_over: threading.Event) -> None:
        """A process's status can be read only until its parent has waited for it, so this must not poll."""
        if not self._watched:
            is_over.wait(timeout_s)
            return
        poll = select.poll()
        for descriptor in self._watched:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(timeout_s * 1e3):
            pid = self._watched.pop(descriptor)
            self._exits[pid] = {"status": _status_of_dead(pid), "time_s": time.time()}
            os.close(descriptor)

    def _keep_up(self) -> bool:
        """Return whether the record was written."""
        changed_ns = self._scratch.stat().st_mtime_ns + len(self._exits)
        has_changed, self._changed_ns = changed_ns != self._changed_ns, changed_ns
        is_due = time.time() - self._written_s > (_WAITING_HEARTBEAT_S if self._is_overdue else HEARTBEAT_S)
        if not (has_changed or (is_due and (self.path or self._logdir.is_dir()))):
            return False
        self._read_notes()
        states, was_overdue = self._states(is_final=False), self._is_overdue
        # A wait that ends in a rank's failure is not over.
        has_failed = was_overdue and any(state.get("error") or state["exit"] for state in states)
        self._is_overdue = has_failed or any(state.get("is_overdue") for state in states)
        # The logdir is made only once there is something to put in it.
        anyone_waits = any(call["is_open"] and call["operation"] for one in states for call in one.get("calls", ()))
        is_news = self._is_overdue or was_overdue or (states and is_due)
        if not (is_news and (self.path or self._logdir.is_dir() or (self._is_overdue and anyone_waits))):
            return False
        self._write({}, states)
        return True

    def _read_notes(self) -> None:
        for note in read_notes(self._scratch):
            self._notes[note.host, note.pid] = note
        for note in self._ranks().values():
            if note.host == socket.gethostname() and note.pid not in (*self._exits, *self._watched.values()):
                # Only Linux from 5.3 tells when another's child ends.
                with contextlib.suppress(AttributeError, OSError):
                    self._watched[os.pidfd_open(note.pid)] = note.pid

    def _ranks(self) -> dict[int, Note]:
        return ranks_among(list(self._notes.values()), prefers_traces=False)

    def _states(self, is_final: bool) -> list[Plain]:
        states = {}
        for rank, note in self._ranks().items():
            marked, saved = (process_file(self._scratch, note.host, note.pid, kind) for kind in ("marks", "state"))
            marks, state = read_marks(marked), _read_state(saved)
            if not state or (is_final and _is_of_a_pause(state) and marks.time_s > saved.stat().st_mtime):
                state = state_from_marks(marks) | {"buckets": state.get("buckets", [])}
            if STACKS_SLOT in marks.slots and (is_final or state.get("quiet_since_s") or state.get("has_ended")):
                state["loop"] = training_loop(*marks.slots[STACKS_SLOT])
            states[rank] = state | {"rank": rank, "exit": self._exits.get(note.pid)}
        # A process that failed before it joined a group knows its rank from its environment.
        for note in self._notes.values() if is_final else ():
            if state := _read_state(process_file(self._scratch, note.host, note.pid, "state")):
                states.setdefault(state["rank"], state)
        return list(states.values())

    def _write(self, launch: Plain, states: list[Plain]) -> None:
        """Hosts may share the logdir, so each record is named for its first rank."""
        first = min((state["rank"] for state in states), default=0)
        path = results_folder(self._logdir, self._scratch) / f"ending{f'.from-rank{first}' if first else ''}.json"
        world_size = max((note.world_size for note in self._ranks().values()), default=None)
        write_record(path, self._started_s, world_size, launch, states)
        if self.path and self.path != path:
            for folder in (self.path.parent, path.parent) if self.path.name != path.name else (self.path.parent,):
                (folder / self.path.name).unlink(missing_ok=True)
        self.path, self._written_s = path, time.time()


def _read_state(path: Path) -> Plain:
    try:
        state: Plain = json.loads(path.read_text())
    except FileNotFoundError:
        return {}
    return state


def _is_of_a_pause(state: Plain) -> bool:
    """A rank can go on from one, and die before it has saved another state.

    One that waited may go on too, with garbage, once NCCL has aborted its call. Where it waited then tells more.
    """
    return not (state["error"] or state.get("has_ended") or any(call["is_open"] for call in state.get("calls", ())))


def _ended(state: Plain) -> Plain:
    """Some releases of torch count a batch of sends as a collective, and then healthy ranks reach different numbers."""
    sends = any(call["operation"] in ("send", "recv", "coalesced") for call in state.get("calls", ()))
    return {"has_ended": bool(state.get("has_ended")), "reached": {} if sends else state.get("reached", {})}


def _status_of_dead(pid: int) -> int | None:
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[_EXIT_FIELD]))
    return None
