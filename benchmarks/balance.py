"""Follow the balance advice with one gloo rank twice as slow per sample, and time what it gains.

Exits with 1 if the advice is far from 2/3 and 1/3, or the gain is far from the predicted one.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.planner import measured_change
from benchmarks.timed_ranks import RANKS, Step, run_on_ranks, time_rounds, trace, warm_up
from ddp_buckets_plugin.advice.plans.balance import make_balance
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder.sampler import UnevenSampler

EVEN_BATCH = 48
SLOW_RANK = 1
SECONDS_PER_SAMPLE = 0.004
TRACED_STEPS = 12
LARGEST_SHARE_ERROR = 0.04
LARGEST_ERROR_OF_STEP = 0.07


class PacedNetwork(nn.Module):
    """A real network on a device of fixed speed: each pass waits out its time, as a host waits for its GPU.

    Doing the work twice would not make a rank twice as slow, since shared cores differ in speed from minute to minute.
    """

    def __init__(self, seconds_per_sample: float) -> None:
        super().__init__()
        self.seconds_per_sample = seconds_per_sample
        layers = [layer for width in (3, 16) for layer in (nn.Conv2d(width, 16, 3, padding=1), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        third_s = self.seconds_per_sample * len(images) / 3
        time.sleep(third_s)
        scores: torch.Tensor = self.layers(images)
        scores.register_hook(lambda _: time.sleep(2 * third_s))  # type: ignore[no-untyped-call]
        return scores


def make_step(wrapper: DistributedDataParallel, batch_sizes: list[int]) -> Step:
    images, labels = torch.randn(sum(batch_sizes), 3, 16, 16), torch.randint(10, (sum(batch_sizes),))
    sampler = UnevenSampler(labels, batch_sizes)
    (batch,) = sampler
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(wrapper(images[batch]), labels[batch]) * sampler.loss_weight(0)
        torch.autograd.backward(loss)
        optimizer.step()

    return warm_up(step)


def job(output: Path, rounds: int) -> None:
    wrapper = DistributedDataParallel(PacedNetwork(SECONDS_PER_SAMPLE * (2 if dist.get_rank() == SLOW_RANK else 1)))
    even = make_step(wrapper, [EVEN_BATCH] * RANKS)
    trace(even, output, TRACED_STEPS)
    dist.barrier()
    analysed = load_run(str(output), LoadOptions(use_cache=False, jobs=1))
    balance = make_balance(analysed.analysis)
    sizes = [share.suggested_batch_size or EVEN_BATCH for share in balance.ranks]
    times = time_rounds({"even": even, "advised": make_step(wrapper, sizes)}, rounds)
    if dist.get_rank() == 0:
        advice = {"sizes": sizes, "change": (balance.step_change_ms or 0) / (balance.step_ms or 1)}
        (output / "measured.json").write_text(json.dumps({**advice, "step_ms": times}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder for traces and measurements")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    run_on_ranks(functools.partial(job, args.output, args.rounds))
    saved = json.loads((args.output / "measured.json").read_text())
    sizes, times = saved["sizes"], saved["step_ms"]
    step_ms, change = statistics.median(times["even"]), measured_change(times["advised"], times["even"])
    slow_share = sizes[SLOW_RANK] / sum(sizes)
    print(f"Advice: {sizes} instead of {[EVEN_BATCH] * RANKS}; the slow rank's share is {slow_share:.3f}.")
    print(
        f"Change of the {step_ms:.0f} ms step: predicted {saved['change']:+.1%}, measured {change.ms / step_ms:+.1%} "
        f"± {change.uncertainty_ms / step_ms:.1%}."
    )
    good_split = abs(slow_share - 1 / 3) <= LARGEST_SHARE_ERROR
    return 0 if good_split and abs(saved["change"] - change.ms / step_ms) <= LARGEST_ERROR_OF_STEP else 1


if __name__ == "__main__":
    sys.exit(main())
