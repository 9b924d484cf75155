"""Give real gloo jobs two faults each, mend one at a time, and hold the ranked list to what that really gains.

Exits with 1 if a first advice is clearly not the best, or the predicted gains are too far off.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from benchmarks.timed_ranks import run_on_ranks, trace
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support.faulty_jobs import PERIOD, FaultyJob, draw_faults

JOBS = 10
ROUNDS = 3
STEPS = 3 * PERIOD
LARGEST_ERROR_OF_STEP = 0.05
#: Two gains that are closer than this share of the step cannot be told apart by timing them.
TIE_OF_STEP = 0.02


def mean_step_ms(job: FaultyJob) -> float:
    for _ in range(PERIOD):
        job.step()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS):
        job.step()
    dist.barrier()
    return (time.perf_counter() - start) * 1e3 / STEPS


def measure(seed: int, folder: Path) -> None:
    step_s, faults = draw_faults(seed)
    times_ms: dict[str, list[float]] = {mended: [] for mended in ("nothing", *faults)}
    for _ in range(ROUNDS):
        for mended, own in times_ms.items():
            own.append(mean_step_ms(FaultyJob(step_s, faults, mended)))
    traced = FaultyJob(step_s, faults)
    for _ in range(PERIOD):
        traced.step()
    trace(traced.step, folder / "traces", STEPS)
    if dist.get_rank() == 0:
        (folder / "times.json").write_text(json.dumps({name: statistics.median(own) for name, own in times_ms.items()}))


def judge(seed: int) -> tuple[bool, list[float]]:
    """Print the job's row. Return whether its first advice was the best, and each gain's share of error."""
    with tempfile.TemporaryDirectory() as name:
        run_on_ranks(functools.partial(measure, seed, Path(name)))
        changes = load_run(f"{name}/traces", LoadOptions(use_cache=False, jobs=1)).report.changes
        times_ms = json.loads(Path(name, "times.json").read_text())
    step_ms = times_ms.pop("nothing")
    gained_ms = {id: step_ms - own for id, own in times_ms.items()}
    predicted_ms = {change.id: change.gain_us / 1e3 for change in changes}
    first = changes[0].id if changes else "none"
    cells = (f"`{id}` {predicted_ms.get(id, 0):.0f} / {own:.0f}" for id, own in gained_ms.items())
    print(f"| {seed} | {step_ms:.0f} | {' | '.join(cells)} | `{first}` |", flush=True)
    is_best = gained_ms.get(first, -step_ms) >= max(gained_ms.values()) - TIE_OF_STEP * step_ms
    return is_best, [abs(predicted_ms.get(id, 0) - own) / step_ms for id, own in gained_ms.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    # The method was developed on the seeds below this one.
    parser.add_argument("--first-seed", type=int, default=2000)
    first = parser.parse_args().first_seed
    print("| Seed | Step (ms) | Predicted / measured gain (ms) | The same | First advice |\n|---|---|---|---|---|")
    results = [judge(seed) for seed in range(first, first + JOBS)]
    best, errors = sum(is_best for is_best, _ in results), [error for _, own in results for error in own]
    print(f"\nThe first advice gained most in {best} of {JOBS} jobs.", end=" ")
    print(f"Gains were off by {statistics.fmean(errors):.1%} of the step on average, and {max(errors):.1%} at most.")
    return int(best < JOBS or statistics.fmean(errors) > LARGEST_ERROR_OF_STEP)


if __name__ == "__main__":
    sys.exit(main())
