"""The recorder's cost outside profiling, as a share of step time. Run as ``python -m benchmarks.recorder``.

One model takes steps in turn with the recorder and with torch as it was before ``record``, then a second time without
it to show the noise. The clock is the training thread's CPU time in a job of one rank: the recorder runs in no other
thread, and any waiting for peers would only make its share smaller.
"""

import operator
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks as optimizer_hooks

from ddp_buckets_plugin.recorder import record

TARGET_PCT = 1.0
ROUNDS = 1000
#: The recorder reads the reducer's state during its first steps, and does less afterwards.
SETTLING_ROUNDS = 10
#: Width, layers and batch size. The cost is fixed for each step, so short steps are the worst case.
MODELS = ((512, 4, 128), (64, 150, 64))

#: DDP's ``forward`` and the optimizers' global hooks, which is all that the recorder changes in a step.
Setup = tuple[Callable[..., Any], dict[int, Any]]


def current_setup() -> Setup:
    return DistributedDataParallel.forward, dict(optimizer_hooks)


def use(setup: Setup) -> None:
    DistributedDataParallel.forward = setup[0]  # type: ignore[method-assign]
    optimizer_hooks.clear()
    optimizer_hooks.update(setup[1])


def time_steps_ms(ddp: nn.Module, inputs: torch.Tensor, setups: dict[str, Setup]) -> dict[str, list[float]]:
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0, momentum=0.9)
    times: dict[str, list[float]] = {name: [] for name in setups}
    for number in range(SETTLING_ROUNDS + ROUNDS):
        for name in random.Random(number).sample(list(setups), len(setups)):
            use(setups[name])
            start = time.thread_time()
            optimizer.zero_grad()
            ddp(inputs).sum().backward()
            optimizer.step()
            times[name].append((time.thread_time() - start) * 1e3)
    return {name: values[SETTLING_ROUNDS:] for name, values in times.items()}


def compare() -> float:
    """Print a row for each model, and return the largest cost in per cent."""
    plain = current_setup()
    models = [
        DistributedDataParallel(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
        for width, layers, _ in MODELS
    ]
    record(models[0])
    setups = {"plain": plain, "recorded": current_setup(), "again": plain}
    print("| Parameter tensors | Step | With the recorder | Without it again |\n|---|---|---|---|")
    costs_pct: list[float] = []
    for width, layers, batch_size in MODELS:
        times = time_steps_ms(models.pop(0), torch.randn(batch_size, width), setups)
        cost_pct, noise_pct = (
            100 * (statistics.median(map(operator.truediv, times[name], times["plain"])) - 1)
            for name in ("recorded", "again")
        )
        print(f"| {2 * layers} | {statistics.median(times['plain']):.1f} ms | {cost_pct:+.2f}% | {noise_pct:+.2f}% |")
        costs_pct.append(cost_pct)
    return max(costs_pct)


def main() -> int:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
        worst_pct = compare()
        dist.destroy_process_group()
    print(f"\nTarget: under {TARGET_PCT:g}%. {'Met' if worst_pct < TARGET_PCT else 'Not met'}.")
    return int(worst_pct >= TARGET_PCT)


if __name__ == "__main__":
    sys.exit(main())
