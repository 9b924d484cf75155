"""Run a command on paper GPUs: simulated cards under torch's real CUDA build, which compute no values."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile

from tests.support import paper_gpu


def main():
    parser = argparse.ArgumentParser(prog="scripts/paper-gpu", description=__doc__)
    parser.add_argument("--cards", type=int, default=2, help="how many there are")
    parser.add_argument("--mib", default=40960, help="their memory; a comma list gives each card its own")
    parser.add_argument("--slowdown", default=1, help="a factor on kernel times; a comma list gives each card its own")
    parser.add_argument("--link-gbytes", type=float, default=20, help="the bus bandwidth, in GB/s")
    parser.add_argument(
        "--quirk",
        dest="quirks",
        action="append",
        default=[],
        choices=paper_gpu.QUIRKS,
        help="of the host; may be repeated",
    )
    parser.add_argument("--cupti-records", type=int, default=0, help="the profiler's buffer is full after this many")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = vars(parser.parse_args())
    if not (command := options.pop("command")):
        parser.error("give a command")
    if reason := paper_gpu.why_unavailable():
        parser.error(reason)
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.Popen(command, env=os.environ | paper_gpu.environment(folder, **options))
        # The terminal sends Ctrl-C to the job too.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        status = job.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
