"""Runs a job's command as the shell would have.

The command stays in our process group and keeps our descriptors, so terminals, debuggers and MPI work as without us.
We only stand in for it: it gets each signal that is sent to us, once. No other process of the job is ours to signal.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

#: These stop and resume us along with the job, or concern our own process.
_NOT_PASSED_ON = "KILL STOP TSTP TTIN TTOU CONT CHLD PIPE XFSZ SEGV BUS FPE ILL"
_PASSED_ON = signal.valid_signals() - {getattr(signal, f"SIG{name}", 0) for name in _NOT_PASSED_ON.split()}
#: `timeout` signals us and then our group, and Slurm signals each process in turn. This lets them finish.
_SENDER_S = 0.1
_PR_SET_PDEATHSIG = 1
#: A signal does not say whether it was sent to one process or to its group. So a second process of the group, which
#: inherits our blocked signals, says whether it got the same one.
_WITNESS = """\
import signal, sys
for line in sys.stdin:
    number = int(line)
    print(signal.sigwait([number]) == number if number in signal.sigpending() else False, flush=True)
"""


def run_job(
    command: Sequence[str],
    environment: Mapping[str, str],
    meanwhile: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    on_signal: Callable[[int], object] = int,
) -> int:
    """Return its exit status, or minus the signal that ended it. Raises OSError if it cannot be started.

    ``meanwhile`` gets the job's pid, and lasts as long as the job. Any thread that it starts has our signals blocked.
    From then on the status is settled, so signals stay blocked: see ``until_signalled``.
    """
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda number, _: on_signal(number))  # The console sends it to the job as well.
        with subprocess.Popen(command, env=environment) as job, meanwhile(job.pid):
            return job.wait()
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    on_child_exit = signal.signal(signal.SIGCHLD, lambda *_: None)  # If it were ignored, the status would be lost.

    def restore_signals() -> None:
        signal.signal(signal.SIGCHLD, on_child_exit)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def prepare_job() -> None:
        if sys.platform == "linux":  # SIGKILL cannot be passed on, so the kernel tells the job when we are gone.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        restore_signals()

    # It has the job's words among its own, so that `pkill -f` finds both or neither.
    words = [sys.executable, "-ISc", _WITNESS, *command]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, cwd="/") as witness:
        try:
            job = _start(command, environment, prepare_job)
        except OSError:
            restore_signals()
            raise
        for number in signal.sigpending() & _PASSED_ON:  # These came before there was a job to get them.
            job.send_signal(number)
        with meanwhile(job.pid):
            while job.poll() is None:
                if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
                    on_signal(number)
                    _pass_on(number, job, witness)
    return job.returncode


def _start(
    command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        # A shell runs a text file that has no `#!` line as a shell script.
        script = shutil.which(command[0]) if error.errno == errno.ENOEXEC else None
        if script is None or b"\0" in Path(script).read_bytes().partition(b"\n")[0]:
            raise
        return _start(["/bin/sh", script, *command[1:]], environment, prepare)


def _pass_on(number: int, job: subprocess.Popen[bytes], witness: subprocess.Popen[bytes]) -> None:
    time.sleep(_SENDER_S)
    if number in signal.sigpending():
        signal.sigwait([number])
    with contextlib.suppress(OSError):
        if witness.stdin and witness.stdout:
            witness.stdin.write(b"%d\n" % number)
            if witness.stdout.readline() == b"True\n" and os.getpgid(job.pid) == os.getpgrp():
                return
    job.send_signal(number)


@contextlib.contextmanager
def if_killed(tidy: Callable[[], object]) -> Iterator[None]:
    """Should SIGKILL end us inside this block, a process outside our group calls ``tidy``."""
    if sys.platform == "win32":
        yield
        return
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(writer)
            os.setsid()
            signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
            os.read(reader, 1)  # Returns when our end of the pipe closes.
            tidy()
        finally:
            os._exit(0)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os.close(reader)
        os.close(writer)


def until_signalled(work: Callable[[], None]) -> None:
    """After the job: do optional work, which a request to stop cuts short without changing our exit status."""
    if sys.platform == "win32":
        return work()
    requests = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            for number in requests:
                signal.signal(number, signal.default_int_handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, requests)
            work()
        finally:
            for number in requests:
                signal.signal(number, signal.SIG_IGN)


def end_as(status: int) -> int:
    """Die of the job's signal, since a shell stops a loop only for a command that Ctrl-C really ended."""
    if status >= 0:
        return status
    import resource  # Windows has neither this nor such a status.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would replace the job's.
    with contextlib.suppress(OSError):
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os.kill(os.getpid(), -status)
    return 128 - status
