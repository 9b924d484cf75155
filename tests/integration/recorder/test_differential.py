"""Awkward jobs on gloo end the same with and without the launcher: status, output, weights, files and processes."""

import ctypes
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support import framework_job, paper_gpu
from tests.support.differential import EARLY, SCRIPT, STEADY, Job, check
from tests.support.warm_python import warm_python

PYTHON = shlex.quote(sys.executable)
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
#: Says which signals its handler ran for, and ends a moment after the first.
COUNTS_SIGNALS = f"""exec {PYTHON} -c '
import signal, time
caught = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: caught.append(number))
open("ready", "w").close()
while not caught: time.sleep(0.01)
time.sleep(1)
print(sorted(caught))'"""


def when_ready(send):
    def meanwhile(process):
        while not Path(f"/proc/{process.pid}/cwd/ready").exists():
            time.sleep(0.01)
        send(process.pid)

    return meanwhile


def to_the_group(pid):
    os.killpg(pid, signal.SIGUSR1)
    os.killpg(pid, signal.SIGTERM)


def as_slurm_does(pid):
    for each in Path("/proc").glob("[0-9]*"):
        try:
            if os.getsid(int(each.name)) == pid:
                os.kill(int(each.name), signal.SIGTERM)
        except ProcessLookupError:
            continue


def give_up_roots_right_to_write():
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE)


def without(module):
    """The job's environment gets a package of that name that cannot be imported."""

    def prepare(folder):
        (package := folder.parent / "other" / module).mkdir(parents=True)
        (package / "__init__.py").write_text("raise ImportError('not in this environment')")

    return {"command": "PYTHONPATH=$PYTHONPATH:../other job ordinary", "prepare": prepare}


JOBS = {
    "two ranks": Job("ordinary", ranks=2),
    "optimizers in the backward pass": Job("step_in_backward"),
    "a new thread every three steps": Job("new_thread_every_three_steps", traces=[range(2, 3)]),
    "a thread that ends in a window": Job("thread_that_ends_in_a_window", traces=[range(2, 5)]),
    "forked workers": Job("forked_workers"),
    "spawned workers": Job("spawned_workers"),
    "many layers and passes": Job(
        "many_layers_and_passes",
        ranks=2,
        flags=["--budget-mib=200"],
        traces=lambda found: len(found) == 2 and found[0] == found[1] and found[0].start == 20,
        says="the window is shortened",
    ),
    "a long evaluation": Job("long_evaluation", flags=["--budget-mib=200"], traces=[range(20, 22)]),
    "a full disk": Job("disk_fills", traces=[EARLY], says="cannot write the trace of steps 20–24"),
    "killed during the write": Job(
        "killed_as_the_window_closes", status=-signal.SIGKILL, traces=lambda found: found in ([EARLY], [STEADY])
    ),
    "a detached uploader": Job(
        f"setsid {PYTHON} {shlex.quote(SCRIPT)} uploader & until [ -e ../uploading ]; do sleep 0.1; done; exit 1",
        status=1,
        survivors=1,
        traces=[],
    ),
    "signals to the group": Job(COUNTS_SIGNALS, meanwhile=when_ready(to_the_group), traces=[]),
    "a signal to each process": Job(COUNTS_SIGNALS, meanwhile=when_ready(as_slurm_does), traces=[]),
    "a signal to the command": Job(COUNTS_SIGNALS, meanwhile=when_ready(lambda pid: os.kill(pid, 10)), traces=[]),
    "a command that does not exist": Job("absent --flag", status=127, traces=[]),
    "cloudpickle": Job("pickles_its_optimizer"),
    "makes the logdir's parent first": Job("makes_its_folder_first", logdir="out/profile"),
    "makes the logdir's parent last": Job("makes_its_folder_last", logdir="out/profile"),
    "clears the logdir's parent": Job("clears_its_folder", logdir="out/profile", says="wrote a trace"),
    "an optimizer for each parameter": Job("optimizer_for_each_parameter"),
    "no msgspec": Job(**without("msgspec"), says="the traces will have no record: ImportError"),
    "no protobuf": Job(**without("google"), says="the traces will have no record: ImportError"),
    "torch.compile": Job("compiled", ranks=2),
    "an elastic restart": Job(
        f"{shlex.join(paper_gpu.torchrun(2))} --max-restarts 1 --no-python job restarted",
        traces=lambda found: found[-2:] == [STEADY, STEADY],
    ),
    "Trainer": Job("trainer"),
    "Lightning": Job(f"{PYTHON} {shlex.quote(framework_job.__file__)} lightning", traces=[STEADY, STEADY]),
    "a read-only logdir": Job(
        f"{PYTHON} {shlex.quote(SCRIPT)} cannot_write_to_logs",
        prepare=lambda folder: (folder / "logs").mkdir(mode=0o555),
        preexec=give_up_roots_right_to_write,
        traces=[],
        says="Permission denied",
    ),
    "a logdir below a file": Job("ordinary", logdir="../stdout/logs", traces=[], says="Not a directory"),
}


@pytest.fixture(scope="module")
def python():
    with warm_python({"OMP_NUM_THREADS": "1"}) as words:
        yield words


@pytest.mark.parametrize("name", JOBS)
def test_the_job_ends_as_it_does_without_the_launcher(name, tmp_path, python):
    check(JOBS[name], tmp_path, python)
