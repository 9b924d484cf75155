"""Runs a command bare and under ``ddp-buckets run``, and requires that the two end alike."""

import contextlib
import gzip
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support import paper_gpu
from tests.support.command_line import COMMAND

ROOT = Path(__file__).parents[2]
SCRIPT = str(Path(__file__).with_name("awkward_jobs.py"))
EARLY, STEADY = range(2, 7), range(20, 25)


@dataclass
class Job:
    #: A shell command, in which `job` stands for `python awkward_jobs.py`; or the name of a function in that script.
    command: str
    ranks: int = 1
    #: The options of ``paper_gpu.environment``, for a job on paper GPUs.
    gpus: dict | None = None
    status: int = 0
    #: The steps of each trace that the launcher must leave, in any order. By default, the steady window of each rank.
    traces: Sequence[range] | Callable[[list[range]], bool] | None = None
    #: Something that the launcher must say.
    says: str = ""
    logdir: str = "logs"
    flags: Sequence[str] = ()
    #: Called with the job's folder before it starts; in the new process before its program; and with that process.
    prepare: Callable = lambda folder: None
    preexec: Callable | None = None
    meanwhile: Callable = lambda process: None
    survivors: int = 0


@dataclass
class Ending:
    status: int
    stdout: str
    files: dict[str, bytes]
    temporary_files: list[str]
    survivors: int
    stderr: str = field(compare=False)


def check(job, folder, python):
    """``python`` has the words that run a script."""
    bare = _run(job, folder / "bare", python, [])
    assert (bare.status, bare.survivors) == (job.status, job.survivors), bare.stderr
    assert bare.files or bare.stdout or bare.status, "the job shows nothing that could differ"

    launched = _run(job, folder / "launched", python, [*COMMAND, "run", "--logdir", job.logdir, *job.flags, "--"])

    assert launched == bare, launched.stderr
    assert job.says in launched.stderr
    logdir = folder / "launched" / "job" / job.logdir
    files = [file for file in logdir.iterdir() if not file.match("ending*.json")] if logdir.is_dir() else []
    assert [file.name for file in files if not file.name.endswith((".pt.trace.json.gz", ".history"))] == []
    traces = sorted((_steps_in(file) for file in files if file.suffix == ".gz"), key=tuple)
    if callable(job.traces):
        assert job.traces(traces), (traces, launched.stderr)
    else:
        assert traces == ([STEADY] * job.ranks if job.traces is None else list(job.traces)), launched.stderr


def _steps_in(trace):
    numbers = [int(number) for number in re.findall(rb'"ProfilerStep#(\d+)"', gzip.decompress(trace.read_bytes()))]
    return range(min(numbers), max(numbers) + 1)


def _run(job, top, python, launcher):
    for name in ("job", "tmp", "bin"):
        (top / name).mkdir(parents=True)
    folder = top / "job"
    (top / "bin" / "job").write_text(f'#!/bin/sh\nexec {shlex.join([*python, SCRIPT])} "$@"\n')
    (top / "bin" / "job").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{top / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "TMPDIR": str(top / "tmp"),
        "TORCHINDUCTOR_CACHE_DIR": str(top / "inductor"),
        "WORLD_SIZE": str(job.ranks),
        "TEST_EXPECTS_TRACE": "1" if launcher else "",
        **({"CUDA_VISIBLE_DEVICES": ""} if job.gpus is None else paper_gpu.environment(top, **job.gpus)),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if job.ranks == 1:
        del environment["WORLD_SIZE"]
    job.prepare(folder)
    # Files and not pipes, which a surviving process would hold open.
    with (top / "stdout").open("w") as stdout, (top / "stderr").open("w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        words = [*launcher, *_words(job)]
        process = subprocess.Popen(
            words, cwd=folder, env=environment, start_new_session=True, preexec_fn=job.preexec, **streams
        )
    try:
        job.meanwhile(process)
        status = process.wait(200)
    finally:
        survivors = _end_processes_in(folder, job.survivors)
    logdir = folder / job.logdir
    files = (file for file in folder.rglob("*") if file.is_file() and logdir not in file.parents)
    return Ending(
        status=status,
        stdout=(top / "stdout").read_text(),
        files={str(file.relative_to(folder)): file.read_bytes() for file in files},
        # Python and torch give their own temporary files random endings.
        temporary_files=sorted(file.name[:4] for file in (top / "tmp").iterdir()),
        survivors=survivors,
        stderr=(top / "stderr").read_text(),
    )


def _words(job):
    if not job.command.isidentifier():
        return ["sh", "-c", job.command]
    if job.ranks == 1:
        return ["job", job.command]
    return ["sh", "-c", f"RANK=1 job {job.command} & RANK=0 job {job.command}; first=$?; wait $! && exit $first"]


def _end_processes_in(folder, expected):
    """Return how many of the job's processes were still running."""
    deadline_s = time.monotonic() + 20  # A rank of Lightning may end a moment after the command.
    while True:
        found = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]
        if len(found) <= expected or time.monotonic() > deadline_s:
            break
        time.sleep(0.2)
    for process in found:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return len(found)
