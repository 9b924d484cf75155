"""Give jobs on simulated GPUs one bad habit each, apply the advice that they draw, and run them again.

Exits with 1 unless each draws its advice, loses it, and lowers the figure of torch's that the advice aims at.
Findings that rest on computed values are drawn on gloo. Some habits need `deepspeed` or `megatron-core`.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from tests.support.following_advice import follow_the_advice
from tests.support.habits import HABITS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="HABIT", help=f"any of {', '.join(HABITS)} (default: all)")
    all_hold = True
    print("| Habit | Finding | Figure | Before | After | Holds |\n|---|---|---|---|---|---|")
    for name in parser.parse_args().names or HABITS:
        if (library := HABITS[name].library) and not importlib.util.find_spec(library):
            print(f"| {name} | `{HABITS[name].id}` | | | | not run: `{library}` is not installed |")
            continue
        with tempfile.TemporaryDirectory() as folder:
            outcome = follow_the_advice(name, Path(folder))
        cells = (name, f"`{HABITS[name].id}`", HABITS[name].figure, f"{outcome.before:.4g}", f"{outcome.after:.4g}")
        print(f"| {' | '.join(cells)} | {outcome.fault or 'yes'} |", flush=True)
        all_hold &= not outcome.fault
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main())
