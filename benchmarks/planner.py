"""Hold the planner's predictions against measured steps: three models, five caps and two link speeds, on gloo.

Each prediction comes from one trace at DDP's default cap. Exits with 1 if a target is missed.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

from msgspec import Struct

from benchmarks.slow_link import add_slow_link_argument, slow_link_of
from ddp_buckets_plugin.advice.plans.plan import make_plan
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.schema.plan import WhatIf

CAPS = ("1", "4", "10", "25", "100")
RATES = ("2gbit", "4gbit")
LARGEST_MEAN_ERROR = 0.03
LEAST_COVERED = 0.9
LARGEST_LOSS_TO_BEST = 0.03


class Change(Struct, frozen=True):
    ms: float
    #: For a measurement, two standard errors.
    uncertainty_ms: float


class Case(Struct, frozen=True, kw_only=True):
    name: str
    step_ms: float
    predicted: dict[str, Change]
    measured: dict[str, Change]
    recommended: str
    best: str
    loss_to_best: Change

    @property
    def errors(self) -> list[float]:
        return [abs(self.predicted[cap].ms - self.measured[cap].ms) / self.step_ms for cap in CAPS]

    @property
    def well_advised(self) -> bool:
        return self.loss_to_best.ms <= max(LARGEST_LOSS_TO_BEST * self.step_ms, self.loss_to_best.uncertainty_ms)


def measured_change(after_ms: list[float], before_ms: list[float]) -> Change:
    """Pair the steps of each round, and leave out the fifth at either end, where the machine's hiccups land."""
    differences = sorted(after - before for after, before in zip(after_ms, before_ms, strict=True))
    cut = len(differences) // 5
    kept = differences[cut : len(differences) - cut]
    # A trimmed mean's standard error comes from the sample with its ends clamped.
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    return Change(statistics.mean(kept), 2 * spread * math.sqrt(len(differences)) / len(kept))


def score(folder: Path) -> Case:
    saved = json.loads((folder / "measured.json").read_text())
    times, recommended = saved["step_ms"], saved["recommended"]
    analysed = load_run(str(folder), LoadOptions(use_cache=False, jobs=1))
    predicted = {}
    for cap in CAPS:
        plan = make_plan(analysed.analysis, WhatIf(bucket_cap_mb=float(cap)))
        if plan.step_change_ms is None or plan.uncertainty_ms is None:
            sys.exit(f"{folder}: {plan.unknown['step_change_ms']}")
        predicted[cap] = Change(plan.step_change_ms, plan.uncertainty_ms)
    measured = {cap: measured_change(times[cap], times["default"]) for cap in times}
    best = min(measured, key=lambda cap: measured[cap].ms)
    return Case(
        name=f"{folder.name}, {folder.parent.name}",
        step_ms=statistics.median(times["default"]),
        predicted=predicted,
        measured=measured,
        recommended=recommended,
        best=best,
        loss_to_best=measured_change(times[recommended], times[best]),
    )


def print_tables(cases: list[Case]) -> None:
    print("| Model, link | Step |", " | ".join(f"Cap {cap}" for cap in CAPS), "| Error |")
    print("|---" * (len(CAPS) + 3) + "|")
    for case in cases:
        cells = " | ".join(f"{case.predicted[cap].ms:+.0f} / {case.measured[cap].ms:+.0f}" for cap in CAPS)
        print(f"| {case.name} | {case.step_ms:.0f} | {cells} | {statistics.mean(case.errors):.1%} |")
    print("\n| Model, link | Recommended | Best measured | Slower than the best by | Noise |\n|---|---|---|---|---|")
    for case in cases:
        loss, noise = case.loss_to_best.ms / case.step_ms, case.loss_to_best.uncertainty_ms / case.step_ms
        print(f"| {case.name} | {case.recommended} | {case.best} | {loss:.1%} | {noise:.1%} |")


def judge(cases: list[Case]) -> bool:
    pairs = [(case.predicted[cap], case.measured[cap], case.step_ms) for case in cases for cap in CAPS]
    mean_error = statistics.mean(error for case in cases for error in case.errors)
    no_change_error = statistics.mean(abs(measured.ms) / step_ms for _, measured, step_ms in pairs)
    noise = statistics.mean(measured.uncertainty_ms / 2 / step_ms for _, measured, step_ms in pairs)
    covered = sum(abs(p.ms - m.ms) <= math.hypot(p.uncertainty_ms, m.uncertainty_ms) for p, m, _ in pairs)
    inside = sum(abs(p.ms - m.ms) <= p.uncertainty_ms for p, m, _ in pairs)
    width = statistics.mean(predicted.uncertainty_ms / step_ms for predicted, _, step_ms in pairs)
    advised = sum(case.well_advised for case in cases)
    print(f"\nMean error {mean_error:.1%} of the step; predicting no change would give {no_change_error:.1%}.")
    print(f"The measurements' own standard error is {noise:.1%}. {covered} of {len(pairs)} agree within both bounds.")
    print(f"{inside} lie inside the stated range alone, which is ± {width:.1%} of the step on average.")
    print(
        f"{advised} of {len(cases)} recommended caps are within {LARGEST_LOSS_TO_BEST:.0%} of the best, or the noise."
    )
    return mean_error <= LARGEST_MEAN_ERROR and covered >= LEAST_COVERED * len(pairs) and advised == len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder for traces and measurements")
    parser.add_argument("--saved", action="store_true", help="score what is in the folder, without measuring")
    add_slow_link_argument(parser)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--rates", nargs="+", default=RATES, metavar="RATE")
    parser.add_argument("--models", choices=("unseen", "tuned"), default="unseen")
    args = parser.parse_args()
    for rate in () if args.saved else args.rates:
        job = [sys.executable, "-m", "benchmarks.planner_job", str(args.output / rate), str(args.rounds), args.models]
        subprocess.run([slow_link_of(parser, args), rate, *job], check=True, stdout=sys.stderr)
    cases = [score(path.parent) for path in sorted(args.output.glob("*/*/measured.json"))]
    if not cases:
        parser.error(f"{args.output} holds no measurements")
    print_tables(cases)
    return 0 if judge(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
