"""Record the fixtures of gloo jobs whose tests are about time, so that a busy machine cannot decide those tests.

    python -m scripts.record_timed_jobs [NAME ...]

Record on an idle machine.
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.fixture_traces import keep_traces
from tests.support.gloo import run_ranks
from tests.support.timed_jobs import JOBS
from tests.support.timed_runs import TIMED_RUNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(JOBS)} (default: all)")
    for name in parser.parse_args().names or JOBS:
        ranks, job = JOBS[name]
        with tempfile.TemporaryDirectory() as folder:
            run_ranks(job, ranks, Path(folder))
            keep_traces(Path(folder), TIMED_RUNS / name)


if __name__ == "__main__":
    main()
