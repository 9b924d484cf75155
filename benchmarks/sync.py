"""Run 200 random training loops on real ranks, and hold the sync status to whether their weights differ.

Exits with 1 if any status is wrong, or too many are unknown.
"""

import argparse
import sys
import tempfile
from collections import Counter

from tests.support.random_loops import (
    draw_gpu_loop,
    draw_loop,
    is_wrong,
    judge_gpu_loops,
    judge_loops,
    misjudged_under_zero,
)

MOST_UNKNOWN, MOST_UNKNOWN_ON_GPU = 0.15, 0.10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    # The audit was developed on the seeds below this one.
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--loops", type=int, default=200)
    parser.add_argument("--paper-gpu", action="store_true", help="trace larger loops under NCCL, on simulated GPUs")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.loops)
    with tempfile.TemporaryDirectory() as folder:
        if args.paper_gpu:
            results = judge_gpu_loops([draw_gpu_loop(seed) for seed in seeds], folder, args.ranks)
        else:
            results = judge_loops([draw_loop(seed) for seed in seeds], folder, args.ranks)
    counts = Counter((sync.status, len(differing) > len(sync.ignored)) for _, sync, differing in results)
    print("| Status | Weights equal | Weights differ |\n|---|---|---|")
    for status in ("synced", "diverging", "unknown"):
        print(f"| {status} | {counts[status, False]} | {counts[status, True]} |")
    wrong = [loop for loop, sync, differing in results if is_wrong(sync, differing)]
    wrong += misjudged_under_zero(results, args.ranks)
    print(f"\nUnder ZeRO, {sum(one.status == 'synced' and bool(one.cause) for _, one, _ in results)} lost gradients.")
    print("Unknown:", dict(Counter(sync.reason for _, sync, _ in results if sync.reason)))
    for loop in wrong:
        print("Wrong:", loop)
    most_unknown = (MOST_UNKNOWN_ON_GPU if args.paper_gpu else MOST_UNKNOWN) * args.loops
    return int(bool(wrong) or counts["unknown", False] + counts["unknown", True] > most_unknown)


if __name__ == "__main__":
    sys.exit(main())
