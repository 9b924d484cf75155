"""The recorder's cost outside profiling, as a share of step time. Run as ``python -m benchmarks.recorder``.

Two copies of a model take turns on two gloo ranks. One is recorded. The other runs with torch's own ``forward`` and
without the optimizer hook, as in a process that never called ``record``. A third, also unrecorded, shows the noise.
"""

import operator
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks as optimizer_hooks

from benchmarks.timed_ranks import Step, run_on_ranks, time_rounds
from ddp_buckets_plugin.recorder import record

TARGET_PCT = 1.0
ROUNDS = 400
#: The recorder learns the ready order and the buckets during its first steps, and does less afterwards.
SETTLING_ROUNDS = 10
#: Width, layers and batch size. Short steps and many tensors are the recorder's worst case.
MODELS = ((512, 8, 128), (64, 150, 64))


def training_step(width: int, layers: int, batch_size: int, recorded: bool) -> Step:
    ddp = DistributedDataParallel(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0, momentum=0.9)
    inputs = torch.randn(batch_size, width)
    if recorded:
        record(ddp, optimizer)

    def step() -> None:
        optimizer.zero_grad()
        ddp(inputs).sum().backward()
        optimizer.step()

    return step


def with_torch_set_to(step: Step, forward: Callable[..., Any], hooks: dict[int, Any]) -> Step:
    def switched_step() -> None:
        DistributedDataParallel.forward = forward  # type: ignore[method-assign]
        optimizer_hooks.clear()
        optimizer_hooks.update(hooks)
        step()

    return switched_step


def compare() -> None:
    plain = DistributedDataParallel.forward, dict(optimizer_hooks)
    recorded_steps = [training_step(*model, recorded=True) for model in MODELS]
    patched = DistributedDataParallel.forward, dict(optimizer_hooks)
    worst_pct = -100.0
    for model, recorded_step in zip(MODELS, recorded_steps, strict=True):
        steps = {name: with_torch_set_to(training_step(*model, False), *plain) for name in ("plain", "again")}
        steps["recorded"] = with_torch_set_to(recorded_step, *patched)
        time_rounds(steps, SETTLING_ROUNDS)
        times = time_rounds(steps, ROUNDS)
        cost_pct, noise_pct = (
            100 * (statistics.median(map(operator.truediv, times[name], times["plain"])) - 1)
            for name in ("recorded", "again")
        )
        worst_pct = max(worst_pct, cost_pct)
        if dist.get_rank() == 0:
            step_ms = statistics.median(times["plain"])
            print(f"| {2 * model[1]} | {step_ms:.1f} ms | {cost_pct:+.2f}% | {noise_pct:+.2f}% |", flush=True)
    if dist.get_rank() == 0 and worst_pct >= TARGET_PCT:
        sys.exit(f"The recorder cost {worst_pct:.2f}% of a step; the target is under {TARGET_PCT:g}%.")


if __name__ == "__main__":
    print("| Parameter tensors | Step | With the recorder | Without it again |\n|---|---|---|---|", flush=True)
    run_on_ranks(compare)
