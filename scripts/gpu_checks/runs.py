"""Running each job once, in a folder of its own, and reading what it left through the commands that users have."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

_DDP_BUCKETS = [sys.executable, "-m", "ddp_buckets_plugin"]
_JOB = str(Path(__file__).with_name("job.py"))
#: Of the whole time, so that one job that hangs leaves some for the others.
_JOB_SHARE = 1 / 3
_GRACE_S = 5
#: The probe's and the jobs' ranks talk only to each other.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class NotCheckedError(Exception):
    """This machine cannot show it."""


class FailedError(Exception):
    pass


class Machine(NamedTuple):
    description: str
    gpus: int
    #: Of the smallest of the GPUs that are used.
    gpu_bytes: int
    #: A value of CUDA_VISIBLE_DEVICES that shows them.
    visible: str
    #: The paper GPU computes no values, so its weights and fingerprints are equal whatever happens.
    is_simulated: bool


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.logdir = folder, folder / "logs"

    @property
    def status(self) -> int:
        return int((self.folder / "status").read_text())

    @property
    def output(self) -> str:
        return (self.folder / "output.log").read_text(errors="replace")

    def succeeded(self) -> "Run":
        if self.status:
            lines = [line for line in self.output.splitlines() if "Error" in line and "ChildFailed" not in line]
            raise FailedError(f"the job {self.folder.name} ended with status {self.status}. {''.join(lines[:1])}")
        return self

    @cached_property
    def truths(self) -> list[Any]:
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("truth*.json"))]

    @cached_property
    def traces(self) -> list[Path]:
        if traces := sorted(self.logdir.glob("*.pt.trace.json.gz")):
            return traces
        said = [line for line in self.output.splitlines() if line.startswith("DDP Buckets")]
        raise FailedError(f"the job {self.folder.name} left no trace. {' '.join(said[:2])}")

    @cached_property
    def report(self) -> Any:
        return report_on(self.traces[0].parent)

    @cached_property
    def ending(self) -> Any:
        return report_on(self.logdir)["ending"]

    @cached_property
    def records(self) -> list[Any]:
        return [ask("show-record", trace) for trace in self.traces]

    @cached_property
    def events(self) -> list[Any]:
        """Of rank 0, read apart from DDP Buckets."""
        return list(json.loads(gzip.decompress(self.traces[0].read_bytes()))["traceEvents"])


def ask(*words: object) -> Any:
    done = subprocess.run([*_DDP_BUCKETS, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise FailedError(f"`ddp-buckets {words[0]}` failed: {''.join(done.stderr.splitlines()[-1:])}")
    return json.loads(done.stdout)


def report_on(folder: Path) -> Any:
    (report,) = ask("report", folder, "--json", "--no-cache")["runs"]
    return report


class Jobs:
    """With no ``deadline_s`` nothing is started, and only the runs that are already in ``folder`` can be had."""

    def __init__(self, machine: Machine, folder: Path, deadline_s: float | None) -> None:
        self.machine, self._folder, self._deadline_s = machine, folder, deadline_s
        self._job_limit_s = _JOB_SHARE * ((deadline_s or 0) - time.monotonic())
        self._runs: dict[str, Run] = {}
        self.width, self.depth = 1024, 32
        #: Takes about a twentieth of a card, and keeps it busier than the host.
        self.batch = 128 * max(machine.gpu_bytes >> 30, 8)

    def need_two_gpus(self) -> None:
        if self.machine.gpus < 2:
            raise NotCheckedError("needs 2 GPUs")

    def train(
        self, name: str, launch: str | None, variables: Mapping[str, str] | None = None, **options: object
    ) -> Run:
        """``options`` are the job's flags. ``launch`` holds those of `ddp-buckets run`, or is None to go without it."""
        options = {
            "gpu": True,
            "backend": "nccl",
            "ranks": 1,
            "width": self.width,
            "depth": self.depth,
            "batch": self.batch,
            **options,
        }
        starter = torchrun(options["ranks"]) if options.pop("torchrun", False) else [sys.executable]
        given = {f"--{flag.replace('_', '-')}": value for flag, value in options.items() if value}
        flags = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
        launcher = [] if launch is None else [*_DDP_BUCKETS, "run", "--logdir", "logs", *launch.split(), "--"]
        return self.run(name, [*launcher, *starter, _JOB, *flags], variables)

    def run(self, name: str, command: Sequence[str], variables: Mapping[str, str] | None = None) -> Run:
        folder = self._folder / name
        if not (folder / "status").exists():
            if self._deadline_s is None:
                raise NotCheckedError(f"the job {name} is not among the saved ones")
            limit_s = min(self._job_limit_s, self._deadline_s - time.monotonic())
            if limit_s <= 0:
                raise FailedError("no time was left for it")
            folder.mkdir()
            status = _wait_for(command, folder, {**os.environ, **_LOOPBACK, **(variables or {})}, limit_s)
            (folder / "status").write_text(str(status))
        return self._runs.setdefault(name, Run(folder))


def torchrun(ranks: object) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def _wait_for(command: Sequence[str], folder: Path, environment: Mapping[str, str], limit_s: float) -> int:
    with (folder / "output.log").open("ab") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            return process.wait(limit_s)
        except subprocess.TimeoutExpired:
            log.write(f"TimeoutError: it was stopped after {limit_s:.0f} s.\n".encode())
            return -signal.SIGTERM
        finally:
            # A rank that stayed would hold the card against the jobs after it.
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(_GRACE_S)
