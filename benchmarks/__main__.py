"""Measure how fast and how light reading is, side by side with other tools. Prints a Markdown table."""

import argparse
import compileall
import os
import platform
import sys
import tempfile
from pathlib import Path

import ddp_buckets_plugin
from benchmarks.failures import FAILURE_ROWS
from benchmarks.memory import MEMORY_ROWS
from benchmarks.reading import READING_ROWS
from benchmarks.serving import SERVING_ROWS
from benchmarks.workspace import Workspace

ROWS = READING_ROWS | SERVING_ROWS | MEMORY_ROWS | FAILURE_ROWS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir(), "ddp-buckets-benchmarks"),
        help="where inputs and the peers' environments are made, and kept for the next time (about 4 GB)",
    )
    parser.add_argument("--nccl-trace", type=Path, metavar="FILE", help="repeat this trace, not a simulated one")
    parser.add_argument("--no-peers", action="store_true", help="leave out the peers, which take most of the time")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"no row named {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if args.nccl_trace and not args.nccl_trace.is_file():
        parser.error(f"there is no {args.nccl_trace}")

    # pip does this for the peers. An editable install may otherwise compile its source at every start.
    compileall.compile_dir(ddp_buckets_plugin.__path__[0], quiet=1)
    workspace = Workspace(args.work.resolve(), not args.no_peers, args.nccl_trace)
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"The traces are generated. Those from NCCL repeat {args.nccl_trace or 'a simulated one'}.\n")
    print("| Row | Figure | Measured | Target | Met |\n|---|---|---|---|---|")
    all_met = True
    for row in args.rows or ROWS:
        for figure in ROWS[row](workspace):
            verdict = {True: "yes", False: "**no**", None: ""}[figure.met]
            print(f"| {row} | {figure.label} | {figure.value} | {figure.target} | {verdict} |", flush=True)
            all_met &= figure.met is not False
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
