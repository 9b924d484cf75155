"""Run the checks and print one table. Exit status: 0 none failed, 1 some did, 2 they could not be run."""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_checks.checks import CHECKS
from gpu_checks.runs import FailedError, Jobs, Machine, NotCheckedError

#: Jobs stop this long before the limit, which leaves time to judge and pack them.
_PACKING_S = 40
_MOST_GPUS = 2
_SEEN_CHARACTERS = 300


def main() -> int:
    started_s = time.monotonic()
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description=__doc__)
    parser.add_argument("--again", type=Path, metavar="DIR", help="judge an unpacked runs.tar.gz anew, starting no job")
    parser.add_argument("--minutes", type=float, default=8, help="the longest that it may take (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("build/test-gpu"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="WORD", help="check only the claims that contain it")
    args = parser.parse_args()
    claims = [claim for claim in CHECKS if args.only.lower() in claim.lower()]
    if not claims:
        parser.error(f"no claim contains {args.only!r}")
    if args.again:
        if not (args.again / "machine.json").is_file():
            parser.error(f"{args.again} is no unpacked runs.tar.gz: it has no machine.json")
        machine = Machine(**json.loads((args.again / "machine.json").read_text()))
        return _print_table(Jobs(machine, args.again, None), claims, [])
    machine = _this_machine()
    if not machine.gpus:
        parser.error("torch sees no GPU. `scripts/paper-gpu scripts/test-gpu` runs the checks on simulated ones")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "machine.json").write_text(json.dumps(machine._asdict()))
        lines: list[str] = []
        try:
            return _print_table(Jobs(machine, Path(folder), started_s + 60 * args.minutes - _PACKING_S), claims, lines)
        finally:
            (args.out / "table.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
            archive = shutil.make_archive(str(args.out / "runs"), "gztar", folder)
            print(f"Took {time.monotonic() - started_s:.0f} s. Each job's traces, output and truth are in {archive}")


def _this_machine() -> Machine:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(min(torch.cuda.device_count(), _MOST_GPUS))]
    names = " and ".join(card.name for card in cards)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: len(cards)]
    return Machine(
        description=f"{names}, torch {torch.__version__}, Python {platform.python_version()}",
        gpus=len(cards),
        gpu_bytes=min((card.total_memory for card in cards), default=0),
        visible=",".join(visible),
        is_simulated="(simulated)" in names,
    )


def _print_table(jobs: Jobs, claims: list[str], lines: list[str]) -> int:
    """Each row is printed as it is known, in case the machine is taken away."""
    results: Counter[str] = Counter()
    for line in _rows(jobs, claims, results):
        lines.append(line)
        print(line, flush=True)
    return int(results["FAILED"] > 0)


def _rows(jobs: Jobs, claims: list[str], results: Counter[str]) -> Iterator[str]:
    width = max(map(len, claims))
    yield jobs.machine.description
    yield f"{'Claim':{width}}  {'Result':11}  Seen"
    for claim in claims:
        result, seen = _judge(CHECKS[claim], jobs)
        results[result] += 1
        yield f"{claim:{width}}  {result:11}  {seen[:_SEEN_CHARACTERS]}"
    yield f"Held: {results['held']}. Failed: {results['FAILED']}. Not checked: {results['not checked']}."


def _judge(check: Callable[[Jobs], str], jobs: Jobs) -> tuple[str, str]:
    try:
        return "held", check(jobs)
    except NotCheckedError as reason:
        return "not checked", str(reason)
    except FailedError as failure:
        return "FAILED", str(failure)
    except Exception as error:  # Such as a key that the report lacks. It costs one row.
        return "FAILED", f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    sys.exit(main())
