"""Give jobs on simulated GPUs one bad habit or mishap each, apply the advice that they draw, and run them again.

Exits with 1 unless each draws its advice and loses it. After a habit, the figure of torch's that the advice aims at
must be lower, and after a mishap the job must finish. Findings that rest on computed values are drawn on gloo. Some
habits need `deepspeed` or `megatron-core`.
"""

import argparse
import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.support import paper_gpu
from tests.support.following_advice import follow_the_advice
from tests.support.following_mishaps import mend_the_mishap
from tests.support.habits import HABITS
from tests.support.mishaps import MISHAPS
from tests.support.warm_python import warm_python

CASES = HABITS | MISHAPS
PRELOADED = ("torch.distributed.run", "torch.distributed.fsdp", "psutil", "msgspec")


def holds(name: str, folder: Path, python: Sequence[str]) -> bool:
    """Print the case's row."""
    own, figures = CASES[name], ("", "", "")
    if name in MISHAPS:
        outcome = mend_the_mishap(name, folder, python)
    elif own.library and not importlib.util.find_spec(own.library):
        print(f"| {name} | `{own.id}` | | | | not run: `{own.library}` is not installed |")
        return True
    elif (outcome := follow_the_advice(name, folder)).found:
        figures = (own.figure, f"{outcome.before:.4g}", f"{outcome.after:.4g}")
    print(f"| {name} | `{own.id}` | {' | '.join(figures)} | {outcome.fault or 'yes'} |", flush=True)
    return not outcome.fault


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--work", type=Path, help="keep each case's runs in a new folder here")
    args, all_hold = parser.parse_args(), True
    print("| Case | Finding | Figure | Before | After | Holds |\n|---|---|---|---|---|---|")
    with warm_python(paper_gpu.preloading(), PRELOADED) as python:
        for name in args.names or CASES:
            with tempfile.TemporaryDirectory() as scratch:
                (folder := Path(args.work or scratch, name).resolve()).mkdir(parents=True)
                all_hold &= holds(name, folder, python)
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main())
