"""Give jobs on simulated GPUs one bad habit each, apply the advice that they draw, and run them again.

Exits with 1 unless each draws its advice, loses it, and lowers the figure of torch's that the advice aims at.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.following_advice import follow_the_advice
from tests.support.gpu_habits import HABITS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="HABIT", help=f"any of {', '.join(HABITS)} (default: all)")
    all_hold = True
    print("| Habit | Finding | Figure | Before | After | Holds |\n|---|---|---|---|---|---|")
    for name in parser.parse_args().names or HABITS:
        with tempfile.TemporaryDirectory() as folder:
            outcome = follow_the_advice(name, Path(folder))
        cells = (name, f"`{HABITS[name].id}`", HABITS[name].figure, f"{outcome.before:.4g}", f"{outcome.after:.4g}")
        print(f"| {' | '.join(cells)} | {outcome.fault or 'yes'} |", flush=True)
        all_hold &= not outcome.fault
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main())
