"""Runs a job's command as the shell would have, and waits for it and for its ranks."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.launch.notes import Note, read_notes

#: Schedulers also use the last three, to warn of a time limit.
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_POLL_S = 0.1
#: After a command has failed: when its remaining processes are asked to end, and when they are made to, as by torchrun.
_TERMINATE_AFTER_S, _KILL_AFTER_S = 2, 32
_PR_SET_PDEATHSIG = 1
#: Waits a moment, and returns a signal that the job has not had.
Listen = Callable[[], int | None]


def run_job(command: Sequence[str], environment: Mapping[str, str], notes_folder: str) -> int:
    """Return its exit status, or minus the signal that ended it.

    It stays in our process group and keeps our descriptors, so the terminal, a debugger and MPI work as without us.
    """
    # What is ignored, as under nohup, stays ignored in the job.
    known = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
    signals = {number for number in known if signal.getsignal(number) != signal.SIG_IGN}
    with (_listening if sys.platform == "linux" else _listening_by_handlers)(signals) as (listen, prepare):
        try:
            job = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]}: {error.strerror}.") from error
        while job.poll() is None:
            if number := listen():
                job.send_signal(number)
        with contextlib.suppress(OSError):
            _wait_for_the_rest(notes_folder, job.returncode != 0, listen)
    return job.returncode


def _wait_for_the_rest(notes_folder: str, has_failed: bool, listen: Listen) -> None:
    """A rank may outlive the command, as Lightning's do. After a failure, so may a launcher that a shell started."""
    started_s = time.monotonic()
    endings = [(_TERMINATE_AFTER_S, "SIGTERM"), (_KILL_AFTER_S, "SIGKILL")] if has_failed else []
    while pids := [
        note.pid
        for note in read_notes(notes_folder)
        if (has_failed or note.rank is not None) and _is_running(note, notes_folder)
    ]:
        number = listen()
        if number is None and endings and time.monotonic() - started_s > endings[0][0]:
            number = getattr(signal, endings.pop(0)[1])
        for pid in pids if number else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number or 0)


def _is_running(note: Note, notes_folder: str) -> bool:
    """The environment tells the job's process from a later one with its pid. Without /proc, none counts as running."""
    try:
        environment = Path(f"/proc/{note.pid}/environ").read_bytes()
    except OSError:
        return False
    return note.host == socket.gethostname() and os.fsencode(notes_folder) in environment


@contextlib.contextmanager
def _listening(signals: Collection[int]) -> Iterator[tuple[Listen, Callable[[], None] | None]]:
    prctl = ctypes.CDLL(None).prctl
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def prepare() -> None:
        # SIGKILL cannot be passed on, so the kernel tells the job when we are gone.
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def listen() -> int | None:
        found = signal.sigtimedwait(signals, _POLL_S)
        # A key's signal comes from the kernel and goes to the whole group. A second would cut the job's clean-up short.
        if found is None or (found.si_code > 0 and found.si_signo in (signal.SIGINT, signal.SIGQUIT)):
            return None
        return found.si_signo

    try:
        yield listen, prepare
    finally:
        while signal.sigtimedwait(signals, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _listening_by_handlers(signals: Collection[int]) -> Iterator[tuple[Listen, Callable[[], None] | None]]:
    """A handler is not told who sent its signal, so SIGINT is taken to come from the keyboard."""
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in signals}

    def listen() -> int | None:
        time.sleep(_POLL_S)
        number = caught.pop(0) if caught else None
        return None if number == signal.SIGINT else number

    try:
        yield listen, None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def end_as(status: int) -> int:
    """Die of the job's signal, since a shell stops a loop only for a command that Ctrl-C really ended."""
    if status >= 0:
        return status
    import resource  # Windows has neither this nor such a status.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would replace the job's.
    sys.stderr.flush()
    with contextlib.suppress(OSError):
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status
