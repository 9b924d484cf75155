"""Record the fixtures of CUDA jobs, each with torch's own figures in truth.<rank>.json.

    python -m scripts.record_cuda_jobs [NAME ...]          on the paper GPU
    python -m scripts.record_cuda_jobs --real [NAME ...]   on one real card, which two ranks share

Record on an idle machine: the host's times are real, so other work on it shows in the traces.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support import paper_gpu
from tests.support.fixture_traces import FIXTURES, keep_traces

ROOT = Path(__file__).resolve().parents[1]
LABEL = "Recorded on the paper GPU. Operators, collectives and memory are torch's own; the GPU's times are made up."


class Job(NamedTuple):
    arguments: str
    #: Two keep a fixture small. Those that are about time have three, the least that gives a median.
    steps: int = 2
    #: Enough to keep the GPU busier than a profiled host.
    slowdown: int = 12
    is_launched: bool = False
    ranks: int = 2


JOBS = {
    "healthy": Job("healthy --layers 1", steps=3),
    "healthy-launched": Job("healthy --layers 1", steps=3, is_launched=True),
    "accumulate": Job("accumulate --layers 1"),
    "fsdp2": Job("fsdp2 --layers 2"),
    "context": Job("load_context --layers 1", is_launched=True),
    # Only a GPU that is about as fast as the host runs dry.
    "item": Job("item --layers 2 --vocabulary 1000 --batch 6", steps=3, slowdown=1),
    # The optimizer's list then has over 30 tensors, and the profiler drops their shapes.
    "lora": Job("lora --layers 4"),
    "compiled": Job("compiled --layers 1"),
    "tensor": Job("tensor --layers 1"),
    "pipeline": Job("pipeline --layers 2 --micro-batches 2", steps=3, slowdown=4),
    "sync_bn": Job("sync_bn --net convnet --layers 4 --vocabulary 1000", steps=3, slowdown=1),
}
_SMALL = "--width 384 --vocabulary 4000 --length 256"
REAL_JOBS = {
    "alone": Job("healthy --layers 1 --batch 64", steps=3, ranks=1),
    "healthy": Job(f"healthy --layers 1 --cap 5 {_SMALL}"),
    "bypass_head": Job(f"bypass_head --layers 1 {_SMALL}", is_launched=True),
    "fsdp2": Job(f"fsdp2 --layers 3 {_SMALL}"),
    "tensor": Job(f"tensor --layers 1 {_SMALL}"),
    # It ends before the steady window, so its trace is of DDP's first steps.
    "early": Job(f"healthy --layers 1 --steps 13 {_SMALL}", steps=3, is_launched=True),
}


def run(job: Job, logdir: Path, is_real: bool) -> None:
    command = [*paper_gpu.torchrun(job.ranks), "-m", "tests.support.cuda_job", *job.arguments.split(), logdir]
    if job.is_launched:
        launcher = [sys.executable, "-m", "ddp_buckets_plugin", "run", "--logdir", logdir, f"--steps={job.steps}"]
        command = [*launcher, "--", *command]
    else:
        command += ["--profile", f"--profiled-steps={job.steps}", "--steps=16"]
    environment = os.environ | ({} if is_real else paper_gpu.environment(logdir.parent, slowdown=job.slowdown))
    subprocess.run(command, check=True, cwd=ROOT, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="of a fixture (default: all)")
    parser.add_argument("--real", action="store_true")
    args = parser.parse_args()
    jobs, kind = (REAL_JOBS, "real_gpu") if args.real else (JOBS, "paper_gpu")
    for name in args.names or jobs:
        with tempfile.TemporaryDirectory() as folder:
            logdir, fixture = Path(folder, name), FIXTURES / kind / name
            run(jobs[name], logdir, args.real)
            keep_traces(logdir, fixture, None if args.real else LABEL)
            for truth in logdir.glob("truth.*.json"):
                shutil.copy(truth, fixture)


if __name__ == "__main__":
    main()
