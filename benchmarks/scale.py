"""Hold plans for other rank counts and strategies against real gloo runs. Exits with 1 if a target is missed.

Each prediction comes from one trace of DDP on two ranks. `memory` needs a C compiler, and `time` a limited link.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.slow_link import add_slow_link_argument, slow_link_of
from ddp_buckets_plugin.advice.plans.plan import make_plan
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.schema.plan import WhatIf

STRATEGIES = ("ddp", "zero_redundancy", "fsdp2")
RANK_COUNTS = (2, 3, 4)
LARGEST_ERROR = {"memory": 0.05, "time": 0.1}
#: The models that the planner was developed on, and those kept apart to judge it.
TUNED = {
    "memory": ("perceptron", "encoder", "convolutions", "perceptron-2", "encoder-2", "convolutions-2", "vgg"),
    "time": ("even", "narrow"),
}
UNSEEN = {"memory": ("gpt2", "llama", "vit", "autoencoder"), "time": ("link-bound", "compute-bound", "deep")}
#: The limited loopback shares one rate among all ranks, so it is given this much for each.
MBIT_PER_RANK = 250


class Cell(NamedTuple):
    label: str
    #: In bytes or ms.
    traced: float
    predicted: float
    measured: float
    uncertainty: float | None

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def score(kind: str, folder: Path) -> Iterator[Cell]:
    run = load_run(str(folder / "ddp"), LoadOptions(use_cache=False, jobs=1))
    for ranks in RANK_COUNTS:
        for strategy, measured in json.loads((folder / f"{ranks}-ranks.json").read_text()).items():
            plan = make_plan(run.analysis, WhatIf(ranks=ranks, strategy=strategy))
            peak = max(rank.memory.at_peak.bytes if rank.memory.at_peak else 0 for rank in run.report.ranks)
            own, change = (plan.step_ms, plan.step_change_ms) if kind == "time" else (peak, plan.memory_change_bytes)
            if own is None or change is None:
                sys.exit(f"{folder}: {plan.unknown}")
            if (ranks, strategy) != (2, "ddp"):
                doubt = plan.uncertainty_ms if kind == "time" else None
                yield Cell(f"{folder.name}, {strategy} on {ranks}", own, own + change, measured, doubt)


def judge(kind: str, cells: list[Cell]) -> bool:
    unit, scale = ("ms", 1) if kind == "time" else ("MiB", 1 << 20)
    print(f"| Job | Traced, {unit} | Predicted | Measured | Error |\n|---|---|---|---|---|")
    for cell in cells:
        figures = " | ".join(f"{value / scale:.1f}" for value in (cell.traced, cell.predicted, cell.measured))
        print(f"| {cell.label} | {figures} | {cell.error:+.1%} |")
    errors = [abs(cell.error) for cell in cells]
    met = sum(error <= LARGEST_ERROR[kind] for error in errors)
    no_change = statistics.mean(abs(cell.traced / cell.measured - 1) for cell in cells)
    print(
        f"\nMean error {statistics.mean(errors):.1%}, largest {max(errors):.1%}; no change would give {no_change:.1%}."
    )
    print(f"{met} of {len(cells)} are within {LARGEST_ERROR[kind]:.0%}.")
    if kind == "time":
        inside = sum(abs(cell.predicted - cell.measured) <= (cell.uncertainty or 0) for cell in cells)
        width = statistics.mean((cell.uncertainty or 0) / cell.measured for cell in cells)
        print(f"{inside} lie inside the stated range, which is ± {width:.1%} on average.")
    return met == len(cells)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=LARGEST_ERROR)
    parser.add_argument("output", type=Path, help="the folder for traces and measurements")
    parser.add_argument("--saved", action="store_true", help="score what is in the folder, without measuring")
    parser.add_argument("--tuned", action="store_true", help="take the models that the planner was developed on")
    add_slow_link_argument(parser)
    args = parser.parse_args()
    models, environment = (TUNED if args.tuned else UNSEEN)[args.kind], dict(os.environ)
    args.output.mkdir(parents=True, exist_ok=True)
    if args.kind == "memory" and not args.saved:
        library = environment["LD_PRELOAD"] = str(args.output.resolve() / "live_bytes.so")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("live_bytes.c")], check=True
        )
    for ranks in () if args.saved else RANK_COUNTS:
        link = [str(slow_link_of(parser, args)), f"{MBIT_PER_RANK * ranks}mbit"] if args.kind == "time" else []
        job = [sys.executable, "-m", "benchmarks.scale_job", args.kind, str(args.output), str(ranks), *models]
        subprocess.run([*link, *job], check=True, stdout=sys.stderr, env=environment)
    return 0 if judge(args.kind, [cell for name in models for cell in score(args.kind, args.output / name)]) else 1


if __name__ == "__main__":
    sys.exit(main())
