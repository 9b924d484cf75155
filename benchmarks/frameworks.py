"""Train under FSDP in each framework on simulated GPUs, paste each option that is advised, and train again.

Exits with 1 if an option is not advised, or its lines do not have their effect.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.framework_fsdp import JOBS, try_options
from tests.support.gloo import run_ranks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=JOBS)
    only, all_hold = parser.parse_args().only, True
    print("| Framework | FSDP | Option | Figure | After over before | Advice gone |\n|---|---|---|---|---|---|")
    for framework in [only] if only else JOBS:
        with tempfile.TemporaryDirectory() as folder:
            rows, _ = run_ranks(
                try_options, 2, framework, Path(folder), gpus={"link_gbytes": 0.5}, backend="nccl", timeout_s=1200
            )
        for version, heading, name, ratio, is_gone in rows:
            print(f"| {framework} | {version} | {heading} | {name} | {ratio:.2f} | {is_gone} |", flush=True)
            all_hold &= ratio < 1 and is_gone
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main())
