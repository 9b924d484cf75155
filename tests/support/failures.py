"""Runs ``failing_job.py`` under torchrun and the launcher, and says what each of its faults really is."""

import importlib.util
import os
import subprocess
from pathlib import Path

from tests.support import paper_gpu
from tests.support.command_line import COMMAND

SCRIPT = Path(__file__).with_name("failing_job.py")
#: The cause of each.
FAULTS = {
    "batch_fewer": "batch_fewer",
    "skipped_backward": "skipped_backward",
    "lone_forward": "lone_forward",
    "lone_call": "calls_differ",
    "missed_call": "calls_differ",
    "other_size": "calls_differ",
    "stuck": "stuck",
    "holds_lock": "silent",
    "raises": "exception",
    "buried": "exception",
    "unused": "unused",
    "exits": "exited",
    "killed": "killed",
    "segfault": "killed",
}


def line_of(fault):
    """Where the culprit is, for the faults that have such a line."""
    marks = (line.partition("# line: ")[2].split() for line in SCRIPT.read_text().splitlines())
    return next((f"{SCRIPT.name}:{number}" for number, names in enumerate(marks, 1) if fault in names), None)


def torch_script(path):
    return str(Path(importlib.util.find_spec("torch").origin).parent / path)


def run_failing_job(folder, python, ranks, arguments, on_gpus=False, flags=()):
    """``python`` has the words that run a script. The run is ``folder/run``, and its output ``folder/job.log``."""
    torchrun = [*python, torch_script("distributed/run.py"), "--standalone", "--local-addr", "127.0.0.1"]
    torchrun += ["--nproc-per-node", str(ranks), "--no-python"]
    environment = os.environ | {
        **(paper_gpu.environment(folder, cards=ranks) if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "PYTHONPATH": str(SCRIPT.parents[2]),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        # After a timeout, NCCL's watchdog waits four times this long for the other ranks' dumps.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "750"),
    }
    launcher = [*COMMAND, "run", "--logdir", str(folder / "run"), *flags, "--"]
    with (folder / "job.log").open("w") as log:
        words = [*launcher, *torchrun, *python, str(SCRIPT), *map(str, arguments)]
        return subprocess.run(words, env=environment, stdout=log, stderr=log, timeout=400, check=False).returncode
