"""Jobs that set out to break the launcher, and jobs on paper GPUs. Each ends the same with and without it."""

import signal
import sys

import pytest

from tests.support import paper_gpu
from tests.support.differential import EARLY, Job, check
from tests.support.warm_python import warm_python

JOBS = {
    "a range that spans both windows": Job("range_across_windows"),
    "a signal handler that raises": Job("signal_handler_raises", traces=[EARLY]),
    "its own profiler from the start": Job("profiles_itself_from_the_start", traces=[], says="a profiler of its own"),
    "its own profiler on another thread": Job("profiles_another_thread", traces=[EARLY]),
    "a pool of threads": Job("pool_of_threads", traces=[range(2, 4)], says="training moved to another thread"),
    "a daemon thread left in a window": Job("daemon_thread_left_in_a_window", traces=[EARLY]),
    "waits for all threads and children": Job("waits_for_all_threads_and_children"),
    "warnings are errors": Job("warnings_are_errors"),
    "logs its stderr": Job("logs_its_stderr"),
    "has no stderr": Job("exec job ordinary 2>/dev/full"),
    "os._exit in a window": Job("ends_abruptly", status=5, traces=[EARLY]),
    "a fork that trains and exits": Job("forks_a_child_that_exits_normally", flags=["--with-stack"]),
    "a collective in flight": Job("collective_in_flight", ranks=2),
    "a closure and a scheduler": Job("optimizer_with_a_closure"),
    "a compiled optimizer": Job("compiled_with_its_optimizer"),
    "clears its environment and $TMPDIR": Job("scrubs_its_surroundings"),
    "starts a program in a window": Job("starts_a_program_in_a_window"),
    "SIGCHLD is ignored": Job(
        "exit 9", status=9, preexec=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN), traces=[]
    ),
}

GPU_JOBS = {
    "two ranks": Job("asks_after_cupti", ranks=2, gpus={}),
    "optimizers in the backward pass": Job("step_in_backward", gpus={}),
    "a new thread every three steps": Job("new_thread_every_three_steps", gpus={}, traces=[range(2, 3)]),
    "forked workers": Job("forked_workers", gpus={}),
    "a long evaluation": Job("long_evaluation", gpus={}, flags=["--budget-mib=200"], traces=[range(20, 22)]),
    "CUPTI's buffer fills": Job(
        "many_kernels", gpus={"cupti_records": 12_000}, traces=[range(20, 22)], says="filled in step 22"
    ),
    "a caught out-of-memory error": Job("survives_running_out_of_memory", gpus={}),
    "a pool of threads": Job("pool_of_threads", gpus={}, traces=[range(2, 4)]),
    "a failure behind a stuck collective": Job(
        "fails_behind_a_stuck_collective", ranks=2, gpus={}, status=1, traces=[range(2, 4)]
    ),
}


@pytest.fixture(scope="module")
def python():
    with warm_python({"OMP_NUM_THREADS": "1"}) as words:
        yield words


@pytest.fixture(scope="module")
def python_on_gpus():
    with warm_python(paper_gpu.preloading()) as words:
        yield words


@pytest.mark.parametrize("name", JOBS)
def test_the_job_ends_as_it_does_without_the_launcher(name, tmp_path, python):
    check(JOBS[name], tmp_path, python)


def test_the_watch_for_hangs_imports_nothing_beside_the_script(tmp_path):
    check(Job("pauses_before_it_trains", ranks=2, traces=[]), tmp_path, [sys.executable])


@paper_gpu.needs_paper_gpu
@pytest.mark.parametrize("name", GPU_JOBS)
def test_the_job_on_paper_gpus_ends_as_it_does_without_the_launcher(name, tmp_path, python_on_gpus):
    check(GPU_JOBS[name], tmp_path, python_on_gpus)
