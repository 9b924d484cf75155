"""Plant faults of random kind, rank and step in real jobs, and count who names the rank: we, torchrun and torchfrtrace.

Half run on gloo, and half on NCCL on simulated GPUs. Exits with 1 unless we are right in 95% and never wrong.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.schema.ending import Ending
from tests.support import paper_gpu
from tests.support.failures import FAULTS, line_of, run_failing_job, torch_script
from tests.support.warm_python import warm_python

STEPS = 30
TARGET_SHARE = 0.95
DUMP_PREFIX = "nccl_trace_rank_"
JUDGES = ("The launcher", "The log alone", "The dumps alone", "torchrun's Root Cause", "torchfrtrace")
_ROOT_CAUSE = re.compile(r"Root Cause.*?rank +: (\d+)", re.DOTALL)
_CULPRIT = re.compile(r"Culprit rank (\d+)|missing (?:ranks:|dump files from ranks) \{([\d, ]+)\}", re.IGNORECASE)


class Planted(NamedTuple):
    fault: str
    ranks: int
    culprit: int
    step: int
    on_gpus: bool
    flags: list[str]


def plant(chance: random.Random) -> Planted:
    fault, ranks = chance.choice(list(FAULTS)), chance.randint(2, 4)
    step = STEPS - 1 if fault == "batch_fewer" else chance.randrange(3, STEPS - 2)
    flags = [flag for flag in ("--buffers", "--metric") if chance.random() < 0.5]
    return Planted(fault, ranks, chance.randrange(ranks), step, chance.random() < 0.5, flags)


def run_job(job: Planted, folder: Path, python: Sequence[str]) -> None:
    """Leaves the launcher's files, the log and the dumps in a folder each."""
    for name in ("log", "dumps"):
        (folder / name).mkdir(parents=True)
    arguments = [job.fault, "--culprit", job.culprit, "--step", job.step, "--steps", STEPS, *job.flags]
    arguments += ["--timeout-s", 8, "--dump-prefix", folder / "dumps" / DUMP_PREFIX]
    # No step is profiled, which halves the time and takes away evidence.
    run_failing_job(folder, python, job.ranks, arguments, job.on_gpus, ["--skip", "1000"])
    shutil.move(folder / "job.log", folder / "log")
    for dump in (folder / "run").glob(f"{DUMP_PREFIX}*"):
        shutil.move(dump, folder / "dumps")
    if any((folder / "dumps").iterdir()):
        words = [*python, torch_script("distributed/flight_recorder/fr_trace.py"), "dumps", "--prefix", DUMP_PREFIX]
        with (folder / "torchfrtrace").open("w") as output:
            subprocess.run(words, cwd=folder, stdout=output, stderr=output, check=False)


def ending_in(folder: Path) -> Ending:
    try:
        return load_run(str(folder), LoadOptions(use_cache=False, jobs=1)).report.ending
    except InputError:
        return Ending()


def blamed_by_each(folder: Path) -> list[Collection[int]]:
    ours = [ending_in(folder / name).ranks for name in ("run", "log", "dumps")]
    root_cause = _ROOT_CAUSE.findall((folder / "log" / "job.log").read_text(errors="replace"))
    first = _CULPRIT.search(path.read_text()) if (path := folder / "torchfrtrace").exists() else None
    named = (first[1] or first[2]).split(",") if first else []
    return [*ours, [int(rank) for rank in root_cause[-1:]], [int(rank) for rank in named]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=2, help="jobs that run side by side; they mostly wait")
    parser.add_argument("--work", type=Path, help="keep the jobs' files here, and run only those that it lacks")
    args = parser.parse_args()
    chance, work = random.Random(args.seed), args.work or Path(tempfile.mkdtemp())
    jobs = {work.resolve() / f"{args.seed}-{number}": plant(chance) for number in range(args.jobs)}
    with warm_python({}) as on_cpu, warm_python(paper_gpu.preloading()) as on_gpus:
        missing = [(job, at, on_gpus if job.on_gpus else on_cpu) for at, job in jobs.items() if not at.exists()]
        with ThreadPoolExecutor(args.at_once) as threads:
            list(threads.map(lambda each: run_job(*each), missing))
    counts: Counter[tuple[str, str]] = Counter()
    for folder, job in jobs.items():
        for judge, ranks in zip(JUDGES, blamed_by_each(folder), strict=True):
            counts[judge, "none" if not ranks else "right" if [*ranks] == [job.culprit] else "wrong"] += 1
            if judge in JUDGES[:3] and ranks and [*ranks] != [job.culprit]:
                print(f"{folder.name}: {judge} blames {ranks} for {job}", file=sys.stderr)
        ending = ending_in(folder / "run")
        # A fault after the optimizer's step lies in the next one.
        details = {
            "cause": ending.cause == FAULTS[job.fault],
            "step": ending.step in (job.step, job.step + 1),
            "line": line_of(job.fault) in (None, ending.line),
        }
        counts.update(("detail", name) for name, is_right in details.items() if is_right)
        if not (all(details.values()) and ending.ranks):
            print(f"{folder.name}: {job}: {ending.summary} {details}", file=sys.stderr)
    print("| Who | Right | No rank named | Wrong |\n|---|---|---|---|")
    for judge in JUDGES:
        print(f"| {judge} | {' | '.join(str(counts[judge, mark]) for mark in ('right', 'none', 'wrong'))} |")
    print("\nRight under the launcher:", ", ".join(f"the {one} in {counts['detail', one]}" for one in details))
    return int(counts[JUDGES[0], "right"] < TARGET_SHARE * args.jobs or counts[JUDGES[0], "wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
